"""The records that a block keeps for its asynchronous operations, and the routines' view of the simulator.

`Block` is the simulator's Extension (`simulator/runtime/records.ll`) with more fields behind it. The block's first
thread makes it, and it is freed, with everything that `allocate` gave, when the block ends.
"""

from workers.compiler.backends.emulation.hopper.routines import (
    Field,
    Place,
    Record,
    as_pointer,
    leave,
    routine,
    string,
    when,
    word,
)
from workers.compiler.backends.emulation.values import F64, U32, U64, Operand, Value, call, call_void, emit, pointer

DECLARATIONS = """
declare ptr @calloc(i64, i64)
declare void @free(ptr)
declare hidden i64 @farm_sim_check(ptr, i64, i64, i64, i64, i64)
declare hidden void @farm_sim_broken_rule(ptr, ptr, i64, i64)
declare hidden i64 @farm_sim_tick(ptr)
declare ptr @farm_sim_thread()
declare void @farm_sim_watch(i64, i32)
"""
MAX_WARPS = 32
# A vector clock has two times for each warp. What the warp did before the first has happened. What it wrote before the
# second, which is at FENCED plus the warp's number, has also passed a proxy fence.
CLOCK_WORDS, FENCED = 2 * MAX_WARPS, MAX_WARPS
# TMA and wgmma move shared memory in aligned chunks of this many bytes.
CHUNK_BYTES = 16
# These are the kinds of access and the origins of the simulator's `accesses.ll`.
READ, WRITE, _CACHED_READ = 0, 1, 3
GLOBAL, SHARED = -1, -2


class Event(Record):
    """The completion of a group of operations, or of one phase of an mbarrier."""

    # This event completes first, so waiting for this one waits for that too.
    previous = Field()
    # This is the clock when each warp learned of the completion, or 0 if it has not.
    seen_at = Field(MAX_WARPS)


class Groups(Record):
    """A sequence of events, which complete in order."""

    # New operations join this event. It is 0 until one needs it.
    open = Field()
    committed = Field()


class Chunk(Record):
    """What was last done to 16 bytes of shared memory."""

    # These are the events of the latest TMA copies into it and out of it.
    filled_by = Field()
    stored_by = Field()
    # This is the race check's stamp of the latest ordinary write, or 0 if TMA has written since.
    written = Field()
    # The event of each warp's latest wgmma that read it follows, with one word for each warp that the block has.
    read_by = Field(0)


