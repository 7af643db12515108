/* Stands for libcuda and libamdhip64, which need a GPU. It prints what it is asked, and runs no device code.
 *
 * DEVICE lists the architectures of its GPUs, with commas between, and MEMORY is the bytes that it can allocate.
 * It holds its caller to the vendors' documents, and aborts on a breach:
 *  - Work stays queued until something waits for it. A copy reads its source only then, or when its graph is replayed.
 *  - A module may not be unloaded while a launch of it is queued, or launched on another device than its own.
 *  - While a stream is captured, nothing may wait for it or for the device, and it may not wait for an event from
 *    outside. Allocating, freeing, loading, unloading and querying take the relaxed mode.
 *  - On CUDA, a launch has at most 48 KiB of dynamic shared memory, unless its function has opted in to more.
 *  - As in ROCm 7, a thread's last error stays set until it is read. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_DYNAMIC_SHARED_BYTES = 8, DEFAULT_SHARED_BYTES = 48 << 10, DEVICE_SHARED_BYTES = 163 << 10 };
enum { INVALID_VALUE = 1, NO_MEMORY = 2, NO_SUCH_DEVICE = 101, NO_IMAGE = 209, NOT_READY = 600, RELAXED = 2, ROOM = 4096 };

typedef struct { int device, is_loaded, max_shared_bytes; } Module;
typedef struct { void *stream, *to; const void *from; size_t bytes; Module *module; int is_done; } Work;
typedef struct { void *stream; int end, is_captured; } Event;

/* A context is its device's number plus one. HIP's current device is the bottom of the same stack. */
static __thread size_t contexts[16];
static __thread int depth, last_error, mode;
static size_t used;
static Module modules[ROOM];
static Work queue[ROOM], graph[ROOM];
static int module_count, queued, captured, capture_mode;
static void *capturing;

static void require(int holds, const char *rule) { if (!holds) fprintf(stderr, "stand-in driver: %s\n", rule), abort(); }
static int fail(int status) { return last_error = status; }
static int is_hip(void) { return *getenv("DEVICE") == 'g'; }

static const char *architecture(int device) {
  const char *name = getenv("DEVICE");
  while (name && device--) name = strchr(name, ',') ? strchr(name, ',') + 1 : NULL;
  return name;
}
static int version(int device) { return atoi(architecture(device) + 3); }

static int current(void) {
  require(is_hip() || contexts[depth], "no context is current");
  return contexts[depth] ? contexts[depth] - 1 : 0;
}
static int is_captured(void *stream) { return capturing && stream == capturing; }
static void unsafe(void) {
  current();
  require(!capturing || capture_mode == RELAXED || mode == RELAXED, "an unsafe call breaks the capture");
}

static void perform(Work *work) {
  require(!work->module || work->module->is_loaded, "a kernel runs after its module was unloaded");
  if (work->bytes) memmove(work->to, work->from, work->bytes);
}
static int enqueue(Work work) {
  require(queued < ROOM && captured < ROOM, "the test queues too much");
  *(is_captured(work.stream) ? &graph[captured++] : &queue[queued++]) = work;
  return current(), 0;
}
static int finish(void *stream, int is_any, int end) {
  for (Work *work = queue; work < queue + end; work++)
    if (!work->is_done && (is_any || work->stream == stream)) perform(work), work->is_done = 1;
  return 0;
}

/* For the tests: the device catches up by itself, and the user's own code picks a device. */
void stand_in_catch_up(void) { finish(NULL, 1, queued); }
void stand_in_set_device(int device) { contexts[depth] = device + 1; }
int stand_in_device(void) { return contexts[depth] ? contexts[depth] - 1 : 0; }

#define BOTH(cuda, hip, parameters) int hip parameters __attribute__((alias(#cuda))); int cuda parameters

BOTH(cuInit, hipInit, (unsigned flags)) { return 0; }
BOTH(cuDeviceGetName, hipDeviceGetName, (char *name, int room, int device)) { return !strcpy(name, "Stand-in"); }
BOTH(cuCtxGetDevice, hipGetDevice, (int *device)) { return *device = current(), 0; }

