"""Models `wgmma.mma_async`, which adds A (64 by K) times B (K by N) to accumulators in a warpgroup's registers.

Each of the four warps computes its own 16 rows, and so has to wait for them itself. Its lanes meet, the first of them
multiplies, and then each adds its elements of the product to its registers. K is always 32 bytes. The product is exact
or in f64, and is rounded once as it is added, so the last bits may differ from the hardware's.
"""

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass

from workers.compiler.backends.emulation.hopper import ordering
from workers.compiler.backends.emulation.hopper.routines import Place, each, leave, routine, when, word
from workers.compiler.backends.emulation.hopper.state import CHUNK_BYTES, Chunk, Groups, Thread, Warp, made_once
from workers.compiler.backends.emulation.values import (
    F16,
    F32,
    F64,
    S32,
    U16,
    U32,
    Value,
    concatenate,
    signed,
    unsigned,
    where,
)
from workers.compiler.backends.simulator.runtime.build import SHARED_START


@dataclass(frozen=True)
class ElementType:
    bits: int
    # This gives the number that some bits stand for, in any type that converts to f64.
    decode: Callable[[Value], Value]


def _e4m3(bits: Value) -> Value:
    """Move the exponent and the fraction into an f16's, whose bias is greater by 8. Only all ones is a NaN."""
    wide = bits.to(U16)
    half = where((wide & 0x7F).equals(0x7F), 0x7FFF, (wide & 0x80) << 8 | (wide & 0x7F) << 7)
    return half.bitcast(F16).to(F32) * 256


ELEMENT_TYPES = {
    "f16": ElementType(16, lambda bits: bits.bitcast(F16).to(F32)),
    "bf16": ElementType(16, lambda bits: (bits.to(U32) << 16).bitcast(F32)),
    # The hardware ignores the low 13 bits, and does not round.
    "tf32": ElementType(32, lambda bits: (bits & ~0x1FFF).bitcast(F32)),
    "e4m3": ElementType(8, _e4m3),
    "e5m2": ElementType(8, lambda bits: (bits.to(U16) << 8).bitcast(F16).to(F32)),
    "s8": ElementType(8, lambda bits: bits.bitcast(signed(8))),
    "u8": ElementType(8, lambda bits: bits),
}
# Each row of `Warp.a` and `Warp.b`, and each row of `Warp.product`, has this many elements.
_MAX_K, _MAX_N = 32, 256


def type_number(name: str) -> int:
    return list(ELEMENT_TYPES).index(name)


def _warp(me: Thread) -> Warp:
    return Warp(made_once(me.address, me.block.warps[me.warp_number], Warp.size))


def _only_in_first_lane(me: Thread) -> None:
    """Return from the routine in the other lanes. The first is also the first to run after the lanes have met."""
    with when(me.lane_number):
        leave()


