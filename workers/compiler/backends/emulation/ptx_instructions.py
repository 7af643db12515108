"""The table of the PTX instructions that emulation models. To model another, add its row.

    Row("mad.wide.INT", "wide = t t wide", lambda a, b, c: arithmetic.multiply(a, b, "wide") + c)

The first row that matches an opcode is used. A row has three parts:

- A regular expression for the opcode, in which a dot is literal and INT, FLOAT, NUMBER and ANY match a type.
  `ptx_opcodes` has already removed the modifiers that mean the same everywhere: rounding, `.ftz`, a float's `.sat`,
  packed pairs, state spaces, scopes and cache hints. Some words are not PTX's. `.ordered` stands for any memory
  ordering of a load or a store, and `.pair` for the `x2` of an atomic or a conversion. `.of3` marks a `min` or `max`
  of three operands, and `.only` a vector load that is partly unused. `.partly` marks a `cp.async` that is told how
  many bytes to read, and `.unless` one that has a predicate in that place.
- The types, as `results = operands`. `t` is the type that the pattern matched, `bits` is an integer as wide, and `wide`
  is twice as wide. `from` is the second type of a conversion. `carry` is the carry flag, which PTX does not write among
  the operands. f16 and bf16 operands arrive as f64, and results are rounded to their type.
- A function that computes one thread's results, in the notation of `values`. The pattern's named groups arrive as
  keyword arguments.

`mma.sync` is not here, but in `matrix_models`.
"""

import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from workers.compiler.backends.emulation import device
from workers.compiler.backends.emulation import ptx_arithmetic as arithmetic
from workers.compiler.backends.emulation import ptx_threads as threads
from workers.compiler.backends.emulation.device import Exchange
from workers.compiler.backends.emulation.values import (
    BOOL,
    F64,
    U32,
    Value,
    call,
    call_void,
    concatenate,
    constant,
    signed,
    where,
)

# Each class that `testp` tests becomes this mask of `llvm.is.fpclass`. PTX counts zero as normal.
_CLASSES = {"finite": 0x1F8, "infinite": 0x204, "number": 0x3FC, "notanumber": 0x3, "normal": 0x168, "subnormal": 0x90}


def _one_of(name: str, choices: Iterable[str]) -> str:
    """Return a named group that matches any of the choices."""
    return f"(?P<{name}>{'|'.join(choices)})"


_RELATION, _COMBINER = _one_of("relation", arithmetic.RELATIONS), _one_of("combiner", arithmetic.COMBINERS)
_ROUNDING, _LOGIC_OP = _one_of("rounding", arithmetic.INTEGER_ROUNDINGS), _one_of("logic", arithmetic.LOGIC)


