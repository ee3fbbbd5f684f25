/* A stand-in libcuda.so.1 with the calls that the probe makes. It has the cards whose device
 * nodes are in /dev. Built with LIMIT_LIBRARY, it is a stand-in for HAMi-core instead. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#ifdef LIMIT_LIBRARY
size_t standin_limit(void) { return strtoul(getenv("CUDA_DEVICE_MEMORY_LIMIT_0"), NULL, 10) << 20; }
#else
enum { OK = 0, OUT_OF_MEMORY = 2, NO_DEVICE = 100, INVALID_DEVICE = 101, INVALID_CONTEXT = 201, UNKNOWN = 999 };
__attribute__((weak)) size_t standin_limit(void);
static int minors[8], count, has_context;
static size_t used;

int cuInit(unsigned flags) {
    char node[32];
    for (int minor = count = 0; minor < 8; minor++)
        if (snprintf(node, sizeof node, "/dev/nvidia%d", minor) && !access(node, F_OK)) minors[count++] = minor;
    if (!count || access("/dev/nvidiactl", F_OK)) return NO_DEVICE;
    return flags || access("/dev/nvidia-uvm", F_OK) ? UNKNOWN : OK;
}

int cuDeviceGetCount(int *out) { *out = count; return OK; }
int cuDeviceGet(int *out, int index) { *out = index; return index < count ? OK : INVALID_DEVICE; }
int cuDeviceGetUuid(unsigned char *out, int device) { memset(out, 0, 15); out[15] = 0xa0 + minors[device]; return OK; }
int cuDevicePrimaryCtxRetain(void **out, int device) { *out = &minors[device]; return OK; }
int cuCtxSetCurrent(void *context) { has_context = context != NULL; return OK; }

int cuMemAlloc_v2(unsigned long long *out, size_t bytes) {
    if (!has_context) return INVALID_CONTEXT;
    if (used + bytes > (standin_limit ? standin_limit() : 24ull << 30)) return OUT_OF_MEMORY;
    *out = used += bytes;
    return OK;
}
#endif
