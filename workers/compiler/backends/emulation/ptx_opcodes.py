"""Makes an LLVM function for a PTX opcode, from its row in `ptx_instructions` and its modifiers.

For `add.ftz.sat.f32`, the row `add.FLOAT` supplies the addition, and this module adds the flushing of subnormals and
the saturation around it. The function takes and returns integers, since a PTX register holds bits and only an
instruction gives them a type.
"""

import functools
import inspect
import re
from collections.abc import Sequence
from dataclasses import dataclass

from workers.compiler.backends.emulation import values
from workers.compiler.backends.emulation.device import NotModelled
from workers.compiler.backends.emulation.matrix_models import nvidia_model
from workers.compiler.backends.emulation.ptx_instructions import INSTRUCTIONS, Row
from workers.compiler.backends.emulation.values import (
    BF16,
    BOOL,
    F16,
    F32,
    F64,
    U32,
    Type,
    Value,
    concatenate,
    constant,
    where,
)
from workers.compiler.backends.simulator.fragments import multiply_function

_FLOATS = {"f16": F16, "bf16": BF16, "f32": F32, "f64": F64}
_TYPE_PATTERNS = {
    "INT": r"[bsu]\d+",
    "FLOAT": "|".join(_FLOATS),
    "NUMBER": r"[bsuf]\d+|bf16",
    "ANY": r"pred|[bsuf]\d+|bf16",
}
# Each state space becomes an LLVM address space. Only those that the simulator treats specially need their own.
_SPACES = {"global": 0, "param": 0, "shared": 3, "shared::cta": 3, "const": 4, "local": 5}
# Each rounding mode becomes this argument of `llvm.set.rounding`.
_ROUNDINGS = {"rz": 0, "rn": 1, "rp": 2, "rm": 3}
_ORDERINGS = {"relaxed", "acquire", "release", "acq_rel", "sc"}
# Scopes and cache hints make no difference to threads that run one at a time on a single memory.
_HINTS = re.compile(r"cta|cluster|gpu|sys|volatile|weak|c[agsv]|lu|w[bt]|noftz|L[12]::(evict_\w+|no_allocate|\d+B)")
_PAIR = re.compile(r"(b?f16|f32|[su]16)x2")
# Among an opcode's types, this one stands for the carry flag. It equals `BOOL`, so test for it with `is`.
CARRY = Type("unsigned", 1, "i1")
ADDRESS = values.pointer(0)


@dataclass(frozen=True)
class OpcodeFunction:
    """The LLVM definition of an opcode's function, and the types with which to call it."""

    results: list[Type]
    operands: list[Type]
    definition: str


@dataclass(frozen=True)
class _Modifiers:
    """The parts of an opcode that mean the same for every instruction, and so are not left to the rows."""

    # The rows' patterns are matched against this, which is the opcode without the modifiers below.
    rest: str
    space: int
    rounding: int
    flushes: bool
    saturates: bool
    # A packed instruction works separately on both halves of a register that holds two values.
    is_packed: bool


def _modifiers_of(opcode: str) -> _Modifiers:
    name, *words = opcode.split(".")
    is_float = any(word.removesuffix("x2") in _FLOATS for word in words)
    is_pair = any(_PAIR.fullmatch(word) for word in words)
    # Atomics and conversions take a pair as one word, so their rows deal with the halves.
    is_packed = is_pair and name not in ("atom", "red", "cvt")
    # Here `.sat` clamps a float to [0, 1]. On a conversion to an integer it means another range, and is left in.
    saturates = "sat" in words and is_float and not (name == "cvt" and words[-2][0] in "su")
    vector_length = next((int(word[1]) for word in words if word in ("v2", "v4", "v8")), 1)
    removed = {*_SPACES, *_ROUNDINGS, *_ORDERINGS, "ftz", f"v{vector_length}", *(["sat"] if saturates else [])}
    rest = [word for word in words if word not in removed and not _HINTS.fullmatch(word)]
    if is_pair:
        rest = [_PAIR.sub(r"\1" if is_packed else r"pair.\1", word) for word in rest]
    # A vector access becomes the access of one wide integer, so `ld.v4.f32` matches as `ld.b128`.
    if vector_length > 1 and name in ("ld", "ldu", "st"):
        type_at = -2 if rest[-1].startswith("only") else -1
        element = rest[type_at]
        rest[type_at] = f"{'s' if element[0] == 's' else 'b'}{_type_named(element).bits * vector_length}"
    elif vector_length > 1:
        # No row matches this, so any other vector instruction is refused.
        rest.append(f"v{vector_length}")
    if _ORDERINGS.intersection(words) and name in ("ld", "st"):
        rest.insert(0, "ordered")
    return _Modifiers(
        ".".join([name, *rest]),
        next((_SPACES[word] for word in words if word in _SPACES), 0),
        next((_ROUNDINGS[word] for word in words if word in _ROUNDINGS), _ROUNDINGS["rn"]),
        "ftz" in words,
        saturates,
        is_packed,
    )


def _type_named(name: str) -> Type:
    if name == "pred" or name in _FLOATS:
        return _FLOATS.get(name, BOOL)
    return (values.signed if name[0] == "s" else values.unsigned)(int(name[1:]))


@functools.cache
def _compiled_pattern(pattern: str) -> re.Pattern[str]:
    """Compile a row's pattern. Its first type becomes the group `t`, and its second the group `source`."""
    groups = iter(("t", "source"))
    escaped = pattern.replace(".", r"\.")
    return re.compile(
        re.sub("|".join(_TYPE_PATTERNS), lambda at: f"(?P<{next(groups)}>{_TYPE_PATTERNS[at[0]]})", escaped)
    )


