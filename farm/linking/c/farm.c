/* The runtime that farm.h declares. It opens the GPU's driver when it is first asked for one, and links nothing but the
 * C library. It is one file so that it is easy to add to a build. Its sections are:
 *
 *   1. The host interface            how a kernel's host code is called, and calls back
 *   2. What a linked kernel holds    the record behind farm_kernel_NAME
 *   3. Errors                        farm_error
 *   4. Drivers and devices           CUDA and HIP behind one table, and the FarmProgram that holds it
 *   5. Memory                        farm_buffer_new, farm_buffer_free, farm_upload, farm_download
 *   6. Loading                       farm_load, farm_unload
 *   7. Compiling at a call           JIT kernels, and 64-bit variants
 *   8. The host code's callbacks     a call's allocations, copies and launches
 *   9. Running                       farm_run
 *
 * A static function that returns an int32_t returns one of farm.h's statuses, or the host code's ABI_TOO_LARGE, which
 * run_program handles. An `int result` is the driver's own. */
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include "farm.h"

#include <dlfcn.h>
#include <errno.h>
#include <link.h>
#include <pthread.h>
#include <spawn.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

/* ==================================================================================================================
 * 1. The host interface
 *
 * A kernel's host code checks shapes and decides what to allocate and launch. It reaches the device only through the
 * callbacks in a FarmRuntime, which section 8 provides.
 * ================================================================================================================== */

/* BEGIN GENERATED interface: from kernel-farm's host interface. */
enum {
  ABI_VERSION = 1,
  ABI_MAX_RANK = 64,
  ABI_ALIGNMENT = 16,
  ABI_WORKSPACE_GRANULE = 256,
  ABI_TOO_LARGE = 4,
  ABI_HOST_TO_DEVICE = 0,
  ABI_DEVICE_TO_DEVICE = 1,
};

/* The entry takes one of these for each of the target's device_functions, in their order. */
typedef struct {
  int64_t block_size;
  int64_t elements_per_thread;
  int64_t max_blocks;
} FarmGeometry;

/* The runtime's callbacks. Those that return an int32_t return 0 for success. A runtime may end the table before
 * `read`, and say so in `size`. A program that needs `read`, `call` or `weights` then fails with a message. */
typedef struct {
  /* Set this to 1. */
  int64_t version;
  /* Set this to sizeof(FarmRuntime). */
  int64_t size;
  /* Every callback is given this first. */
  void *context;
  /* Returns device memory at a multiple of 16 bytes, or NULL if there is none. */
  void *(*allocate)(void *context, int64_t bytes);
  /* Launches that use the memory may still be running. */
  void (*free)(void *context, void *data);
  /* Direction 0 is from the host to the device, and 1 is within the device. */
  int32_t (*copy)(void *context, void *to, const void *from, int64_t bytes, int32_t direction);
  /* `arguments` is as cuLaunchKernel takes it. Give the launch the function's dynamic_shared_memory, from the
   * metadata. Launches must run in order. A CPU target makes none. */
  int32_t (*launch)(void *context, const char *function, const int64_t grid[3], const int64_t block[3],
      void **arguments);
  void (*report_error)(void *context, int32_t code, const char *message);
  /* Only a program that was built with embed_memref_prints calls this. */
  void (*print)(void *context, const char *label, const char *dtype, const void *data, int64_t count);
  /* Copies up to 8 bytes from the device to the host, once earlier launches have finished. */
  int32_t (*read)(void *context, void *to, const void *from, int64_t bytes);
  /* Makes a custom call. `config` is a JSON object, and `dtypes` has NumPy's name for each tensor, with commas
   * between. The tensors are the arguments and then the results, which are allocated already. */
  int32_t (*call)(void *context, const char *target, const char *config, const char *dtypes, const FarmTensor *tensors,
      int64_t arguments, int64_t results);
  /* Returns the storage for a result, at a multiple of 16 bytes, or NULL to fail with code 2. This callback is
   * optional. */
  void *(*result)(void *context, int64_t number, int64_t bytes);
  /* The address in device memory of each of the metadata's `weights`, in their order. Each is laid out as an
   * argument is, and is only read. A program that has no weights does not look here. */
  const void *const *weights;
} FarmRuntime;

/* Host code exports its entry under the signature's `symbol`, such as farm_main_run. */
typedef int32_t FarmEntry(const FarmRuntime *runtime, const FarmGeometry *geometries, const FarmTensor *arguments,
    FarmTensor *results);
/* END GENERATED */