class Warp(Record):
    """A warp's quarter of the wgmma that it is issuing: 16 rows of A and of the result, and all of B."""

    groups = Field(Groups.size // 8)
    fragments = Field(16 * 8, U32)
    # Each row of A, and each column of B, has room for the largest K.
    a = Field(16 * 32, F64)
    b = Field(256 * 32, F64)
    product = Field(16 * 256, F64)
    keeps_accumulator = Field()


class Lane(Record):
    """What each thread keeps for itself."""

    bulk_groups = Field(Groups.size // 8)
    # This is the event of its latest TMA store.
    last_store = Field()
    # The first is set from a wgmma.fence until a register is written outside a group; the second until the next commit.
    is_fenced = Field()
    is_in_group = Field()
    coordinates = Field(5)


class Block(Record):
    on_access = Field()
    on_end = Field()
    clocks = Field(MAX_WARPS * CLOCK_WORDS)
    # The simulator reads only the fields above.
    allocations = Field()
    threads = Field()
    warp_count = Field()
    chunks = Field()
    lanes = Field()
    warps = Field(MAX_WARPS)
    # This table has a word for every 8 bytes of shared memory, which points to the Barrier that is there, if any.
    mbarriers = Field()
    named_barriers = Field(16)
    # Some thread has fenced each warp's writes up to the first time. The second is what the first was when the block
    # last passed a barrier, and so is known to all. The third is the time of that barrier.
    fenced_by_any = Field(MAX_WARPS)
    fenced_for_all = Field(MAX_WARPS)
    settled_at = Field()
    acquired_maps = Field()
    has_unreleased_map = Field()


class Thread(Record):
    """The simulator's Thread, with what a routine can reach from it."""

    def _field(self, base: Value, record: str, *path: int) -> Place:
        indices = ", ".join(f"i32 {each}" for each in (0, *path))
        field = emit(pointer(0), f"getelementptr %{record}, {as_pointer(base)}, {indices}")
        return Place(emit(U64, f"ptrtoint {field} to i64"))

    def _of_run(self, *path: int) -> Place:
        return self._field(Place(self.address).get(), "Run", *path)

    @property
    def number(self) -> Value:
        return self._field(self.address, "Thread", 2).get()

    @property
    def warp_number(self) -> Value:
        return self.number >> 5

    @property
    def lane_number(self) -> Value:
        return self.number & 31

    @property
    def block_size(self) -> Value:
        x, y, z = (self._of_run(0, 1, axis).get() for axis in range(3))
        return x * y * z

    @property
    def shared_bytes(self) -> Value:
        return self._of_run(0, 10).get()

    @property
    def stamp(self) -> Value:
        return self._of_run(1).get() | self.number

    @property
    def barrier_time(self) -> Value:
        """The clock when the block last passed a barrier."""
        return self._of_run(3).get()

    @property
    def extension(self) -> Place:
        return self._of_run(10)

    @property
    def block(self) -> Block:
        return Block(self.extension.get())

    @property
    def clock(self) -> Place:
        """The vector clock of this thread's warp."""
        return self.block.clocks[self.warp_number * CLOCK_WORDS]

    @property
    def lane(self) -> Lane:
        return Lane(self.block.lanes.get() + self.number * Lane.size)

    def chunk(self, number: Value) -> Chunk:
        block = self.block
        return Chunk(block.chunks.get() + number * (block.warp_count.get() * 8 + Chunk.size))

    def tick(self) -> Value:
        """Advance the clock, and return a time that is later than every access so far."""
        return call("farm_sim_tick", U64, as_pointer(self.address))

    def check(self, origin: Operand, address: Value, size: Operand, alignment: int, kind: Operand) -> Value:
        """Put an access through the simulator's checks, and return the address in this process at which to make it."""
        arguments = (origin, address, size, alignment, kind)
        return call("farm_sim_check", U64, as_pointer(self.address), *map(word, arguments))

    def report(self, message: str, address: Operand = 0, size: Operand = 0) -> None:
        """Record a fault. With a size, the message goes on to name the access."""
        text = as_pointer(string(message))
        call_void("farm_sim_broken_rule", as_pointer(self.address), text, word(address), word(size))

    def require(self, condition: Value, message: str, result: "Operand | None" = None) -> None:
        """Unless a condition holds, record a fault and return from the routine."""
        with when(condition.equals(0)):
            self.report(message)
            leave(result)


def this_thread() -> Value:
    """Emit, in a kernel, the address of the running Thread, which is every routine's first argument."""
    return emit(U64, f"ptrtoint {call('farm_sim_thread', pointer(0))} to i64")


def only_reads(kind: Value) -> Value:
    return kind.equals(READ) | kind.equals(_CACHED_READ)


def zeroed(size: Operand) -> Value:
    return emit(U64, f"ptrtoint {call('calloc', pointer(0), word(size), word(1))} to i64")


@routine
def allocate(thread: Value, size: Value) -> Value:
    """Return zeroed memory that lasts until the block ends. The word in front of it links it to the rest."""
    allocations, memory = Thread(thread).block.allocations, zeroed(size + 8)
    Place(memory).set(allocations.get())
    allocations.set(memory)
    return memory + 8


def made_once(thread: Value, place: Place, size: int) -> Value:
    """Return the record that a place points to, and allocate it first if there is none."""
    with when(place.get().equals(0)):
        place.set(allocate(thread, size))
    return place.get()
