/* A stand-in libcuda.so.1 with the calls that the probe makes. It has the cards whose device
 * nodes are in /dev. Where the node has a driver's state, its processes share each card's memory,
 * and the limits of standin_limits.c hold. */
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum { OK = 0, OUT_OF_MEMORY = 2, NO_DEVICE = 100, INVALID_DEVICE = 101, INVALID_CONTEXT = 201, UNKNOWN = 999 };
enum { PAGE = 64 << 20, PAGES = 24 * 16 };
#define STATE "/run/standin-driver"

/* standin_hami.c has it. */
__attribute__((weak)) size_t standin_limit(void);
static int minors[8], count, has_context, pages = -1, next_page;
static size_t used;

static size_t read_limit(const char *key) {
    char path[256];
    size_t limit = 0;
    snprintf(path, sizeof path, STATE "/%s.%d", key, minors[0]);
    FILE *file = fopen(path, "r");
    if (file && fscanf(file, "%zu", &limit) != 1) limit = 0;
    if (file) fclose(file);
    return limit;
}

/* In a cgroup namespace we know our group by its inode, and otherwise by its name. */
static size_t cgroup_limit(void) {
    char line[512], key[160] = "";
    struct stat root;
    FILE *groups = fopen("/proc/self/cgroup", "r");
    while (fgets(line, sizeof line, groups))
        if (!strncmp(line, "0::", 3)) sscanf(strrchr(line, '/') + 1, "%150s", key);
    fclose(groups);
    if (!*key && !stat("/sys/fs/cgroup", &root)) snprintf(key, sizeof key, "%zu", (size_t)root.st_ino);
    return read_limit(key);
}

static size_t total(void) {
    size_t limit = standin_limit ? standin_limit() : cgroup_limit(), card = (size_t)PAGE * PAGES;
    return limit && limit < card ? limit : card;
}

/* A lock on one byte stands for a page, so the kernel frees a process's pages when it ends. */
static int take_page(void) {
    for (int tried = 0; pages >= 0 && tried < PAGES; tried++) {
        struct flock page = {F_WRLCK, SEEK_SET, next_page++, 1};
        if (page.l_start < PAGES && !fcntl(pages, F_SETLK, &page)) return 1;
    }
    return pages < 0;
}

int cuDriverGetVersion(int *out) {
    if (standin_limit) standin_limit();
    *out = 12080;
    return OK;
}

int cuInit(unsigned flags) {
    char node[64];
    for (int minor = count = 0; minor < 8; minor++)
        if (snprintf(node, sizeof node, "/dev/nvidia%d", minor) && !access(node, F_OK)) minors[count++] = minor;
    if (!count || access("/dev/nvidiactl", F_OK)) return NO_DEVICE;
    snprintf(node, sizeof node, STATE "/pages.%d", minors[0]);
    if (pages < 0) pages = open(node, O_RDWR);
    return flags || access("/dev/nvidia-uvm", F_OK) ? UNKNOWN : OK;
}

int cuDeviceGetCount(int *out) { *out = count; return OK; }
int cuDeviceGet(int *out, int index) { *out = index; return index < count ? OK : INVALID_DEVICE; }
int cuDeviceGetUuid(unsigned char *out, int device) { memset(out, 0, 15); out[15] = 0xa0 + minors[device]; return OK; }
int cuDevicePrimaryCtxRetain(void **out, int device) { *out = &minors[device]; return OK; }
int cuCtxSetCurrent(void *context) { has_context = context != NULL; return OK; }

int cuMemGetInfo_v2(size_t *free, size_t *size) {
    if (!has_context) return INVALID_CONTEXT;
    *size = total();
    *free = *size > used ? *size - used : 0;
    return OK;
}

int cuMemAlloc_v2(unsigned long long *out, size_t bytes) {
    if (!has_context) return INVALID_CONTEXT;
    if (used + bytes > total()) return OUT_OF_MEMORY;
    for (size_t taken = 0; taken < bytes; taken += PAGE)
        if (!take_page()) return OUT_OF_MEMORY;
    *out = used += bytes;
    return OK;
}
