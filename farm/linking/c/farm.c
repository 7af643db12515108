/* The runtime that farm.h declares. It opens the GPU's driver when it is first asked for one. */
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

/* ---- What a linked kernel holds, version 1, and what its host code calls. */

#define KERNEL_MAGIC "FARMKERN"
enum { KERNEL_VERSION = 1, TOO_LARGE_FOR_32_BITS = 4, HOST_TO_DEVICE = 0, ALIGNMENT = 16, GRANULE = 256 };
enum { CUBIN, HSACO, PTX, CPU_CODE };

typedef struct Run Run;

typedef struct {
  int64_t version, size;
  Run *context;
  void *(*allocate)(Run *, int64_t);
  void (*free)(Run *, void *);
  int32_t (*copy)(Run *, void *, const void *, int64_t, int32_t);
  int32_t (*launch)(Run *, const char *, const int64_t *, const int64_t *, void **);
  void (*report_error)(Run *, int32_t, const char *);
  void (*print)(Run *, const char *, const char *, const void *, int64_t);
  int32_t (*read)(Run *, void *, const void *, int64_t);
  int32_t (*call)(Run *, const char *, const char *, const char *, const FarmTensor *, int64_t, int64_t);
  void *(*result)(Run *, int64_t, int64_t);
} Callbacks;

typedef struct {
  const char *dtype;
  int64_t element_bytes, donated_to;
} Slot;

typedef struct {
  const char *target;
  int64_t kind;
  /* NULL for a target that is compiled at its first call. */
  int32_t (*entry)(const Callbacks *, const void *, const FarmTensor *, FarmTensor *);
  const void *geometries;
  const unsigned char *image;
  int64_t image_bytes, image_crc32, workspace_bytes;
  const char *const *functions;
} Variant;

struct FarmKernel {
  char magic[8];
  int64_t version;
  const char *name;
  int64_t argument_count, result_count;
  const Slot *slots;
  int64_t variant_count;
  const Variant *variants; /* the best first */
  const char *recipe;      /* what `farm jit` reads */
  int64_t recipe_bytes;
};

/* ---- Errors. */

static __thread char last_error[4096];

const char *farm_error(void) { return last_error; }

__attribute__((format(printf, 3, 4))) static void append(char *text, size_t room, const char *format, ...) {
  va_list values;
  va_start(values, format);
  vsnprintf(text + strlen(text), room - strlen(text), format, values);
  va_end(values);
}

/* The values may include the last error. */
__attribute__((format(printf, 2, 3))) static int32_t fail(int32_t status, const char *format, ...) {
  char message[sizeof last_error];
  va_list values;
  va_start(values, format);
  vsnprintf(message, sizeof message, format, values);
  va_end(values);
  strcpy(last_error, message);
  return status;
}

/* ---- Drivers. CUDA and HIP differ in names, and in how a device becomes current. */

enum { DRIVER_OUT_OF_MEMORY = 2, CUDA_MAJOR = 75, CUDA_MINOR = 76 };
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
  /* CUDA's alone. */
  int (*cuda_error)(int, const char **);
  int (*attribute)(int *, int, int);
  int (*current_context)(void **);
  int (*first_device)(int *, int);
  int (*primary_context)(void **, int);
  int (*push)(void *);
  int (*pop)(void **);
  /* HIP's alone. */
  const char *(*hip_error)(int);
  int (*properties)(void *, int);
  int (*set_device)(int);
  int (*take_last_error)(void);
} Driver;

/* In the order of Driver's fields. */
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
    {NULL, "hipGetErrorString"},
    {NULL, "hipGetDeviceProperties"},
    {NULL, "hipSetDevice"},
    {NULL, "hipGetLastError"},
};
static const char *const DRIVER_LIBRARIES[][5] = {
    {"libcuda.so.1"},
    {"libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so.5", "libamdhip64.so"},
};

/* The end of a program's latest call on one stream. */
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
  void *context;
  int device;
  char target[32];
  void *module;
  void **functions;
  /* What has been compiled at a call: all of a JIT kernel, or the 64-bit variant of another. */
  pthread_mutex_t compiling;
  FarmProgram *compiled;
  pthread_mutex_t recording;
  LastCall *last_calls;
};

