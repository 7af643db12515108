"""Decides what has happened before a thread's access, and checks each access to shared memory against that.

Three things order an access after an asynchronous operation or another warp's access: the warp's own wait for the
operation's event, a barrier of the whole block, and the vector clocks that mbarriers and named barriers carry from the
warps that arrive to the warps that wait. Clocks are kept for warps, so what one lane learns counts for all 32.
"""

from workers.compiler.backends.emulation.hopper.routines import (
    Place,
    as_pointer,
    copy,
    each,
    leave,
    loop,
    nonzero,
    routine,
    when,
    word,
)
from workers.compiler.backends.emulation.hopper.state import (
    CHUNK_BYTES,
    FENCED,
    MAX_WARPS,
    READ,
    SHARED,
    Block,
    Chunk,
    Event,
    Groups,
    Lane,
    Thread,
    allocate,
    only_reads,
    zeroed,
)
from workers.compiler.backends.emulation.values import Value, call_void, where
from workers.compiler.backends.simulator.runtime.build import SHARED_START


@routine
def start_block(thread: Value) -> None:
    """Make the block's records, unless an earlier thread has."""
    me = Thread(thread)
    with when(me.extension.get()):
        leave()
    me.extension.set(zeroed(Block.size))
    block, warps = me.block, me.block_size + 31 >> 5
    block.on_access.set(on_access.address)
    block.on_end.set(on_end.address)
    block.threads.set(me.block_size)
    block.warp_count.set(warps)
    block.chunks.set(allocate(thread, (me.shared_bytes / CHUNK_BYTES + 1) * (warps * 8 + Chunk.size)))
    block.mbarriers.set(allocate(thread, me.shared_bytes + 16))
    block.lanes.set(allocate(thread, me.block_size * Lane.size))


@routine
def on_end(thread: Value) -> None:
    """Check that no TMA store outlives the shared memory that it reads, and free the block's records."""
    me = Thread(thread)
    block = me.block
    with each(block.threads.get()) as number:
        store = Lane(block.lanes.get() + number * Lane.size).last_store.get()
        with when(store), when(Event(store).seen_at[number >> 5].get().equals(0)):
            me.report("the block ends while a TMA store may still read its shared memory")
    with loop(block.allocations.get(), nonzero, lambda _: block.allocations.get()) as memory:
        block.allocations.set(Place(memory).get())
        call_void("free", as_pointer(memory))
    call_void("free", as_pointer(block.address))
    me.extension.set(0)


@routine
def open_event(thread: Value, groups: Value) -> Value:
    """Return the event that an operation joins if it starts now."""
    sequence = Groups(groups)
    with when(sequence.open.get().equals(0)):
        sequence.open.set(allocate(thread, Event.size))
        Event(sequence.open.get()).previous.set(sequence.committed.get())
    return sequence.open.get()


@routine
def commit(thread: Value, groups: Value) -> None:
    """Close the open event. An empty group counts like any other."""
    Groups(groups).committed.set(open_event(thread, groups))
    Groups(groups).open.set(0)


@routine
def wait(thread: Value, latest: Value, pending: Value) -> None:
    """Let this warp see the completion of an event and its predecessors, except for the latest `pending` of them."""
    me = Thread(thread)
    with when(nonzero(pending) & nonzero(latest)):
        wait(thread, Event(latest).previous.get(), pending - 1)
        leave()
    now = me.tick()
    with loop(latest, nonzero, lambda event: Event(event).previous.get()) as event:
        seen_at = Event(event).seen_at[me.warp_number]
        with when(seen_at.get()):
            leave()
        seen_at.set(now)


def _horizon(me: Thread, warp: Value) -> Value:
    """Return the time before which whatever another warp did has happened, for this thread."""
    return me.clock[warp].get().maximum(me.barrier_time)


@routine
def is_pending(thread: Value, event: Value) -> Value:
    """Say whether there is an event, and nothing orders this thread after its completion."""
    me = Thread(thread)
    with when(event.equals(0)):
        leave(0)
    seen_at = Event(event).seen_at
    with when(seen_at[me.warp_number].get()):
        leave(0)
    with each(me.block.warp_count.get()) as warp:
        time = seen_at[warp].get()
        with when(nonzero(time) & (time < _horizon(me, warp))):
            leave(0)
    return word(1)


