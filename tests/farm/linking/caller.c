/* Calls a kernel of libfarm.a with two f32 tensors, in the way that its arguments say, and prints what happens. */
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "farm_add.h"
#include "farm_calls.h"
#include "farm_later.h"
#include "farm_narrow.h"
#include "farm_update.h"

enum { COUNT = 4 };
static FarmProgram *program;
static FarmTensor arguments[2];

static int failed(int32_t status) { return status && printf("error %d: %s\n", status, farm_error()); }

static int32_t twice(void *context, const char *target, const char *config, const char *dtypes, const FarmTensor *tensors,
                     int64_t inputs, int64_t outputs) {
  for (int at = 0; at < COUNT; at++) ((float *)tensors[inputs].data)[at] = 2 * ((float *)tensors[0].data)[at];
  return strcmp(target, context);
}

static void *run_often(void *first) {
  for (int round = 0; round < 20; round++) {
    FarmTensor result;
    if (farm_run(program, arguments, &result, NULL) || *(float *)result.data != *(float *)first) abort();
    farm_buffer_free(program, result.data);
  }
  return NULL;
}

int main(int count, char **words) {
  const char *name = words[1], *mode = count > 2 ? words[2] : "";
  const FarmKernel *kernel = *name == 'a' ? &farm_kernel_add : *name == 'c' ? &farm_kernel_calls
    : *name == 'l' ? &farm_kernel_later : *name == 'n' ? &farm_kernel_narrow : *name == 'u' ? &farm_kernel_update
    : (const FarmKernel *)"something else";
  /* With OWN_DRIVER, the program uses a HIP runtime itself. It has picked a device, and has an error yet to read. */
  void *hip = getenv("OWN_DRIVER") ? dlopen(getenv("OWN_DRIVER"), RTLD_NOW) : NULL, *graph;
#define HIP(name) ((int (*)())dlsym(hip, name))
  if (hip) HIP("hipSetDevice")(1), HIP("hipSetDevice")(9);
  if (failed(farm_load(kernel, strstr(mode, "cuda") ? FARM_CUDA : FARM_ANY, &program))) return 0;
  printf("target %s\n", farm_target(program));
  if (hip) printf("last error %d\n", HIP("hipGetLastError")());

  float values[2][COUNT] = {{1, 2, 3, 4}, {10, 20, 30, 40}}, got[COUNT] = {0};
  FarmCall call = FARM_CALL_INIT;
  FarmBuffer out = {NULL, strstr(mode, "short") ? 8 : sizeof got};
  for (int at = 0; at < 2; at++) {
    arguments[at] = (FarmTensor){NULL, 1, {COUNT - (at && strstr(mode, "mismatch"))}};
    if (strstr(mode, "huge")) arguments[at] = (FarmTensor){NULL, 2, {at ? 1 : 65536, at ? 32769 : 1}};
    failed(farm_buffer_new(program, sizeof got, &arguments[at].data));
    failed(farm_upload(program, arguments[at].data, values[at], sizeof got, NULL));
  }
  void *own = NULL;
  if (strstr(mode, "out")) failed(farm_buffer_new(program, sizeof got, &own));
  out.data = strstr(mode, "first") ? arguments[0].data : strstr(mode, "second") ? arguments[1].data : own;
  if (strstr(mode, "workspace")) {
    call.workspace.bytes = strstr(mode, "tight") ? 16 : farm_workspace_bytes(program);
    failed(farm_buffer_new(program, call.workspace.bytes, &call.workspace.data));
  }
  if (strstr(mode, "custom")) call.custom_call = twice, call.custom_context = "twice";
  call.out = &out, call.stream = (void *)7;

  FarmTensor result;
  puts("<run>");
  int32_t status = farm_run(program, arguments, &result, &call);
  puts("</run>");
  if (!failed(status)) {
    if (farm_backend(program) == FARM_CPU) {
      failed(farm_download(program, got, result.data, sizeof got, NULL));
      printf("%s %g %g %g %g\n", result.data == out.data ? "given" : "new", got[0], got[1], got[2], got[3]);
    }
    if (result.data != out.data) farm_buffer_free(program, result.data);
  }
  pthread_t threads[4];
  for (int at = 0; at < 4 && strstr(mode, "threads"); at++) pthread_create(&threads[at], NULL, run_often, got);
  for (int at = 0; at < 4 && strstr(mode, "threads"); at++) pthread_join(threads[at], NULL);

  void *buffers[] = {arguments[0].data, arguments[1].data, own, call.workspace.data};
  if (hip) {
    printf("last error %d\n", HIP("hipGetLastError")());
    /* Destructors run during a capture: one program goes while its launch is queued, and then the buffers go. */
    FarmProgram *other;
    if (!status && !failed(farm_load(kernel, FARM_HIP, &other))) failed(farm_run(other, arguments, &result, &call));
    HIP("hipStreamBeginCapture")((void *)8, 0);
    if (!status) farm_unload(other);
  }
  for (int at = 0; at < 4; at++) farm_buffer_free(program, buffers[at]);
  farm_unload(program);
  if (hip) HIP("hipStreamEndCapture")((void *)8, &graph);
}