@dataclass(frozen=True)
class Row:
    """One family of opcodes. The module's docstring explains the three fields."""

    pattern: str
    types: str
    # If this has parameters named `t` or `source`, they receive the first and the second type that the pattern matched.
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
    Row(f"mul.{_HALF}.INT", "t = t t", arithmetic.multiply),
    Row("mul.wide.INT", "wide = t t", lambda a, b: arithmetic.multiply(a, b, "wide")),
    Row(f"mad.{_HALF}.INT", "t = t t t", lambda a, b, c, half: arithmetic.multiply(a, b, half) + c),
    Row("mad.wide.INT", "wide = t t wide", lambda a, b, c: arithmetic.multiply(a, b, "wide") + c),
    Row("sad.INT", "t = t t t", lambda a, b, c: where(a < b, b - a, a - b) + c),
    Row("div.INT", "t = t t", lambda a, b: arithmetic.divide(a, b)[0]),
    Row("rem.INT", "t = t t", lambda a, b: arithmetic.divide(a, b)[1]),
    Row("neg.INT", "t = t", operator.neg),
    Row("abs.INT", "t = t", lambda a: where(a < 0, -a, a)),
    Row("min.INT", "t = t t", Value.minimum),
    Row("max.INT", "t = t t", Value.maximum),
    Row("min.relu.INT", "t = t t", lambda a, b: a.minimum(b).maximum(0)),
    Row("max.relu.INT", "t = t t", lambda a, b: a.maximum(b).maximum(0)),
    # Arithmetic with a carry.
    Row("add.cc.INT", "t carry = t t", arithmetic.add),
    Row("addc.cc.INT", "t carry = t t carry", arithmetic.add),
    Row("addc.INT", "t = t t carry", lambda a, b, carry: a + b + carry),
    Row("sub.cc.INT", "t carry = t t", arithmetic.subtract),
    Row("subc.cc.INT", "t carry = t t carry", arithmetic.subtract),
    Row("subc.INT", "t = t t carry", lambda a, b, borrow: a - b - borrow),
    Row(f"mad.{_HALF}.cc.INT", "t carry = t t t", arithmetic.multiply_add),
    Row(f"madc.{_HALF}.cc.INT", "t carry = t t t carry", arithmetic.multiply_add),
    Row(f"madc.{_HALF}.INT", "t = t t t carry", arithmetic.multiply_add),
    # Bits.
    Row(f"{_LOGIC_OP}.ANY", "bits = bits bits", lambda a, b, logic: arithmetic.LOGIC[logic](a, b)),
    Row("not.ANY", "bits = bits", operator.invert),
    Row("shl.INT", "t = t u32", arithmetic.shift_left),
    Row("shr.INT", "t = t u32", arithmetic.shift_right),
    Row("shf.(?P<side>l|r).(?P<mode>wrap|clamp).b32", "u32 = u32 u32 u32", arithmetic.funnel_shift),
    Row("popc.INT", "u32 = t", lambda a: a.apply("ctpop")),
    Row("clz.INT", "u32 = t", arithmetic.leading_zeros),
    Row("bfind(?P<as_shift>.shiftamt)?.INT", "u32 = t", arithmetic.highest_bit),
    Row("brev.INT", "t = t", lambda a: a.apply("bitreverse")),
    Row("bfe.INT", "t = t u32 u32", arithmetic.extract_field),
    Row("szext.(?P<mode>wrap|clamp).INT", "t = t u32", arithmetic.extend_low_bits),
    Row("bfi.INT", "t = t t u32 u32", arithmetic.insert_field),
    Row("prmt.b32", "u32 = u32 u32 u32", arithmetic.permute),
    # Floating-point arithmetic.
    Row("add.FLOAT", "t = t t", operator.add),
    Row("sub.FLOAT", "t = t t", operator.sub),
    Row("mul.FLOAT", "t = t t", operator.mul),
    Row("(fma|mad).FLOAT", "t = t t t", lambda a, b, c: a.apply("fma", b, c)),
    # From sm_100 on, f32 arithmetic may take its first operands as f16 or bf16.
    Row("add.FLOAT.FLOAT", "t = from t", lambda a, c: a.to(c.type) + c),
    Row("sub.FLOAT.FLOAT", "t = from t", lambda a, c: a.to(c.type) - c),
    Row("fma.FLOAT.FLOAT", "t = from from t", lambda a, b, c: a.to(c.type).apply("fma", b.to(c.type), c)),
    Row("fma.relu.FLOAT", "t = t t t", lambda a, b, c: a.apply("fma", b, c).apply("maximum", 0)),
    Row("div(.full)?.FLOAT", "t = t t", operator.truediv),
    Row("neg.FLOAT", "t = t", operator.neg),
    Row("abs.FLOAT", "t = t", lambda a: a.apply("fabs")),
    Row("copysign.FLOAT", "bits = t t", lambda sign, a: a.apply("copysign", sign).bits),
    Row("min.FLOAT", "t = t t", Value.minimum),
    Row("max.FLOAT", "t = t t", Value.maximum),
    Row("min.FLOAT.of3", "t = t t t", lambda a, b, c: a.minimum(b).minimum(c)),
    Row("max.FLOAT.of3", "t = t t t", lambda a, b, c: a.maximum(b).maximum(c)),
    Row(
        "(?P<name>min|max).NaN.FLOAT.of3",
        "t = t t t",
        lambda a, b, c, name: a.apply(f"{name}imum", b).apply(f"{name}imum", c),
    ),
    Row("(?P<name>min|max).NaN.FLOAT", "t = t t", lambda a, b, name: a.apply(f"{name}imum", b)),
    # Approximations. These rows compute accurate values, from which the hardware's differ by a documented error.
    Row("rcp(.approx(?=.f32))?.FLOAT", "t = t", lambda a: a.like(1) / a),
    Row("rcp.approx.FLOAT", "t = t", lambda a: arithmetic.high_word(a.like(1) / arithmetic.high_word(a))),
    Row("div.approx.FLOAT", "t = t t", lambda a, b: a * (b.like(1) / b).flushed),
    Row("sqrt(.approx)?.FLOAT", "t = t", lambda a: a.apply("sqrt")),
    Row("rsqrt.approx.FLOAT", "t = t", lambda a: constant(F64, 1) / a.to(F64).apply("sqrt")),
    Row("(?P<name>sin|cos|tanh).approx.FLOAT", "t = t", lambda a, name: a.to(F64).apply(name)),
    Row("ex2.approx.FLOAT", "t = t", lambda a: a.to(F64).apply("exp2")),
    Row("lg2.approx.FLOAT", "t = t", lambda a: a.to(F64).apply("log2")),
    # Comparisons.
    Row(f"setp.{_RELATION}.NUMBER", "pred pred = t t", arithmetic.set_predicates),
    Row(f"setp.{_RELATION}.{_LOGIC_OP}.NUMBER", "pred pred = t t pred", arithmetic.set_predicates),
    Row(
        f"set.{_RELATION}.FLOAT.NUMBER",
        "t = from from",
        lambda a, b, relation: a.compare(arithmetic.RELATIONS[relation], b),
    ),
    Row(
        f"set.{_RELATION}.INT.NUMBER",
        "t = from from",
        lambda a, b, relation: a.compare(arithmetic.RELATIONS[relation], b).bitcast(signed(1)),
    ),
    Row(
        f"testp.{_one_of('kind', _CLASSES)}.FLOAT",
        "pred = t",
        lambda a, kind: call("llvm.is.fpclass", BOOL, a, constant(U32, _CLASSES[kind])),
    ),
    # Conversions.
    Row("cvt.INT.INT", "t = from", lambda a: a),
    Row("cvt.sat.INT.INT", "t = from", lambda a, t: arithmetic.clamped(a, t)),
    Row(f"cvt.{_ROUNDING}(.sat)?.INT.FLOAT", "t = from", arithmetic.to_integer),
    Row("cvt.FLOAT.INT", "t = from", arithmetic.to_float),
    Row(f"cvt(.{_ROUNDING})?.FLOAT.FLOAT", "t = from", arithmetic.rounded),
    Row("cvt.relu.FLOAT.FLOAT", "t = from", lambda a: a.apply("maximum", 0)),
    Row("cvt.pair.FLOAT.f32", "u32 = f32 f32", lambda high, low, t: concatenate([low.to(t), high.to(t)])),
    Row("cvt.rna.tf32.f32", "u32 = f32", arithmetic.to_tf32),
    # Memory. A vector is accessed as one wide integer.
    Row("ldu?(?P<ordered>.ordered)?(?P<cached>.nc)?.ANY", "bits = address", threads.load_bits),
    Row("ldu?(?P<cached>.nc)?.ANY.only(?P<used>[01]+)", "bits = address", threads.load_used),
    Row("st(?P<ordered>.ordered)?.ANY", "= address bits", threads.store),
    Row(
        f"atom.{_COMBINER}.NUMBER", "bits = address t", lambda p, a, combiner, t: threads.atomic(p, a, combiner, t).bits
    ),
    Row(f"red.{_COMBINER}.NUMBER", "= address t", threads.atomic),
    Row("atom.add.pair.FLOAT", "u32 = address u32", threads.atomic_pair),
    *(
        Row(f"{name}.sync.aligned.m8n8.x(?P<count>{count})(?P<transposed>.trans)?.b16", types, compute)
        for count in (1, 2, 4)
        for name, types, compute in (
            ("ldmatrix", f"b{32 * count} = address", threads.load_matrices),
            ("stmatrix", f"= address b{32 * count}", threads.store_matrices),
        )
    ),
    Row("atom.cas.INT", "t = address t t", threads.compare_and_swap),
    # Asynchronous copies.
    Row("cp.async", "= address address u32", threads.copy_async),
    Row("cp.async.partly", "= address address u32 u32", threads.copy_async),
    Row(
        "cp.async.unless",
        "= address address u32 pred",
        lambda target, origin, size, ignores: threads.copy_async(target, origin, size, where(ignores, 0, size)),
    ),
    Row("cp.async.commit_group", "=", device.commit_copies),
    Row("cp.async.wait_group", "= u32", device.wait_for_copies),
    Row("cp.async.wait_all", "=", threads.wait_for_all_copies),
    # Each access takes effect at once, so a fence has nothing to wait for.
    Row("membar(.gl)?|fence", "=", lambda: None),
    # Warps and blocks.
    Row("shfl.sync.(?P<mode>up|down|bfly|idx).b32", "u32 pred = u32 s32 s32 u32", threads.shuffle),
    Row("vote.sync.(?P<mode>all|any|uni|ballot).ANY", "t = pred u32", threads.vote),
    Row(
        "match.any.sync.b32",
        "u32 = u32 u32",
        lambda a, lanes: Exchange(a, lanes).lanes_that_offered(a, threads.WARP_SIZE),
    ),
    Row(f"redux.sync.{_COMBINER}.INT", "t = t u32", threads.reduce_lanes),
    Row("bar.warp.sync", "= u32", device.warp_barrier),
    # A barrier's number is ignored, and one that names a count of threads is not modelled.
    Row("(bar|barrier).sync(.aligned)?", "= u32", lambda _: device.barrier()),
    Row("exit", "=", lambda: call_void("farm_sim_exit")),
    Row("trap", "=", lambda: call_void("farm_sim_trap")),
)
