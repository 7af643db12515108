/* Drivers and devices, and the FarmProgram that holds one of each.
 *
 * CUDA and HIP differ mostly in their names, and in how a device becomes current, so one table serves both. */

/* These are values of the drivers' own enums. */
enum { DRIVER_OUT_OF_MEMORY = 2, CUDA_MAJOR = 75, CUDA_MINOR = 76, CUDA_MAX_DYNAMIC_SHARED_BYTES = 8 };
enum { NON_BLOCKING_STREAM = 1, EVENT_WITHOUT_TIMING = 2, RELAXED_CAPTURE = 2, PER_THREAD_STREAM = 2 };

typedef struct {
  int (*init)(unsigned);
  int (*device_name)(char *, int, int);
  int (*load)(void **, const void *);
  int (*unload)(void *);
  int (*function)(void **, void *, const char *);
  int (*allocate)(void **, size_t);
  int (*free)(void *);
  int (*upload)(void *, const void *, size_t, void *);
  int (*download)(void *, const void *, size_t, void *);
  int (*copy)(void *, const void *, size_t, void *);
  int (*launch)(void *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void *, void **, void **);
  int (*wait)(void *);
  int (*current_device)(int *);
  int (*new_event)(void **, unsigned);
  int (*record)(void *, void *);
  int (*finish_event)(void *);
  int (*destroy_event)(void *);
  int (*capture_status)(void *, int *);
  int (*swap_capture_mode)(int *);
  int (*new_stream)(void **, unsigned);
  int (*destroy_stream)(void *);
  /* Only CUDA has these. */
  int (*cuda_error)(int, const char **);
  int (*attribute)(int *, int, int);
  int (*current_context)(void **);
  int (*first_device)(int *, int);
  int (*primary_context)(void **, int);
  int (*push)(void *);
  int (*pop)(void **);
  int (*set_function_attribute)(void *, int, int);
  /* Only HIP has these. */
  const char *(*hip_error)(int);
  int (*properties)(void *, int);
  int (*set_device)(int);
  int (*take_last_error)(void);
} Driver;

/* Each function has its name in CUDA and in HIP here, in the order of Driver's fields. */
static const char *const DRIVER_NAMES[][2] = {
    {"cuInit", "hipInit"},
    {"cuDeviceGetName", "hipDeviceGetName"},
    {"cuModuleLoadData", "hipModuleLoadData"},
    {"cuModuleUnload", "hipModuleUnload"},
    {"cuModuleGetFunction", "hipModuleGetFunction"},
    {"cuMemAlloc_v2", "hipMalloc"},
    {"cuMemFree_v2", "hipFree"},
    {"cuMemcpyHtoDAsync_v2", "hipMemcpyHtoDAsync"},
    {"cuMemcpyDtoHAsync_v2", "hipMemcpyDtoHAsync"},
    {"cuMemcpyDtoDAsync_v2", "hipMemcpyDtoDAsync"},
    {"cuLaunchKernel", "hipModuleLaunchKernel"},
    {"cuStreamSynchronize", "hipStreamSynchronize"},
    {"cuCtxGetDevice", "hipGetDevice"},
    {"cuEventCreate", "hipEventCreateWithFlags"},
    {"cuEventRecord", "hipEventRecord"},
    {"cuEventSynchronize", "hipEventSynchronize"},
    {"cuEventDestroy_v2", "hipEventDestroy"},
    {"cuStreamIsCapturing", "hipStreamIsCapturing"},
    {"cuThreadExchangeStreamCaptureMode", "hipThreadExchangeStreamCaptureMode"},
    {"cuStreamCreate", "hipStreamCreateWithFlags"},
    {"cuStreamDestroy_v2", "hipStreamDestroy"},
    {"cuGetErrorString", NULL},
    {"cuDeviceGetAttribute", NULL},
    {"cuCtxGetCurrent", NULL},
    {"cuDeviceGet", NULL},
    {"cuDevicePrimaryCtxRetain", NULL},
    {"cuCtxPushCurrent_v2", NULL},
    {"cuCtxPopCurrent_v2", NULL},
    {"cuFuncSetAttribute", NULL},
    {NULL, "hipGetErrorString"},
    {NULL, "hipGetDeviceProperties"},
    {NULL, "hipSetDevice"},
    {NULL, "hipGetLastError"},
};
static const char *const DRIVER_LIBRARIES[][5] = {
    {"libcuda.so.1"},
    {"libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so.5", "libamdhip64.so"},
};