/* From ROCm 7 on, a thread's last error stays set until it is read, so the program would take a failure of ours for its
 * own. Every result that can be a failure goes through here. */
static int cleared(const FarmProgram *program, int result) {
  if (result && program->backend == FARM_HIP) program->driver.take_last_error();
  return result;
}

static int32_t check(const FarmProgram *program, int result, const char *doing) {
  if (!cleared(program, result)) return FARM_OK;
  const char *text = NULL;
  if (program->backend == FARM_HIP) text = program->driver.hip_error(result);
  else program->driver.cuda_error(result, &text);
  return fail(result == DRIVER_OUT_OF_MEMORY ? FARM_NO_MEMORY : FARM_FAILED, "%s failed: %s (%d)", doing,
              text ? text : "unknown error", result);
}

enum { PATH_BYTES = 4096 };

static int copy_path_of_hip(struct dl_phdr_info *loaded, size_t size, void *path) {
  const char *slash = strrchr(loaded->dlpi_name, '/');
  (void)size;
  if (strncmp(slash ? slash + 1 : loaded->dlpi_name, "libamdhip64", strlen("libamdhip64"))) return 0;
  return snprintf(path, PATH_BYTES, "%s", loaded->dlpi_name);
}

/* A second HIP runtime would not know the program's streams and memory, so one that is loaded comes first, whatever its
 * version. CUDA's driver has only one name. */
static void *open_library(int is_hip) {
  char path[PATH_BYTES];
  void *library = is_hip && dl_iterate_phdr(copy_path_of_hip, path) ? dlopen(path, RTLD_NOW | RTLD_NOLOAD) : NULL;
  for (const char *const *name = DRIVER_LIBRARIES[is_hip]; *name && !library; name++) library = dlopen(*name, RTLD_NOW);
  if (library || !is_hip) return library;
  const char *rocm = getenv("ROCM_PATH");
  snprintf(path, sizeof path, "%s/lib/libamdhip64.so", rocm ? rocm : "/opt/rocm");
  return dlopen(path, RTLD_NOW);
}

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
  if (!result && !is_hip) result = driver->current_context(&program->context);
  if (!result && (is_hip || program->context)) result = driver->current_device(&program->device);
  else if (!result && !(result = driver->first_device(&program->device, 0)))
    result = driver->primary_context(&program->context, program->device);
  return check(program, result, "opening the device") ? FARM_NO_DEVICE : FARM_OK;
}

/* Makes the program's device this thread's, until `leave`. */
static int32_t enter(const FarmProgram *program, int *before) {
  const Driver *driver = &program->driver;
  if (program->backend == FARM_CPU) return FARM_OK;
  int result = program->backend == FARM_CUDA ? driver->push(program->context) : driver->current_device(before);
  if (!result && program->backend == FARM_HIP) result = driver->set_device(program->device);
  return check(program, result, "selecting the device");
}

static void leave(const FarmProgram *program, int before) {
  void *popped;
  if (program->backend == FARM_CUDA) program->driver.pop(&popped);
  if (program->backend == FARM_HIP) program->driver.set_device(before);
}

/* Sets this thread's capture mode and gives the earlier one. In the relaxed mode, a call that has no part in a graph
 * does not break a capture that is open. */
static int swap_capture_mode(const FarmProgram *program, int mode) {
  if (program->backend != FARM_CPU) cleared(program, program->driver.swap_capture_mode(&mode));
  return mode;
}

