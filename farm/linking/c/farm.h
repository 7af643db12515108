/* Runs kernel-farm's linked kernels on a CPU, CUDA or HIP. Compile farm.c with your program; it needs no toolkit.
 *
 * Every function may be called from any thread. One that fails gives a status other than 0, and farm_error() says why.
 */
#ifndef FARM_H
#define FARM_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

enum {
  FARM_OK = 0,
  FARM_BAD_ARGUMENT = 1,
  FARM_NO_MEMORY = 2,
  FARM_FAILED = 3,       /* the driver, or a custom call */
  FARM_BAD_KERNEL = 5,   /* damaged, foreign, or from a later release */
  FARM_NO_DEVICE = 6,    /* no driver, or none of the kernel's targets runs here */
  FARM_NOT_COMPILED = 7  /* a JIT kernel could not be compiled */
};

typedef enum { FARM_ANY, FARM_CPU, FARM_CUDA, FARM_HIP } FarmBackend;

typedef struct {
  void *data; /* the device's memory: contiguous, row-major, at a multiple of 16 bytes; a bool is a byte */
  int64_t rank;
  int64_t sizes[64];
} FarmTensor;

typedef struct {
  void *data;
  size_t bytes;
} FarmBuffer;

/* `config` is a JSON object. `dtypes` has NumPy's name for each tensor, with commas between. The tensors are the
 * arguments and then the results, which are allocated already. Gives 0 for success. */
typedef int32_t FarmCustomCall(void *context, const char *target, const char *config, const char *dtypes,
                               const FarmTensor *tensors, int64_t arguments, int64_t results);

/* Start from FARM_CALL_INIT, and set what you need. */
typedef struct {
  size_t size;
  void *stream;          /* a CUstream or hipStream_t; NULL is the default stream */
  const FarmBuffer *out; /* one for each result. Where `data` is NULL, that result is allocated */
  FarmBuffer workspace;  /* for temporaries, at a multiple of 16 bytes */
  FarmCustomCall *custom_call;
  void *custom_context;
} FarmCall;
#define FARM_CALL_INIT {sizeof(FarmCall), NULL, NULL, {NULL, 0}, NULL, NULL}

/* What a kernel's header declares, as farm_kernel_NAME. */
typedef struct FarmKernel FarmKernel;
/* A kernel on one device. */
typedef struct FarmProgram FarmProgram;

/* Picks the best of the kernel's targets for the thread's current GPU, or else the first GPU, or else the CPU. */
int32_t farm_load(const FarmKernel *kernel, FarmBackend backend, FarmProgram **program);
/* Waits for the program's own queued calls. A graph that captured a call must not be replayed afterwards. */
void farm_unload(FarmProgram *program);

/* `call` may be NULL. Free each result that is not in `out` with farm_buffer_free; an empty one's data is NULL.
 * On a GPU the results are ready in the stream's order. After a failure there is nothing to free. */
int32_t farm_run(FarmProgram *program, const FarmTensor *arguments, FarmTensor *results, const FarmCall *call);

FarmBackend farm_backend(const FarmProgram *program);
/* Such as "sm_80". */
const char *farm_target(const FarmProgram *program);
/* Enough for every temporary, or -1 if that depends on the call. A JIT kernel knows after its first call. */
int64_t farm_workspace_bytes(FarmProgram *program);

/* Memory on the program's device. The copies wait for the stream, which may be NULL. */
int32_t farm_buffer_new(FarmProgram *program, size_t bytes, void **data);
void farm_buffer_free(FarmProgram *program, void *data);
int32_t farm_upload(FarmProgram *program, void *to, const void *from, size_t bytes, void *stream);
int32_t farm_download(FarmProgram *program, void *to, const void *from, size_t bytes, void *stream);

/* This thread's last failure. */
const char *farm_error(void);

#ifdef __cplusplus
}
#endif
#endif
