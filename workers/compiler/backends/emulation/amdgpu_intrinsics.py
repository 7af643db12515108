"""The AMDGPU intrinsics that emulation models, one row each. To model another, add its row.

A row is a pattern for the name, without `llvm.` and the types that end it, and what the intrinsic computes. Named
groups of the pattern arrive as keywords, and so does `lanes`, the size of a wave, for a row that asks for it. The
back end for the CPU already knows the intrinsics that every target has, such as `llvm.fma`.
"""

from collections.abc import Callable

from workers.compiler.backends.emulation import device
from workers.compiler.backends.emulation.device import CONVERGED, Exchange
from workers.compiler.backends.emulation.values import (
    BOOL,
    F64,
    S32,
    U64,
    Value,
    call,
    constant,
    joined,
    pointer,
    run,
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
    """Return the 53 bits of 2/π that reducing `a` needs next, skipping those that only add whole turns."""
    exponent = (a.bits >> 52 & 0x7FF).to(S32)
    shift = (exponent - 1077).at_least(0) + (segment & 31) * 53
    digits = constant(unsigned(_TWO_OVER_PI_BITS), _two_over_pi()) << shift.at_most(_TWO_OVER_PI_BITS - 1)
    scale = -shift - 53 + where(exponent >= 1968, constant(S32, 128), 0)
    return _ldexp((digits >> _TWO_OVER_PI_BITS - 53).to(U64).to(F64), scale)


def _median(a: Value, b: Value, c: Value) -> Value:
    has_nan = a.is_nan | b.is_nan | c.is_nan
    return where(has_nan, a.at_most(b).at_most(c), a.at_most(b).at_least(a.at_least(b).at_most(c)))


def _approximation(a: Value, name: str) -> Value:
    """These units are within an ulp of the true value, and in f32 they flush subnormals whatever the mode."""
    wide = (a.flushed if a.type.bits == 32 else a).to(F64)
    if name in ("rcp", "rsq"):
        result = wide.like(1) / (wide if name == "rcp" else wide.apply("sqrt"))
    else:
        result = wide.apply({"log": "log2"}.get(name, name))
    return result.to(a.type).flushed if a.type.bits == 32 else result


def _count_below(mask: Value, start: Value, half: str) -> Value:
    below = ((constant(U64, 1) << device.lane_id()) - 1).split(2)[half == "hi"]
    return (mask & below).apply("ctpop") + start


def _across_lanes(value: Value, read: Callable[[Exchange], tuple[Value, Value]], otherwise: Value) -> Value:
    """Move a value between lanes, a word at a time. `read` gives the source lane, and whether it may be read."""
    count = -(-value.type.bits // 32)
    words = []
    for word, fallback in zip(
        *(each.bits.to(unsigned(32 * count)).split(count) for each in (value, otherwise)), strict=True
    ):
        exchange = Exchange(word, CONVERGED)
        source, is_readable = read(exchange)
        words.append(where(is_readable, exchange.word_of(source), fallback))
    return joined(words).to(unsigned(value.type.bits)).bits_as(value.type)


def _from_lane(value: Value, source: Value, otherwise: Value | None = None) -> Value:
    """Read another lane's value. A lane that is not running gives `otherwise`, or else zero."""
    return _across_lanes(value, lambda exchange: (source, exchange.has(source)), otherwise or value.like(0))


def _first_lane(value: Value) -> Value:
    true = constant(BOOL, 1)
    return _across_lanes(value, lambda exchange: (call("llvm.cttz", U64, exchange.lanes, true), true), value)


def _swizzle(value: Value, pattern: Value) -> Value:
    """Read a lane of the same 32, by masks, within a quad, or by rotation."""
    lane, mask, middle = device.lane_id(), pattern & 31, pattern >> 5 & 31
    by_masks = (lane & mask | middle) ^ pattern >> 10
    in_quad = lane & ~3 | pattern >> (lane & 3) * 2 & 3
    rotated = lane & mask | where((pattern >> 10).to(BOOL), lane - middle, lane + middle) & ~mask
    source = where(pattern < 0x8000, by_masks, where(pattern < 0xC000, in_quad, rotated))
    return _from_lane(value, lane & 32 | source & 31)


def _dpp_source(control: Value, lanes: int) -> tuple[Value, Value]:
    """Return the lane that a data-parallel primitive reads, and whether there is one. A row is 16 lanes."""
    lane, true = device.lane_id(), constant(BOOL, 1)
    row, column, count = lane & ~15, lane & 15, control & 15
    # Each control up to the given one, from the one after the previous.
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
    lane = device.lane_id()
    source, exists = _dpp_source(control, lanes)
    moved = _across_lanes(value, lambda exchange: (source, exists & exchange.has(source)), where(zeroes, 0, old))
    return where((rows >> (lane >> 4) & banks >> (lane >> 2 & 3)).to(BOOL), moved, old)


def _permute_rows(old: Value, value: Value, low: Value, high: Value, _: Value, zeroes: Value, crosses: str) -> Value:
    lane = device.lane_id()
    source = (lane ^ 16 if crosses else lane) & ~15 | joined([low, high]) >> (lane & 15) * 4 & 15
    return _from_lane(value, source, where(zeroes, 0, old))


def _bytewise(name: str) -> Callable[..., None]:
    def apply(destination: Value, source: Value, size: Value, _: Value) -> None:
        source = source.to(pointer(0)) if name == "copy" else source
        run(f"farm_{name}", destination.to(pointer(0)), source, size.to(U64))

    return apply


# LLVM makes these of loops. They become loops again, so that each access is checked.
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

INTRINSICS: dict[str, Callable[..., Value | None]] = {
    # A thread's place.
    "amdgcn.workitem.id.(?P<axis>x|y|z)": lambda axis: device.position("thread_id", axis),
    "amdgcn.workgroup.id.(?P<axis>x|y|z)": lambda axis: device.position("block_id", axis),
    "amdgcn.mbcnt.(?P<half>lo|hi)": _count_below,
    # Barriers. Where one is split in two, it is the wait that holds a thread back.
    "amdgcn.s.barrier(.wait)?": lambda *_: device.barrier(),
    "amdgcn.wave.barrier": lambda: device.warp_barrier(CONVERGED),
    "amdgcn.(s.barrier.signal|s.waitcnt|s.wait.dscnt|sched.barrier|s.setprio)": lambda *_: None,
    "trap": lambda: run("farm_sim_trap"),
    # Moves between lanes.
    "amdgcn.ds.bpermute": lambda address, value, lanes: _from_lane(value, address >> 2 & lanes - 1),
    "amdgcn.ds.swizzle": _swizzle,
    "amdgcn.readlane": lambda value, lane: _from_lane(value, lane & 63),
    "amdgcn.readfirstlane": _first_lane,
    "amdgcn.update.dpp": _dpp,
    "amdgcn.permlane(?P<crosses>x?)16": _permute_rows,
    # Arithmetic.
    "amdgcn.(?P<name>rcp|rsq|sqrt|log|exp2)": _approximation,
    "amdgcn.trig.preop": _segment_of_two_over_pi,
    "amdgcn.fmed3": _median,
    # Every AMD GPU fuses these, and OCML's accuracy depends on it. The CPU's back end would not.
    "fmuladd": lambda a, b, c: a.apply("fma", b, c),
    "canonicalize": lambda a: a * 1.0,
    "memcpy": _bytewise("copy"),
    "memset": _bytewise("fill"),
}
