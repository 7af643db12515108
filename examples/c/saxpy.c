/* Runs examples/first's saxpy on the best device that this machine has:
 *
 *   farm build examples/first --link out/c
 *   cc examples/c/saxpy.c out/c/farm.c -Iout/c -Lout/c -lfarm -lm -o out/saxpy && out/saxpy
 */
#include <stdio.h>
#include <stdlib.h>

#include "farm_saxpy.h"

enum { COUNT = 5 };

static void check(int32_t status) {
  if (status != FARM_OK) {
    fprintf(stderr, "%s\n", farm_error());
    exit(1);
  }
}

static FarmTensor on_device(FarmProgram *program, const float *values, int64_t rank, int64_t count) {
  FarmTensor tensor = {NULL, rank, {count}};
  check(farm_buffer_new(program, count * sizeof *values, &tensor.data));
  check(farm_upload(program, tensor.data, values, count * sizeof *values, NULL));
  return tensor;
}

int main(void) {
  const float a = 2, x[COUNT] = {-2, -1, 0, 1, 2}, y[COUNT] = {1, 1, 1, 1, 1};
  float sum[COUNT];

  FarmProgram *saxpy;
  check(farm_load(&farm_kernel_saxpy, FARM_ANY, &saxpy));
  FarmTensor arguments[] = {on_device(saxpy, &a, 0, 1), on_device(saxpy, x, 1, COUNT), on_device(saxpy, y, 1, COUNT)};
  FarmTensor result;
  check(farm_run(saxpy, arguments, &result, NULL));
  check(farm_download(saxpy, sum, result.data, sizeof sum, NULL));

  printf("saxpy on %s:", farm_target(saxpy));
  for (int at = 0; at < COUNT; at++) printf(" %g", sum[at]);
  printf("\n");

  for (int at = 0; at < 3; at++) farm_buffer_free(saxpy, arguments[at].data);
  farm_buffer_free(saxpy, result.data);
  farm_unload(saxpy);
  return 0;
}
