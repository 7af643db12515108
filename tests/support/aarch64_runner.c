/* Calls the entry of a CPU kernel's shared library: aarch64_runner LIBRARY SYMBOL ARGUMENTS RESULT_ITEM_SIZE...
 * Standard input has each argument as a FarmTensor, its size in bytes and its data. Standard output gets each result as a
 * FarmTensor and its data, and then the number of threads that the process has. */
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

typedef struct { void *data; int64_t rank, sizes[64]; } Tensor;

static void *allocate(void *context, int64_t bytes) { return malloc(bytes); }
static void release(void *context, void *data) { free(data); }
static int32_t copy(void *context, void *to, const void *from, int64_t bytes) { return memmove(to, from, bytes), 0; }
static void report(void *context, int32_t code, const char *message) { fprintf(stderr, "error %d: %s\n", code, message); }
static void take(void *to, int64_t bytes) { if (bytes && !fread(to, bytes, 1, stdin)) exit(2); }

int main(int count, char **words) {
  void *library = dlopen(words[1], RTLD_NOW);
  int32_t (*entry)(void *, void *, Tensor *, Tensor *) = library ? dlsym(library, words[2]) : NULL;
  if (!entry) return fputs(dlerror(), stderr), 2;

  int argument_count = atoi(words[3]), result_count = count - 4;
  Tensor *arguments = calloc(argument_count, sizeof(Tensor)), *results = calloc(result_count, sizeof(Tensor));
  for (Tensor *argument = arguments; argument < arguments + argument_count; argument++) {
    int64_t bytes;
    take(argument, sizeof *argument), take(&bytes, sizeof bytes);
    take(argument->data = bytes ? malloc(bytes) : NULL, bytes);
  }

  struct { int64_t version, size; void *context, *allocate, *free, *copy, *launch, *report_error, *print, *read; } runtime = {
    1, sizeof runtime, NULL, allocate, release, copy, NULL, report, NULL, copy};
  if (entry(&runtime, NULL, arguments, results)) return 1;
  /* This folder has a link for each thread, and two of its own. */
  struct stat tasks;
  stat("/proc/self/task", &tasks);

  for (int at = 0; at < result_count; at++) {
    int64_t bytes = atoi(words[4 + at]);
    for (int axis = 0; axis < results[at].rank; axis++) bytes *= results[at].sizes[axis];
    fwrite(&results[at], sizeof(Tensor), 1, stdout), fwrite(results[at].data, 1, bytes, stdout);
  }
  printf("%d", (int)tasks.st_nlink - 2);
}
