/* Picks the target that runs on this machine and loads it: farm_load, farm_load_from and farm_unload. */

static uint32_t crc32_of(const unsigned char *bytes, int64_t count) {
  uint32_t table[256], crc = ~0u;
  for (uint32_t byte = 0; byte < 256; byte++) {
    table[byte] = byte;
    for (int bit = 0; bit < 8; bit++) table[byte] = table[byte] >> 1 ^ (table[byte] & 1) * 0xEDB88320u;
  }
  while (count--) crc = crc >> 8 ^ table[(crc ^ *bytes++) & 255];
  return ~crc;
}

static FarmBackend backend_of(const Variant *variant) {
  return variant->kind == KIND_CPU ? FARM_CPU : variant->kind == KIND_HSACO ? FARM_HIP : FARM_CUDA;
}

static void unload_image(FarmProgram *program) {
  if (program->module) clear_hip_error(program, program->driver.unload(program->module));
  free(program->functions);
  program->module = program->functions = NULL;
}

/* Returns the bytes of dynamic shared memory that a launch of the variant's function `number` asks for. */
static unsigned dynamic_shared_bytes(const FarmKernel *kernel, const Variant *variant, size_t number) {
  if (kernel->version < KERNEL_SHARED_MEMORY_VERSION) return 0;
  return (unsigned)kernel->dynamic_shared_memory[variant - kernel->variants][number];
}

/* Loads a variant's image and finds its functions, or returns FARM_NO_DEVICE if it does not run on this device.
 *
 * CUDA's driver judges whether an image fits. An hsaco runs on one architecture and is offered to no other, since a
 * failed load would overwrite an error that the user's code has yet to read. Drivers trust an image's headers, so its
 * checksum is tested first. */
static int32_t load_image(FarmProgram *program, const Variant *variant) {
  size_t count = 0;
  while (variant->functions[count]) count++;
  /* A kernel that launches nothing has no image, and its `module` stays NULL. */
  if (!count) return FARM_OK;
  if (variant->kind == KIND_HSACO && strcmp(variant->target, program->target))
    return fail(FARM_NO_DEVICE, "it is for another architecture");
  if (crc32_of(variant->image, variant->image_bytes) != variant->image_crc32)
    return fail(FARM_BAD_KERNEL, "the %s code of %s is damaged", variant->target, program->kernel->name);
  if (!(program->functions = calloc(count, sizeof(void *)))) return fail(FARM_NO_MEMORY, "the host is out of memory");
  void *module = NULL;
  int result = program->driver.load(&module, variant->image);
  if (!result) program->module = module;
  for (size_t at = 0; at < count && !result; at++) {
    result = program->driver.function(&program->functions[at], module, variant->functions[at]);
    /* On CUDA, a block has only 48 KiB of static and dynamic shared memory together, unless its function opts in. */
    int shared = (int)dynamic_shared_bytes(program->kernel, variant, at);
    if (!result && shared && program->backend == FARM_CUDA)
      result = program->driver.set_function_attribute(program->functions[at], CUDA_MAX_DYNAMIC_SHARED_BYTES, shared);
  }
  if (result) unload_image(program);
  int32_t status = to_status(program, result, "loading");
  return status == FARM_FAILED ? FARM_NO_DEVICE : status;
}

/* Loads the first variant that runs on the program's backend, or else picks one that is compiled at its first call.
 * The latter holds only IR, so it serves any backend, whichever it was built for. It adds to `reasons` why each other
 * was passed over. */
static int32_t pick_variant(FarmProgram *program, char *reasons, size_t room) {
  const FarmKernel *kernel = program->kernel;
  const Variant *jit = NULL, *end = kernel->variants + kernel->variant_count;
  int has_code = 0, before = 0;
  for (const Variant *variant = kernel->variants; variant < end; variant++) {
    has_code |= backend_of(variant) == program->backend;
    if (!variant->entry && !jit) jit = variant;
  }
  if (!has_code && !jit) return FARM_NO_DEVICE;
  int32_t status = program->backend == FARM_CPU ? FARM_OK : open_driver(program);
  if (status || (status = enter_device(program, &before))) return append(reasons, room, "\n  %s", last_error), status;

  name_architecture(program);
  int mode = swap_capture_mode(program, RELAXED_CAPTURE);
  status = FARM_NO_DEVICE;
  for (const Variant *variant = kernel->variants; variant < end && status == FARM_NO_DEVICE; variant++) {
    if (!variant->entry || backend_of(variant) != program->backend) continue;
    if (program->backend != FARM_CPU) status = load_image(program, variant);
    else status = cpu_supports(variant->target) ? FARM_OK : fail(FARM_NO_DEVICE, "this CPU lacks its instructions");
    if (status) append(reasons, room, "\n  %s: %s", variant->target, last_error);
    else snprintf(program->target, sizeof program->target, "%s", (program->variant = variant)->target);
  }
  if (status == FARM_NO_DEVICE && jit) program->variant = jit, status = FARM_OK;
  if (status == FARM_NO_DEVICE && program->backend != FARM_CPU) {
    char name[256] = "";
    clear_hip_error(program, program->driver.device_name(name, sizeof name - 1, program->device));
    append(reasons, room, "\n  the device is %s, %s", name, program->target);
  }
  swap_capture_mode(program, mode);
  leave_device(program, before);
  return status;
}

