/* Launches on the simulated GPU, which also runs emulated kernels. It has the CPU's memory.
 *
 * Its scheduler and its checks are in each image, from workers/compiler/backends/simulator/runtime/, whose records.ll
 * defines SimulatedLaunch. Stored images read that layout, so it only grows. */

enum { MAX_BLOCK_THREADS = 1024, THREAD_WORDS = 11, SHARED_START = 1 << 20, IN_ANOTHER_BLOCK = -2 };
/* These stand in a fault's `other_thread`, and tell one variety of a race, and one of a divergence, from the rest. */
enum { COPY_IN_FLIGHT = -3, WARP_WIDE = -3 };

typedef struct {
  char *start, *end;
} Bounds;

typedef struct {
  int64_t grid[3], block[3], current_block[3], warp_size;
  void **arguments;
  void *shared_memory;
  const Bounds *buffers;
  int64_t buffer_count;
  void *threads;
  struct {
    int64_t kind, address, bytes, thread, block[3], other_thread;
  } fault;
  int64_t shared_bytes;
} SimulatedLaunch;

typedef struct {
  void (*launch)(SimulatedLaunch *, void *thread_function);
  int64_t warp_size;
} Simulator;

/* The buffers that kernels may access. Arguments may be overlapping views, and a pointer belongs to the first buffer
 * that holds it, so later starts come first, and of equal starts the longer. */
typedef struct {
  Bounds *all;
  size_t count, capacity;
} Buffers;

static int comes_before(Bounds one, Bounds other) {
  return one.start == other.start ? one.end > other.end : one.start > other.start;
}

static int32_t add_buffer(Buffers *buffers, const void *data, size_t bytes) {
  if (!data || !bytes) return FARM_OK;
  if (buffers->count == buffers->capacity) {
    Bounds *more = realloc(buffers->all, (2 * buffers->capacity + 16) * sizeof *more);
    if (!more) return out_of_host_memory();
    buffers->all = more;
    buffers->capacity = 2 * buffers->capacity + 16;
  }
  Bounds new = {(char *)data, (char *)data + bytes}, *place = buffers->all + buffers->count++;
  for (; place > buffers->all && comes_before(new, place[-1]); place--) *place = place[-1];
  *place = new;
  return FARM_OK;
}

static void remove_buffer(Buffers *buffers, const void *data) {
  size_t at = 0;
  while (at < buffers->count && buffers->all[at].start != data) at++;
  if (at < buffers->count) memmove(buffers->all + at, buffers->all + at + 1, (--buffers->count - at) * sizeof(Bounds));
}

static int32_t describe_fault(const char *function, const SimulatedLaunch *launch) {
  long long offset = launch->fault.address - SHARED_START, rival = launch->fault.other_thread;
  char access[128] = "", other[64] = "";
  append(access, sizeof access, "an access of %lld bytes at ", (long long)launch->fault.bytes);
  if (offset >= 0 && offset < SHARED_START) append(access, sizeof access, "offset %lld of shared memory", offset);
  else append(access, sizeof access, "0x%llx", (long long)launch->fault.address);
  /* Where many threads made the earlier access, only the first is remembered, and that may be this one. */
  if (rival == IN_ANOTHER_BLOCK) append(other, sizeof other, "another block");
  else if (rival == launch->fault.thread) append(other, sizeof other, "another thread");
  else append(other, sizeof other, "thread %lld", rival);
  switch (launch->fault.kind) {
    case 1: fail(0, "%s is out of bounds", access); break;
    case 2: fail(0, "%s is not aligned as the kernel claims", access); break;
    case 3:
      if (rival == COPY_IN_FLIGHT)
        fail(0, "data race: %s conflicts with an asynchronous copy that has not been waited for", access);
      else
        fail(0, "data race: %s conflicts with one by %s; one of them writes, and no barrier is between them", access,
             other);
      break;
    case 4: fail(0, "%s reads shared memory that was never written", access); break;
    case 5: fail(0, "%s goes through the read-only cache, but the kernel has written there", access); break;
    case 6: fail(0, "a barrier is not reached by all threads: %s has ended, or waits at another barrier", other); break;
    case 7:
      if (rival == WARP_WIDE) fail(0, "a matrix instruction is not reached by all the lanes of its warp");
      else fail(0, "a shuffle is not reached by all the lanes that it names");
      break;
    case 8: fail(0, "the kernel trapped"); break;
    case 10: fail(0, "%s%s%s", (const char *)(intptr_t)rival, launch->fault.bytes ? ": " : "",
                  launch->fault.bytes ? access : ""); break;
    default: fail(0, "there is no memory left for the simulated threads");
  }
  const int64_t *block = launch->fault.block;
  return fail(FARM_FAILED, "%s: %s (thread %lld of block (%lld, %lld, %lld))", function, last_error,
              (long long)launch->fault.thread, (long long)block[0], (long long)block[1], (long long)block[2]);
}