/* ==================================================================================================================
 * 2. What a linked kernel holds
 * ================================================================================================================== */

/* BEGIN GENERATED record: from kernel-farm's linker. */
#define KERNEL_MAGIC "FARMKERN"

enum {
  KERNEL_FIRST_VERSION = 1,
  KERNEL_SHARED_MEMORY_VERSION = 2,
  KERNEL_LATEST_VERSION = 2,
};

/* What the signature says of one argument or result. */
typedef struct {
  const char *dtype;
  int64_t element_bytes;
  /* For a donated argument, this is the number of its result. Otherwise it is -1. */
  int64_t donated_to;
} TensorInfo;

/* The kernel's code for one target. */
typedef struct {
  const char *target;
  int64_t kind;
  /* This is NULL for a target that is compiled at its first call. */
  FarmEntry *entry;
  const FarmGeometry *geometries;
  const unsigned char *image;
  int64_t image_bytes;
  int64_t image_crc32;
  /* This is -1 if it depends on the call. */
  int64_t workspace_bytes;
  /* The names of the device functions end with a NULL. */
  const char *const *functions;
} Variant;

struct FarmKernel {
  int64_t magic;
  int64_t version;
  const char *name;
  int64_t argument_count;
  int64_t result_count;
  /* The arguments come first, and then the results. */
  const TensorInfo *tensors;
  int64_t variant_count;
  /* The best comes first. */
  const Variant *variants;
  /* This is what `farm jit` reads, or NULL if no call can need it. */
  const char *recipe;
  int64_t recipe_bytes;
  /* Each variant has the bytes for each of its functions here. A record before version 2 ends without this field,
   * and its launches ask for none. */
  const int64_t *const *dynamic_shared_memory;
};
/* END GENERATED */

/* These are the values of a Variant's `kind`, which is its backend's `variant_kind` in the compiler. */
enum { KIND_CUBIN, KIND_HSACO, KIND_PTX, KIND_CPU };

/* ==================================================================================================================
 * 3. Errors
 * ================================================================================================================== */

static __thread char last_error[4096];

const char *farm_error(void) { return last_error; }

/* Appends to a string, and drops whatever does not fit in its room. */
__attribute__((format(printf, 3, 4))) static void append(char *text, size_t room, const char *format, ...) {
  va_list values;
  va_start(values, format);
  vsnprintf(text + strlen(text), room - strlen(text), format, values);
  va_end(values);
}

/* Sets this thread's last error, and returns `status`. The values may include the last error itself. */
__attribute__((format(printf, 2, 3))) static int32_t fail(int32_t status, const char *format, ...) {
  char message[sizeof last_error];
  va_list values;
  va_start(values, format);
  vsnprintf(message, sizeof message, format, values);
  va_end(values);
  strcpy(last_error, message);
  return status;
}

/* ==================================================================================================================
 * 4. Drivers and devices
 *
 * CUDA and HIP differ mostly in their names, and in how a device becomes current, so one table serves both.
 * ================================================================================================================== */

/* These are values of the drivers' own enums. */
enum { DRIVER_OUT_OF_MEMORY = 2, CUDA_MAJOR = 75, CUDA_MINOR = 76, CUDA_MAX_DYNAMIC_SHARED_BYTES = 8 };
enum { EVENT_WITHOUT_TIMING = 2, RELAXED_CAPTURE = 2, PER_THREAD_STREAM = 2 };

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

/* ==================================================================================================================
 * 5. Memory
 *
 * The public functions make the program's device current. `allocate`, `release`, `transfer` and `wait_for` need it so.
 * ================================================================================================================== */

static int32_t allocate(const FarmProgram *program, size_t bytes, void **data) {
  *data = NULL;
  if (!bytes) return FARM_OK;
  if (program->backend != FARM_CPU) return to_status(program, program->driver.allocate(data, bytes), "allocating");
  return posix_memalign(data, 64, bytes) ? fail(FARM_NO_MEMORY, "the host is out of memory") : FARM_OK;
}

static void release(const FarmProgram *program, void *data) {
  if (program->backend == FARM_CPU) free(data);
  else if (data) clear_hip_error(program, program->driver.free(data));
}

/* Queues a copy with one of the driver's three functions for that. On a CPU, it copies at once. */
static int32_t transfer(const FarmProgram *program, int (*copy)(void *, const void *, size_t, void *), void *to,
                        const void *from, size_t bytes, void *stream) {
  if (bytes && program->backend == FARM_CPU) memmove(to, from, bytes);
  else if (bytes) return to_status(program, copy(to, from, bytes, stream), "copying");
  return FARM_OK;
}

