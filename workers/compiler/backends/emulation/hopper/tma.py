"""Models tensor maps that are built on the device, and TMA's tiled copies between global and shared memory.

A tensor map is 128 opaque bytes, so `TensorMap` is a layout of our own, in which zeroed memory means what it does on
the hardware. A map that the driver encoded on the host is not modelled. A copy takes the map as this block last
acquired it, since the hardware caches maps.
"""

from workers.compiler.backends.emulation.hopper import barriers, ordering
from workers.compiler.backends.emulation.hopper.routines import (
    Field,
    Place,
    Record,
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
    GLOBAL,
    READ,
    SHARED,
    WRITE,
    Chunk,
    Event,
    Groups,
    Thread,
    allocate,
)
from workers.compiler.backends.emulation.values import U16, U32, U64, Value, signed, where

MAP_BYTES, MAX_RANK = 128, 5
# These are the sizes of the element types, by their number in `tensormap.replace`. The types of size 0 flush or round
# what they load, which is not modelled.
_ELEMENT_BYTES = (1, 2, 4, 4, 8, 8, 2, 4, 0, 8, 2, 0, 0)
# Repeated, these bits are a NaN in every floating-point type.
_NAN_FILL = 0x7FF7
_S64 = signed(64)


class TensorMap(Record):
    """The fields have their names in `tensormap.replace`. Dimension 0 is the innermost, and has no stride."""

    global_address = Field()
    global_stride = Field(MAX_RANK)
    global_dim = Field(MAX_RANK, U32)
    box_dim = Field(MAX_RANK, U32)
    element_stride = Field(MAX_RANK, U32)
    # This is one less than the number of dimensions.
    rank = Field(1, U32)
    elemtype = Field(1, U32)
    interleave_layout = Field(1, U32)
    swizzle_mode = Field(1, U32)
    fill_mode = Field(1, U32)

    @property
    def element_bytes(self) -> Value:
        packed = sum(size << 4 * number for number, size in enumerate(_ELEMENT_BYTES))
        return word(packed) >> word(self.elemtype.get()).minimum(15) * 4 & 15

    @property
    def row_bytes(self) -> Value:
        return self.element_bytes * self.box_dim.get()

    @property
    def span(self) -> Value:
        return word(CHUNK_BYTES) << (self.swizzle_mode.get() & 3)


FIELDS = [name for name, each in vars(TensorMap).items() if isinstance(each, Field)]


