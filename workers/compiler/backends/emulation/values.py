"""The notation that the instruction tables are written in: typed values whose operators emit LLVM IR as text.

    define("twice", [F32], lambda a: [a * 2])        define float @"twice"(float %p0) nounwind alwaysinline {
                                                     %v0 = fmul float %p0, 0x4000000000000000
                                                     ret float %v0
                                                     }

A value knows whether it is signed, unsigned or floating, so `a / b` is `sdiv`, `udiv` or `fdiv` as its operands
require. The left operand must be a `Value`, and the right one, a `Value` or a Python number, is converted to its type.
`==` emits nothing, so write `a.equals(b)`. Operators keep Python's precedence, so `a >> b - 1 & 3` means
`(a >> (b - 1)) & 3`. They work only inside a body that `define` is running.

`Value` and `Type` here have nothing to do with MLIR's.
"""

import struct
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Literal, TypeAlias


@dataclass(frozen=True)
class Type:
    """An LLVM type, with the signedness that LLVM's own integers lack. An aggregate has 0 bits."""

    kind: Literal["unsigned", "signed", "float", "pointer"]
    bits: int
    llvm: str

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    def resized(self, bits: int) -> "Type":
        """Return the integer type with this many bits, which is signed only if this type is."""
        return Type("signed" if self.kind == "signed" else "unsigned", bits, f"i{bits}")


def unsigned(bits: int) -> Type:
    return Type("unsigned", bits, f"i{bits}")


def signed(bits: int) -> Type:
    return Type("signed", bits, f"i{bits}")


def pointer(space: int) -> Type:
    return Type("pointer", 64, f"ptr addrspace({space})" if space else "ptr")


BOOL, U8, U16, U32, U64, S32 = *map(unsigned, (1, 8, 16, 32, 64)), signed(32)
F16, BF16 = Type("float", 16, "half"), Type("float", 16, "bfloat")
F32, F64 = Type("float", 32, "float"), Type("float", 64, "double")
_SMALLEST_NORMAL = {F16: 2.0**-14, BF16: 2.0**-126, F32: 2.0**-126, F64: 2.0**-1022}

# This holds the lines of the function that `define` is building, so that operators need no builder argument.
_lines: ContextVar[list[str]] = ContextVar("lines")

Operand: TypeAlias = "Value | int | float"


def _arithmetic(of_unsigned: str, of_signed: str = "", of_floats: str = "") -> Callable[["Value", Operand], "Value"]:
    """Make a binary operator for `Value` from the LLVM instruction for each kind of type."""

    def apply(left: "Value", right: Operand) -> "Value":
        name = {"float": of_floats, "signed": of_signed or of_unsigned}.get(left.type.kind, of_unsigned)
        return emit(left.type, f"{name} {left}, {left.like(right).name}")

    return apply


def _comparison(relation: str) -> Callable[["Value", Operand], "Value"]:
    return lambda left, right: left.compare(relation, right)