static int32_t wait_for(const FarmProgram *program, void *stream) {
  if (program->backend == FARM_CPU) return FARM_OK;
  return to_status(program, program->driver.wait(stream), "waiting for the stream");
}

static int32_t transfer_now(FarmProgram *program, int (*copy)(void *, const void *, size_t, void *), void *to,
                            const void *from, size_t bytes, void *stream) {
  int before = 0;
  int32_t status = enter_device(program, &before);
  if (status) return status;
  if (!(status = transfer(program, copy, to, from, bytes, stream))) status = wait_for(program, stream);
  leave_device(program, before);
  return status;
}

int32_t farm_upload(FarmProgram *program, void *to, const void *from, size_t bytes, void *stream) {
  return transfer_now(program, program->driver.upload, to, from, bytes, stream);
}

int32_t farm_download(FarmProgram *program, void *to, const void *from, size_t bytes, void *stream) {
  return transfer_now(program, program->driver.download, to, from, bytes, stream);
}

int32_t farm_buffer_new(FarmProgram *program, size_t bytes, void **data) {
  int before = 0;
  int32_t status = enter_device(program, &before);
  if (status) return status;
  status = allocate(program, bytes, data);
  leave_device(program, before);
  return status;
}

void farm_buffer_free(FarmProgram *program, void *data) {
  int before = 0;
  if (enter_device(program, &before)) return;
  int mode = swap_capture_mode(program, RELAXED_CAPTURE);
  release(program, data);
  swap_capture_mode(program, mode);
  leave_device(program, before);
}

/* ==================================================================================================================
 * 6. Loading
 * ================================================================================================================== */

static uint32_t crc32_of(const unsigned char *bytes, int64_t count) {
  uint32_t table[256], crc = ~0u;
  for (uint32_t byte = 0; byte < 256; byte++) {
    table[byte] = byte;
    for (int bit = 0; bit < 8; bit++) table[byte] = table[byte] >> 1 ^ (table[byte] & 1) * 0xEDB88320u;
  }
  while (count--) crc = crc >> 8 ^ table[(crc ^ *bytes++) & 255];
  return ~crc;
}

static FarmBackend backend_of(const Variant *variant) {
  return variant->kind == KIND_CPU ? FARM_CPU : variant->kind == KIND_HSACO ? FARM_HIP : FARM_CUDA;
}

static void unload_image(FarmProgram *program) {
  if (program->module) clear_hip_error(program, program->driver.unload(program->module));
  free(program->functions);
  program->module = program->functions = NULL;
}

/* Returns the bytes of dynamic shared memory that a launch of the variant's function `number` asks for. */
static unsigned dynamic_shared_bytes(const FarmKernel *kernel, const Variant *variant, size_t number) {
  if (kernel->version < KERNEL_SHARED_MEMORY_VERSION) return 0;
  return (unsigned)kernel->dynamic_shared_memory[variant - kernel->variants][number];
}

/* Loads a variant's image and finds its functions, or returns FARM_NO_DEVICE if it does not run on this device.
 *
 * CUDA's driver judges whether an image fits. An hsaco runs on one architecture and is offered to no other, since a
 * failed load would overwrite an error that the user's code has yet to read. Drivers trust an image's headers, so its
 * checksum is tested first. */
static int32_t load_image(FarmProgram *program, const Variant *variant) {
  size_t count = 0;
  while (variant->functions[count]) count++;
  /* A kernel that launches nothing has no image, and its `module` stays NULL. */
  if (!count) return FARM_OK;
  if (variant->kind == KIND_HSACO && strcmp(variant->target, program->target))
    return fail(FARM_NO_DEVICE, "it is for another architecture");
  if (crc32_of(variant->image, variant->image_bytes) != variant->image_crc32)
    return fail(FARM_BAD_KERNEL, "the %s code of %s is damaged", variant->target, program->kernel->name);
  if (!(program->functions = calloc(count, sizeof(void *)))) return fail(FARM_NO_MEMORY, "the host is out of memory");
  void *module = NULL;
  int result = program->driver.load(&module, variant->image);
  if (!result) program->module = module;
  for (size_t at = 0; at < count && !result; at++) {
    result = program->driver.function(&program->functions[at], module, variant->functions[at]);
    /* On CUDA, a block has only 48 KiB of static and dynamic shared memory together, unless its function opts in. */
    int shared = (int)dynamic_shared_bytes(program->kernel, variant, at);
    if (!result && shared && program->backend == FARM_CUDA)
      result = program->driver.set_function_attribute(program->functions[at], CUDA_MAX_DYNAMIC_SHARED_BYTES, shared);
  }
  if (result) unload_image(program);
  int32_t status = to_status(program, result, "loading");
  return status == FARM_FAILED ? FARM_NO_DEVICE : status;
}