/* An event that marks the end of a program's latest call on one stream. These form a list. */
typedef struct LastCall {
  void *stream, *event;
  pthread_t thread;
  struct LastCall *next;
} LastCall;

struct FarmProgram {
  const FarmKernel *kernel;
  const Variant *variant;
  FarmBackend backend;
  Driver driver;
  void *context; /* This is CUDA's context. */
  int device;
  char target[32];
  void *module;
  void **functions; /* These are the driver's handles for variant->functions. */
  const void **weights; /* These are the addresses on the device of kernel->weights. */
  /* This lock guards what has been compiled at a call: all of a JIT kernel, or the 64-bit variant of another. */
  pthread_mutex_t compiling;
  FarmProgram *compiled;
  /* This lock guards last_calls. */
  pthread_mutex_t recording;
  LastCall *last_calls;
};

/* Returns `result`, after taking a failure off HIP's record. From ROCm 7 on, a thread's last error stays set until it
 * is read, so the user's code would take a failure of ours for its own. to_status calls this too. */
static int clear_hip_error(const FarmProgram *program, int result) {
  if (result && program->backend == FARM_HIP) program->driver.take_last_error();
  return result;
}

/* Turns a driver's result into a status. For a failure, it also sets the last error. */
static int32_t to_status(const FarmProgram *program, int result, const char *doing) {
  if (!clear_hip_error(program, result)) return FARM_OK;
  const char *text = NULL;
  if (program->backend == FARM_HIP) text = program->driver.hip_error(result);
  else program->driver.cuda_error(result, &text);
  return fail(result == DRIVER_OUT_OF_MEMORY ? FARM_NO_MEMORY : FARM_FAILED, "%s failed: %s (%d)", doing,
              text ? text : "unknown error", result);
}

enum { PATH_BYTES = 4096 };

/* Stops dl_iterate_phdr at a HIP runtime, and copies that library's path. */
static int copy_path_of_hip(struct dl_phdr_info *loaded, size_t size, void *path) {
  const char *slash = strrchr(loaded->dlpi_name, '/');
  (void)size;
  if (strncmp(slash ? slash + 1 : loaded->dlpi_name, "libamdhip64", strlen("libamdhip64"))) return 0;
  return snprintf(path, PATH_BYTES, "%s", loaded->dlpi_name);
}

/* Opens the driver's library. A second HIP runtime would not know the user's streams and memory, so one that is loaded
 * already comes first, whatever its version. CUDA's driver has only one name. */
static void *open_library(int is_hip) {
  char path[PATH_BYTES];
  void *library = is_hip && dl_iterate_phdr(copy_path_of_hip, path) ? dlopen(path, RTLD_NOW | RTLD_NOLOAD) : NULL;
  for (const char *const *name = DRIVER_LIBRARIES[is_hip]; *name && !library; name++) library = dlopen(*name, RTLD_NOW);
  if (library || !is_hip) return library;
  const char *rocm = getenv("ROCM_PATH");
  snprintf(path, sizeof path, "%s/lib/libamdhip64.so", rocm ? rocm : "/opt/rocm");
  return dlopen(path, RTLD_NOW);
}

