/* Device memory: farm_buffer_new, farm_buffer_free, farm_upload and farm_download.
 *
 * The public functions make the program's device current. `allocate`, `release`, `transfer` and `wait_for` need it to
 * be current already. */

static int32_t allocate(const FarmProgram *program, size_t bytes, void **data) {
  *data = NULL;
  if (!bytes) return FARM_OK;
  if (program->backend != FARM_CPU) return to_status(program, program->driver.allocate(data, bytes), "allocating");
  return posix_memalign(data, 64, bytes) ? fail(FARM_NO_MEMORY, "the host is out of memory") : FARM_OK;
}

static void release(const FarmProgram *program, void *data) {
  if (program->backend == FARM_CPU) free(data);
  else if (data) clear_hip_error(program, program->driver.free(data));
}

/* Queues a copy with one of the driver's three functions for that. On a CPU, it copies at once. */
static int32_t transfer(const FarmProgram *program, int (*copy)(void *, const void *, size_t, void *), void *to,
                        const void *from, size_t bytes, void *stream) {
  if (bytes && program->backend == FARM_CPU) memmove(to, from, bytes);
  else if (bytes) return to_status(program, copy(to, from, bytes, stream), "copying");
  return FARM_OK;
}

static int32_t wait_for(const FarmProgram *program, void *stream) {
  if (program->backend == FARM_CPU) return FARM_OK;
  return to_status(program, program->driver.wait(stream), "waiting for the stream");
}

static int32_t transfer_now(FarmProgram *program, int (*copy)(void *, const void *, size_t, void *), void *to,
                            const void *from, size_t bytes, void *stream) {
  int before = 0;
  int32_t status = enter_device(program, &before);
  if (status) return status;
  if (!(status = transfer(program, copy, to, from, bytes, stream))) status = wait_for(program, stream);
  leave_device(program, before);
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
  int32_t status = enter_device(program, &before);
  if (status) return status;
  status = allocate(program, bytes, data);
  leave_device(program, before);
  return status;
}

void farm_buffer_free(FarmProgram *program, void *data) {
  int before = 0;
  if (enter_device(program, &before)) return;
  int mode = swap_capture_mode(program, RELAXED_CAPTURE);
  release(program, data);
  swap_capture_mode(program, mode);
  leave_device(program, before);
}