static int cpu_runs(const char *target) {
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

/* The target that is made for the program's device. */
static void name_architecture(FarmProgram *program) {
  char *target = program->target;
  size_t room = sizeof program->target;
  if (program->backend == FARM_CUDA) {
    int major = 0, minor = 0;
    program->driver.attribute(&major, CUDA_MAJOR, program->device);
    program->driver.attribute(&minor, CUDA_MINOR, program->device);
    snprintf(target, room, "sm_%d%d", major, minor);
  } else if (program->backend == FARM_HIP) {
    /* The record's layout differs between releases of ROCm, and each has a name such as gfx90a:xnack- in it, after
     * the device's own name. */
    _Alignas(16) char record[8192] = {0};
    cleared(program, program->driver.properties(record, program->device));
    const char *name = NULL;
    for (const char *at = record; at < record + sizeof record - 3; at++) name = memcmp(at, "gfx", 3) ? name : at;
    snprintf(target, room, "%.*s", name ? (int)strspn(name, "gfx0123456789abcde") : 7, name ? name : "unknown");
  } else {
    snprintf(target, room, "host");
  }
}

/* ---- Memory, with the device current. */

static int32_t allocate(const FarmProgram *program, size_t bytes, void **data) {
  *data = NULL;
  if (!bytes) return FARM_OK;
  if (program->backend != FARM_CPU) return check(program, program->driver.allocate(data, bytes), "allocating");
  return posix_memalign(data, 64, bytes) ? fail(FARM_NO_MEMORY, "the host is out of memory") : FARM_OK;
}

static void release(const FarmProgram *program, void *data) {
  if (program->backend == FARM_CPU) free(data);
  else if (data) cleared(program, program->driver.free(data));
}

static int32_t transfer(const FarmProgram *program, int (*copy)(void *, const void *, size_t, void *), void *to,
                        const void *from, size_t bytes, void *stream) {
  if (bytes && program->backend == FARM_CPU) memmove(to, from, bytes);
  else if (bytes) return check(program, copy(to, from, bytes, stream), "copying");
  return FARM_OK;
}

static int32_t wait_for(const FarmProgram *program, void *stream) {
  return program->backend == FARM_CPU ? FARM_OK : check(program, program->driver.wait(stream), "waiting for the stream");
}

static int32_t transfer_now(FarmProgram *program, int (*copy)(void *, const void *, size_t, void *), void *to,
                            const void *from, size_t bytes, void *stream) {
  int before = 0;
  int32_t status = enter(program, &before);
  if (status) return status;
  if (!(status = transfer(program, copy, to, from, bytes, stream))) status = wait_for(program, stream);
  leave(program, before);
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
  int32_t status = enter(program, &before);
  if (status) return status;
  status = allocate(program, bytes, data);
  leave(program, before);
  return status;
}

void farm_buffer_free(FarmProgram *program, void *data) {
  int before = 0;
  if (enter(program, &before)) return;
  int mode = swap_capture_mode(program, RELAXED_CAPTURE);
  release(program, data);
  swap_capture_mode(program, mode);
  leave(program, before);
}

/* ---- Loading. */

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
  return variant->kind == CPU_CODE ? FARM_CPU : variant->kind == HSACO ? FARM_HIP : FARM_CUDA;
}

static void unload_image(FarmProgram *program) {
  if (program->module) cleared(program, program->driver.unload(program->module));
  free(program->functions);
  program->module = program->functions = NULL;
}

/* CUDA's driver is the judge of whether an image fits its device. An hsaco runs on one architecture and is offered to no
 * other, since a failed load would overwrite an error that the program has yet to read. Drivers trust an image's
 * headers, so damage is found first. */
static int32_t load_image(FarmProgram *program, const Variant *variant) {
  size_t count = 0;
  while (variant->functions[count]) count++;
  if (!count) return FARM_OK;
  if (variant->kind == HSACO && strcmp(variant->target, program->target))
    return fail(FARM_NO_DEVICE, "it is for another architecture");
  if (crc32_of(variant->image, variant->image_bytes) != variant->image_crc32)
    return fail(FARM_BAD_KERNEL, "the %s code of %s is damaged", variant->target, program->kernel->name);
  if (!(program->functions = calloc(count, sizeof(void *)))) return fail(FARM_NO_MEMORY, "the host is out of memory");
  void *module = NULL;
  int result = program->driver.load(&module, variant->image);
  if (!result) program->module = module;
  for (size_t at = 0; at < count && !result; at++)
    result = program->driver.function(&program->functions[at], module, variant->functions[at]);
  if (result) unload_image(program);
  int32_t status = check(program, result, "loading");
  return status == FARM_FAILED ? FARM_NO_DEVICE : status;
}