/* An image fits by the vendors' rules: a cubin within its major version, PTX from its own on, an hsaco exactly. */
BOTH(cuModuleLoadData, hipModuleLoadData, (Module **module, const unsigned char *image)) {
  unsafe();
  int is_elf = !memcmp(image, "\177ELF", 4), device = current(), fits;
  if (is_hip()) {
    fits = image[48] == (strncmp(architecture(device), "gfx942", 6) ? 0x3f : 0x4c);
  } else {
    int own = is_elf ? image[image[8] >= 8 ? 49 : 48] : atoi(strstr((const char *)image, ".target sm_") + 11);
    fits = own <= version(device) && (!is_elf || own / 10 == version(device) / 10);
  }
  if (fits) *(*module = &modules[module_count++]) = (Module){device, 1, DEFAULT_SHARED_BYTES};
  return fits ? 0 : fail(NO_IMAGE);
}
BOTH(cuModuleUnload, hipModuleUnload, (Module *module)) {
  unsafe();
  for (Work *work = queue; work < queue + queued; work++)
    require(work->is_done || work->module != module, "a module is unloaded while its launch is queued");
  return puts("unload"), module->is_loaded = 0;
}
BOTH(cuModuleGetFunction, hipModuleGetFunction, (Module **function, Module *module, const char *name)) {
  return *function = module, 0;
}

BOTH(cuMemAlloc_v2, hipMalloc, (void **data, size_t bytes)) {
  unsafe();
  if (getenv("MEMORY") && used + bytes > strtoul(getenv("MEMORY"), NULL, 10)) return fail(NO_MEMORY);
  size_t *block = malloc(16 + (bytes < 1 << 20 ? bytes : 0));
  used += *block = bytes;
  return puts("allocate"), *data = block + 2, 0;
}
/* Freeing waits for the device. */
BOTH(cuMemFree_v2, hipFree, (size_t *data)) {
  return unsafe(), stand_in_catch_up(), puts("free"), used -= data[-2], free(data - 2), 0;
}

#define COPY(cuda, hip, label) \
  BOTH(cuda, hip, (void *to, const void *from, size_t bytes, void *stream)) { \
    return printf(label " on %zu\n", (size_t)stream), enqueue((Work){stream, to, from, bytes}); \
  }
COPY(cuMemcpyHtoDAsync_v2, hipMemcpyHtoDAsync, "upload")
COPY(cuMemcpyDtoHAsync_v2, hipMemcpyDtoHAsync, "download")
COPY(cuMemcpyDtoDAsync_v2, hipMemcpyDtoDAsync, "copy")

BOTH(cuLaunchKernel, hipModuleLaunchKernel, (Module *function, unsigned gx, unsigned gy, unsigned gz, unsigned bx,
                                             unsigned by, unsigned bz, unsigned shared, void *stream, void **arguments,
                                             void **extra)) {
  require(function->device == current(), "a kernel is launched on another device than its module's");
  require(is_hip() || shared <= function->max_shared_bytes, "a launch has more shared memory than was opted in to");
  if (shared) printf("shared %u\n", shared);
  printf("launch %ux%u on %zu\n", gx * gy * gz, bx * by * bz, (size_t)stream);
  return enqueue((Work){.stream = stream, .module = function});
}
BOTH(cuStreamSynchronize, hipStreamSynchronize, (void *stream)) {
  require(!is_captured(stream), "waiting for a stream breaks its capture");
  return unsafe(), printf("wait on %zu\n", (size_t)stream), finish(stream, 0, queued);
}
BOTH(cuCtxSynchronize, hipDeviceSynchronize, (void)) {
  require(!capturing, "waiting for the device breaks the capture");
  return puts("wait for all"), finish(NULL, 1, queued);
}