/* Loads the first variant that runs on the program's backend, or else picks one that is compiled at its first call.
 * The latter holds only IR, so it serves any backend, whichever it was built for. It adds to `reasons` why each other
 * was passed over. */
static int32_t pick_variant(FarmProgram *program, char *reasons, size_t room) {
  const FarmKernel *kernel = program->kernel;
  const Variant *jit = NULL, *end = kernel->variants + kernel->variant_count;
  int has_code = 0, before = 0;
  for (const Variant *variant = kernel->variants; variant < end; variant++) {
    has_code |= backend_of(variant) == program->backend;
    if (!variant->entry && !jit) jit = variant;
  }
  if (!has_code && !jit) return FARM_NO_DEVICE;
  int32_t status = program->backend == FARM_CPU ? FARM_OK : open_driver(program);
  if (status || (status = enter_device(program, &before))) return append(reasons, room, "\n  %s", last_error), status;

  name_architecture(program);
  int mode = swap_capture_mode(program, RELAXED_CAPTURE);
  status = FARM_NO_DEVICE;
  for (const Variant *variant = kernel->variants; variant < end && status == FARM_NO_DEVICE; variant++) {
    if (!variant->entry || backend_of(variant) != program->backend) continue;
    if (program->backend != FARM_CPU) status = load_image(program, variant);
    else status = cpu_supports(variant->target) ? FARM_OK : fail(FARM_NO_DEVICE, "this CPU lacks its instructions");
    if (status) append(reasons, room, "\n  %s: %s", variant->target, last_error);
    else snprintf(program->target, sizeof program->target, "%s", (program->variant = variant)->target);
  }
  if (status == FARM_NO_DEVICE && jit) program->variant = jit, status = FARM_OK;
  if (status == FARM_NO_DEVICE && program->backend != FARM_CPU) {
    char name[256] = "";
    clear_hip_error(program, program->driver.device_name(name, sizeof name - 1, program->device));
    append(reasons, room, "\n  the device is %s, %s", name, program->target);
  }
  swap_capture_mode(program, mode);
  leave_device(program, before);
  return status;
}

int32_t farm_load(const FarmKernel *kernel, FarmBackend backend, FarmProgram **loaded) {
  *loaded = NULL;
  if (!kernel || memcmp(&kernel->magic, KERNEL_MAGIC, sizeof kernel->magic))
    return fail(FARM_BAD_KERNEL, "this is not a kernel that kernel-farm linked");
  if (kernel->version < KERNEL_FIRST_VERSION || kernel->version > KERNEL_LATEST_VERSION)
    return fail(FARM_BAD_KERNEL,
                "the kernel has format %lld, and this farm.c reads up to %d: use the one that came with it",
                (long long)kernel->version, KERNEL_LATEST_VERSION);
  FarmProgram *program = malloc(sizeof *program);
  if (!program) return fail(FARM_NO_MEMORY, "the host is out of memory");

  static const FarmBackend order[] = {FARM_CUDA, FARM_HIP, FARM_CPU};
  char reasons[2048] = "", held[1024] = "";
  int32_t status = FARM_NO_DEVICE;
  for (size_t at = 0; at < sizeof order / sizeof *order && status == FARM_NO_DEVICE; at++) {
    *program = (FarmProgram){.kernel = kernel, .backend = order[at], .compiling = PTHREAD_MUTEX_INITIALIZER,
                             .recording = PTHREAD_MUTEX_INITIALIZER};
    if (backend == FARM_ANY || backend == order[at]) status = pick_variant(program, reasons, sizeof reasons);
  }
  if (!status) return *loaded = program, FARM_OK;
  free(program);
  for (int64_t at = 0; at < kernel->variant_count; at++)
    append(held, sizeof held, "%s%s", at ? ", " : "", kernel->variants[at].target);
  if (status != FARM_NO_DEVICE) return status;
  return fail(status, "none of the targets of %s runs here. It holds %s%s", kernel->name, held, reasons);
}

/* Notes where a call's work ends, so that unloading can wait for just that. Waiting for the whole device would break
 * any graph capture that is open. Returns the driver's result. */