/* Adds to `reasons` why each of the backend's targets was passed over. */
static int32_t pick(FarmProgram *program, char *reasons, size_t room) {
  const FarmKernel *kernel = program->kernel;
  const Variant *later = NULL, *end = kernel->variants + kernel->variant_count;
  int is_wanted = 0, before = 0;
  for (const Variant *variant = kernel->variants; variant < end; variant++) {
    is_wanted |= backend_of(variant) == program->backend;
    if (!variant->entry && !later) later = variant;
  }
  if (!is_wanted && !later) return FARM_NO_DEVICE;
  int32_t status = program->backend == FARM_CPU ? FARM_OK : open_driver(program);
  if (status || (status = enter(program, &before))) return append(reasons, room, "\n  %s", last_error), status;

  name_architecture(program);
  int mode = swap_capture_mode(program, RELAXED_CAPTURE);
  status = FARM_NO_DEVICE;
  for (const Variant *variant = kernel->variants; variant < end && status == FARM_NO_DEVICE; variant++) {
    if (!variant->entry || backend_of(variant) != program->backend) continue;
    if (program->backend != FARM_CPU) status = load_image(program, variant);
    else status = cpu_runs(variant->target) ? FARM_OK : fail(FARM_NO_DEVICE, "this CPU lacks its instructions");
    if (status) append(reasons, room, "\n  %s: %s", variant->target, last_error);
    else snprintf(program->target, sizeof program->target, "%s", (program->variant = variant)->target);
  }
  if (status == FARM_NO_DEVICE && later) program->variant = later, status = FARM_OK;
  if (status == FARM_NO_DEVICE && program->backend != FARM_CPU) {
    char name[256] = "";
    cleared(program, program->driver.device_name(name, sizeof name - 1, program->device));
    append(reasons, room, "\n  the device is %s, %s", name, program->target);
  }
  swap_capture_mode(program, mode);
  leave(program, before);
  return status;
}

int32_t farm_load(const FarmKernel *kernel, FarmBackend backend, FarmProgram **loaded) {
  *loaded = NULL;
  if (!kernel || memcmp(kernel->magic, KERNEL_MAGIC, sizeof kernel->magic))
    return fail(FARM_BAD_KERNEL, "this is not a kernel that kernel-farm linked");
  if (kernel->version != KERNEL_VERSION)
    return fail(FARM_BAD_KERNEL, "the kernel has format %lld, and this farm.c reads %d: use the one that came with it",
                (long long)kernel->version, KERNEL_VERSION);
  FarmProgram *program = malloc(sizeof *program);
  if (!program) return fail(FARM_NO_MEMORY, "the host is out of memory");

  static const FarmBackend order[] = {FARM_CUDA, FARM_HIP, FARM_CPU};
  char reasons[2048] = "", held[1024] = "";
  int32_t status = FARM_NO_DEVICE;
  for (size_t at = 0; at < sizeof order / sizeof *order && status == FARM_NO_DEVICE; at++) {
    *program = (FarmProgram){.kernel = kernel, .backend = order[at], .compiling = PTHREAD_MUTEX_INITIALIZER,
                             .recording = PTHREAD_MUTEX_INITIALIZER};
    if (backend == FARM_ANY || backend == order[at]) status = pick(program, reasons, sizeof reasons);
  }
  if (!status) return *loaded = program, FARM_OK;
  free(program);
  for (int64_t at = 0; at < kernel->variant_count; at++)
    append(held, sizeof held, "%s%s", at ? ", " : "", kernel->variants[at].target);
  if (status != FARM_NO_DEVICE) return status;
  return fail(status, "none of the targets of %s runs here. It holds %s%s", kernel->name, held, reasons);
}

/* Notes where a call's work ends, so that unloading can wait for just that. Waiting for the whole device would break
 * any graph capture that is open. Gives the driver's result. */
static int record_end_of_call(FarmProgram *program, void *stream) {
  const Driver *driver = &program->driver;
  int is_captured = 0, result = program->module ? driver->capture_status(stream, &is_captured) : 0;
  if (result || is_captured || !program->module) return cleared(program, result);
  pthread_mutex_lock(&program->recording);
  LastCall *last = program->last_calls;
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
  return last && !cleared(program, result) ? 0 : cleared(program, driver->wait(stream));
}