@functools.cache
def opcode_function(opcode: str) -> OpcodeFunction:
    """Return the function for a whole opcode such as `add.rn.f32`, from the first row that matches it."""
    if model := nvidia_model(opcode):
        fragments = [values.unsigned(each.bits) for each in (model.lhs, model.rhs, model.sums)]
        definition = multiply_function(opcode, model, [each.llvm for each in fragments])
        return OpcodeFunction(fragments[2:], fragments, definition)
    modifiers = _modifiers_of(opcode)
    for row in INSTRUCTIONS:
        if match := _compiled_pattern(row.pattern).fullmatch(modifiers.rest):
            return _RowInstance(opcode, modifiers, row, match.groupdict()).function()
    raise NotModelled(f"the PTX instruction `{opcode}`")


class _RowInstance:
    """A row of the table, specialized to the types and the modifiers of one opcode."""

    def __init__(self, name: str, modifiers: _Modifiers, row: Row, groups: dict[str, str]) -> None:
        self._name, self._modifiers, self._row = name, modifiers, row
        matched = {key: _type_named(groups.pop(key)) for key in ("t", "source") if key in groups}
        wanted = inspect.signature(row.compute).parameters
        self._keywords = groups | {key: type_ for key, type_ in matched.items() if key in wanted}
        t = matched.get("t", U32)
        # These are the words that a row's `types` may use, beside the names of PTX's own types.
        named = {"t": t, "bits": t.resized(t.bits), "wide": t.resized(2 * t.bits), "from": matched.get("source", t)}
        named |= {"carry": CARRY, "address": ADDRESS}
        self._results, self._operands = (
            [named.get(word) or _type_named(word) for word in side.split()] for side in row.types.split("=")
        )
        self._pair = values.unsigned(2 * named["from"].bits)
        # A conversion flushes only f32. Arithmetic flushes its own type.
        self._flushed = (F32 if "source" in matched else t) if modifiers.flushes else None

    def function(self) -> OpcodeFunction:
        results, operands = self._results, self._operands
        # `half.ll` always rounds to nearest, and `_with_rounding` cannot return a pair.
        if self._modifiers.rounding != _ROUNDINGS["rn"] and (results[0].bits == 16 or self._modifiers.is_packed):
            raise NotModelled(f"the PTX instruction `{self._name}`")
        if self._modifiers.is_packed:
            results, operands = (
                [each if each == BOOL else self._pair for each in side] for side in (results, operands)
            )
        registers = [each if each == ADDRESS else values.unsigned(each.bits) for each in operands]
        # Keeping floating-point code out of line makes kernels several times smaller, and so quicker to compile.
        is_float = any(each.is_float for each in (*self._results, *self._operands)) and ADDRESS not in operands
        body = self._on_halves if self._modifiers.is_packed else self._on_bits
        if self._modifiers.rounding == _ROUNDINGS["rn"]:
            definition = values.define(self._name, registers, body, "noinline" if is_float else "alwaysinline")
        else:
            inner = values.define(f"{self._name} unrounded", registers, body, "noinline")
            definition = f"{inner}\n{values.define(self._name, registers, self._with_rounding, 'noinline')}"
        return OpcodeFunction(results, operands, definition)

    def _with_rounding(self, *registers: Value) -> list[Value]:
        """Emit the operation under its own rounding mode.

        The operation is a separate function, since LLVM may move arithmetic past a change of mode but not a call.
        """
        values.call_void("llvm.set.rounding", constant(U32, self._modifiers.rounding))
        result = values.call(f"{self._name} unrounded", values.unsigned(self._results[0].bits), *registers)
        values.call_void("llvm.set.rounding", constant(U32, _ROUNDINGS["rn"]))
        return [result]

    def _on_halves(self, *registers: Value) -> list[Value]:
        """Emit the operation on each half of registers that hold two values, as `f16x2` does."""
        halves = [[each] * 2 if each.type == BOOL else each.split(2) for each in registers]
        low, high = (self._on_bits(*operands)[0] for operands in zip(*halves, strict=True))
        half = values.unsigned(self._pair.bits // 2)
        return [low, high] if low.type == BOOL else [concatenate([low.to(half), high.to(half)])]

    def _on_bits(self, *registers: Value) -> Sequence[Value]:
        """Emit the operation: give the registers their types, compute the row, and return the results' bits."""
        computed = self._row.compute(*map(self._read, registers, self._operands), **self._keywords)
        results = computed if isinstance(computed, tuple) else [computed] if computed else []
        return [self._written(result, type_) for result, type_ in zip(results, self._results, strict=False)]

    def _read(self, register: Value, type_: Type) -> Value:
        if type_ == ADDRESS:
            return register.to(values.pointer(self._modifiers.space))
        value = register.bitcast(type_)
        value = value.flushed if type_ == self._flushed else value
        return value.to(F64) if type_ in (F16, BF16) else value

    def _written(self, result: Value, type_: Type) -> Value:
        """Saturate, round and flush a result, and return its bits."""
        if self._modifiers.saturates:
            result = result.maximum(0.0).minimum(1.0)
        result = result.to(type_)
        result = result.flushed if type_ == self._flushed else result
        if type_.is_float and type_ != F64:
            # Below f64, the hardware returns one canonical NaN, whatever the sign and payload of its operands.
            return where(result.is_nan, 2 ** (type_.bits - 1) - 1, result.bits)
        return result.bits
