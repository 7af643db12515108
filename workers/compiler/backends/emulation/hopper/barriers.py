"""Models mbarriers and named barriers.

Both count arrivals, complete a phase when the last one comes, and hand the arrivers' vector clocks to those who wait.
An mbarrier's phase also waits for the bytes of TMA loads. Its 8 bytes in shared memory are opaque, so its state is kept
beside them. A thread that has to wait suspends until the number of the phase changes.
"""

from workers.compiler.backends.emulation.hopper import ordering
from workers.compiler.backends.emulation.hopper.routines import (
    Field,
    Place,
    Record,
    copy,
    leave,
    loop,
    routine,
    when,
    word,
)
from workers.compiler.backends.emulation.hopper.state import (
    CLOCK_WORDS,
    READ,
    SHARED,
    WRITE,
    Groups,
    Thread,
    allocate,
    made_once,
    this_thread,
)
from workers.compiler.backends.emulation.values import BOOL, U32, Operand, Value, call_void
from workers.compiler.backends.simulator.runtime.build import SHARED_START

# An mbarrier's counts of arrivals and of bytes are both below this.
_COUNT_LIMIT = 2**20


class Barrier(Record):
    # This comes first, so that a thread waits on the record's own address.
    phase = Field()
    expected = Field()
    arrived = Field()
    # This many bytes are expected and have not come. It wraps below zero if they come before they are announced.
    bytes_due = Field()
    phases = Field(Groups.size // 8)
    # These are the vector clocks of all the arrivals so far, and of those up to the end of the last phase.
    gathered = Field(CLOCK_WORDS)
    published = Field(CLOCK_WORDS)


def _slot(me: Thread, address: Value) -> Place:
    return Place(me.block.mbarriers.get())[(address - SHARED_START).minimum(me.shared_bytes) / 8]


@routine
def initialize(thread: Value, address: Value, count: Value) -> None:
    me = Thread(thread)
    me.require(count - 1 < _COUNT_LIMIT - 1, "an mbarrier's count is not between 1 and 2^20 - 1")
    me.check(SHARED, address, 8, 8, WRITE)
    barrier = Barrier(allocate(thread, Barrier.size))
    barrier.expected.set(count)
    _slot(me, address).set(barrier.address)


@routine
def find(thread: Value, address: Value) -> Value:
    """Return the mbarrier at an address in shared memory. If there is none, record a fault and return a dummy."""
    me = Thread(thread)
    barrier = _slot(me, address).get()
    with when(barrier.equals(0)):
        me.report("an mbarrier is used that is not initialized", address, 8)
        leave(allocate(thread, Barrier.size))
    # As a read, this races with an initialization or an invalidation that nothing orders it with.
    me.check(SHARED, address, 8, 8, READ)
    return barrier


@routine
def invalidate(thread: Value, address: Value) -> None:
    find(thread, address)
    Thread(thread).check(SHARED, address, 8, 8, WRITE)


@routine
def update(thread: Value, record: Value, arrivals: Value, bytes_due: Value, releases: Value) -> Value:
    """Add to a barrier's counts, complete its phase if nothing more is due, and return the phase that it was in."""
    me, barrier = Thread(thread), Barrier(record)
    phase = barrier.phase.get()
    with when(releases):
        ordering.release(thread, barrier.gathered.address)
    barrier.arrived.add(arrivals)
    barrier.bytes_due.add(bytes_due)
    me.require(barrier.arrived.get() <= barrier.expected.get(), "a barrier gets more arrivals than it expects", phase)
    is_in_range = barrier.bytes_due.get() + (_COUNT_LIMIT - 1) < 2 * _COUNT_LIMIT - 1
    me.require(is_in_range, "an mbarrier's count of bytes reaches 2^20", phase)
    with when(barrier.arrived.get().equals(barrier.expected.get()) & barrier.bytes_due.get().equals(0)):
        barrier.phase.add(1)
        barrier.arrived.set(0)
        ordering.commit(thread, barrier.phases.address)
        copy(barrier.published.address, barrier.gathered.address, 8 * CLOCK_WORDS)
    return phase


@routine
def has_passed(thread: Value, record: Value, parity: Value) -> Value:
    """Say whether the latest phase of this parity is complete. If it is, the thread is now ordered after it."""
    barrier = Barrier(record)
    with when(((barrier.phase.get() ^ parity) & 1).equals(0)):
        leave(0)
    ordering.acquire(thread, barrier.published.address)
    ordering.wait(thread, Groups(barrier.phases.address).committed.get(), 0)
    return word(1)


@routine
def phase_of(record: Value) -> Value:
    return Barrier(record).phase.get()


def _suspend(record: Value) -> None:
    call_void("farm_sim_watch", record, phase_of(record).to(U32))


def try_wait(address: Value, parity: Value) -> Value:
    """Emit `mbarrier.try_wait`. It fails only once no other thread can go on, as if it had timed out."""
    record = find(this_thread(), address)
    with when(has_passed(this_thread(), record, parity).equals(0)):
        _suspend(record)
    return has_passed(this_thread(), record, parity).to(BOOL)


@routine
def named(thread: Value, number: Value, count: Value) -> Value:
    """Return the named barrier with this number, for `count` threads, or for the whole block if that is 0."""
    me = Thread(thread)
    barrier = Barrier(made_once(thread, me.block.named_barriers[number & 15], Barrier.size))
    is_valid = (number < 16) & (count & 31).equals(0)
    me.require(is_valid, "a named barrier's number is over 15, or its count is not a multiple of 32", barrier.address)
    wanted = count + count.equals(0).to(count.type) * me.block_size
    agrees = barrier.arrived.get().equals(0) | barrier.expected.get().equals(wanted)
    me.require(agrees, "the threads at a named barrier disagree about its count", barrier.address)
    barrier.expected.set(wanted)
    return barrier.address


@routine
def leave_named(thread: Value, record: Value) -> None:
    ordering.acquire(thread, Barrier(record).published.address)


def meet(number: Value, count: Operand, *, waits: bool) -> None:
    """Emit `bar.sync` on a named barrier, or without `waits`, `bar.arrive`."""
    record = named(this_thread(), number, count)
    phase = update(this_thread(), record, 1, 0, 1)
    if waits:
        with loop(0, lambda _: phase_of(record).equals(phase), lambda same: same):
            _suspend(record)
        leave_named(this_thread(), record)