static int record_end_of_call(FarmProgram *program, void *stream) {
  const Driver *driver = &program->driver;
  int is_captured = 0, result = program->module ? driver->capture_status(stream, &is_captured) : 0;
  if (result || is_captured || !program->module) return clear_hip_error(program, result);
  pthread_mutex_lock(&program->recording);
  LastCall *last = program->last_calls;
  /* The per-thread stream has one handle, but is a different stream in each thread. */
  int is_per_thread = (uintptr_t)stream == PER_THREAD_STREAM;
  while (last && (last->stream != stream || (is_per_thread && !pthread_equal(last->thread, pthread_self()))))
    last = last->next;
  if (!last && (last = malloc(sizeof *last))) {
    *last = (LastCall){stream, NULL, pthread_self(), program->last_calls};
    program->last_calls = last;
  }
  if (last && !last->event) result = driver->new_event(&last->event, EVENT_WITHOUT_TIMING);
  if (last && !result) result = driver->record(last->event, stream);
  pthread_mutex_unlock(&program->recording);
  /* If no event could be recorded, waiting now leaves nothing for farm_unload to wait for. */
  return last && !clear_hip_error(program, result) ? 0 : clear_hip_error(program, driver->wait(stream));
}

void farm_unload(FarmProgram *program) {
  int before = 0;
  if (!program) return;
  /* The library that `compiled` came from stays open, since it may have started threads. */
  farm_unload(program->compiled);
  if (!enter_device(program, &before)) {
    int mode = swap_capture_mode(program, RELAXED_CAPTURE);
    for (const LastCall *last = program->last_calls; last; last = last->next) {
      if (!last->event) continue;
      clear_hip_error(program, program->driver.finish_event(last->event));
      clear_hip_error(program, program->driver.destroy_event(last->event));
    }
    unload_image(program);
    swap_capture_mode(program, mode);
    leave_device(program, before);
  }
  for (LastCall *last; (last = program->last_calls); free(last)) program->last_calls = last->next;
  free(program);
}

FarmBackend farm_backend(const FarmProgram *program) { return program->backend; }

const char *farm_target(const FarmProgram *program) { return program->target; }

int64_t farm_workspace_bytes(FarmProgram *program) {
  pthread_mutex_lock(&program->compiling);
  /* A JIT kernel has no entry, and answers with its compiled code once it has some. */
  const FarmProgram *actual = program->variant->entry || !program->compiled ? program : program->compiled;
  pthread_mutex_unlock(&program->compiling);
  return actual->variant->workspace_bytes;
}

/* ==================================================================================================================
 * 7. Compiling at a call
 *
 * `farm jit` reads a kernel's recipe, and prints a shared library. It goes through the cache, or through FARM_SERVER.
 * ================================================================================================================== */

/* Runs `farm jit`, with these files as its standard input, output and error. */
static int32_t run_compiler(const FarmProgram *program, const int files[3]) {
  const FarmKernel *kernel = program->kernel;
  if (files[0] < 0 || files[1] < 0 || files[2] < 0 ||
      pwrite(files[0], kernel->recipe, (size_t)kernel->recipe_bytes, 0) != kernel->recipe_bytes)
    return fail(FARM_NOT_COMPILED, "cannot make a file in memory: %s", strerror(errno));
  char *command = getenv("FARM_COMMAND");
  /* A kernel that has an entry is compiled only because a call's tensors were too large for 32-bit indices. */
  char *words[] = {command && *command ? command : "farm", "jit", (char *)program->target,
                   program->variant->entry ? "--index-64bit" : NULL, NULL};
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  for (int number = 0; number < 3; number++) posix_spawn_file_actions_adddup2(&actions, files[number], number);
  pid_t child;
  int error = posix_spawnp(&child, words[0], &actions, NULL, words, environ);
  posix_spawn_file_actions_destroy(&actions);
  if (error)
    return fail(FARM_NOT_COMPILED, "%s must be compiled, and `%s` cannot be started: %s. Install kernel-farm, or name "
                "its command in FARM_COMMAND", kernel->name, words[0], strerror(error));
  int ending = 0;
  while (waitpid(child, &ending, 0) < 0 && errno == EINTR) continue;
  /* A program that ignores SIGCHLD gets no exit status, so success also takes some output. */
  if (!ending && lseek(files[1], 0, SEEK_END) > 0) return FARM_OK;
  char said[3072] = "";
  ssize_t length = pread(files[2], said, sizeof said - 1, 0);
  while (length > 0 && said[length - 1] == '\n') said[--length] = 0;
  return fail(FARM_NOT_COMPILED, "compiling %s for %s failed: %s", kernel->name, program->target, said);
}

