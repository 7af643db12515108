/* The host code's callbacks, which make a call's allocations, copies and launches.
 *
 * Each on_NAME is the callback NAME of a FarmRuntime, and its context is a Run. */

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
