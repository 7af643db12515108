/* Checks a call's buffers and runs the host code: farm_run. */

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
      .print = on_print, .read = on_read, .call = on_call, .result = on_result, .weights = program->weights,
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