/* Sets program->compiled, from a library that `farm jit` writes into a file in memory. */
static int32_t compile(FarmProgram *program) {
  int files[3];
  for (int number = 0; number < 3; number++) files[number] = memfd_create("kernel-farm", MFD_CLOEXEC);
  int32_t status = run_compiler(program, files);
  char path[64];
  snprintf(path, sizeof path, "/proc/self/fd/%d", files[1]);
  void *library = status ? NULL : dlopen(path, RTLD_NOW);
  if (!status && !library) status = fail(FARM_NOT_COMPILED, "cannot load what was compiled: %s", dlerror());
  /* The loader knows a library by its path, so its descriptor stays open, and the number is never used for another. */
  for (int number = 0; number < 3; number++)
    if (files[number] >= 0 && !(library && number == 1)) close(files[number]);
  return status ? status : farm_load(dlsym(library, "farm_kernel_jit"), program->backend, &program->compiled);
}

/* ==================================================================================================================
 * 8. The host code's callbacks
 *
 * Each on_NAME is the callback NAME of a FarmRuntime, and its context is a Run.
 * ================================================================================================================== */

/* Memory that a call has taken. An idle block is a temporary that the host code has freed. */
typedef struct {
  char *data;
  size_t bytes;
  enum { IDLE, TEMPORARY, RESULT } use; /* release_blocks relies on this order. */
} Block;

/* The state of one call. */
typedef struct {
  FarmProgram *program;
  FarmCall call;
  /* This is the first failure. A callback records its own, since it knows the cause better than the host code does. */
  int32_t status;
  size_t workspace_used, block_count, block_capacity;
  Block *blocks, first_blocks[32]; /* `blocks` moves to the heap only once first_blocks is full. */
} Run;

/* Records a status unless the run has failed before, and returns the run's status. */
static int32_t note_failure(Run *run, int32_t status) { return run->status = run->status ? run->status : status; }

/* The subtraction wraps around for a block below the workspace, so one comparison tests both ends. */
static int is_in_workspace(const Run *run, const Block *block) {
  return (uintptr_t)block->data - (uintptr_t)run->call.workspace.data < run->call.workspace.bytes;
}

/* Frees each block outside the workspace whose use is at most `last_use`. If there is any, it first waits for the
 * stream, since a launch may still be using it. */
static int32_t release_blocks(Run *run, unsigned last_use) {
  size_t kept = 0;
  int32_t status = FARM_OK;
  int has_waited = run->program->backend == FARM_CPU;
  for (size_t at = 0; at < run->block_count; at++) {
    Block block = run->blocks[at];
    if (block.use > last_use || is_in_workspace(run, &block)) {
      run->blocks[kept++] = block;
      continue;
    }
    int result = has_waited ? 0 : clear_hip_error(run->program, run->program->driver.wait(run->call.stream));
    /* After a fault every call fails, and the first error is the one to keep. */
    if (result && !run->status) status = to_status(run->program, result, "waiting for the stream");
    has_waited = 1;
    release(run->program, block.data);
  }
  run->block_count = kept;
  return status;
}

/* Takes a temporary from the workspace if the call has one, and fails if that is full. Any other block comes from the
 * device. If that is full, it frees idle blocks and tries again. */
static void *new_block(Run *run, size_t bytes, unsigned use) {
  if (run->block_count == run->block_capacity) {
    Block *more = malloc(2 * run->block_capacity * sizeof *more);
    if (!more) return note_failure(run, fail(FARM_NO_MEMORY, "the host is out of memory")), NULL;
    memcpy(more, run->blocks, run->block_capacity * sizeof *more);
    if (run->blocks != run->first_blocks) free(run->blocks);
    run->blocks = more, run->block_capacity *= 2;
  }
  const FarmBuffer *workspace = &run->call.workspace;
  void *data = NULL;
  if (use == TEMPORARY && workspace->data) {
    if (bytes > workspace->bytes - run->workspace_used)
      return note_failure(run, fail(FARM_NO_MEMORY, "the workspace of %zu bytes is too small", workspace->bytes)), NULL;
    data = (char *)workspace->data + run->workspace_used;
    run->workspace_used += bytes;
  } else if (allocate(run->program, bytes, &data)) {
    if (note_failure(run, release_blocks(run, IDLE)) || note_failure(run, allocate(run->program, bytes, &data)))
      return NULL;
  }
  run->blocks[run->block_count++] = (Block){data, bytes, use};
  return data;
}