def _merge(me: Thread, target: Place, source: Place) -> None:
    with each(me.block.warp_count.get()) as warp:
        for entry in (warp, warp + FENCED):
            target[entry].raise_to(source[entry].get())


@routine
def release(thread: Value, clock: Value) -> None:
    """Add what this warp has done and learned so far to a barrier's vector clock."""
    me = Thread(thread)
    _merge(me, Place(clock), me.clock)
    Place(clock)[me.warp_number].set(me.tick())


@routine
def acquire(thread: Value, clock: Value) -> None:
    me = Thread(thread)
    _merge(me, me.clock, Place(clock))


@routine
def on_access(thread: Value, address: Value, size: Value, kind: Value) -> None:
    """Check an access to shared memory against the operations in flight. The simulator calls this for every one."""
    me, offset = Thread(thread), address - SHARED_START
    with each((offset + size + CHUNK_BYTES - 1) / CHUNK_BYTES, offset / CHUNK_BYTES) as number:
        chunk = me.chunk(number)
        with when(is_pending(thread, chunk.filled_by.get())):
            me.report("the mbarrier phase of a TMA load was not waited for", address, size)
        with when(~only_reads(kind)):
            with when(is_pending(thread, chunk.stored_by.get())):
                me.report("shared memory is overwritten while a TMA store may still read it", address, size)
            with each(me.block.warp_count.get()) as warp, when(is_pending(thread, chunk.read_by[warp].get())):
                me.report("shared memory is overwritten while a wgmma may still read it", address, size)
            chunk.written.set(me.stamp)
    # Whatever is written over an mbarrier destroys it.
    with when(~only_reads(kind)), each((offset + size + 7) / 8, offset / 8) as number:
        Place(me.block.mbarriers.get())[number].set(0)


def _settle_fences(me: Thread) -> None:
    """If the block has passed a barrier since this last ran, let every warp know of the fences before it."""
    block = me.block
    with when(block.settled_at.get() < me.barrier_time):
        copy(block.fenced_for_all.address, block.fenced_by_any.address, 8 * MAX_WARPS)
        block.settled_at.set(me.barrier_time)


@routine
def fence_async_proxy(thread: Value) -> None:
    """Model `fence.proxy.async`, which covers the writes that have happened before it, by whichever warp."""
    me = Thread(thread)
    _settle_fences(me)
    now = me.tick()
    with each(me.block.warp_count.get()) as warp:
        time = where(warp.equals(me.warp_number), now, _horizon(me, warp))
        me.clock[warp + FENCED].raise_to(time)
        me.block.fenced_by_any[warp].raise_to(time)


@routine
def chunk_at(thread: Value, address: Value) -> Value:
    """Return the Chunk of an address. One that is out of bounds, and so is a fault already, gets the last."""
    me = Thread(thread)
    return me.chunk((address - SHARED_START).minimum(me.shared_bytes) / CHUNK_BYTES).address


@routine
def read_async(thread: Value, address: Value) -> Value:
    """Check a read of one chunk by wgmma or TMA, and return where its bytes are in this process."""
    me = Thread(thread)
    data, written = me.check(SHARED, address, CHUNK_BYTES, CHUNK_BYTES, READ), Chunk(chunk_at(thread, address)).written
    with when(written.get()):
        _settle_fences(me)
        writer = (written.get() & 1023) >> 5
        with when(written.get() >= me.clock[writer + FENCED].get().maximum(me.block.fenced_for_all[writer].get())):
            me.report("wgmma or TMA reads an ordinary write with no fence.proxy.async between", address, CHUNK_BYTES)
    return data


def swizzled(address: Value, span: Value) -> Value:
    """Return where a chunk lies under a swizzle of `span` bytes, which is none if that is 16.

    The number of the chunk within its span is XORed with the number of its 128-byte line of shared memory.
    """
    return address ^ address >> 3 & span - CHUNK_BYTES