/* Does the work of farm_load_from. For a kernel that was compiled at a call, `parent` is the program called. */
static int32_t load(const FarmKernel *kernel, FarmBackend backend, const char *folder, const FarmProgram *parent,
                    FarmProgram **loaded) {
  *loaded = NULL;
  if (!kernel || memcmp(&kernel->magic, KERNEL_MAGIC, sizeof kernel->magic))
    return fail(FARM_BAD_KERNEL, "this is not a kernel that kernel-farm linked");
  if (kernel->version < KERNEL_FIRST_VERSION || kernel->version > KERNEL_LATEST_VERSION)
    return fail(FARM_BAD_KERNEL,
                "the kernel has format %lld, and this farm.c reads up to %d: use the one that came with it",
                (long long)kernel->version, KERNEL_LATEST_VERSION);
  FarmProgram *program = malloc(sizeof *program);
  if (!program) return fail(FARM_NO_MEMORY, "the host is out of memory");

  static const FarmBackend order[] = {FARM_CUDA, FARM_HIP, FARM_CPU};
  char reasons[2048] = "", held[1024] = "";
  int32_t status = FARM_NO_DEVICE;
  for (size_t at = 0; at < sizeof order / sizeof *order && status == FARM_NO_DEVICE; at++) {
    *program = (FarmProgram){.kernel = kernel, .backend = order[at], .compiling = PTHREAD_MUTEX_INITIALIZER,
                             .recording = PTHREAD_MUTEX_INITIALIZER};
    if (backend == FARM_ANY || backend == order[at]) status = pick_variant(program, reasons, sizeof reasons);
  }
  if (!status) {
    if ((status = load_weights(program, folder, parent))) farm_unload(program);
    else *loaded = program;
    return status;
  }
  free(program);
  for (int64_t at = 0; at < kernel->variant_count; at++)
    append(held, sizeof held, "%s%s", at ? ", " : "", kernel->variants[at].target);
  if (status != FARM_NO_DEVICE) return status;
  return fail(status, "none of the targets of %s runs here. It holds %s%s", kernel->name, held, reasons);
}

int32_t farm_load_from(const FarmKernel *kernel, FarmBackend backend, const char *weights, FarmProgram **loaded) {
  return load(kernel, backend, weights, NULL, loaded);
}

int32_t farm_load(const FarmKernel *kernel, FarmBackend backend, FarmProgram **loaded) {
  return load(kernel, backend, NULL, NULL, loaded);
}

/* Notes where a call's work ends, so that unloading can wait for just that. Waiting for the whole device would break
 * any graph capture that is open. Returns the driver's result. */
static int record_end_of_call(FarmProgram *program, void *stream) {
  const Driver *driver = &program->driver;
  int is_captured = 0, result = program->module ? driver->capture_status(stream, &is_captured) : 0;
  if (result || is_captured || !program->module) return clear_hip_error(program, result);
  pthread_mutex_lock(&program->recording);
  LastCall *last = program->last_calls;
  /* The per-thread stream has one handle, but is a different stream in each thread. */
  int is_per_thread = (uintptr_t)stream == PER_THREAD_STREAM;
  while (last && (last->stream != stream || (is_per_thread && !pthread_equal(last->thread, pthread_self()))))
    last = last->next;
  if (!last && (last = malloc(sizeof *last))) {
    *last = (LastCall){stream, NULL, pthread_self(), program->last_calls};
    program->last_calls = last;
  }
  if (last && !last->event) result = driver->new_event(&last->event, EVENT_WITHOUT_TIMING);
  if (last && !result) result = driver->record(last->event, stream);
  pthread_mutex_unlock(&program->recording);
  /* If no event could be recorded, waiting now leaves nothing for farm_unload to wait for. */
  return last && !clear_hip_error(program, result) ? 0 : clear_hip_error(program, driver->wait(stream));
}

void farm_unload(FarmProgram *program) {
  int before = 0;
  if (!program) return;
  /* The library that `compiled` came from stays open, since it may have started threads. */
  farm_unload(program->compiled);
  int has_device = !enter_device(program, &before), mode = 0;
  if (has_device) {
    mode = swap_capture_mode(program, RELAXED_CAPTURE);
    for (const LastCall *last = program->last_calls; last; last = last->next) {
      if (!last->event) continue;
      clear_hip_error(program, program->driver.finish_event(last->event));
      clear_hip_error(program, program->driver.destroy_event(last->event));
    }
    unload_image(program);
  }
  unload_weights(program, has_device);
  if (has_device) {
    swap_capture_mode(program, mode);
    leave_device(program, before);
  }
  for (LastCall *last; (last = program->last_calls); free(last)) program->last_calls = last->next;
  free(program);
}

FarmBackend farm_backend(const FarmProgram *program) { return program->backend; }

const char *farm_target(const FarmProgram *program) { return program->target; }

int64_t farm_workspace_bytes(FarmProgram *program) {
  pthread_mutex_lock(&program->compiling);
  /* A JIT kernel has no entry, and answers with its compiled code once it has some. */
  const FarmProgram *actual = program->variant->entry || !program->compiled ? program : program->compiled;
  pthread_mutex_unlock(&program->compiling);
  return actual->variant->workspace_bytes;
}
