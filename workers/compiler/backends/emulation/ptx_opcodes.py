"""Makes an LLVM function of each PTX opcode, from its row in the table and the modifiers around it.

The function takes and returns integers, since a PTX register holds bits and only an instruction gives them a type.
"""

import functools
import inspect
import re
from collections.abc import Sequence
from dataclasses import dataclass

from workers.compiler.backends.emulation import values
from workers.compiler.backends.emulation.device import NotModelled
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
    constant,
    joined,
    where,
)

_FLOATS = {"f16": F16, "bf16": BF16, "f32": F32, "f64": F64}
_TYPE_PATTERNS = {
    "INT": r"[bsu]\d+",
    "FLOAT": "|".join(_FLOATS),
    "NUMBER": r"[bsuf]\d+|bf16",
    "ANY": r"pred|[bsuf]\d+|bf16",
}
# The address space that the simulator knows each by. It needs to be told only of those that it treats differently.
_SPACES = {"global": 0, "param": 0, "shared": 3, "shared::cta": 3, "const": 4, "local": 5}
# The arguments of `llvm.set.rounding`.
_ROUNDINGS = {"rz": 0, "rn": 1, "rp": 2, "rm": 3}
_ORDERINGS = {"relaxed", "acquire", "release", "acq_rel", "sc"}
# Scopes and cache hints make no difference to threads that take turns on one memory.
_HINTS = re.compile(r"cta|cluster|gpu|sys|volatile|weak|c[agsv]|lu|w[bt]|noftz|L[12]::(evict_\w+|no_allocate|\d+B)")
_PAIR = re.compile(r"(b?f16|f32|[su]16)x2")
CARRY = Type("unsigned", 1, "i1")
ADDRESS = values.pointer(0)


@dataclass(frozen=True)
class Opcode:
    """How to call an opcode's function. `CARRY` among the types stands for the carry flag, by identity."""

    results: list[Type]
    operands: list[Type]
    definition: str


@dataclass(frozen=True)
class _Modifiers:
    # What is left of the opcode for a row to match.
    rest: str
    space: int
    rounding: int
    flushes: bool
    saturates: bool
    # Whether the instruction works on both halves of a register that holds two values.
    is_packed: bool


def _modifiers_of(opcode: str) -> _Modifiers:
    name, *words = opcode.split(".")
    is_float = any(word.removesuffix("x2") in _FLOATS for word in words)
    is_pair = any(_PAIR.fullmatch(word) for word in words)
    # These take a pair as one word, so their rows deal with the halves.
    is_packed = is_pair and name not in ("atom", "red", "cvt")
    saturates = "sat" in words and is_float and not (name == "cvt" and words[-2][0] in "su")
    lanes = next((int(word[1]) for word in words if word in ("v2", "v4", "v8")), 1)
    general = {*_SPACES, *_ROUNDINGS, *_ORDERINGS, "ftz", f"v{lanes}", *["sat"] * saturates}
    rest = [word for word in words if word not in general and not _HINTS.fullmatch(word)]
    if is_pair:
        rest = [_PAIR.sub(r"\1" if is_packed else r"pair.\1", word) for word in rest]
    if lanes > 1 and name in ("ld", "ldu", "st"):
        at = -2 if rest[-1].startswith("only") else -1
        rest[at] = f"{'s' if rest[at][0] == 's' else 'b'}{_type_named(rest[at]).bits * lanes}"
    elif lanes > 1:
        rest.append(f"v{lanes}")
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
def _expression(pattern: str) -> re.Pattern[str]:
    groups = iter(("t", "source"))
    escaped = pattern.replace(".", r"\.")
    return re.compile(
        re.sub("|".join(_TYPE_PATTERNS), lambda at: f"(?P<{next(groups)}>{_TYPE_PATTERNS[at[0]]})", escaped)
    )


@functools.cache
def opcode_named(opcode: str) -> Opcode:
    modifiers = _modifiers_of(opcode)
    for row in INSTRUCTIONS:
        if match := _expression(row.pattern).fullmatch(modifiers.rest):
            return _Instance(opcode, modifiers, row, match.groupdict()).opcode()
    raise NotModelled(f"the PTX instruction `{opcode}`")


class _Instance:
    """A row, with the types and the modifiers of one opcode."""

    def __init__(self, name: str, modifiers: _Modifiers, row: Row, groups: dict[str, str]) -> None:
        self._name, self._modifiers, self._row = name, modifiers, row
        matched = {key: _type_named(groups.pop(key)) for key in ("t", "source") if key in groups}
        wanted = inspect.signature(row.compute).parameters
        self._keywords = groups | {key: type_ for key, type_ in matched.items() if key in wanted}
        t = matched.get("t", U32)
        named = {"t": t, "bits": t.resized(t.bits), "wide": t.resized(2 * t.bits), "from": matched.get("source", t)}
        named |= {"carry": CARRY, "address": ADDRESS}
        self._results, self._operands = (
            [named.get(word) or _type_named(word) for word in side.split()] for side in row.types.split("=")
        )
        self._pair = values.unsigned(2 * named["from"].bits)
        # A conversion flushes only f32. Arithmetic flushes its own type.
        self._flushed = (F32 if "source" in matched else t) if modifiers.flushes else None

    def opcode(self) -> Opcode:
        results, operands = self._results, self._operands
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
        return Opcode(results, operands, definition)

    def _with_rounding(self, *registers: Value) -> list[Value]:
        """LLVM may move arithmetic past a change of the rounding mode, but not a call."""
        values.run("llvm.set.rounding", constant(U32, self._modifiers.rounding))
        result = values.call(f"{self._name} unrounded", values.unsigned(self._results[0].bits), *registers)
        values.run("llvm.set.rounding", constant(U32, _ROUNDINGS["rn"]))
        return [result]

    def _on_halves(self, *registers: Value) -> list[Value]:
        halves = [[each] * 2 if each.type == BOOL else each.split(2) for each in registers]
        low, high = (self._on_bits(*own)[0] for own in zip(*halves, strict=True))
        half = values.unsigned(self._pair.bits // 2)
        return [low, high] if low.type == BOOL else [joined([low.to(half), high.to(half)])]

    def _on_bits(self, *registers: Value) -> Sequence[Value]:
        computed = self._row.compute(*map(self._read, registers, self._operands), **self._keywords)
        results = computed if isinstance(computed, tuple) else [computed] if computed else []
        return [self._written(result, type_) for result, type_ in zip(results, self._results, strict=False)]

    def _read(self, register: Value, type_: Type) -> Value:
        if type_ == ADDRESS:
            return register.to(values.pointer(self._modifiers.space))
        value = register.bits_as(type_)
        value = value.flushed if type_ == self._flushed else value
        return value.to(F64) if type_ in (F16, BF16) else value

    def _written(self, result: Value, type_: Type) -> Value:
        if self._modifiers.saturates:
            result = result.at_least(0.0).at_most(1.0)
        result = result.to(type_)
        result = result.flushed if type_ == self._flushed else result
        if type_.is_float and type_ != F64:
            # Narrower arithmetic gives one NaN, whatever the sign and payload of those that it was given.
            return where(result.is_nan, 2 ** (type_.bits - 1) - 1, result.bits)
        return result.bits
