"""What the PTX instructions do that reach outside a thread: to memory, to other lanes, or to special registers."""

import functools
import itertools
import math
from collections.abc import Callable

from workers.compiler.backends.emulation import device
from workers.compiler.backends.emulation.device import Exchange
from workers.compiler.backends.emulation.ptx_arithmetic import COMBINERS
from workers.compiler.backends.emulation.values import (
    F32,
    F64,
    S32,
    U16,
    U32,
    U64,
    Type,
    Value,
    constant,
    emit,
    joined,
    line,
    pointer,
    unsigned,
    where,
)

WARP_SIZE = 32


def _load(address: Value, type_: Type, cached: object = None, ordered: object = None, alignment: int = 0) -> Value:
    text = f"load atomic {type_.llvm}, {address} monotonic" if ordered else f"load {type_.llvm}, {address}"
    return emit(
        type_,
        f"{text}, align {alignment or type_.bits // 8}, !farm.padded !{{}}"
        + (", !invariant.load !{}" if cached else ""),
    )


def load_bits(address: Value, t: Type, cached: str | None, ordered: str | None) -> Value:
    return _load(address, t.resized(t.bits), cached, ordered)


def load_used(address: Value, t: Type, cached: str | None, used: str) -> Value:
    """Load only the elements of a vector that the code goes on to read, which `used` marks with ones.

    LLVM widens a load of three elements to an aligned one of four, which may reach past the end of a buffer.
    """
    element, parts = unsigned(t.bits // len(used)), []
    for number, mark in enumerate(used):
        offset = number * element.bits // 8
        at = emit(address.type, f"getelementptr i8, {address}, i64 {offset}")
        alignment = math.gcd(offset, t.bits // 8)
        parts.append(_load(at, element, cached, alignment=alignment) if mark == "1" else constant(element, 0))
    return joined(parts)


def _matrix_places(row_address: Value, count: int, is_transposed: bool) -> list[Value]:
    """Return where this lane's elements of some 8 by 8 matrices are. Each lane gives the address of one row."""
    rows, lane = Exchange(emit(U32, f"ptrtoint {row_address} to i32"), constant(U32, -1)), device.lane_id()
    places = []
    for matrix, half in itertools.product(range(count), range(2)):
        row, column = (lane >> 2, (lane & 3) * 2 + half)[:: -1 if is_transposed else 1]
        places.append(emit(pointer(3), f"inttoptr {rows.word_of(row + 8 * matrix) + column * 2} to {pointer(3).llvm}"))
    return places


def load_matrices(address: Value, count: str, transposed: str | None) -> Value:
    return joined([_load(place, U16) for place in _matrix_places(address, int(count), bool(transposed))])


def store_matrices(address: Value, elements: Value, count: str, transposed: str | None) -> None:
    places = _matrix_places(address, int(count), bool(transposed))
    for place, element in zip(places, elements.split(len(places)), strict=True):
        store(place, element)


def store(address: Value, value: Value, ordered: object = None) -> None:
    text = f"store atomic {value}, {address} monotonic" if ordered else f"store {value}, {address}"
    line(f"{text}, align {value.type.bits // 8}")


def atomic(address: Value, operand: Value, combiner: str, t: Type) -> Value:
    """Threads take turns, so a load and then a store are indivisible."""
    old = _load(address, t, ordered=True)
    if t == F32 and "addrspace(3)" not in address.type.llvm:
        new = (old.flushed + operand.flushed).flushed
    else:
        new = COMBINERS[combiner](operand.like(old), operand).to(t)
    store(address, new, ordered=True)
    return old


def atomic_pair(address: Value, operands: Value, t: Type) -> Value:
    old = _load(address, U32, ordered=True)
    halves = zip(old.split(2), operands.split(2), strict=True)
    store(address, joined([(a.bits_as(t).to(F64) + b.bits_as(t)).to(t) for a, b in halves]), ordered=True)
    return old


def swap(address: Value, expected: Value, new: Value) -> Value:
    outcome = Type("unsigned", 0, f"{{{new.type.llvm}, i1}}")
    return emit(new.type, f"extractvalue {emit(outcome, f'cmpxchg {address}, {expected}, {new} seq_cst seq_cst')}, 0")


def shuffle(word: Value, operand: Value, limits: Value, lanes: Value, mode: str) -> tuple[Value, Value]:
    lane, operand, segment = device.lane_id().to(S32), operand & 31, limits >> 8 & 31
    first = lane & segment
    bound = first | limits & 31 & ~segment
    source = {"up": lane - operand, "down": lane + operand, "bfly": lane ^ operand, "idx": first | operand & ~segment}
    is_valid = source[mode] >= bound if mode == "up" else source[mode] <= bound
    return Exchange(word, lanes).word_of(where(is_valid, source[mode], lane)), is_valid


def vote(choice: Value, lanes: Value, mode: str) -> Value:
    votes = Exchange(choice, lanes)
    ayes = votes.lanes_that_offered(1, WARP_SIZE)
    everyone, nobody = ayes.equals(votes.lanes), ayes.equals(0)
    return {"ballot": ayes, "all": everyone, "any": ~nobody, "uni": everyone | nobody}[mode]


def reduce_lanes(word: Value, lanes: Value, combiner: str) -> Value:
    words, total = Exchange(word, lanes), word
    for distance in range(1, WARP_SIZE):
        lane = device.lane_id() ^ distance
        total = where(words.has(lane), COMBINERS[combiner](total, words.word_of(lane)), total)
    return total


def _lanes_below() -> Value:
    return (constant(U64, 1) << device.lane_id()) - 1


SPECIAL_REGISTERS: dict[str, Callable[[], Value]] = {
    **{
        f"%{register}.{axis}": functools.partial(device.position, vector, axis)
        for register, vector in {
            "tid": "thread_id",
            "ntid": "block_dim",
            "ctaid": "block_id",
            "nctaid": "grid_dim",
        }.items()
        for axis in "xyz"
    },
    "%laneid": device.lane_id,
    "%lanemask_lt": lambda: _lanes_below().to(U32),
    "%lanemask_le": lambda: (_lanes_below() * 2 + 1).to(U32),
    "%lanemask_gt": lambda: (~(_lanes_below() * 2 + 1)).to(U32),
    "%lanemask_ge": lambda: (~_lanes_below()).to(U32),
    "WARP_SZ": lambda: constant(unsigned(32), WARP_SIZE),
}
