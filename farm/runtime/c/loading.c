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

/* Returns the function's entry in the program's table, or else the empty entry where it belongs. */
static Function *entry_for(const FarmProgram *program, const char *name) {
  uint64_t hash = 0;
  for (const char *at = name; *at; at++) hash = hash * 33 + (unsigned char)*at;
  size_t at = hash_of(hash, program->function_bits), last = ((size_t)1 << program->function_bits) - 1;
  while (program->functions[at].name && strcmp(program->functions[at].name, name)) at = (at + 1) & last;
  return &program->functions[at];
}

/* Makes the table of the variant's functions, still without their handles. It is at most half full. */
static int32_t index_functions(FarmProgram *program) {
  const FarmKernel *kernel = program->kernel;
  const Variant *variant = program->variant;
  size_t count = 0;
  while (variant->functions[count]) count++;
  program->function_bits = 65 - __builtin_clzll(count | 1);
  if (!(program->functions = calloc((size_t)1 << program->function_bits, sizeof(Function))))
    return out_of_host_memory();
  int has_shared = kernel->version >= KERNEL_SHARED_MEMORY_VERSION;
  for (size_t at = 0; at < count; at++) {
    int64_t shared = has_shared ? kernel->dynamic_shared_memory[variant - kernel->variants][at] : 0;
    *entry_for(program, variant->functions[at]) = (Function){variant->functions[at], NULL, at, (unsigned)shared};
  }
  return FARM_OK;
}

/* Loads the variant's image and finds its functions, or returns FARM_NO_DEVICE if it does not run on this GPU.
 *
 * CUDA's driver judges whether an image fits. An hsaco runs on one architecture and is offered to no other, since a
 * failed load would overwrite an error that the user's code has yet to read. Drivers trust an image's headers, so its
 * checksum is tested first. */
static int32_t load_image(FarmProgram *program) {
  const Variant *variant = program->variant;
  const Device *device = program->device;
  const Driver *driver = device->driver;
  /* A kernel that launches nothing has no image, and its `module` stays NULL. */
  if (!variant->functions[0]) return FARM_OK;
  if (variant->kind == KIND_HSACO && strcmp(variant->target, device->architecture))
    return fail(FARM_NO_DEVICE, "it is for another architecture than %s", device->architecture);
  if (!program->is_from_python && crc32_of(variant->image, variant->image_bytes) != variant->image_crc32)
    return fail(FARM_BAD_KERNEL, "the %s code of %s is damaged", variant->target, program->kernel->name);
  void *module = NULL;
  int result = driver->load(&module, variant->image);
  if (!result) program->module = module;
  for (const char *const *name = variant->functions; *name && !result; name++) {
    Function *function = entry_for(program, *name);
    result = driver->function(&function->handle, module, *name);
    /* On CUDA, a block has only 48 KiB of static and dynamic shared memory together, unless its function opts in. */
    int shared = (int)function->dynamic_shared_bytes;
    if (!result && shared && device->backend == FARM_CUDA)
      result = driver->set_function_attribute(function->handle, CUDA_MAX_DYNAMIC_SHARED_BYTES, shared);
  }
  int32_t status = to_status(driver, result, "loading");
  return status == FARM_FAILED ? FARM_NO_DEVICE : status;
}

void farm_unload(FarmProgram *program) {
  if (!program) return;
  /* The library that `compiled` came from stays open, since an old one may have started threads. */
  farm_unload(program->compiled);
  Device *device = program->device;
  const Driver *driver = device->driver;
  int before = 0, has_device = !enter_device(device, &before);
  int mode = has_device ? swap_capture_mode(device, RELAXED_CAPTURE) : 0;
  while (program->last_calls) {
    LastCall *last = program->last_calls;
    program->last_calls = last->next;
    if (has_device && last->event) {
      clear_hip_error(driver, driver->finish_event(last->event));
      clear_hip_error(driver, driver->destroy_event(last->event));
    }
    free(last);
  }
  if (has_device && program->module) clear_hip_error(driver, driver->unload(program->module));
  unload_weights(program, has_device);
  if (!__atomic_sub_fetch(&device->programs, 1, __ATOMIC_ACQ_REL) && has_device)
    release_idle_memory(device, IDLE_OR_CAPTURED);
  if (has_device) {
    swap_capture_mode(device, mode);
    leave_device(device, before);
  }
  if (program->persistent) munmap(program->persistent, program->persistent_bytes);
  free(program->functions);
  free(program);
}

/* What to load, and where its weights are. For a kernel that was compiled at a call, `parent` is the program called. */
typedef struct {
  const FarmKernel *kernel;
  const char *folder;
  const FarmProgram *parent;
  int is_from_python;
} Source;

/* Loads one variant and the kernel's weights. A variant that has no entry has no code yet, and gets only the
 * weights. */