const char *hipGetErrorString(int status) {
  return status == NO_MEMORY ? "out of memory" : status == INVALID_VALUE ? "invalid argument" : "no image for this device";
}
int hipGetLastError(void) { int status = last_error; return last_error = 0, status; }
int cuGetErrorString(int status, const char **text) { return *text = hipGetErrorString(status), 0; }
int cuDeviceGetAttribute(int *value, int which, int device) {
  return *value = which == 75 ? version(device) / 10 : version(device) % 10, 0;
}
int cuFuncSetAttribute(Module *function, int which, int bytes) {
  require(!is_hip() && which == MAX_DYNAMIC_SHARED_BYTES, "an unknown attribute is set"), current();
  return bytes > DEVICE_SHARED_BYTES ? INVALID_VALUE : (function->max_shared_bytes = bytes, 0);
}
int cuCtxGetCurrent(size_t *context) { return *context = contexts[depth], 0; }
int cuDeviceGet(int *device, int number) { return *device = number, architecture(number) ? 0 : NO_SUCH_DEVICE; }
int cuDevicePrimaryCtxRetain(size_t *context, int device) { return printf("context %d\n", device), *context = device + 1, 0; }
int cuCtxPushCurrent_v2(size_t context) { return contexts[++depth] = context, !context; }
int cuCtxPopCurrent_v2(size_t *context) { return *context = contexts[depth--], 0; }
int hipGetDeviceProperties(char *record, int device) {
  return sprintf(record + 1160, "%.*s:xnack-", (int)strcspn(architecture(device), ","), architecture(device)), 0;
}
int hipSetDevice(int device) { return architecture(device) ? stand_in_set_device(device), 0 : fail(NO_SUCH_DEVICE); }

BOTH(cuEventCreate, hipEventCreateWithFlags, (Event **event, unsigned flags)) { return *event = calloc(1, sizeof(Event)), 0; }
BOTH(cuEventDestroy_v2, hipEventDestroy, (Event *event)) { return unsafe(), free(event), 0; }
BOTH(cuEventRecord, hipEventRecord, (Event *event, void *stream)) {
  *event = (Event){stream, queued, is_captured(stream)};
  return printf("record on %zu\n", (size_t)stream), 0;
}
BOTH(cuEventQuery, hipEventQuery, (Event *event)) {
  unsafe(), require(!event->is_captured, "an event of a graph is queried");
  for (Work *work = queue; work < queue + event->end; work++)
    if (!work->is_done && work->stream == event->stream) return NOT_READY;
  return 0;
}
BOTH(cuEventSynchronize, hipEventSynchronize, (Event *event)) {
  unsafe(), require(!event->is_captured, "the host waits for an event of a graph");
  return printf("wait for an event on %zu\n", (size_t)event->stream), finish(event->stream, 0, event->end);
}
BOTH(cuStreamWaitEvent, hipStreamWaitEvent, (void *stream, Event *event, unsigned flags)) {
  require(is_captured(stream) == event->is_captured, "a dependency crosses the boundary of a capture");
  return printf("follow %zu on %zu\n", (size_t)event->stream, (size_t)stream), finish(event->stream, 0, event->end);
}

BOTH(cuStreamCreate, hipStreamCreateWithFlags, (size_t *stream, unsigned flags)) { return *stream = 5, 0; }
BOTH(cuStreamDestroy_v2, hipStreamDestroy, (void *stream)) { return 0; }
BOTH(cuThreadExchangeStreamCaptureMode, hipThreadExchangeStreamCaptureMode, (int *other)) {
  int before = mode;
  return mode = *other, *other = before, 0;
}
BOTH(cuStreamIsCapturing, hipStreamIsCapturing, (void *stream, int *status)) { return *status = is_captured(stream), 0; }
BOTH(cuStreamBeginCapture_v2, hipStreamBeginCapture, (void *stream, int its_mode)) {
  return puts("begin capture"), capturing = stream, capture_mode = its_mode, captured = 0;
}
BOTH(cuStreamEndCapture, hipStreamEndCapture, (void *stream, void **handle)) {
  require(!mode, "the thread is left in another capture mode");
  return puts("end capture"), capturing = NULL, *handle = graph, 0;
}
BOTH(cuGraphInstantiateWithFlags, hipGraphInstantiateWithFlags, (void **ready, void *handle, unsigned long long flags)) {
  return *ready = handle, !handle;
}
BOTH(cuGraphLaunch, hipGraphLaunch, (void *ready, void *stream)) {
  for (int at = 0; at < captured; at++) perform(&graph[at]);
  return printf("replay on %zu\n", (size_t)stream), !ready;
}
BOTH(cuGraphDestroy, hipGraphDestroy, (void *handle)) { return 0; }
BOTH(cuGraphExecDestroy, hipGraphExecDestroy, (void *ready)) { return 0; }