void farm_unload(FarmProgram *program) {
  int before = 0;
  if (!program) return;
  /* A compiled library stays open: it may have started threads. */
  farm_unload(program->compiled);
  if (!enter(program, &before)) {
    int mode = swap_capture_mode(program, RELAXED_CAPTURE);
    for (const LastCall *last = program->last_calls; last; last = last->next) {
      if (!last->event) continue;
      cleared(program, program->driver.finish_event(last->event));
      cleared(program, program->driver.destroy_event(last->event));
    }
    unload_image(program);
    swap_capture_mode(program, mode);
    leave(program, before);
  }
  for (LastCall *last; (last = program->last_calls); free(last)) program->last_calls = last->next;
  free(program);
}

FarmBackend farm_backend(const FarmProgram *program) { return program->backend; }

const char *farm_target(const FarmProgram *program) { return program->target; }

int64_t farm_workspace_bytes(FarmProgram *program) {
  pthread_mutex_lock(&program->compiling);
  const FarmProgram *actual = program->variant->entry || !program->compiled ? program : program->compiled;
  pthread_mutex_unlock(&program->compiling);
  return actual->variant->workspace_bytes;
}

/* ---- Compiling at a call, by `farm jit`, which goes through the cache or FARM_SERVER. */

/* The files are its standard input, output and error. */
static int32_t run_compiler(const FarmProgram *program, const int files[3]) {
  const FarmKernel *kernel = program->kernel;
  if (files[0] < 0 || files[1] < 0 || files[2] < 0 ||
      pwrite(files[0], kernel->recipe, (size_t)kernel->recipe_bytes, 0) != kernel->recipe_bytes)
    return fail(FARM_NOT_COMPILED, "cannot make a file in memory: %s", strerror(errno));
  char *command = getenv("FARM_COMMAND");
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
  /* A program that ignores SIGCHLD gets no exit status. */
  if (!ending && lseek(files[1], 0, SEEK_END) > 0) return FARM_OK;
  char said[3072] = "";
  ssize_t length = pread(files[2], said, sizeof said - 1, 0);
  while (length > 0 && said[length - 1] == '\n') said[--length] = 0;
  return fail(FARM_NOT_COMPILED, "compiling %s for %s failed: %s", kernel->name, program->target, said);
}

static int32_t compile(FarmProgram *program) {
  int files[3];
  for (int number = 0; number < 3; number++) files[number] = memfd_create("kernel-farm", MFD_CLOEXEC);
  int32_t status = run_compiler(program, files);
  char path[64];
  snprintf(path, sizeof path, "/proc/self/fd/%d", files[1]);
  void *library = status ? NULL : dlopen(path, RTLD_NOW);
  if (!status && !library) status = fail(FARM_NOT_COMPILED, "cannot load what was compiled: %s", dlerror());
  /* The loader knows a library by its path, so that descriptor is never given to another. */
  for (int number = 0; number < 3; number++)
    if (files[number] >= 0 && !(library && number == 1)) close(files[number]);
  return status ? status : farm_load(dlsym(library, "farm_kernel_jit"), program->backend, &program->compiled);
}

/* ---- A call. */

typedef struct {
  char *data;
  size_t bytes;
  enum { IDLE, TEMPORARY, RESULT } use;
} Block;

struct Run {
  FarmProgram *program;
  FarmCall call;
  /* The first failure that this side knows more of than the host code does. */
  int32_t status;
  size_t workspace_used, block_count, block_room;
  Block *blocks, first_blocks[32];
};

static int32_t noted(Run *run, int32_t status) { return run->status = run->status ? run->status : status; }

static int is_in_workspace(const Run *run, const Block *block) {
  return (uintptr_t)block->data - (uintptr_t)run->call.workspace.data < run->call.workspace.bytes;
}

/* Frees the blocks up to this use, once no launch can still be using them. */
static int32_t release_blocks(Run *run, unsigned most) {
  size_t kept = 0;
  int32_t status = FARM_OK;
  int has_waited = run->program->backend == FARM_CPU;
  for (size_t at = 0; at < run->block_count; at++) {
    Block block = run->blocks[at];
    if (block.use > most || is_in_workspace(run, &block)) {
      run->blocks[kept++] = block;
      continue;
    }
    int result = has_waited ? 0 : cleared(run->program, run->program->driver.wait(run->call.stream));
    /* After a fault every call fails, and the first error is the one to keep. */
    if (result && !run->status) status = check(run->program, result, "waiting for the stream");
    has_waited = 1;
    release(run->program, block.data);
  }
  run->block_count = kept;
  return status;
}

