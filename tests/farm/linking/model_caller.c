/* Loads the models that its arguments name, all at once, and calls each twice with ones. It prints the first element of
 * each model's output on a CPU, and a checksum of its second result, which is a weight. FOLDER is for farm_load_from. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "farm_large.h"
#include "farm_later.h"
#include "farm_small.h"

enum { WIDTH = 501, ROOM = 8 };
typedef struct { const FarmKernel *kernel; FarmProgram *program; } Model;

static int failed(int32_t status) { return status && printf("error %d: %s\n", status, farm_error()); }

static void *load(void *given) {
  Model *model = given;
  const char *folder = getenv("FOLDER");
  failed(folder ? farm_load_from(model->kernel, FARM_ANY, folder, &model->program) : farm_load(model->kernel, FARM_ANY, &model->program));
  return NULL;
}

static void call(FarmProgram *program) {
  static float ones[WIDTH], output[WIDTH];
  static uint32_t weight[WIDTH * WIDTH];
  for (int at = 0; at < WIDTH; at++) ones[at] = 1;
  FarmTensor argument = {NULL, 2, {1, WIDTH}}, results[2];
  failed(farm_buffer_new(program, sizeof ones, &argument.data) || farm_upload(program, argument.data, ones, sizeof ones, NULL));
  puts("<run>");
  int32_t status = farm_run(program, &argument, results, NULL);
  puts("</run>");
  if (!failed(status)) {
    if (farm_backend(program) == FARM_CPU) failed(farm_download(program, output, results[0].data, sizeof output, NULL));
    failed(farm_download(program, weight, results[1].data, sizeof weight, NULL));
    uint32_t sum = 0;
    for (int at = 0; at < WIDTH * WIDTH; at++) sum += weight[at];
    printf("gives %s %.9g %u\n", farm_target(program), output[0], sum);
    farm_buffer_free(program, results[0].data), farm_buffer_free(program, results[1].data);
  }
  farm_buffer_free(program, argument.data);
}

static void count_mappings(void) {
  char line[4096];
  int count = 0;
  FILE *maps = fopen("/proc/self/maps", "r");
  while (fgets(line, sizeof line, maps)) count += !!strstr(line, "/weights/");
  fclose(maps);
  printf("mapped %d\n", count);
}

int main(int count, char **words) {
  Model models[ROOM] = {0};
  pthread_t threads[ROOM];
  /* With CAPTURE, the models are loaded while a graph is being captured. With APART, each has a device of its own. */
  void *hip = getenv("CAPTURE") || getenv("APART") ? dlopen("libamdhip64.so.7", RTLD_NOW) : NULL, *graph;
#define HIP(name) ((int (*)())dlsym(hip, name))
  if (getenv("CAPTURE")) HIP("hipStreamBeginCapture")((void *)8, 0);
  for (int at = 1; at < count; at++) {
    models[at].kernel = !strcmp(words[at], "large") ? &farm_kernel_large : *words[at] == 's' ? &farm_kernel_small : &farm_kernel_later;
    if (getenv("APART")) HIP("hipSetDevice")(at - 1);
    if (getenv("THREADS")) pthread_create(&threads[at], NULL, load, &models[at]);
    else load(&models[at]);
  }
  for (int at = 1; at < count && getenv("THREADS"); at++) pthread_join(threads[at], NULL);
  if (getenv("CAPTURE")) HIP("hipStreamEndCapture")((void *)8, &graph);
  puts("loaded"), count_mappings();
  /* Each is unloaded before the next is called, which must leave the weights that they share. */
  for (int at = 1; at < count; at++) {
    for (int round = 0; round < 2 && models[at].program; round++) call(models[at].program);
    farm_unload(models[at].program);
  }
  count_mappings();
}