/* Runs one launch. `shared_bytes` counts a block's static and dynamic shared memory together. */
static int32_t simulate(const Simulator *simulator, const Function *function, size_t shared_bytes, const int64_t *grid,
                        const int64_t *block, void **arguments, Buffers *buffers) {
  SimulatedLaunch launch = {.warp_size = simulator->warp_size, .arguments = arguments,
                            .shared_bytes = (int64_t)shared_bytes};
  int64_t threads = 1;
  for (int axis = 0; axis < 3; axis++) {
    launch.grid[axis] = grid[axis];
    launch.block[axis] = block[axis];
    if (grid[axis] < 1 || block[axis] < 1 || block[axis] > MAX_BLOCK_THREADS ||
        (threads *= block[axis]) > MAX_BLOCK_THREADS)
      return fail(FARM_FAILED, "no GPU can launch %s with %lld blocks of %lld threads along axis %d", function->name,
                  (long long)grid[axis], (long long)block[axis], axis);
  }
  int32_t status = FARM_OK;
  /* Only an old image keeps its threads here. A new one allocates its own, which are larger. */
  if (posix_memalign(&launch.shared_memory, 64, shared_bytes + 1) ||
      !(launch.threads = calloc((size_t)threads, THREAD_WORDS * sizeof(int64_t))))
    status = out_of_host_memory();
  /* An old image finds its shared memory among the buffers. */
  if (!status && !(status = add_buffer(buffers, launch.shared_memory, shared_bytes))) {
    launch.buffers = buffers->all;
    launch.buffer_count = (int64_t)buffers->count;
    simulator->launch(&launch, function->handle);
    remove_buffer(buffers, launch.shared_memory);
  }
  free(launch.shared_memory);
  free(launch.threads);
  return launch.fault.kind ? describe_fault(function->name, &launch) : status;
}

/* Launches a function that has no host code, such as one from another compiler. */
static PyObject *simulate_alone(PyObject *module, PyObject *given) {
  Simulator simulator;
  Function function = {0};
  Buffers buffers = {0};
  Py_ssize_t shared_bytes;
  int64_t grid[3], block[3];
  void *library, **arguments;
  PyObject *arrays;
  if (!PyArg_ParseTuple(given, "KLsn(LLL)(LLL)KO!", &library, &simulator.warp_size, &function.name, &shared_bytes, grid,
                        grid + 1, grid + 2, block, block + 1, block + 2, &arguments, &PyTuple_Type, &arrays))
    return NULL;
  if (!(simulator.launch = symbol_in(library, "farm_sim_launch", "")) ||
      !(function.handle = symbol_in(library, function.name, "_thread")))
    return raise_status(FARM_BAD_KERNEL);
  int32_t status = FARM_OK;
  for (Py_ssize_t at = 0; at < PyTuple_Size(arrays) && !status; at++) {
    FarmBuffer memory;
    if (read_memory(PyTuple_GetItem(arrays, at), &memory)) {
      free(buffers.all);
      return NULL;
    }
    status = add_buffer(&buffers, memory.data, memory.bytes);
  }
  if (!status)
    WITHOUT_GIL(status = simulate(&simulator, &function, (size_t)shared_bytes, grid, block, arguments, &buffers));
  free(buffers.all);
  return none_or_raise(status);
}