static void *new_block(Run *run, size_t bytes, unsigned use) {
  if (run->block_count == run->block_room) {
    Block *more = malloc(2 * run->block_room * sizeof *more);
    if (!more) return noted(run, fail(FARM_NO_MEMORY, "the host is out of memory")), NULL;
    memcpy(more, run->blocks, run->block_room * sizeof *more);
    if (run->blocks != run->first_blocks) free(run->blocks);
    run->blocks = more, run->block_room *= 2;
  }
  const FarmBuffer *workspace = &run->call.workspace;
  void *data = NULL;
  if (use == TEMPORARY && workspace->data) {
    if (bytes > workspace->bytes - run->workspace_used)
      return noted(run, fail(FARM_NO_MEMORY, "the workspace of %zu bytes is too small", workspace->bytes)), NULL;
    data = (char *)workspace->data + run->workspace_used;
    run->workspace_used += bytes;
  } else if (allocate(run->program, bytes, &data)) {
    if (noted(run, release_blocks(run, IDLE)) || noted(run, allocate(run->program, bytes, &data))) return NULL;
  }
  run->blocks[run->block_count++] = (Block){data, bytes, use};
  return data;
}

/* Launches run in order, so a block that was freed can be given out again at once. */
static void *on_allocate(Run *run, int64_t wanted) {
  size_t bytes = ((size_t)wanted + GRANULE - 1) / GRANULE * GRANULE;
  for (Block *block = run->blocks; block < run->blocks + run->block_count; block++)
    if (block->use == IDLE && block->bytes == bytes) return block->use = TEMPORARY, block->data;
  if (run->program->backend == FARM_CPU) release_blocks(run, IDLE);
  return new_block(run, bytes, TEMPORARY);
}

static void on_free(Run *run, void *data) {
  for (Block *block = run->blocks; block < run->blocks + run->block_count; block++)
    if (block->data == data) block->use = IDLE;
}

static int overlap(const void *one, size_t one_bytes, const void *other, size_t other_bytes) {
  uintptr_t first = (uintptr_t)one, second = (uintptr_t)other;
  return one && other && one_bytes && other_bytes && first < second + other_bytes && second < first + one_bytes;
}

static size_t bytes_of(const FarmTensor *tensor, const Slot *slot) {
  size_t bytes = (size_t)slot->element_bytes;
  for (int64_t at = 0; at < tensor->rank && at < 64; at++) bytes *= (size_t)tensor->sizes[at];
  return bytes;
}

static void *on_result(Run *run, int64_t number, int64_t bytes) {
  const FarmBuffer *out = run->call.out ? &run->call.out[number] : NULL;
  if (!out || !out->data) return new_block(run, (size_t)bytes, RESULT);
  if (out->bytes >= (size_t)bytes) return out->data;
  noted(run, fail(FARM_BAD_ARGUMENT, "result %lld has %lld bytes, and its `out` has room for %zu", (long long)number,
                  (long long)bytes, out->bytes));
  return NULL;
}

static int32_t on_copy(Run *run, void *to, const void *from, int64_t bytes, int32_t direction) {
  const Driver *driver = &run->program->driver;
  return noted(run, transfer(run->program, direction == HOST_TO_DEVICE ? driver->upload : driver->copy, to, from,
                             (size_t)bytes, run->call.stream));
}

static int32_t on_read(Run *run, void *to, const void *from, int64_t bytes) {
  noted(run, transfer(run->program, run->program->driver.download, to, from, (size_t)bytes, run->call.stream));
  return run->status ? run->status : noted(run, wait_for(run->program, run->call.stream));
}

static int32_t on_launch(Run *run, const char *name, const int64_t *grid, const int64_t *block, void **arguments) {
  const FarmProgram *program = run->program;
  size_t at = 0;
  while (program->variant->functions[at] && strcmp(program->variant->functions[at], name)) at++;
  if (!program->variant->functions[at]) return noted(run, fail(FARM_BAD_KERNEL, "the kernel has no function %s", name));
  int result = program->driver.launch(program->functions[at], (unsigned)grid[0], (unsigned)grid[1], (unsigned)grid[2],
                                      (unsigned)block[0], (unsigned)block[1], (unsigned)block[2], 0, run->call.stream,
                                      arguments, NULL);
  return noted(run, check(program, result, "launching"));
}

