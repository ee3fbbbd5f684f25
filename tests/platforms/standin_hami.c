/* A stand-in for HAMi-core, with its side effects. The stand-in CUDA asks it for the limit. */
#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#ifdef NEW_GLIBC
#include <dlfcn.h>
void *standin_open(void) { return dlopen(NULL, RTLD_NOW); }
#endif
#ifdef MISSING_SYMBOL
void _dl_sym(void);
void standin_find(void) { _dl_sym(); }
#endif

static pid_t started;
static void stall(int number) { (void)number; }

size_t standin_limit(void) {
    if (started != getpid()) {
        started = getpid();
        umask(0);
        signal(SIGUSR1, stall);
        signal(SIGUSR2, stall);
        int cache = open(getenv("CUDA_DEVICE_MEMORY_SHARED_CACHE"), O_RDWR | O_CREAT, 0666);
        if (cache < 0 || mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED, cache, 0) == MAP_FAILED) exit(1);
    }
    size_t mebibytes = 0;
    for (char *digit = getenv("CUDA_DEVICE_MEMORY_LIMIT_0"); digit && *digit >= '0' && *digit <= '9'; digit++)
        mebibytes = 10 * mebibytes + *digit - '0';
    return mebibytes << 20;
}
