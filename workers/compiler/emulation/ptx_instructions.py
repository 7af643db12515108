"""The PTX instructions that emulation models, one row each. To model another, add its row.

A row has three parts:

- A pattern for the opcode. INT, FLOAT and the other capitals match a type. `ptx_opcodes.py` has already taken out the
  modifiers that mean the same everywhere: rounding, `.ftz`, a float's `.sat`, pairs of halves, and state spaces.
- Its results and operands, as `results = operands`. `t` is the type that the pattern matched, `bits` is an integer
  as wide, and `wide` is twice as wide; `from` is the second type of a conversion; `carry` is the carry flag, which is
  not written among the operands. f16 and bf16 operands arrive as f64, and results are rounded to their type.
- What it computes. Named groups of the pattern arrive as keywords.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from workers.compiler.emulation import device
from workers.compiler.emulation.device import CONVERGED, Exchange
from workers.compiler.emulation.values import (
    BOOL,
    F32,
    F64,
    S32,
    U16,
    U32,
    U64,
    Type,
    Value,
    call,
    constant,
    emit,
    joined,
    line,
    pointer,
    run,
    signed,
    unsigned,
    where,
)

WARP_SIZE = 32
_TRUE, _FALSE = constant(BOOL, 1), constant(BOOL, 0)
_LOGIC = {"and": operator.and_, "or": operator.or_, "xor": operator.xor}
_COMBINERS: dict[str, Callable[[Value, Value], Value]] = {
    **_LOGIC,
    "add": operator.add,
    "min": Value.at_most,
    "max": Value.at_least,
    "exch": lambda _, new: new,
    "inc": lambda old, limit: where(old >= limit, 0, old + 1),
    "dec": lambda old, limit: where(old.equals(0) | (old > limit), limit, old - 1),
}
_RELATIONS = {
    **{name: name for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    **{f"{name}u": f"u{name}" for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    "lo": "lt",
    "ls": "le",
    "hi": "gt",
    "hs": "ge",
    "num": "ord",
    "nan": "uno",
}
_INTEGER_ROUNDINGS = {"rni": "roundeven", "rzi": "trunc", "rmi": "floor", "rpi": "ceil"}
# The masks of `llvm.is.fpclass`. PTX counts zero as normal.
_CLASSES = {"finite": 0x1F8, "infinite": 0x204, "number": 0x3FC, "notanumber": 0x3, "normal": 0x168, "subnormal": 0x90}


def _one_of(name: str, choices: Any) -> str:
    return f"(?P<{name}>{'|'.join(choices)})"


_RELATION, _COMBINER = _one_of("relation", _RELATIONS), _one_of("combiner", _COMBINERS)
_ROUNDING, _LOGIC_OP = _one_of("rounding", _INTEGER_ROUNDINGS), _one_of("logic", _LOGIC)


def _product(a: Value, b: Value, half: str) -> Value:
    return a * b if half == "lo" else a.widened * b.widened if half == "wide" else (a.widened * b.widened).split(2)[1]


def _add(a: Value, b: Value, carry: Value = _FALSE) -> tuple[Value, Value]:
    total, overflow = (a.bits.widened + b.bits + carry).split(2)
    return total, overflow.to(BOOL)


def _subtract(a: Value, b: Value, borrow: Value = _FALSE) -> tuple[Value, Value]:
    difference, underflow = (a.bits.widened - b.bits - borrow).split(2)
    return difference, underflow.to(BOOL)


def _clamped(a: Value, type_: Type) -> Value:
    lowest = -(2 ** (type_.bits - 1)) if type_.kind == "signed" else 0
    return a.to(signed(128)).at_least(lowest).at_most(lowest + 2**type_.bits - 1)


def _shift_left(a: Value, amount: Value) -> Value:
    return where(amount < a.type.bits, a << amount, 0)


def _shift_right(a: Value, amount: Value) -> Value:
    fill = a >> a.type.bits - 1 if a.type.kind == "signed" else 0
    return where(amount < a.type.bits, a >> amount, fill)


def _funnel_shift(low: Value, high: Value, amount: Value, side: str, mode: str) -> Value:
    whole, amount = joined([low, high]), amount.at_most(32) if mode == "clamp" else amount & 31
    return (whole << amount).split(2)[1] if side == "l" else (whole >> amount).split(2)[0]


def _low_bits(like: Value, count: Value) -> Value:
    return ~_shift_left(like.like(-1), count)


def _extract_field(a: Value, start: Value, length: Value) -> Value:
    start, length = start & 255, length & 255
    field = _shift_right(a, start) & _low_bits(a, length)
    if a.type.kind != "signed":
        return field
    is_negative = _shift_right(field, length - 1).to(BOOL) & (length > 0)
    return where(is_negative, field | ~_low_bits(a, length), field)


def _insert_field(field: Value, into: Value, start: Value, length: Value) -> Value:
    mask = _shift_left(_low_bits(into, length & 255), start & 255)
    return into & ~mask | _shift_left(field, start & 255) & mask


def _leading_zeros(a: Value) -> Value:
    return call("llvm.ctlz", a.type, a, _FALSE).to(U32)


def _highest_bit(a: Value, as_shift: str | None) -> Value:
    zeros = _leading_zeros(where(a < 0, ~a, a))
    return where(zeros.equals(a.type.bits), -1, zeros if as_shift else -zeros + (a.type.bits - 1))


def _permute(a: Value, b: Value, selectors: Value) -> Value:
    def byte(selector: Value) -> Value:
        chosen = (joined([a, b]) >> (selector & 7) * 8).to(signed(8))
        return where((selector & 8) > 0, chosen >> 7, chosen)

    return joined([byte(selectors >> 4 * number) for number in range(4)])


def _truth_table(a: Value, b: Value, c: Value, table: Value) -> Value:
    terms = [(a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c) for row in range(8)]
    return functools.reduce(operator.or_, (where((table >> row).to(BOOL), terms[row], 0) for row in range(8)))


def _set_predicates(a: Value, b: Value, c: Value = _TRUE, *, relation: str, logic: str = "and") -> tuple[Value, Value]:
    holds = a.compare(_RELATIONS[relation], b)
    return _LOGIC[logic](holds, c), _LOGIC[logic](~holds, c)


def _rounded(a: Value, rounding: str | None) -> Value:
    return a.apply(_INTEGER_ROUNDINGS[rounding]) if rounding else a


def _to_integer(a: Value, rounding: str, t: Type, source: Type) -> Value:
    for_nan = 1 << t.bits - 1 if 64 in (t.bits, source.bits) else 0
    return where(a.is_nan, for_nan, _rounded(a, rounding).to(t))


def _to_float(a: Value, t: Type) -> Value:
    if t.bits > 16:
        return a.to(t)
    if a.type.bits == 64:
        # Rounding to odd first keeps the two roundings that follow from adding up to a wrong one.
        is_large = a.to(F64).apply("fabs") >= 2.0**53
        a = where(is_large & ((a & 0x7FF) > 0), a & ~0x7FF | 0x800, a)
    return a.to(F64)


def _high_word(a: Value) -> Value:
    return (a.bits & -(2**32)).bits_as(F64)


def _load(address: Value, type_: Type, cached: object = None, ordered: object = None, alignment: int = 0) -> Value:
    text = f"load atomic {type_.llvm}, {address} monotonic" if ordered else f"load {type_.llvm}, {address}"
    return emit(type_, f"{text}, align {alignment or type_.bits // 8}" + (", !invariant.load !{}" if cached else ""))


def _load_bits(address: Value, t: Type, cached: str | None, ordered: str | None) -> Value:
    return _load(address, t.resized(t.bits), cached, ordered)


def _load_used(address: Value, t: Type, cached: str | None, used: str) -> Value:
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


def _load_matrices(address: Value, count: str, transposed: str | None) -> Value:
    return joined([_load(place, U16) for place in _matrix_places(address, int(count), bool(transposed))])


def _store_matrices(address: Value, elements: Value, count: str, transposed: str | None) -> None:
    places = _matrix_places(address, int(count), bool(transposed))
    for place, element in zip(places, elements.split(len(places)), strict=True):
        _store(place, element)


def _store(address: Value, value: Value, ordered: object = None) -> None:
    text = f"store atomic {value}, {address} monotonic" if ordered else f"store {value}, {address}"
    line(f"{text}, align {value.type.bits // 8}")


def _atomic(address: Value, operand: Value, combiner: str, t: Type) -> Value:
    """Threads take turns, so a load and then a store are indivisible."""
    old = _load(address, t, ordered=True)
    if t == F32 and "addrspace(3)" not in address.type.llvm:
        new = (old.flushed + operand.flushed).flushed
    else:
        new = _COMBINERS[combiner](operand.like(old), operand).to(t)
    _store(address, new, ordered=True)
    return old


def _atomic_pair(address: Value, operands: Value, t: Type) -> Value:
    old = _load(address, U32, ordered=True)
    halves = zip(old.split(2), operands.split(2), strict=True)
    _store(address, joined([(a.bits_as(t).to(F64) + b.bits_as(t)).to(t) for a, b in halves]), ordered=True)
    return old


def _swap(address: Value, expected: Value, new: Value) -> Value:
    outcome = Type("unsigned", 0, f"{{{new.type.llvm}, i1}}")
    return emit(new.type, f"extractvalue {emit(outcome, f'cmpxchg {address}, {expected}, {new} seq_cst seq_cst')}, 0")


def _shuffle(word: Value, operand: Value, limits: Value, lanes: Value, mode: str) -> tuple[Value, Value]:
    lane, operand, segment = device.lane_id().to(S32), operand & 31, limits >> 8 & 31
    first = lane & segment
    bound = first | limits & 31 & ~segment
    source = {"up": lane - operand, "down": lane + operand, "bfly": lane ^ operand, "idx": first | operand & ~segment}
    is_valid = source[mode] >= bound if mode == "up" else source[mode] <= bound
    return Exchange(word, lanes).word_of(where(is_valid, source[mode], lane)), is_valid


def _vote(choice: Value, lanes: Value, mode: str) -> Value:
    votes = Exchange(choice, lanes)
    ayes = votes.lanes_that_offered(1, WARP_SIZE)
    everyone, nobody = ayes.equals(votes.lanes), ayes.equals(0)
    return {"ballot": ayes, "all": everyone, "any": ~nobody, "uni": everyone | nobody}[mode]


def _reduce_lanes(word: Value, lanes: Value, combiner: str) -> Value:
    words, total = Exchange(word, lanes), word
    for distance in range(1, WARP_SIZE):
        lane = device.lane_id() ^ distance
        total = where(words.has(lane), _COMBINERS[combiner](total, words.word_of(lane)), total)
    return total


@dataclass(frozen=True)
class Row:
    pattern: str
    types: str
    # It gets `t` and `source`, the pattern's two types, if it has parameters of those names.
    compute: Callable[..., Value | tuple[Value, ...] | None]


_HALF = "(?P<half>lo|hi)"
INSTRUCTIONS = (
    # Moves. Every state space lies in one range of addresses, so converting an address changes nothing.
    Row("mov.ANY", "bits = bits", lambda a: a),
    Row("cvta(.to)?.INT", "t = t", lambda a: a),
    Row("selp.ANY", "bits = bits bits pred", lambda a, b, p: where(p, a, b)),
    # Integer arithmetic.
    Row("add.INT", "t = t t", operator.add),
    Row("sub.INT", "t = t t", operator.sub),
    Row("add.sat.INT", "t = t t", lambda a, b: a.apply("sadd.sat", b)),
    Row("sub.sat.INT", "t = t t", lambda a, b: a.apply("ssub.sat", b)),
    Row(f"mul.{_HALF}.INT", "t = t t", _product),
    Row("mul.wide.INT", "wide = t t", lambda a, b: _product(a, b, "wide")),
    Row(f"mad.{_HALF}.INT", "t = t t t", lambda a, b, c, half: _product(a, b, half) + c),
    Row("mad.wide.INT", "wide = t t wide", lambda a, b, c: _product(a, b, "wide") + c),
    Row("mul24.lo.INT", "t = t t", lambda a, b: (a << 8 >> 8) * (b << 8 >> 8)),
    Row("sad.INT", "t = t t t", lambda a, b, c: where(a < b, b - a, a - b) + c),
    Row("div.INT", "t = t t", lambda a, b: where(b.equals(0), -1, a / b)),
    Row("rem.INT", "t = t t", lambda a, b: where(b.equals(0), -1, a % b)),
    Row("neg.INT", "t = t", operator.neg),
    Row("abs.INT", "t = t", lambda a: where(a < 0, -a, a)),
    Row("min.INT", "t = t t", Value.at_most),
    Row("max.INT", "t = t t", Value.at_least),
    Row("min.relu.INT", "t = t t", lambda a, b: a.at_most(b).at_least(0)),
    Row("max.relu.INT", "t = t t", lambda a, b: a.at_least(b).at_least(0)),
    # Arithmetic with a carry.
    Row("add.cc.INT", "t carry = t t", _add),
    Row("addc.cc.INT", "t carry = t t carry", _add),
    Row("addc.INT", "t = t t carry", lambda a, b, carry: a + b + carry),
    Row("sub.cc.INT", "t carry = t t", _subtract),
    Row("subc.cc.INT", "t carry = t t carry", _subtract),
    Row("subc.INT", "t = t t carry", lambda a, b, borrow: a - b - borrow),
    Row(f"mad.{_HALF}.cc.INT", "t carry = t t t", lambda a, b, c, half: _add(_product(a, b, half), c)),
    Row(f"madc.{_HALF}.cc.INT", "t carry = t t t carry", lambda a, b, c, k, half: _add(_product(a, b, half), c, k)),
    Row(f"madc.{_HALF}.INT", "t = t t t carry", lambda a, b, c, carry, half: _product(a, b, half) + c + carry),
    # Bits.
    Row(f"{_LOGIC_OP}.ANY", "bits = bits bits", lambda a, b, logic: _LOGIC[logic](a, b)),
    Row("not.ANY", "bits = bits", operator.invert),
    Row("cnot.INT", "t = t", lambda a: a.equals(0)),
    Row("lop3.b32", "u32 = u32 u32 u32 u32", _truth_table),
    Row("shl.INT", "t = t u32", _shift_left),
    Row("shr.INT", "t = t u32", _shift_right),
    Row("shf.(?P<side>l|r).(?P<mode>wrap|clamp).b32", "u32 = u32 u32 u32", _funnel_shift),
    Row("popc.INT", "u32 = t", lambda a: a.apply("ctpop")),
    Row("clz.INT", "u32 = t", _leading_zeros),
    Row("bfind(?P<as_shift>.shiftamt)?.INT", "u32 = t", _highest_bit),
    Row("brev.INT", "t = t", lambda a: a.apply("bitreverse")),
    Row("bfe.INT", "t = t u32 u32", _extract_field),
    Row("bfi.INT", "t = t t u32 u32", _insert_field),
    Row("prmt.b32", "u32 = u32 u32 u32", _permute),
    # Floating-point arithmetic.
    Row("add.FLOAT", "t = t t", operator.add),
    Row("sub.FLOAT", "t = t t", operator.sub),
    Row("mul.FLOAT", "t = t t", operator.mul),
    Row("(fma|mad).FLOAT", "t = t t t", lambda a, b, c: a.apply("fma", b, c)),
    Row("fma.relu.FLOAT", "t = t t t", lambda a, b, c: a.apply("fma", b, c).apply("maximum", 0)),
    Row("div(.full)?.FLOAT", "t = t t", operator.truediv),
    Row("neg.FLOAT", "t = t", operator.neg),
    Row("abs.FLOAT", "t = t", lambda a: a.apply("fabs")),
    Row("copysign.FLOAT", "bits = t t", lambda sign, a: a.apply("copysign", sign).bits),
    Row("min.FLOAT", "t = t t", Value.at_most),
    Row("max.FLOAT", "t = t t", Value.at_least),
    Row("(?P<name>min|max).NaN.FLOAT", "t = t t", lambda a, b, name: a.apply(f"{name}imum", b)),
    # The hardware's approximations are within a stated error of these.
    Row("rcp(.approx(?=.f32))?.FLOAT", "t = t", lambda a: a.like(1) / a),
    Row("rcp.approx.FLOAT", "t = t", lambda a: _high_word(a.like(1) / _high_word(a))),
    Row("div.approx.FLOAT", "t = t t", lambda a, b: a * (b.like(1) / b).flushed),
    Row("sqrt(.approx)?.FLOAT", "t = t", lambda a: a.apply("sqrt")),
    Row("rsqrt.approx.FLOAT", "t = t", lambda a: constant(F64, 1) / a.to(F64).apply("sqrt")),
    Row("(?P<name>sin|cos|tanh).approx.FLOAT", "t = t", lambda a, name: a.to(F64).apply(name)),
    Row("ex2.approx.FLOAT", "t = t", lambda a: a.to(F64).apply("exp2")),
    Row("lg2.approx.FLOAT", "t = t", lambda a: a.to(F64).apply("log2")),
    # Comparisons.
    Row(f"setp.{_RELATION}.NUMBER", "pred pred = t t", _set_predicates),
    Row(f"setp.{_RELATION}.{_LOGIC_OP}.NUMBER", "pred pred = t t pred", _set_predicates),
    Row(f"set.{_RELATION}.FLOAT.NUMBER", "t = from from", lambda a, b, relation: a.compare(_RELATIONS[relation], b)),
    Row(
        f"set.{_RELATION}.INT.NUMBER",
        "t = from from",
        lambda a, b, relation: a.compare(_RELATIONS[relation], b).bits_as(signed(1)),
    ),
    Row(
        f"testp.{_one_of('kind', _CLASSES)}.FLOAT",
        "pred = t",
        lambda a, kind: call("llvm.is.fpclass", BOOL, a, constant(U32, _CLASSES[kind])),
    ),
    # Conversions.
    Row("cvt.INT.INT", "t = from", lambda a: a),
    Row("cvt.sat.INT.INT", "t = from", lambda a, t: _clamped(a, t)),
    Row(f"cvt.{_ROUNDING}(.sat)?.INT.FLOAT", "t = from", _to_integer),
    Row("cvt.FLOAT.INT", "t = from", _to_float),
    Row(f"cvt(.{_ROUNDING})?.FLOAT.FLOAT", "t = from", _rounded),
    Row("cvt.relu.FLOAT.FLOAT", "t = from", lambda a: a.apply("maximum", 0)),
    Row("cvt.pair.FLOAT.f32", "u32 = f32 f32", lambda high, low, t: joined([low.to(t), high.to(t)])),
    Row("cvt.rna.tf32.f32", "u32 = f32", lambda a: where(a.is_nan, 0x7FFFE000, a.bits + 0x1000 & -0x2000)),
    # Memory. A vector is accessed as one wide integer.
    Row("ldu?(?P<ordered>.ordered)?(?P<cached>.nc)?.ANY", "bits = address", _load_bits),
    Row("ldu?(?P<cached>.nc)?.ANY.only(?P<used>[01]+)", "bits = address", _load_used),
    Row("st(?P<ordered>.ordered)?.ANY", "= address bits", _store),
    Row(f"atom.{_COMBINER}.NUMBER", "bits = address t", lambda p, a, combiner, t: _atomic(p, a, combiner, t).bits),
    Row(f"red.{_COMBINER}.NUMBER", "= address t", _atomic),
    Row("atom.add.pair.FLOAT", "u32 = address u32", _atomic_pair),
    Row("red.add.pair.FLOAT", "= address u32", _atomic_pair),
    *(
        Row(f"{name}.sync.aligned.m8n8.x(?P<count>{count})(?P<transposed>.trans)?.b16", types, compute)
        for count in (1, 2, 4)
        for name, types, compute in (
            ("ldmatrix", f"b{32 * count} = address", _load_matrices),
            ("stmatrix", f"= address b{32 * count}", _store_matrices),
        )
    ),
    Row("atom.cas.INT", "t = address t t", _swap),
    # Each access takes effect at once, so a fence has nothing to wait for.
    Row("membar(.gl)?|fence", "=", lambda: None),
    # Warps and blocks.
    Row("shfl.sync.(?P<mode>up|down|bfly|idx).b32", "u32 pred = u32 s32 s32 u32", _shuffle),
    Row("vote.sync.(?P<mode>all|any|uni|ballot).ANY", "t = pred u32", _vote),
    Row("match.any.sync.b32", "u32 = u32 u32", lambda a, lanes: Exchange(a, lanes).lanes_that_offered(a, WARP_SIZE)),
    Row(f"redux.sync.{_COMBINER}.INT", "t = t u32", _reduce_lanes),
    Row("activemask.b32", "u32 =", lambda: Exchange(constant(U32, 0), CONVERGED).lanes),
    Row("bar.warp.sync", "= u32", device.warp_barrier),
    Row("(bar|barrier).sync(.aligned)?", "= u32", lambda _: device.barrier()),
    Row("exit", "=", lambda: run("farm_sim_exit")),
    Row("trap", "=", lambda: run("farm_sim_trap")),
)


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