/* Launches run in order, so a block that was freed can be given out again at once. */
static void *on_allocate(void *context, int64_t wanted) {
  Run *run = context;
  size_t bytes = ((size_t)wanted + ABI_WORKSPACE_GRANULE - 1) / ABI_WORKSPACE_GRANULE * ABI_WORKSPACE_GRANULE;
  for (Block *block = run->blocks; block < run->blocks + run->block_count; block++)
    if (block->use == IDLE && block->bytes == bytes) return block->use = TEMPORARY, block->data;
  /* A GPU keeps its idle blocks of other sizes, since freeing them would wait for the stream. */
  if (run->program->backend == FARM_CPU) release_blocks(run, IDLE);
  return new_block(run, bytes, TEMPORARY);
}

static void on_free(void *context, void *data) {
  Run *run = context;
  for (Block *block = run->blocks; block < run->blocks + run->block_count; block++)
    if (block->data == data) block->use = IDLE;
}

static void *on_result(void *context, int64_t number, int64_t bytes) {
  Run *run = context;
  const FarmBuffer *out = run->call.out ? &run->call.out[number] : NULL;
  if (!out || !out->data) return new_block(run, (size_t)bytes, RESULT);
  if (out->bytes >= (size_t)bytes) return out->data;
  note_failure(run, fail(FARM_BAD_ARGUMENT, "result %lld has %lld bytes, and its `out` has room for %zu",
                         (long long)number, (long long)bytes, out->bytes));
  return NULL;
}

static int32_t on_copy(void *context, void *to, const void *from, int64_t bytes, int32_t direction) {
  Run *run = context;
  const Driver *driver = &run->program->driver;
  return note_failure(run, transfer(run->program, direction == ABI_HOST_TO_DEVICE ? driver->upload : driver->copy, to,
                                    from, (size_t)bytes, run->call.stream));
}

static int32_t on_read(void *context, void *to, const void *from, int64_t bytes) {
  Run *run = context;
  note_failure(run, transfer(run->program, run->program->driver.download, to, from, (size_t)bytes, run->call.stream));
  return run->status ? run->status : note_failure(run, wait_for(run->program, run->call.stream));
}

static int32_t on_launch(void *context, const char *name, const int64_t *grid, const int64_t *block, void **arguments) {
  Run *run = context;
  const FarmProgram *program = run->program;
  size_t at = 0;
  while (program->variant->functions[at] && strcmp(program->variant->functions[at], name)) at++;
  if (!program->variant->functions[at])
    return note_failure(run, fail(FARM_BAD_KERNEL, "the kernel has no function %s", name));
  unsigned shared = dynamic_shared_bytes(program->kernel, program->variant, at);
  int result = program->driver.launch(program->functions[at], (unsigned)grid[0], (unsigned)grid[1], (unsigned)grid[2],
                                      (unsigned)block[0], (unsigned)block[1], (unsigned)block[2], shared,
                                      run->call.stream, arguments, NULL);
  return note_failure(run, to_status(program, result, "launching"));
}

/* A callback's own message is kept, except that a failed allocation also gets the host code's, which has its size. */
static void on_report_error(void *context, int32_t code, const char *message) {
  Run *run = context;
  if (!run->status) run->status = fail(code, "%s", message);
  else if (run->status == FARM_NO_MEMORY) fail(0, "%s: %s", message, last_error);
}

static void on_print(void *context, const char *label, const char *dtype, const void *data, int64_t count) {
  (void)context;
  fprintf(stderr, "%s: %lld of %s at %p\n", label, (long long)count, dtype, data);
}

static int32_t on_call(void *context, const char *target, const char *config, const char *dtypes,
                       const FarmTensor *tensors, int64_t arguments, int64_t results) {
  Run *run = context;
  const FarmCall *call = &run->call;
  if (!call->custom_call)
    return note_failure(run, fail(FARM_FAILED, "the custom call %s needs FarmCall.custom_call", target));
  int32_t status = call->custom_call(call->custom_context, target, config, dtypes, tensors, arguments, results);
  if (!status) return FARM_OK;
  return note_failure(run, fail(FARM_FAILED, "the custom call %s failed with status %d", target, status));
}

/* ==================================================================================================================
 * 9. Running
 * ================================================================================================================== */

