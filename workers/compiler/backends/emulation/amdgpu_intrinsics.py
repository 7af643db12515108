"""The table of the AMDGPU intrinsics that emulation models. To model another, add its row to `INTRINSICS`.

A row's key is a regular expression for the intrinsic's name, without `llvm.` and the types that end it. A dot in it is
literal. Its value computes one lane's result, in the notation of `values`, and takes no vectors. The pattern's named
groups arrive as keyword arguments, and so does `lanes`, the size of a wavefront, if the function has such a parameter.

Intrinsics that every target has, such as `llvm.fma`, need no row, since LLVM's back end for the CPU knows them. The
exceptions are those that access memory, and those that it would compute differently from a GPU.
"""

from collections.abc import Callable

from workers.compiler.backends.emulation import device
from workers.compiler.backends.emulation.device import CONVERGED, Exchange
from workers.compiler.backends.emulation.values import (
    BOOL,
    F64,
    S32,
    U32,
    U64,
    Value,
    call,
    call_void,
    concatenate,
    constant,
    emit,
    pointer,
    unsigned,
    where,
)

_TWO_OVER_PI_BITS = 1216


def _two_over_pi() -> int:
    """Return the first bits of 2/π after the point, by Machin's formula in integers."""
    one = 1 << _TWO_OVER_PI_BITS + 64

    def arctangent_of_inverse(x: int) -> int:
        return sum((-1) ** term * (one // x ** (2 * term + 1) // (2 * term + 1)) for term in range(300))

    return (2 * one << _TWO_OVER_PI_BITS) // (16 * arctangent_of_inverse(5) - 4 * arctangent_of_inverse(239))


def _ldexp(a: Value, exponent: Value) -> Value:
    return call("llvm.ldexp", a.type, a, exponent)


def _segment_of_two_over_pi(a: Value, segment: Value) -> Value:
    """Model `trig.preop`, which supplies 53 bits of 2/π for reducing the angle `a`.

    It skips the leading bits, which would only add whole revolutions to a large angle. The constants are those of
    `V_TRIG_PREOP_F64` in AMD's instruction set.
    """
    exponent = (a.bits >> 52 & 0x7FF).to(S32)
    shift = (exponent - 1077).maximum(0) + (segment & 31) * 53
    digits = constant(unsigned(_TWO_OVER_PI_BITS), _two_over_pi()) << shift.minimum(_TWO_OVER_PI_BITS - 1)
    scale = -shift - 53 + where(exponent >= 1968, constant(S32, 128), 0)
    return _ldexp((digits >> _TWO_OVER_PI_BITS - 53).to(U64).to(F64), scale)


def _median(a: Value, b: Value, c: Value) -> Value:
    has_nan = a.is_nan | b.is_nan | c.is_nan
    return where(has_nan, a.minimum(b).minimum(c), a.minimum(b).maximum(a.maximum(b).minimum(c)))


def _approximation(a: Value, name: str) -> Value:
    """Model one of the hardware's approximate functions by its accurate value.

    The hardware is within an ulp of that, and in f32 it flushes subnormals whatever the mode.
    """
    wide = (a.flushed if a.type.bits == 32 else a).to(F64)
    if name in ("rcp", "rsq"):
        result = wide.like(1) / (wide if name == "rcp" else wide.apply("sqrt"))
    else:
        result = wide.apply({"log": "log2"}.get(name, name))
    return result.to(a.type).flushed if a.type.bits == 32 else result


def _count_below(mask: Value, start: Value, half: str) -> Value:
    """Model `mbcnt`: count the lower-numbered lanes that are set in one half of a mask, and add `start`."""
    below = ((constant(U64, 1) << device.lane_id()) - 1).split(2)[half == "hi"]
    return (mask & below).apply("ctpop") + start


def _across_lanes(value: Value, read: Callable[[Exchange], tuple[Value, Value]], otherwise: Value) -> Value:
    """Move a value of any width between lanes, one 32-bit word at a time.

    `read` returns the source lane, and whether it may be read. If it may not, the result is `otherwise`.
    """
    count = -(-value.type.bits // 32)
    offered, fallbacks = (each.bits.to(unsigned(32 * count)).split(count) for each in (value, otherwise))
    words = []
    for word, fallback in zip(offered, fallbacks, strict=True):
        exchange = Exchange(word, CONVERGED)
        source, is_readable = read(exchange)
        words.append(where(is_readable, exchange.word_of(source), fallback))
    return concatenate(words).to(unsigned(value.type.bits)).bitcast(value.type)


def _from_lane(value: Value, source: Value, otherwise: Value | None = None) -> Value:
    """Read another lane's value. A lane that is not running gives `otherwise`, or else zero."""
    return _across_lanes(value, lambda exchange: (source, exchange.has(source)), otherwise or value.like(0))


def _first_lane(value: Value) -> Value:
    """Model `readfirstlane`: read the value of the lowest-numbered lane that is running."""
    true = constant(BOOL, 1)
    return _across_lanes(value, lambda exchange: (call("llvm.cttz", U64, exchange.lanes, true), true), value)


def _swizzle(value: Value, pattern: Value) -> Value:
    """Model `ds.swizzle`: read a lane in the same group of 32, chosen by masks, within a quad, or by rotation."""
    # The top bits of the pattern choose the mode. The middle field is a mask to set bits with, or else the rotation.
    lane, mask, middle = device.lane_id(), pattern & 31, pattern >> 5 & 31
    by_masks = (lane & mask | middle) ^ pattern >> 10
    in_quad = lane & ~3 | pattern >> (lane & 3) * 2 & 3
    rotated = lane & mask | where((pattern >> 10).to(BOOL), lane - middle, lane + middle) & ~mask
    source = where(pattern < 0x8000, by_masks, where(pattern < 0xC000, in_quad, rotated))
    return _from_lane(value, lane & 32 | source & 31)


def _dpp_source(control: Value, lanes: int) -> tuple[Value, Value]:
    """Return the lane that a DPP (data-parallel primitive) control reads, and whether it exists. A row is 16 lanes."""
    lane, true = device.lane_id(), constant(BOOL, 1)
    row, column, count = lane & ~15, lane & 15, control & 15
    # Each key is the last control of a range, which starts just after the key before it.
    controls = {
        0x0FF: (lane & ~3 | control >> (lane & 3) * 2 & 3, true),  # quad_perm
        0x10F: (lane + count, column + count < 16),  # row_shl
        0x11F: (lane - count, column >= count),  # row_shr
        0x12F: (row | lane - count & 15, true),  # row_ror
        0x130: (lane + 1, lane < lanes - 1),  # wave_shl
        0x134: (lane + 1 & lanes - 1, true),  # wave_rol
        0x138: (lane - 1, lane > 0),  # wave_shr
        0x13C: (lane - 1 & lanes - 1, true),  # wave_ror
        0x140: (lane ^ 15, true),  # row_mirror
        0x141: (lane ^ 7, true),  # row_half_mirror
        0x142: (row - 1, lane >= 16),  # row_bcast:15
        0x143: (lane.like(31), lane >= 32),  # row_bcast:31
        0x15F: (row | count, true),  # row_share
    }
    source, exists = lane ^ count, true  # row_xmask
    for last, (its_source, it_exists) in reversed(controls.items()):
        source, exists = where(control <= last, its_source, source), where(control <= last, it_exists, exists)
    return source & 63, exists


def _dpp(old: Value, value: Value, control: Value, rows: Value, banks: Value, zeroes: Value, lanes: int) -> Value:
    """Model `update.dpp`: read another lane's value, but keep `old` outside the masks `rows` and `banks`.

    If the source lane does not exist or is not running, the result is 0 with `zeroes`, and otherwise `old`.
    """
    lane = device.lane_id()
    source, exists = _dpp_source(control, lanes)
    moved = _across_lanes(value, lambda exchange: (source, exists & exchange.has(source)), where(zeroes, 0, old))
    return where((rows >> (lane >> 4) & banks >> (lane >> 2 & 3)).to(BOOL), moved, old)


def _permute_rows(old: Value, value: Value, low: Value, high: Value, _: Value, zeroes: Value, crosses: str) -> Value:
    """Model `permlane16` and `permlanex16`: read any lane of this row of 16, or of the neighbouring row.

    `low` and `high` hold a 4-bit source for each lane. The flag that allows reading an inactive lane is ignored.
    """
    lane = device.lane_id()
    source = (lane ^ 16 if crosses else lane) & ~15 | concatenate([low, high]) >> (lane & 15) * 4 & 15
    return _from_lane(value, source, where(zeroes, 0, old))


def _swap_rows(first: Value, second: Value, *_: Value, distance: str) -> tuple[Value, Value]:
    """Model `permlane16.swap` and its kin: swap the odd groups of lanes in `first` with the even in `second`."""
    lane = device.lane_id()
    is_odd = ~(lane & int(distance)).equals(0)
    received = _from_lane(where(is_odd, first, second), lane ^ int(distance))
    return where(is_odd, received, first), where(is_odd, second, received)


def _wave_id(lanes: int) -> Value:
    """Model `wave.id`: the number of this wavefront in its block."""
    x, y, z = (device.position("thread_id", axis) for axis in "xyz")
    return ((z * device.position("block_dim", "y") + y) * device.position("block_dim", "x") + x) / lanes


def _read_transposed(address: Value, bits: str) -> Value:
    """Model `ds.read.tr16.b64` and `tr8`. Each lane points to 8 bytes, and each 16 lanes to a matrix of 16 columns.

    A lane receives one column of its matrix.
    """
    element, lane = unsigned(int(bits)), device.lane_id()
    count, addresses = 64 // element.bits, Exchange(device.address_of(address, U32), CONVERGED)
    column = []
    for row in range(count):
        supplier = (lane & ~15) + ((lane & 15) + 16 * row) / count
        place = addresses.word_of(supplier) + (lane & count - 1) * (element.bits // 8)
        source = emit(address.type, f"inttoptr {place} to {address.type.llvm}")
        column.append(emit(element, f"load {element.llvm}, {source}"))
    return concatenate(column)


def _copy_to_lds(source: Value, base: Value, size: Value, offset: Value, _: Value) -> None:
    """Model `global.load.async.lds` of 4 or 16 bytes. The lanes all give one `base`, and write one after another."""
    target = device.address_of(base, U32) + offset + device.lane_id() * size
    device.start_copy(target, device.address_of(source) + offset.bitcast(S32), size, size)


def _bytewise(name: str) -> Callable[..., None]:
    """Model `memcpy` or `memset` by a call of one of `BYTEWISE_LOOPS`."""

    def apply(destination: Value, source: Value, size: Value, _: Value) -> None:
        source = source.to(pointer(0)) if name == "copy" else source
        call_void(f"farm_{name}", destination.to(pointer(0)), source, size.to(U64))

    return apply


# LLVM's optimizer turns some loops into memcpy and memset. These turn them back, so that each access is checked.
BYTEWISE_LOOPS = "\n".join(
    f"""define void @farm_{name}(ptr %to, {parameter}, i64 %size) alwaysinline {{
entry:
  br label %test
test:
  %done = phi i64 [ 0, %entry ], [ %next, %step ]
  %has_more = icmp ult i64 %done, %size
  br i1 %has_more, label %step, label %end
step:
  {load}
  %target = getelementptr i8, ptr %to, i64 %done
  store i8 %byte, ptr %target
  %next = add i64 %done, 1
  br label %test
end:
  ret void
}}"""
    for name, parameter, load in (
        ("copy", "ptr %from", "%source = getelementptr i8, ptr %from, i64 %done\n  %byte = load i8, ptr %source"),
        ("fill", "i8 %byte", ""),
    )
)

INTRINSICS: dict[str, Callable[..., Value | tuple[Value, ...] | None]] = {
    # A thread's position.
    "amdgcn.workitem.id.(?P<axis>x|y|z)": lambda axis: device.position("thread_id", axis),
    "amdgcn.workgroup.id.(?P<axis>x|y|z)": lambda axis: device.position("block_id", axis),
    "amdgcn.wave.id": _wave_id,
    "amdgcn.mbcnt.(?P<half>lo|hi)": _count_below,
    # Barriers. Where one is split in two, it is the wait that holds a thread back.
    "amdgcn.s.barrier(.wait)?": lambda *_: device.barrier(),
    "amdgcn.wave.barrier": lambda: device.warp_barrier(CONVERGED),
    "amdgcn.(s.barrier.signal|s.waitcnt|s.wait.dscnt)": lambda *_: None,
    # Hints to the instruction scheduler and the hardware's.
    "amdgcn.(sched(.group)?.barrier|iglp.opt|s.setprio)": lambda *_: None,
    "trap": lambda: call_void("farm_sim_trap"),
    # Shared memory, which AMD calls LDS.
    "amdgcn.global.load.async.lds": _copy_to_lds,
    "amdgcn.asyncmark": device.commit_copies,
    "amdgcn.wait.asyncmark": device.wait_for_copies,
    "amdgcn.ds.read.tr(?P<bits>8|16).b64": _read_transposed,
    # Moves between lanes.
    "amdgcn.ballot": lambda choice, lanes: Exchange(choice, CONVERGED).lanes_that_offered(1, lanes),
    "amdgcn.ds.bpermute": lambda address, value, lanes: _from_lane(value, address >> 2 & lanes - 1),
    "amdgcn.ds.swizzle": _swizzle,
    "amdgcn.readlane": lambda value, lane: _from_lane(value, lane & 63),
    "amdgcn.readfirstlane": _first_lane,
    "amdgcn.update.dpp": _dpp,
    "amdgcn.permlane(?P<crosses>x?)16": _permute_rows,
    "amdgcn.permlane(?P<distance>16|32).swap": _swap_rows,
    # Arithmetic.
    "amdgcn.(?P<name>rcp|rsq|sqrt|log|exp2)": _approximation,
    "amdgcn.trig.preop": _segment_of_two_over_pi,
    "amdgcn.fmed3": _median,
    # Every AMD GPU fuses this multiply and add, and OCML's accuracy depends on it. The CPU's back end would not.
    "fmuladd": lambda a, b, c: a.apply("fma", b, c),
    "canonicalize": lambda a: a * 1.0,
    "memcpy": _bytewise("copy"),
    "memset": _bytewise("fill"),
}