static int32_t load_variant(const Source *source, const Variant *variant, Device *device, FarmProgram **loaded) {
  int before = 0;
  int32_t status = enter_device(device, &before);
  if (status) return FARM_NO_DEVICE;
  FarmProgram *program = malloc(sizeof *program);
  if (!program) {
    leave_device(device, before);
    return out_of_host_memory();
  }
  *program = (FarmProgram){.kernel = source->kernel, .variant = variant, .device = device,
                           .is_from_python = source->is_from_python, .compiling = PTHREAD_MUTEX_INITIALIZER,
                           .recording = PTHREAD_MUTEX_INITIALIZER};
  __atomic_add_fetch(&device->programs, 1, __ATOMIC_ACQ_REL);
  /* A program may be loaded while a graph is being captured. */
  int mode = swap_capture_mode(device, RELAXED_CAPTURE);
  /* Python also loads device code that has no host code, and launches its functions itself. */
  int has_functions = variant->entry || source->is_from_python;
  if (has_functions && !(status = index_functions(program)) && is_gpu(device)) status = load_image(program);
  if (!status) status = load_weights(program, source->folder, source->parent);
  swap_capture_mode(device, mode);
  leave_device(device, before);
  if (status) farm_unload(program);
  else *loaded = program;
  return status;
}

/* Loads the first variant that runs on this backend, or else one that is compiled at its first call. The latter holds
 * only IR, so it serves any backend, whichever it was built for. It adds to `reasons` why each other was passed
 * over. */
static int32_t load_best(const Source *source, FarmBackend backend, char *reasons, size_t room, FarmProgram **loaded) {
  const FarmKernel *kernel = source->kernel;
  const Variant *jit = NULL, *end = kernel->variants + kernel->variant_count;
  int has_code = 0, ordinal;
  for (const Variant *variant = kernel->variants; variant < end; variant++) {
    has_code |= backend_of(variant) == backend;
    if (!variant->entry && !jit) jit = variant;
  }
  if (!has_code && !jit) return FARM_NO_DEVICE;
  Device *device = source->parent ? source->parent->device : &the_cpu;
  void *context;
  int32_t status = FARM_OK;
  if (backend != device->backend && !(status = current_gpu(backend, &ordinal, &context)))
    status = open_gpu(backend, ordinal, context, &device);
  if (status) {
    append(reasons, room, "\n  %s", last_error);
    return status;
  }

  status = FARM_NO_DEVICE;
  for (const Variant *variant = kernel->variants; variant < end && status == FARM_NO_DEVICE; variant++) {
    if (!variant->entry || backend_of(variant) != backend) continue;
    if (is_gpu(device) || cpu_supports(variant->target)) status = load_variant(source, variant, device, loaded);
    else fail(status, "this CPU lacks its instructions");
    if (status) append(reasons, room, "\n  %s: %s", variant->target, last_error);
  }
  if (status == FARM_NO_DEVICE && jit) status = load_variant(source, jit, device, loaded);
  if (status == FARM_NO_DEVICE && is_gpu(device)) {
    char name[256] = "";
    clear_hip_error(device->driver, device->driver->device_name(name, sizeof name - 1, device->ordinal));
    append(reasons, room, "\n  the device is %s, %s", name, device->architecture);
  }
  return status;
}

static int32_t load(const FarmKernel *kernel, FarmBackend backend, const char *folder, const FarmProgram *parent,
                    FarmProgram **loaded) {
  *loaded = NULL;
  if (!kernel || memcmp(&kernel->magic, KERNEL_MAGIC, sizeof kernel->magic))
    return fail(FARM_BAD_KERNEL, "this is not a kernel that kernel-farm linked");
  if (kernel->version < KERNEL_FIRST_VERSION || kernel->version > KERNEL_LATEST_VERSION)
    return fail(FARM_BAD_KERNEL,
                "the kernel has format %lld, and this farm.c reads up to %d: use the one that came with it",
                (long long)kernel->version, KERNEL_LATEST_VERSION);
  static const FarmBackend order[] = {FARM_CUDA, FARM_HIP, FARM_CPU};
  char path[PATH_BYTES], reasons[2048] = "", held[1024] = "";
  const Source source = {kernel, folder || !weight_count(kernel) ? folder : default_folder(kernel, path), parent, 0};
  int32_t status = FARM_NO_DEVICE;
  for (size_t at = 0; at < sizeof order / sizeof *order && status == FARM_NO_DEVICE; at++)
    if (backend == FARM_ANY || backend == order[at])
      status = load_best(&source, order[at], reasons, sizeof reasons, loaded);
  if (status != FARM_NO_DEVICE) return status;
  for (int64_t at = 0; at < kernel->variant_count; at++)
    append(held, sizeof held, "%s%s", at ? ", " : "", kernel->variants[at].target);
  return fail(status, "none of the targets of %s runs here. It holds %s%s", kernel->name, held, reasons);
}

int32_t farm_load_from(const FarmKernel *kernel, FarmBackend backend, const char *weights, FarmProgram **loaded) {
  return load(kernel, backend, weights, NULL, loaded);
}

int32_t farm_load(const FarmKernel *kernel, FarmBackend backend, FarmProgram **loaded) {
  return load(kernel, backend, NULL, NULL, loaded);
}

FarmBackend farm_backend(const FarmProgram *program) { return program->device->backend; }

const char *farm_target(const FarmProgram *program) {
  return program->variant->entry ? program->variant->target : program->device->architecture;
}

int64_t farm_workspace_bytes(FarmProgram *program) {
  pthread_mutex_lock(&program->compiling);
  /* A JIT kernel has no entry, and answers with its compiled code once it has some. */
  const FarmProgram *actual = program->variant->entry || !program->compiled ? program : program->compiled;
  pthread_mutex_unlock(&program->compiling);
  return actual->variant->workspace_bytes;
}