class _Acquired(Record):
    """A tensor map as a thread of this block acquired it, in a list with the latest first."""

    earlier = Field()
    source = Field()
    fence = Field(Event.size // 8)
    contents = Field(MAP_BYTES // 8)


@routine
def replace(thread: Value, origin: Value, address: Value, field: Value, dimension: Value, value: Value) -> None:
    """Model `tensormap.replace`, for the field with this number in `FIELDS`."""
    me = Thread(thread)
    me.require(dimension < MAX_RANK, "a tensor map has at most 5 dimensions")
    tensor_map = TensorMap(me.check(origin, address, MAP_BYTES, MAP_BYTES, WRITE))
    for number, name in enumerate(FIELDS):
        with when(field.equals(number)):
            getattr(tensor_map, name)[dimension].set(value)
    with when(origin.equals(GLOBAL)):
        me.block.has_unreleased_map.set(1)


@routine
def release_maps(thread: Value) -> None:
    Thread(thread).block.has_unreleased_map.set(0)


@routine
def publish(thread: Value, target: Value, source: Value) -> None:
    """Model `tensormap.cp_fenceproxy`, which a whole warp executes."""
    me = Thread(thread)
    with when(me.lane_number.equals(0)):
        data = me.check(SHARED, source, MAP_BYTES, MAP_BYTES, READ)
        copy(me.check(GLOBAL, target, MAP_BYTES, MAP_BYTES, WRITE), data, MAP_BYTES)


@routine
def acquire_map(thread: Value, address: Value) -> None:
    me = Thread(thread)
    me.require(me.block.has_unreleased_map.get().equals(0), "a tensor map is changed with no fence that releases it")
    acquired = _Acquired(allocate(thread, _Acquired.size))
    acquired.earlier.set(me.block.acquired_maps.get())
    acquired.source.set(address)
    copy(acquired.contents.address, me.check(GLOBAL, address, MAP_BYTES, 64, READ), MAP_BYTES)
    ordering.wait(thread, acquired.fence.address, 0)
    me.block.acquired_maps.set(acquired.address)


@routine
def _are_equal(one: Value, other: Value) -> Value:
    with each(MAP_BYTES // 8) as number, when(Place(one)[number].get() ^ Place(other)[number].get()):
        leave(0)
    return word(1)


@routine
def _acquired_map(thread: Value, address: Value) -> Value:
    """Return the contents of a tensor map, or 0 if no fence before this thread has acquired them as they are now."""
    me = Thread(thread)
    data = me.check(GLOBAL, address, MAP_BYTES, 64, READ)
    with loop(me.block.acquired_maps.get(), nonzero, lambda at: _Acquired(at).earlier.get()) as at:
        acquired = _Acquired(at)
        with when(acquired.source.get().equals(address)), when(_are_equal(data, acquired.contents.address)):  # noqa: SIM117
            with when(ordering.is_pending(thread, acquired.fence.address).equals(0)):
                leave(acquired.contents.address)
    me.report("a tensor map is used with no fence.proxy.tensormap that acquires it")
    return word(0)


@routine
def _box_bytes(thread: Value, contents: Value, rank: Value, shared: Value, is_store: Value) -> Value:
    """Return the size of a copy, or 0 if it breaks one of the hardware's rules."""
    me, tensor_map = Thread(thread), TensorMap(contents)
    coordinates, row_bytes = me.lane.coordinates, tensor_map.row_bytes

    def require(condition: Value, message: str) -> None:
        me.require(condition, message, 0)

    require(rank.equals(tensor_map.rank.get() + 1), "a TMA copy's rank is not its tensor map's")
    is_modelled = nonzero(tensor_map.element_bytes) & tensor_map.interleave_layout.get().equals(0)
    is_modelled &= tensor_map.swizzle_mode.get() < 4
    require(is_modelled, "emulation does not model a tensor map's element type, interleaving or swizzle")
    require((tensor_map.global_address.get() & 15).equals(0), "a tensor map's address is not a multiple of 16")
    require((shared & 127).equals(0), "a TMA copy's address in shared memory is not a multiple of 128")
    size = tensor_map.element_bytes
    for dimension in range(MAX_RANK):
        size *= where(rank > dimension, tensor_map.box_dim[dimension].get(), 1)
    with each(rank) as axis:
        require(tensor_map.box_dim[axis].get() - 1 < 256, "a side of a tensor map's box is not between 1 and 256")
        require(tensor_map.global_dim[axis].get(), "a dimension of a tensor map is 0")
        require(tensor_map.element_stride[axis].get().equals(1), "emulation models only element strides of 1")
        require(is_store.equals(0) | (coordinates[axis].get().to(_S64) >= 0), "a TMA store has a negative coordinate")
    with each(rank - 1) as axis:
        stray_bits = tensor_map.global_stride[axis].get() & ~(2**40 - 16)
        require(stray_bits.equals(0), "a tensor map's stride is not a multiple of 16 below 2^40")
    require((row_bytes & 15).equals(0), "a row of a tensor map's box is not a multiple of 16 bytes")
    is_plain = tensor_map.swizzle_mode.get().equals(0)
    require(is_plain | (row_bytes <= tensor_map.span), "a row of a tensor map's box is longer than its swizzle")
    require(is_plain | row_bytes.equals(tensor_map.span), "emulation does not model a box narrower than its swizzle")
    start = coordinates.get() * tensor_map.element_bytes
    require((start & 15).equals(0), "a TMA copy's innermost coordinate is not a multiple of 16 bytes")
    return size


def _in_tensor(me: Thread, tensor_map: TensorMap, rank: Value, offset: Value) -> tuple[Value, Value]:
    """Return the global address of the chunk at an offset in the box, and how many of its bytes are in the tensor."""
    coordinates, row = me.lane.coordinates, offset / tensor_map.row_bytes
    column = coordinates.get() * tensor_map.element_bytes + offset - row * tensor_map.row_bytes
    width = tensor_map.element_bytes * tensor_map.global_dim.get()
    # A negative coordinate is a large unsigned one, and so is outside too.
    address, is_inside = tensor_map.global_address.get() + column, column < width
    for axis in range(1, MAX_RANK):
        exists = rank > axis
        side = where(exists, word(tensor_map.box_dim[axis].get()), 1)
        index = where(exists, coordinates[axis].get() + row - row / side * side, 0)
        row /= side
        address += index * tensor_map.global_stride[axis - 1].get()
        is_inside &= ~exists | (index < tensor_map.global_dim[axis].get())
    return address, where(is_inside, (width - column).minimum(CHUNK_BYTES), 0)


def _checked_box(me: Thread, map_address: Value, rank: Value, shared: Value, is_store: bool) -> tuple[TensorMap, Value]:
    """Return a copy's tensor map and its size, or leave the routine if there is a fault."""
    contents = _acquired_map(me.address, map_address)
    with when(contents.equals(0)):
        leave()
    size = _box_bytes(me.address, contents, rank, shared, is_store)
    me.require(size <= me.shared_bytes, "a tensor map's box is larger than shared memory")
    return TensorMap(contents), size


@routine
def set_coordinate(thread: Value, axis: Value, coordinate: Value) -> None:
    Thread(thread).lane.coordinates[axis].set(coordinate.to(signed(32)).to(U64))


@routine
def load(thread: Value, shared: Value, map_address: Value, rank: Value, mbarrier: Value) -> None:
    """Copy a box into shared memory, fill what is outside the tensor, and count the bytes at an mbarrier."""
    me = Thread(thread)
    tensor_map, size = _checked_box(me, map_address, rank, shared, is_store=False)
    barrier = barriers.Barrier(barriers.find(thread, mbarrier))
    event = ordering.open_event(thread, barrier.phases.address)
    with each(size / CHUNK_BYTES) as number:
        target = ordering.swizzled(shared + number * CHUNK_BYTES, tensor_map.span)
        data = me.check(SHARED, target, CHUNK_BYTES, CHUNK_BYTES, WRITE)
        for at in range(CHUNK_BYTES // 2):
            Place(data, U16)[at].set((tensor_map.fill_mode.get() & 1) * _NAN_FILL)
        source, inside = _in_tensor(me, tensor_map, rank, number * CHUNK_BYTES)
        with when(inside):
            copy(data, me.check(GLOBAL, source, inside, 1, READ), inside)
        chunk = Chunk(ordering.chunk_at(thread, target))
        chunk.filled_by.set(event)
        chunk.written.set(0)
    barriers.update(thread, barrier.address, 0, -size, 1)


@routine
def store(thread: Value, shared: Value, map_address: Value, rank: Value) -> None:
    """Copy the part of a box that is inside the tensor out of shared memory, in this thread's open bulk group."""
    me = Thread(thread)
    tensor_map, size = _checked_box(me, map_address, rank, shared, is_store=True)
    event = ordering.open_event(thread, me.lane.bulk_groups.address)
    me.lane.last_store.set(event)
    with each(size / CHUNK_BYTES) as number:
        source = ordering.swizzled(shared + number * CHUNK_BYTES, tensor_map.span)
        target, inside = _in_tensor(me, tensor_map, rank, number * CHUNK_BYTES)
        with when(inside):
            data = ordering.read_async(thread, source)
            copy(me.check(GLOBAL, target, inside, 1, WRITE), data, inside)
            Chunk(ordering.chunk_at(thread, source)).stored_by.set(event)


@routine
def commit_stores(thread: Value) -> None:
    ordering.commit(thread, Thread(thread).lane.bulk_groups.address)


@routine
def wait_for_stores(thread: Value, pending: Value) -> None:
    ordering.wait(thread, Groups(Thread(thread).lane.bulk_groups.address).committed.get(), pending)