@dataclass(frozen=True)
class Value:
    """An SSA value or a constant. `str` gives it as an LLVM operand, such as `i32 %v3`."""

    type: Type
    name: str

    def __str__(self) -> str:
        return f"{self.type.llvm} {self.name}"

    __add__ = _arithmetic("add", of_floats="fadd")
    __sub__ = _arithmetic("sub", of_floats="fsub")
    __mul__ = _arithmetic("mul", of_floats="fmul")
    __truediv__ = _arithmetic("udiv", "sdiv", "fdiv")
    __and__ = _arithmetic("and")
    __or__ = _arithmetic("or")
    __xor__ = _arithmetic("xor")
    # As in LLVM, a shift by the width or more gives poison.
    __lshift__ = _arithmetic("shl")
    __rshift__ = _arithmetic("lshr", "ashr")
    __lt__ = _comparison("lt")
    __le__ = _comparison("le")
    __gt__ = _comparison("gt")
    __ge__ = _comparison("ge")
    equals = _comparison("eq")

    def __invert__(self) -> "Value":
        return self ^ -1

    def __neg__(self) -> "Value":
        return emit(self.type, f"fneg {self}") if self.type.is_float else self.like(0) - self

    def compare(self, relation: str, other: Operand) -> "Value":
        """Compare by `eq`, `ne`, `lt`, `le`, `gt` or `ge`, which a NaN fails, or by any predicate of `fcmp`."""
        if self.type.is_float:
            predicate = f"fcmp o{relation}" if len(relation) == 2 else f"fcmp {relation}"
        else:
            predicate = f"icmp {'' if relation in ('eq', 'ne') else self.type.kind[0]}{relation}"
        return emit(BOOL, f"{predicate} {self}, {self.like(other).name}")

    @property
    def is_nan(self) -> "Value":
        return self.compare("uno", self)

    def like(self, other: Operand) -> "Value":
        """Convert a number or another value to this value's type."""
        return other.to(self.type) if isinstance(other, Value) else constant(self.type, other)

    def to(self, type_: Type) -> "Value":
        """Convert by value. A float that is too large for an integer type saturates."""
        if self.type.llvm == type_.llvm:
            return Value(type_, self.name)
        if self.type.is_float and not type_.is_float:
            return call(f"llvm.fpto{type_.kind[0]}i.sat", type_, self)
        if type_.kind == "pointer":
            name = "addrspacecast"
        elif type_.is_float and self.type.is_float:
            name = "fpext" if self.type.bits < type_.bits else "fptrunc"
        elif type_.is_float:
            name = f"{self.type.kind[0]}itofp"
        else:
            name = "trunc" if self.type.bits > type_.bits else "sext" if self.type.kind == "signed" else "zext"
        return emit(type_, f"{name} {self} to {type_.llvm}")

    def bitcast(self, type_: Type) -> "Value":
        """Reinterpret the bits as another type of the same width."""
        is_same = self.type.llvm == type_.llvm
        return Value(type_, self.name) if is_same else emit(type_, f"bitcast {self} to {type_.llvm}")

    @property
    def bits(self) -> "Value":
        """The same bits as an unsigned integer."""
        return self.bitcast(unsigned(self.type.bits))

    @property
    def widened(self) -> "Value":
        """This integer, extended to twice its width."""
        return self.to(self.type.resized(2 * self.type.bits))

    def apply(self, intrinsic: str, *others: Operand) -> "Value":
        """Call one of LLVM's intrinsics whose operands and result are all of this value's type."""
        return call(f"llvm.{intrinsic}", self.type, self, *map(self.like, others))

    def minimum(self, other: Operand) -> "Value":
        """Return the smaller value. Among floats, -0 is smaller than 0 and a NaN is ignored."""
        return self.apply("minimumnum" if self.type.is_float else f"{self.type.kind[0]}min", other)

    def maximum(self, other: Operand) -> "Value":
        return self.apply("maximumnum" if self.type.is_float else f"{self.type.kind[0]}max", other)

    @property
    def flushed(self) -> "Value":
        """The value, or a zero of its sign if it is subnormal."""
        is_subnormal = self.apply("fabs") < _SMALLEST_NORMAL[self.type]
        return where(is_subnormal, self.like(0.0).apply("copysign", self), self)

    def split(self, count: int) -> list["Value"]:
        """Cut an integer into equal parts, lowest first."""
        part = self.type.resized(self.type.bits // count)
        return [(self >> (number * part.bits) if number else self).to(part) for number in range(count)]


def constant(type_: Type, number: int | float) -> Value:
    """Return a constant. An integer wraps round to fit, but a float must be exact in its type, or LLVM refuses it."""
    if type_.is_float:
        (bits,) = struct.unpack("<Q", struct.pack("<d", number))
        return Value(type_, f"0x{bits:016X}")
    half = 2 ** (type_.bits - 1)
    return Value(type_, str((int(number) + half) % (2 * half) - half))


def where(condition: Value, chosen: Operand, otherwise: Operand) -> Value:
    """Emit a `select`. At least one of the choices must be a `Value`, which gives the result its type."""
    typed = chosen if isinstance(chosen, Value) else otherwise
    assert isinstance(typed, Value)
    return emit(typed.type, f"select {condition}, {typed.like(chosen)}, {typed.like(otherwise)}")


def concatenate(parts: Sequence[Value]) -> Value:
    """Return the integer that is made of these parts' bits, lowest first."""
    bits = parts[0].type.bits
    whole = parts[0].bits.to(unsigned(bits * len(parts)))
    for number, part in enumerate(parts[1:], 1):
        whole |= whole.like(part.bits) << number * bits
    return whole


def emit_line(text: str) -> None:
    """Append text to the function that `define` is building."""
    _lines.get().append(text)


def emit(type_: Type, instruction: str) -> Value:
    """Append an instruction to the function that `define` is building, and return its result."""
    lines = _lines.get()
    lines.append(f"%v{len(lines)} = {instruction}")
    return Value(type_, f"%v{len(lines) - 1}")


def call(function: str, returns: Type, *arguments: Value) -> Value:
    """Call a function. LLVM's parser declares an intrinsic for the types that it is called with."""
    return emit(returns, f'call {returns.llvm} @"{function}"({", ".join(map(str, arguments))})')


def call_void(function: str, *arguments: Value) -> None:
    emit_line(f'call void @"{function}"({", ".join(map(str, arguments))})')


def returned_type(types: Sequence[Type]) -> str:
    """Return the LLVM return type of a function with these results: void, the one type, or a struct."""
    names = ", ".join(each.llvm for each in types)
    return f"{{{names}}}" if len(types) > 1 else names or "void"


def define(
    name: str, parameters: Sequence[Type], body: Callable[..., Sequence[Value]], attributes: str = "alwaysinline"
) -> str:
    """Return the text of a function. `body` takes its parameters and returns its results."""
    arguments = [Value(type_, f"%p{number}") for number, type_ in enumerate(parameters)]
    lines: list[str] = []
    token = _lines.set(lines)
    try:
        results = body(*arguments)
        returned = Type("unsigned", 0, returned_type([each.type for each in results]))
        whole = results[0] if len(results) == 1 else Value(returned, "poison" if results else "")
        for number, result in enumerate(results if len(results) > 1 else ()):
            whole = emit(returned, f"insertvalue {whole}, {result}, {number}")
        emit_line(f"ret {whole}")
    finally:
        _lines.reset(token)
    header = f'define {returned.llvm} @"{name}"({", ".join(map(str, arguments))}) nounwind {attributes} {{'
    return "\n".join([header, *lines, "}"])
