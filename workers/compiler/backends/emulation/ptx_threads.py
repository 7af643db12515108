"""What the PTX instructions do that reach outside a thread: to memory, to other lanes, or to special registers.

The rows of `ptx_instructions` call these functions, each of which emits LLVM IR in the notation of `values`.
"""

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
    U32,
    U64,
    Type,
    Value,
    concatenate,
    constant,
    emit,
    emit_line,
    pointer,
    unsigned,
    where,
)

WARP_SIZE = 32


def _load(address: Value, type_: Type, cached: object = None, ordered: object = None, alignment: int = 0) -> Value:
    """Emit a load. `cached` marks it as going through the read-only cache, and `ordered` makes it atomic.

    `!farm.padded` tells the simulator's checks that LLVM may have rounded the load up to a whole 4-byte word.
    """
    text = f"load atomic {type_.llvm}, {address} monotonic" if ordered else f"load {type_.llvm}, {address}"
    return emit(
        type_,
        f"{text}, align {alignment or type_.bits // 8}, !farm.padded !{{}}"
        + (", !invariant.load !{}" if cached else ""),
    )


def load_bits(address: Value, t: Type, cached: str | None, ordered: str | None) -> Value:
    """Model `ld`: load a value of any type as an integer of the same width."""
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
    return concatenate(parts)


def _matrix_addresses(row_address: Value, count: int, is_transposed: bool) -> list[Value]:
    """Return the addresses of this lane's elements of some 8 by 8 matrices. Each lane supplies one row's address."""
    rows, lane = Exchange(emit(U32, f"ptrtoint {row_address} to i32"), constant(U32, -1)), device.lane_id()
    places = []
    for matrix, half in itertools.product(range(count), range(2)):
        # Four lanes share a row, and each holds two adjacent elements of it.
        row, column = lane >> 2, (lane & 3) * 2 + half
        if is_transposed:
            row, column = column, row
        places.append(emit(pointer(3), f"inttoptr {rows.word_of(row + 8 * matrix) + column * 2} to {pointer(3).llvm}"))
    return places


def load_matrices(address: Value, count: str, transposed: str | None) -> Value:
    """Model `ldmatrix`, which gives each lane two 16-bit elements of each matrix."""
    return device.load_matrices(address, int(count), bool(transposed))


def store_matrices(address: Value, elements: Value, count: str, transposed: str | None) -> None:
    """Model `stmatrix`, the inverse of `ldmatrix`."""
    places = _matrix_addresses(address, int(count), bool(transposed))
    for place, element in zip(places, elements.split(len(places)), strict=True):
        store(place, element)


def copy_async(target: Value, origin: Value, size: Value, read: Value | None = None) -> None:
    """Model `cp.async`, which reads all of its bytes unless it is told how many."""
    device.start_copy(device.address_of(target, U32), device.address_of(origin), size, read or size)


def wait_for_all_copies() -> None:
    """Model `cp.async.wait_all`, which also waits for the copies that are in no group yet."""
    device.commit_copies()
    device.wait_for_copies(constant(U32, 0))


def store(address: Value, value: Value, ordered: object = None) -> None:
    text = f"store atomic {value}, {address} monotonic" if ordered else f"store {value}, {address}"
    emit_line(f"{text}, align {value.type.bits // 8}")


def atomic(address: Value, operand: Value, combiner: str, t: Type) -> Value:
    """Model `atom` and `red`, and return the old value.

    Simulated threads run one at a time, so a load followed by a store is indivisible.
    """
    old = _load(address, t, ordered=True)
    if t == F32 and "addrspace(3)" not in address.type.llvm:
        # In global memory, the hardware's f32 atomic addition flushes subnormals. Addition is the only f32 atomic,
        # and an address with no state space is taken to be global.
        new = (old.flushed + operand.flushed).flushed
    else:
        new = COMBINERS[combiner](operand.like(old), operand).to(t)
    store(address, new, ordered=True)
    return old


def atomic_pair(address: Value, operands: Value, t: Type) -> Value:
    """Model an atomic addition of two 16-bit floats that are packed in one word."""
    old = _load(address, U32, ordered=True)
    halves = zip(old.split(2), operands.split(2), strict=True)
    store(address, concatenate([(a.bitcast(t).to(F64) + b.bitcast(t)).to(t) for a, b in halves]), ordered=True)
    return old


def compare_and_swap(address: Value, expected: Value, new: Value) -> Value:
    """Model `atom.cas`, and return the old value."""
    old_and_flag = Type("unsigned", 0, f"{{{new.type.llvm}, i1}}")
    outcome = emit(old_and_flag, f"cmpxchg {address}, {expected}, {new} seq_cst seq_cst")
    return emit(new.type, f"extractvalue {outcome}, 0")


def shuffle(word: Value, operand: Value, limits: Value, lanes: Value, mode: str) -> tuple[Value, Value]:
    """Model `shfl.sync`: return another lane's word, and whether that lane was in range.

    `limits` packs two fields. Bits 0 to 4 bound the source lane, and bits 8 to 12 are a mask that cuts the warp into
    segments.
    """
    lane, operand, segment = device.lane_id().to(S32), operand & 31, limits >> 8 & 31
    first = lane & segment
    bound = first | limits & 31 & ~segment
    source = {"up": lane - operand, "down": lane + operand, "bfly": lane ^ operand, "idx": first | operand & ~segment}
    is_valid = source[mode] >= bound if mode == "up" else source[mode] <= bound
    return Exchange(word, lanes).word_of(where(is_valid, source[mode], lane)), is_valid


def vote(choice: Value, lanes: Value, mode: str) -> Value:
    """Model `vote.sync` among the lanes of a mask."""
    votes = Exchange(choice, lanes)
    in_favour = votes.lanes_that_offered(1, WARP_SIZE)
    everyone, nobody = in_favour.equals(votes.lanes), in_favour.equals(0)
    return {"ballot": in_favour, "all": everyone, "any": ~nobody, "uni": everyone | nobody}[mode]


def reduce_lanes(word: Value, lanes: Value, combiner: str) -> Value:
    """Model `redux.sync`: combine the words of all the lanes in a mask."""
    words, total = Exchange(word, lanes), word
    for distance in range(1, WARP_SIZE):
        lane = device.lane_id() ^ distance
        total = where(words.has(lane), COMBINERS[combiner](total, words.word_of(lane)), total)
    return total


def _lanes_below() -> Value:
    """Return the mask of the lanes with a lower number than this one."""
    return (constant(U64, 1) << device.lane_id()) - 1


# Each of these functions emits a read of the register that it is listed under.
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
