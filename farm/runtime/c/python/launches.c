/* Launches one function of a kernel that has no host code, such as CUDA C++'s, on a GPU. */

static int32_t launch_alone(FarmProgram *program, const char *name, const int64_t *grid, const int64_t *block,
                            unsigned shared_bytes, void *stream, void **arguments, int waits) {
  static pthread_mutex_t opting_in = PTHREAD_MUTEX_INITIALIZER;
  const Driver *driver = program->device->driver;
  Function *function = entry_for(program, name);
  if (!function->name) return fail(FARM_BAD_KERNEL, "the kernel has no function %s", name);
  int result = 0;
  /* The function's field holds the most that it has opted in to. That only grows, so no thread lowers another's. */
  pthread_mutex_lock(&opting_in);
  if (program->device->backend == FARM_CUDA && shared_bytes > function->dynamic_shared_bytes &&
      !(result = driver->set_function_attribute(function->handle, CUDA_MAX_DYNAMIC_SHARED_BYTES, (int)shared_bytes)))
    function->dynamic_shared_bytes = shared_bytes;
  pthread_mutex_unlock(&opting_in);
  if (result) return to_status(driver, result, "asking for that much shared memory");
  result = driver->launch(function->handle, (unsigned)grid[0], (unsigned)grid[1], (unsigned)grid[2], (unsigned)block[0],
                          (unsigned)block[1], (unsigned)block[2], shared_bytes, stream, arguments, NULL);
  if (result || !waits) return to_status(driver, result, "launching");
  return to_status(driver, driver->wait(stream), "running the kernel");
}

/* The GPU must be current. */
static PyObject *kernel_launch(Kernel *kernel, PyObject *given) {
  int ordinal, waits;
  const char *name;
  int64_t grid[3], block[3], shared_bytes;
  void *stream, **arguments;
  FarmProgram *program;
  int32_t status;
  if (!PyArg_ParseTuple(given, "is(LLL)(LLL)LKKp", &ordinal, &name, grid, grid + 1, grid + 2, block, block + 1,
                        block + 2, &shared_bytes, &stream, &arguments, &waits))
    return NULL;
  WITHOUT_GIL({
    if (!(status = program_on(kernel, ordinal, &program)))
      status = launch_alone(program, name, grid, block, (unsigned)shared_bytes, stream, arguments, waits);
  });
  return none_or_raise(status);
}