static int overlap(const void *one, size_t one_bytes, const void *other, size_t other_bytes) {
  uintptr_t first = (uintptr_t)one, second = (uintptr_t)other;
  return one && other && one_bytes && other_bytes && first < second + other_bytes && second < first + one_bytes;
}

static size_t bytes_of(const FarmTensor *tensor, const TensorInfo *info) {
  size_t bytes = (size_t)info->element_bytes;
  for (int64_t at = 0; at < tensor->rank && at < ABI_MAX_RANK; at++) bytes *= (size_t)tensor->sizes[at];
  return bytes;
}

/* Checks that the workspace and each `out` are aligned, and overlap nothing else. Kernels rely on that, except that a
 * donated argument may be its own result. The loop's number -1 stands for the workspace. */
static int32_t check_storage(const FarmKernel *kernel, const FarmTensor *arguments, const FarmCall *call) {
  int64_t count = call->out ? kernel->result_count : 0;
  for (int64_t number = -1; number < count; number++) {
    const FarmBuffer *own = number < 0 ? &call->workspace : &call->out[number];
    if (!own->data) continue;
    char name[32] = "the workspace";
    if (number >= 0) snprintf(name, sizeof name, "out[%lld]", (long long)number);
    if ((uintptr_t)own->data % ABI_ALIGNMENT)
      return fail(FARM_BAD_ARGUMENT, "%s does not start at a multiple of %d bytes", name, ABI_ALIGNMENT);
    for (int64_t at = 0; at < kernel->argument_count; at++) {
      int is_donated = number >= 0 && kernel->tensors[at].donated_to == number && arguments[at].data == own->data;
      size_t bytes = bytes_of(&arguments[at], &kernel->tensors[at]);
      if (!is_donated && overlap(own->data, own->bytes, arguments[at].data, bytes))
        return fail(FARM_BAD_ARGUMENT, "%s overlaps argument %lld, which is not donated to it", name, (long long)at);
    }
    for (int64_t at = number + 1; at < count; at++)
      if (overlap(own->data, own->bytes, call->out[at].data, call->out[at].bytes))
        return fail(FARM_BAD_ARGUMENT, "%s overlaps out[%lld]", name, (long long)at);
  }
  return FARM_OK;
}

/* Runs the variant's host code, and frees its temporaries. After a failure it frees the results too. */
static int32_t run_entry(FarmProgram *program, const FarmTensor *arguments, FarmTensor *results, const FarmCall *call) {
  Run run = {.program = program, .call = *call};
  run.blocks = run.first_blocks, run.block_capacity = sizeof run.first_blocks / sizeof *run.first_blocks;
  const FarmRuntime runtime = {
      .version = ABI_VERSION, .size = sizeof runtime, .context = &run,
      .allocate = on_allocate, .free = on_free, .copy = on_copy, .launch = on_launch, .report_error = on_report_error,
      .print = on_print, .read = on_read, .call = on_call, .result = on_result,
  };
  note_failure(&run, program->variant->entry(&runtime, program->variant->geometries, arguments, results));
  if (!run.status) note_failure(&run, release_blocks(&run, TEMPORARY));
  int result = record_end_of_call(program, call->stream);
  if (result && !run.status) run.status = to_status(program, result, "marking the end of the call");
  if (run.status) release_blocks(&run, RESULT);
  if (run.blocks != run.first_blocks) free(run.blocks);
  return run.status;
}

/* Runs the program's own code if it has any and the tensors are not too large for it, and otherwise compiled code. */
static int32_t run_program(FarmProgram *program, const FarmTensor *arguments, FarmTensor *results,
                           const FarmCall *call) {
  int32_t status = FARM_OK;
  if (program->variant->entry && (status = run_entry(program, arguments, results, call)) != ABI_TOO_LARGE)
    return status;
  pthread_mutex_lock(&program->compiling);
  status = program->compiled ? FARM_OK : compile(program);
  pthread_mutex_unlock(&program->compiling);
  return status ? status : run_program(program->compiled, arguments, results, call);
}

int32_t farm_run(FarmProgram *program, const FarmTensor *arguments, FarmTensor *results, const FarmCall *given) {
  FarmCall call = FARM_CALL_INIT;
  if (given && given->size < sizeof call) return fail(FARM_BAD_ARGUMENT, "start a FarmCall from FARM_CALL_INIT");
  if (given) call = *given;
  int before = 0;
  int32_t status = check_storage(program->kernel, arguments, &call);
  if (status || (status = enter_device(program, &before))) return status;
  status = run_program(program, arguments, results, &call);
  leave_device(program, before);
  return status;
}