/* Fills in the program's driver and device, which is the thread's current one, or else the first. */
static int32_t open_driver(FarmProgram *program) {
  int is_hip = program->backend == FARM_HIP;
  void *library = open_library(is_hip);
  if (!library)
    return fail(FARM_NO_DEVICE, "no %s driver is installed (%s cannot be loaded)", is_hip ? "AMD" : "NVIDIA",
                DRIVER_LIBRARIES[is_hip][0]);
  for (size_t at = 0; at < sizeof DRIVER_NAMES / sizeof *DRIVER_NAMES; at++) {
    const char *name = DRIVER_NAMES[at][is_hip];
    void *function = name ? dlsym(library, name) : NULL;
    if (name && !function) return fail(FARM_NO_DEVICE, "the driver is too old: it has no %s", name);
    memcpy((char *)&program->driver + at * sizeof function, &function, sizeof function);
  }
  const Driver *driver = &program->driver;
  int result = driver->init(0);
  /* HIP always has a current device. CUDA has one only in a context, and otherwise gets the first device's primary. */
  if (!result && !is_hip) result = driver->current_context(&program->context);
  if (!result && (is_hip || program->context)) result = driver->current_device(&program->device);
  else if (!result && !(result = driver->first_device(&program->device, 0)))
    result = driver->primary_context(&program->context, program->device);
  return to_status(program, result, "opening the device") ? FARM_NO_DEVICE : FARM_OK;
}

/* Makes the program's device current in this thread, until leave_device is given `before`. Only HIP sets `before`, to
 * the device that was current, since CUDA keeps a stack of contexts itself. */
static int32_t enter_device(const FarmProgram *program, int *before) {
  const Driver *driver = &program->driver;
  if (program->backend == FARM_CPU) return FARM_OK;
  int result = program->backend == FARM_CUDA ? driver->push(program->context) : driver->current_device(before);
  if (!result && program->backend == FARM_HIP) result = driver->set_device(program->device);
  return to_status(program, result, "selecting the device");
}

static void leave_device(const FarmProgram *program, int before) {
  void *popped;
  if (program->backend == FARM_CUDA) program->driver.pop(&popped);
  if (program->backend == FARM_HIP) program->driver.set_device(before);
}

/* Sets this thread's capture mode and returns the earlier one. In the relaxed mode, a call that has no part in a graph
 * does not break a capture that is open. */
static int swap_capture_mode(const FarmProgram *program, int mode) {
  if (program->backend != FARM_CPU) clear_hip_error(program, program->driver.swap_capture_mode(&mode));
  return mode;
}

static int cpu_supports(const char *target) {
#ifdef __x86_64__
  int has_v3 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("bmi2");
  int has_v4 = has_v3 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
               __builtin_cpu_supports("avx512cd") && __builtin_cpu_supports("avx512dq") &&
               __builtin_cpu_supports("avx512vl");
  return !strcmp(target, "x86-64-v4") ? has_v4 : !strcmp(target, "x86-64-v3") ? has_v3 : 1;
#else
  return !strcmp(target, "aarch64");
#endif
}

/* Sets program->target to the target that is made for the program's device. */
static void name_architecture(FarmProgram *program) {
  char *target = program->target;
  size_t room = sizeof program->target;
  if (program->backend == FARM_CUDA) {
    int major = 0, minor = 0;
    program->driver.attribute(&major, CUDA_MAJOR, program->device);
    program->driver.attribute(&minor, CUDA_MINOR, program->device);
    snprintf(target, room, "sm_%d%d", major, minor);
  } else if (program->backend == FARM_HIP) {
    /* The record's layout differs between releases of ROCm. In each, the last text that starts with gfx is the
     * architecture, as in gfx90a:xnack-. */
    _Alignas(16) char record[8192] = {0};
    clear_hip_error(program, program->driver.properties(record, program->device));
    const char *name = NULL;
    for (const char *at = record; at < record + sizeof record - 3; at++) name = memcmp(at, "gfx", 3) ? name : at;
    snprintf(target, room, "%.*s", name ? (int)strspn(name, "gfx0123456789abcde") : 7, name ? name : "unknown");
  } else {
    snprintf(target, room, "host");
  }
}
