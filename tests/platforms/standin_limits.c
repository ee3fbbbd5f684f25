/* What driver 615 adds to the stand-in NVML: a memory limit for a cgroup, kept in a file. */
#include <linux/magic.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

enum { OK = 0, INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3, NO_PERMISSION = 4, NOT_FOUND = 6 };
#define STATE "/run/standin-driver"
typedef struct { const char *group; unsigned long long soft, hard, used; } limits;
int nvmlDeviceGetMinorNumber(void *card, unsigned *out);

/* The stand-in CUDA knows a group by its name or by its inode. */
static int paths_of(void *card, const char *group, char paths[2][256]) {
    struct statfs system;
    struct stat folder;
    unsigned minor;
    int status = nvmlDeviceGetMinorNumber(card, &minor);
    if (status) return status;
    if (statfs(group, &system) || stat(group, &folder)) return NOT_FOUND;
    if (system.f_type != CGROUP2_SUPER_MAGIC) return NOT_SUPPORTED;
    snprintf(paths[0], 256, STATE "/%s.%u", strrchr(group, '/') + 1, minor);
    snprintf(paths[1], 256, STATE "/%zu.%u", (size_t)folder.st_ino, minor);
    return OK;
}

int nvmlDeviceSetMemoryLimits_v1(void *card, limits *wanted) {
    char paths[2][256];
    int status = paths_of(card, wanted->group, paths);
    if (status) return status;
    if (geteuid()) return NO_PERMISSION;
    if (wanted->soft > wanted->hard) return INVALID_ARGUMENT;
    for (int i = 0; i < 2; i++) {
        FILE *file = fopen(paths[i], "w");
        if (!file) return NOT_SUPPORTED;
        fprintf(file, "%llu %llu\n", wanted->hard, wanted->soft);
        fclose(file);
    }
    return OK;
}

int nvmlDeviceGetMemoryLimits_v1(void *card, limits *out) {
    char paths[2][256];
    int status = paths_of(card, out->group, paths);
    FILE *file = status ? NULL : fopen(paths[0], "r");
    if (!file) return status ? status : NOT_SUPPORTED;
    status = fscanf(file, "%llu %llu", &out->hard, &out->soft) == 2 ? OK : NOT_SUPPORTED;
    fclose(file);
    return status;
}
