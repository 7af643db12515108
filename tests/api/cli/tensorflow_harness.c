/* Stands where TensorFlow would: it has the callbacks, and calls KERNEL with two f32 tensors for each line of its input.
 * A line is a mode, and then for each tensor its rank, its sizes and a first value. It prints JSON, an event to a line. */
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct { int64_t rank; int64_t *descriptor; } Unranked;
void KERNEL(Unranked *result, void *context, Unranked *left, Unranked *right);

static struct { char mode; bool has_failed; } call;

static void expect_context(void *context) { if (context != &call) abort(); }

void *_mlir_ciface_tf_alloc(void *context, size_t count, size_t size, int32_t output, int32_t candidates, int32_t *inputs) {
  expect_context(context);
  void *data = NULL;
  if (call.mode == 'm' || posix_memalign(&data, 64, call.mode == 'h' ? 1 : count * size)) return NULL;
  printf("{\"event\": \"alloc\", \"address\": %zu, \"bytes\": %zu}\n", (size_t)data, count * size);
  return data;
}

void _mlir_ciface_tf_dealloc(void *context, void *data) {
  expect_context(context);
  free(data);
}

void _mlir_ciface_tf_report_error(void *context, int32_t code, char *message) {
  expect_context(context);
  call.has_failed = true;
  printf("{\"event\": \"error\", \"code\": %d, \"message\": \"%s\"}\n", code, message);
}

#ifdef GPU
void _mlir_ciface_tf_launch_kernel(void *context, void *image, char *name, intptr_t gx, intptr_t gy, intptr_t gz,
                                   intptr_t bx, intptr_t by, intptr_t bz, void **parameters) {
  expect_context(context);
  uint64_t size;
  memcpy(&size, (char *)image + 8, sizeof size);
  FILE *file = fopen("launched.fatbin", "wb");
  fwrite(image, 1, 16 + size, file);
  fclose(file);
  printf("{\"event\": \"launch\", \"name\": \"%s\", \"grid\": [%zd, %zd, %zd], \"block\": [%zd, %zd, %zd], \"count\": %d}\n",
         name, gx, gy, gz, bx, by, bz, *(int32_t *)parameters[0]);
}
#endif

#ifdef JIT
void *_mlir_ciface_tf_jit_compile(void *context, char *code, int64_t tile_count, int64_t *tiles, int64_t unroll_count,
                                  int64_t *unrolls,
#if JIT == 2
                                  int64_t max_rank, bool enable_ftz, bool index_64bit, bool cpu_codegen) {
  printf("{\"event\": \"older\", \"max_rank\": %zd, \"cpu\": %d}\n", max_rank, cpu_codegen);
#else
                                  bool enable_ftz, bool index_64bit) {
#endif
  expect_context(context);
  FILE *file = fopen("jit.mlir", "w");
  fputs(code, file);
  fclose(file);
  printf("{\"event\": \"compile\", \"tile\": %zd, \"unroll\": %zd, \"ftz\": %d, \"wide\": %d}\n",
         tile_count ? *tiles : 0, unroll_count ? *unrolls : 0, enable_ftz, index_64bit);
  return code;
}

void _mlir_ciface_tf_jit_execute(void *context, void *callable, void *result, int64_t count, void *arguments) {
  expect_context(context);
  Unranked *given = arguments;
  printf("{\"event\": \"execute\", \"count\": %zd, \"ranks\": [%zd, %zd]}\n", count, given[0].rank, given[1].rank);
  *(Unranked *)result = (Unranked){0, calloc(3, sizeof(int64_t))};
}
#endif

/* Modes: n is normal, o starts the data at an offset, s has a gap between rows, m has no memory, h is too huge to fill. */
static Unranked read_tensor(void) {
  Unranked tensor;
  if (scanf("%zd", &tensor.rank) != 1) abort();
  int64_t *words = tensor.descriptor = calloc(3 + 2 * tensor.rank, sizeof(int64_t)), *sizes = words + 3, count = 1;
  for (int at = 0; at < tensor.rank; at++) if (scanf("%zd", &sizes[at]) != 1) abort();
  for (int at = tensor.rank; at--; count *= sizes[at]) sizes[tensor.rank + at] = count * (call.mode == 's' ? 2 : 1);
  float first, *data = malloc((count + 1) * sizeof *data);
  if (scanf("%f", &first) != 1) abort();
  words[0] = words[1] = (int64_t)data;
  words[2] = call.mode == 'o';
  for (int64_t at = 0; at < count; at++) data[words[2] + at] = first + at;
  return tensor;
}

static void print_list(const char *name, const int64_t *numbers, int64_t count) {
  printf(", \"%s\": [", name);
  for (int at = 0; at < count; at++) printf("%s%zd", at ? ", " : "", numbers[at]);
  printf("]");
}

int main(void) {
  while (scanf(" %c", &call.mode) == 1) {
    Unranked left = read_tensor(), right = read_tensor(), result;
    call.has_failed = false;
    KERNEL(&result, &call, &left, &right);
    int64_t *words = result.descriptor, count = 1;
    printf("{\"event\": \"result\", \"address\": %zd", words[1] + words[2]);
    print_list("shape", words + 3, result.rank);
    print_list("strides", words + 3 + result.rank, result.rank);
    for (int at = 0; at < result.rank; at++) count *= words[3 + at];
    printf(", \"values\": [");
#if !defined(GPU) && !defined(JIT)
    for (int at = 0; at < count && !call.has_failed; at++) printf("%s%.9g", at ? ", " : "", ((float *)words[1])[at]);
#endif
    printf("]}\n");
    /* TensorFlow takes the data only from a call that succeeded. */
    if (!call.has_failed) free((void *)words[0]);
    free(words);
    for (Unranked *each = &left; each; each = each == &left ? &right : NULL) free((void *)each->descriptor[0]), free(each->descriptor);
  }
}
