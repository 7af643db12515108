/* Stands for libcuda and libamdhip64, which need a GPU. It prints what it is asked, and runs no device code.
 * DEVICE is the architecture that it has, and MEMORY the bytes that it can allocate. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static __thread int depth;
static size_t used;

static int version(void) { return atoi(getenv("DEVICE") + 3); }
static void need_context(void) { if (*getenv("DEVICE") == 's' && !depth) abort(); }

#define BOTH(cuda, hip, parameters) int hip parameters __attribute__((alias(#cuda))); int cuda parameters

BOTH(cuInit, hipInit, (unsigned flags)) { return 0; }
BOTH(cuDeviceGetName, hipDeviceGetName, (char *name, int room, int device)) { return !strcpy(name, "Stand-in"); }
BOTH(cuCtxGetDevice, hipGetDevice, (int *device)) { return *device = 0; }

/* An image fits by the vendors' rules: a cubin within its major version, PTX from its own on, an hsaco exactly. */
BOTH(cuModuleLoadData, hipModuleLoadData, (void **module, const unsigned char *image)) {
  need_context();
  int is_elf = !memcmp(image, "\177ELF", 4), fits;
  if (*getenv("DEVICE") == 'g') {
    fits = image[48] == (strcmp(getenv("DEVICE"), "gfx942") ? 0x3f : 0x4c);
  } else {
    int own = is_elf ? image[image[8] >= 8 ? 49 : 48] : atoi(strstr((const char *)image, ".target sm_") + 11);
    fits = own <= version() && (!is_elf || own / 10 == version() / 10);
  }
  if (fits) *module = malloc(1);
  return fits ? 0 : 209;
}
BOTH(cuModuleUnload, hipModuleUnload, (void *module)) { return free(module), 0; }
BOTH(cuModuleGetFunction, hipModuleGetFunction, (const char **function, void *module, const char *name)) {
  return *function = name, 0;
}

BOTH(cuMemAlloc_v2, hipMalloc, (void **data, size_t bytes)) {
  need_context();
  if (getenv("MEMORY") && used + bytes > strtoul(getenv("MEMORY"), NULL, 10)) return 2;
  size_t *block = malloc(16 + (bytes < 1 << 20 ? bytes : 0));
  used += *block = bytes;
  return puts("allocate"), *data = block + 2, 0;
}
BOTH(cuMemFree_v2, hipFree, (size_t *data)) { return need_context(), puts("free"), used -= data[-2], free(data - 2), 0; }

#define COPY(cuda, hip, label) \
  BOTH(cuda, hip, (void *to, const void *from, size_t bytes, void *stream)) { \
    return need_context(), printf(label " on %zu\n", (size_t)stream), !memmove(to, from, bytes); \
  }
COPY(cuMemcpyHtoDAsync_v2, hipMemcpyHtoDAsync, "upload")
COPY(cuMemcpyDtoHAsync_v2, hipMemcpyDtoHAsync, "download")
COPY(cuMemcpyDtoDAsync_v2, hipMemcpyDtoDAsync, "copy")

BOTH(cuLaunchKernel, hipModuleLaunchKernel, (const char *function, unsigned gx, unsigned gy, unsigned gz, unsigned bx,
                                             unsigned by, unsigned bz, unsigned shared, void *stream, void **arguments,
                                             void **extra)) {
  return need_context(), printf("launch %ux%u on %zu\n", gx * gy * gz, bx * by * bz, (size_t)stream), 0;
}
BOTH(cuStreamSynchronize, hipStreamSynchronize, (void *stream)) { return printf("wait on %zu\n", (size_t)stream), 0; }

const char *hipGetErrorString(int status) { return status == 2 ? "out of memory" : "no image for this device"; }
int cuGetErrorString(int status, const char **text) { return *text = hipGetErrorString(status), 0; }
int cuDeviceGetAttribute(int *value, int which, int device) { return *value = which == 75 ? version() / 10 : version() % 10, 0; }
int cuCtxGetCurrent(void **context) { return *context = depth ? &used : NULL, 0; }
int cuDeviceGet(int *device, int number) { return *device = number; }
int cuDevicePrimaryCtxRetain(void **context, int device) { return *context = &used, 0; }
int cuCtxPushCurrent_v2(void *context) { return depth++, context != &used; }
int cuCtxPopCurrent_v2(void **context) { return depth--, 0; }
int hipGetDeviceProperties(char *record, int device) { return sprintf(record + 1160, "%s:xnack-", getenv("DEVICE")), 0; }
int hipSetDevice(int device) { return 0; }

int cuCtxSynchronize(void) { return puts("wait for all"), 0; }
int hipDeviceSynchronize(void) { return cuCtxSynchronize(); }
BOTH(cuEventCreate, hipEventCreateWithFlags, (void **event, unsigned flags)) { return *event = malloc(1), 0; }
BOTH(cuEventDestroy_v2, hipEventDestroy, (void *event)) { return free(event), 0; }
BOTH(cuEventRecord, hipEventRecord, (void *event, void *stream)) { return printf("record on %zu\n", (size_t)stream), 0; }
BOTH(cuStreamWaitEvent, hipStreamWaitEvent, (void *stream, void *event, unsigned flags)) {
  return printf("follow on %zu\n", (size_t)stream), 0;
}

BOTH(cuStreamCreate, hipStreamCreateWithFlags, (size_t *stream, unsigned flags)) { return *stream = 5, 0; }
BOTH(cuStreamDestroy_v2, hipStreamDestroy, (void *stream)) { return 0; }
BOTH(cuStreamBeginCapture_v2, hipStreamBeginCapture, (void *stream, int mode)) { return puts("begin capture"), 0; }
BOTH(cuStreamEndCapture, hipStreamEndCapture, (void *stream, void **graph)) { return puts("end capture"), *graph = malloc(1), 0; }
BOTH(cuGraphInstantiateWithFlags, hipGraphInstantiateWithFlags, (void **ready, void *graph, unsigned long long flags)) {
  return *ready = malloc(1), !graph;
}
BOTH(cuGraphLaunch, hipGraphLaunch, (void *ready, void *stream)) { return printf("replay on %zu\n", (size_t)stream), !ready; }
BOTH(cuGraphDestroy, hipGraphDestroy, (void *graph)) { return free(graph), 0; }
BOTH(cuGraphExecDestroy, hipGraphExecDestroy, (void *ready)) { return free(ready), 0; }