@routine
def decode_chunk(data: Value, type_: Value, target: Value, step: Value) -> None:
    """Convert the elements of 16 bytes to f64, and store them `step` elements apart."""
    for name, element in ELEMENT_TYPES.items():
        with when(type_.equals(type_number(name))), each(8 * CHUNK_BYTES // element.bits) as number:
            Place(target, F64)[number * step].set(element.decode(Place(data, unsigned(element.bits))[number].get()))


@routine
def load_matrix(
    thread: Value, descriptor: Value, type_: Value, k: Value, is_transposed: Value, first: Value, rows: Value, to: Value
) -> None:
    """Decode some rows of the matrix that a descriptor points to. A row runs along K, so for B it is a column.

    Memory is cut into groups of 8 lines, each as long as the swizzle's span, or 16 bytes if there is no swizzle. A line
    runs along K, or in a transposed matrix along M or N. The descriptor's two offsets lead from group to group.
    """
    me = Thread(thread)
    start, leading, stride = ((descriptor >> at & 0x3FFF) * CHUNK_BYTES for at in (0, 16, 32))
    mode = descriptor >> 62
    is_plain, span = mode.equals(0), where(mode.equals(0), CHUNK_BYTES, word(256) >> mode)
    # The base offset shifts a swizzle's pattern, and means nothing without one.
    me.require(is_plain | (descriptor >> 49 & 7).equals(0), "emulation does not model a wgmma descriptor's base offset")
    event = ordering.open_event(thread, _warp(me).groups.address)
    with each(rows * 2) as number:
        # A transposed matrix has 16-bit elements, so a chunk holds 8 rows at one of 16 places along K.
        row = where(is_transposed.equals(0), number >> 1, (number >> 4) * 8)
        half, depth = number & 1, number & 15
        at = first + row
        along_k = (at & 7) * span + (at >> 3) * stride + half * where(is_plain, leading, CHUNK_BYTES)
        next_rows, next_depths = where(is_plain, stride, leading), where(is_plain, leading, stride)
        across_k = (at * 2 & span - 1) + at * 2 / span * next_rows + (depth & 7) * span + (depth >> 3) * next_depths
        offset = start + where(is_transposed.equals(0), along_k, across_k)
        address = ordering.swizzled(offset, span) + SHARED_START
        data = ordering.read_async(thread, address)
        Chunk(ordering.chunk_at(thread, address)).read_by[me.warp_number].set(event)
        target = Place(to, F64)[row * _MAX_K + where(is_transposed.equals(0), half * k / 2, depth)]
        decode_chunk(data, type_, target.address, where(is_transposed.equals(0), word(1), _MAX_K))


@routine
def offer_fragment(thread: Value, register: Value, bits: Value) -> None:
    """Put one of this lane's four registers of A in its place among the warp's 16 rows of 8 words."""
    me = Thread(thread)
    row, column = (me.lane_number >> 2) + (register & 1) * 8, (me.lane_number & 3) + (register >> 1) * 4
    _warp(me).fragments[row * 8 + column].set(bits)


@routine
def a_from_registers(thread: Value, type_: Value, k: Value) -> None:
    me = Thread(thread)
    _only_in_first_lane(me)
    warp = _warp(me)
    with each(16 * 2) as number:
        target = warp.a[(number >> 1) * _MAX_K + (number & 1) * k / 2]
        decode_chunk(warp.fragments[number * 4].address, type_, target.address, 1)


@routine
def a_from_memory(thread: Value, descriptor: Value, type_: Value, k: Value, is_transposed: Value) -> None:
    me = Thread(thread)
    _only_in_first_lane(me)
    load_matrix(thread, descriptor, type_, k, is_transposed, (me.warp_number & 3) * 16, 16, _warp(me).a.address)


@routine
def multiply(
    thread: Value, descriptor: Value, type_: Value, k: Value, is_transposed: Value, n: Value, sign: Value, keeps: Value
) -> None:
    """Load B, and multiply the warp's rows of A by it. `sign` is 1 or -1, and `keeps` is the operand scale-d."""
    me = Thread(thread)
    me.require(me.lane.is_fenced.get(), "a wgmma's registers are not ordered by a wgmma.fence")
    me.require((me.number | 127) < me.block_size, "a wgmma is issued by a warpgroup of fewer than 128 threads")
    _only_in_first_lane(me)
    warp = _warp(me)
    warp.keeps_accumulator.set(keeps)
    load_matrix(thread, descriptor, type_, k, is_transposed, 0, n, warp.b.address)
    scale = sign.to(S32).to(F64)
    with each(16) as row, each(n) as column:
        total = warp.product[row * _MAX_N + column]
        total.set(0)
        with each(k >> 3) as part:
            a, b = warp.a[row * _MAX_K + part * 8], warp.b[column * _MAX_K + part * 8]
            total.add(functools.reduce(operator.add, (a[at].get() * b[at].get() for at in range(8))) * scale)


def _sum(thread: Value, element: Value, old: Value) -> Value:
    """Return this lane's element of the product with this number, plus its accumulator if that is kept.

    Of each 8 columns, four lanes share a row, and hold two adjacent elements of it and of the row 8 below.
    """
    me = Thread(thread)
    warp = Warp(me.block.warps[me.warp_number].get())
    row = (me.lane_number >> 2) + (element >> 1 & 1) * 8
    column = (element >> 2) * 8 + (me.lane_number & 3) * 2 + (element & 1)
    kept = where(warp.keeps_accumulator.get().equals(0), 0.0, old.to(F64))
    return warp.product[row * _MAX_N + column].get() + kept


@routine
def add_f32(thread: Value, register: Value, bits: Value) -> Value:
    return _sum(thread, register, bits.to(U32).bitcast(F32)).to(F32).bits


@routine
def add_f16(thread: Value, register: Value, bits: Value) -> Value:
    halves = enumerate(bits.to(U32).split(2))
    return concatenate([_sum(thread, register * 2 + at, half.bitcast(F16)).to(F16) for at, half in halves])


@routine
def add_s32(thread: Value, register: Value, bits: Value) -> Value:
    return _sum(thread, register, bits.to(S32)).to(signed(64)).to(U32)


@routine
def add_s32_saturating(thread: Value, register: Value, bits: Value) -> Value:
    return _sum(thread, register, bits.to(S32)).to(S32).bits


# Each of these returns the new bits of one accumulator register.
ACCUMULATORS = {"f32": add_f32, "f16": add_f16, "s32": add_s32, "satfinite.s32": add_s32_saturating}


@routine
def current_group(thread: Value) -> Value:
    return ordering.open_event(thread, _warp(Thread(thread)).groups.address)


@routine
def fence(thread: Value) -> None:
    lane = Thread(thread).lane
    lane.is_fenced.set(1)
    lane.is_in_group.set(1)


@routine
def commit_group(thread: Value) -> None:
    me = Thread(thread)
    me.lane.is_in_group.set(0)
    _only_in_first_lane(me)
    ordering.commit(thread, _warp(me).groups.address)


@routine
def wait_group(thread: Value, pending: Value) -> None:
    ordering.wait(thread, Groups(_warp(Thread(thread)).groups.address).committed.get(), pending)