static void on_error(Run *run, int32_t code, const char *message) {
  if (!run->status) run->status = fail(code, "%s", message);
  else if (run->status == FARM_NO_MEMORY) fail(0, "%s: %s", message, last_error);
}

static void on_print(Run *run, const char *label, const char *dtype, const void *data, int64_t count) {
  (void)run;
  fprintf(stderr, "%s: %lld of %s at %p\n", label, (long long)count, dtype, data);
}

static int32_t on_call(Run *run, const char *target, const char *config, const char *dtypes, const FarmTensor *tensors,
                       int64_t arguments, int64_t results) {
  const FarmCall *call = &run->call;
  if (!call->custom_call) return noted(run, fail(FARM_FAILED, "the custom call %s needs FarmCall.custom_call", target));
  int32_t status = call->custom_call(call->custom_context, target, config, dtypes, tensors, arguments, results);
  return status ? noted(run, fail(FARM_FAILED, "the custom call %s failed with status %d", target, status)) : FARM_OK;
}

/* Kernels take it that what they write is nobody else's, unless it was donated. */
static int32_t check_storage(const FarmKernel *kernel, const FarmTensor *arguments, const FarmCall *call) {
  int64_t count = call->out ? kernel->result_count : 0;
  for (int64_t number = -1; number < count; number++) {
    const FarmBuffer *own = number < 0 ? &call->workspace : &call->out[number];
    if (!own->data) continue;
    char name[32] = "the workspace";
    if (number >= 0) snprintf(name, sizeof name, "out[%lld]", (long long)number);
    if ((uintptr_t)own->data % ALIGNMENT)
      return fail(FARM_BAD_ARGUMENT, "%s does not start at a multiple of %d bytes", name, ALIGNMENT);
    for (int64_t at = 0; at < kernel->argument_count; at++) {
      int is_donated = number >= 0 && kernel->slots[at].donated_to == number && arguments[at].data == own->data;
      if (!is_donated && overlap(own->data, own->bytes, arguments[at].data, bytes_of(&arguments[at], &kernel->slots[at])))
        return fail(FARM_BAD_ARGUMENT, "%s overlaps argument %lld, which is not donated to it", name, (long long)at);
    }
    for (int64_t at = number + 1; at < count; at++)
      if (overlap(own->data, own->bytes, call->out[at].data, call->out[at].bytes))
        return fail(FARM_BAD_ARGUMENT, "%s overlaps out[%lld]", name, (long long)at);
  }
  return FARM_OK;
}

static int32_t run_entry(FarmProgram *program, const FarmTensor *arguments, FarmTensor *results, const FarmCall *call) {
  Run run = {.program = program, .call = *call};
  run.blocks = run.first_blocks, run.block_room = sizeof run.first_blocks / sizeof *run.first_blocks;
  const Callbacks callbacks = {1,         sizeof callbacks, &run,     on_allocate, on_free, on_copy,
                               on_launch, on_error,         on_print, on_read,     on_call, on_result};
  noted(&run, program->variant->entry(&callbacks, program->variant->geometries, arguments, results));
  if (!run.status) noted(&run, release_blocks(&run, TEMPORARY));
  int result = record_end_of_call(program, call->stream);
  if (result && !run.status) run.status = check(program, result, "marking the end of the call");
  if (run.status) release_blocks(&run, RESULT);
  if (run.blocks != run.first_blocks) free(run.blocks);
  return run.status;
}

static int32_t run_program(FarmProgram *program, const FarmTensor *arguments, FarmTensor *results, const FarmCall *call) {
  int32_t status = FARM_OK;
  if (program->variant->entry && (status = run_entry(program, arguments, results, call)) != TOO_LARGE_FOR_32_BITS)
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
  if (status || (status = enter(program, &before))) return status;
  status = run_program(program, arguments, results, &call);
  leave(program, before);
  return status;
}
