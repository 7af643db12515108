"""`Module`: a program's arguments, weights and results, and the checks and sizes that it takes from them."""

import contextlib
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import sympy
from numpy.typing import DTypeLike

from farm.frontends.stablehlo import sizes
from farm.frontends.stablehlo.program import CURRENT, Line, Printer, Program, Value, current, remove_dead_ops, types_of
from farm.frontends.stablehlo.sizes import Size, shape_of
from farm.frontends.stablehlo.tensor import Operand, Tensor, as_tensor, broadcast_to, constant, emit, emit_all, equal
from farm.frontends.stablehlo.text import BOOL, I64, Unsupported, quoted, tensor_type


@dataclass(frozen=True)
class Argument:
    # Messages call the argument by this name.
    name: str
    dtype: DTypeLike
    shape: Sequence[Size]


@dataclass(frozen=True)
class Range:
    """The values that a size may take. Both ends are included, and None is no limit."""

    low: int = 0
    high: int | None = None

    def __str__(self) -> str:
        return f"at least {self.low}" if self.high is None else f"from {self.low} to {self.high}"


class Module:
    """The module that this package's functions add their ops to, inside a `with` statement."""

    def __init__(self, *, allows_tf32: bool = False) -> None:
        self._program = Program()
        self._program.allows_tf32 = allows_tf32
        self._names: dict[Value, str] = {}

    def __enter__(self) -> Self:
        self._token = CURRENT.set(self._program)
        return self

    def __exit__(self, *_: object) -> None:
        CURRENT.reset(self._token)

    def arguments(self, arguments: Sequence[Argument], ranges: Mapping[Size, Range] | None = None) -> list[Tensor]:
        """Declare the entry's arguments, bind the symbols in their shapes, and check their sizes at each call.

        A size may be any expression, as long as each symbol can be solved for from some size, as in `2 * n + 1`.
        """
        tensors, dynamic = [], []
        for argument in arguments:
            dtype, shape = np.dtype(argument.dtype), shape_of(argument.shape)
            tensors.append(tensor := Tensor(Value(tensor_type(dtype, shape)), dtype, shape))
            self._program.entry.arguments.append(tensor.value)
            self._names[tensor.value] = argument.name
            for axis, size in enumerate(shape):
                if not isinstance(size, int):
                    subject = f"dimension {axis} of the argument '{plain(argument.name)}'"
                    dynamic.append(_Dimension(size, Tensor(sizes.dimension_size(tensor.value, axis), I64, ()), subject))
        _bind_and_check(dynamic, {sizes.normalized(size): range_ for size, range_ in (ranges or {}).items()})
        return tensors

    def text(
        self,
        results: Sequence[Tensor],
        *,
        donated: Mapping[Tensor, int] | None = None,
        attributes: Mapping[str, str] | None = None,
        kept: Sequence[Tensor] = (),
    ) -> str:
        """Finish the module, whose entry is `main`. `donated` maps an argument to the result that may overwrite it.

        A call that fails may have overwritten those already. `kept` has the weights that the built program must hold,
        though no result depends on them.
        """
        program, printer = self._program, Printer()
        program.add("func.return", [result.value for result in results], [])
        remove_dead_ops(program.entry, {tensor.value for tensor in kept})
        aliases = {
            tensor.value: f" {{tf.aliasing_output = {result} : i32, farm.mutable}}"
            for tensor, result in (donated or {}).items()
        }
        spelled = ", ".join(f"{name} = {quoted(value)}" for name, value in (attributes or {}).items())
        lines = [f"module attributes {{{spelled}}} {{" if spelled else "module {"]
        for name, block in {"main": program.entry, **program.functions}.items():
            parameters = [
                text + aliases.get(value, "") + (f" loc({quoted(self._names[value])})" if value in self._names else "")
                for text, value in zip(printer.parameters(block), block.arguments, strict=True)
            ]
            header = f"{'public' if block is program.entry else 'private'} @{name}({', '.join(parameters)})"
            lines.append(f"  func.func {header} -> ({types_of(block.ops[-1].operands)}) {{")
            lines += [*printer.lines(block, "    "), "  }"]
        return "\n".join([*lines, "}", ""])


def weight(name: str, dtype: DTypeLike, shape: Sequence[int]) -> Tensor:
    """Return a tensor whose values the build takes from a weight file or from `weights`, by this name."""
    dtype = np.dtype(dtype)
    if 0 in shape:
        return constant(np.zeros(shape, dtype))
    return emit("constant", [], dtype, shape, value=f"dense_resource<{quoted(name)}> : {tensor_type(dtype, shape)}")


@contextlib.contextmanager
def located(line: Line | None) -> Iterator[None]:
    """Make errors in the ops that are added meanwhile cite this line."""
    program = current()
    outer, program.line = program.line, line or program.line
    try:
        yield
    finally:
        program.line = outer


def check(condition: Operand, message: str, *shown: Operand) -> None:
    """Fail the call unless a scalar condition holds. `{0}` in the message stands for the first of `shown`.

    A condition on sizes costs next to nothing. One on a tensor's values makes the host wait for the device.
    """
    if condition is not True and condition is not sympy.true:
        operands = [as_tensor(condition, BOOL), *(as_tensor(each, I64) for each in shown)]
        attributes = {"call_target_name": '"shape_assertion"', "error_message": quoted(message)}
        emit_all("custom_call", operands, [], **attributes, has_side_effect="true")


def check_on_cpu(holds: Tensor, message: str, witness: Tensor, *shown: Size) -> None:
    """On a CPU, fail the call unless a condition holds for every element. A GPU would have to wait, so it skips this.

    `{0}` in the message stands for an element of `witness` at which the condition fails, and `{1}` for the first size.
    """
    if 0 not in holds.shape:
        operands = [holds, broadcast_to(witness.astype(I64), holds.shape), *(constant(size, I64) for size in shown)]
        attributes = {"call_target_name": '"farm.cpu_assertion"', "error_message": quoted(message)}
        emit_all("custom_call", operands, [], **attributes, has_side_effect="true")


def plain(text: str) -> str:
    """Make a user's text safe as part of a message of `check`, by breaking up what looks like a placeholder."""
    return re.sub(r"\{(\d+)\}", r"{ \1 }", text)


def size_from(scalar: Tensor, name: sympy.Symbol | None = None, *, may_be_negative: bool = False) -> Size:
    """Bind a symbol, by default a new one, to a scalar's value. Using it as a size reads that back from the device."""
    name = sizes.new_symbol(may_be_negative=may_be_negative) if name is None else name
    sizes.bind(name, scalar.value if not scalar.shape else emit("reshape", [scalar], scalar.dtype, ()).value)
    return name


def dimension_size(x: Tensor, axis: int) -> Tensor:
    """Return a size as the tensor itself has it, for a tensor whose shape has a symbol that is not bound yet."""
    return Tensor(sizes.dimension_size(x.value, x.axis(axis)), I64, ())


@dataclass(frozen=True, eq=False)
class _Dimension:
    """A dynamic dimension of an argument."""

    declared: sympy.Expr
    actual: Tensor
    subject: str


def _bind_and_check(dimensions: Sequence[_Dimension], ranges: Mapping[Size, Range]) -> None:
    sources: dict[Size, _Dimension] = {}
    # Plain symbols go first, since they need no solving. An expression waits until it has one unknown at most.
    waiting = sorted(dimensions, key=lambda dimension: not dimension.declared.is_Symbol)
    while waiting:
        dimension = next((each for each in waiting if len(_unknowns(each.declared)) <= 1), waiting[0])
        waiting.remove(dimension)
        declared, actual, subject = dimension.declared, dimension.actual, dimension.subject
        if unknowns := _unknowns(declared):
            _solve(dimension, unknowns[0])
            sources[unknowns[0]] = dimension
        elif declared in sources and sources[declared].declared == declared:
            message = f"{subject} is {{0}}, and must equal {sources[declared].subject}, which is {{1}}"
            check(equal(actual, declared), message, actual, declared)
        else:
            check(
                equal(actual, declared), f"{subject} is {{0}}, and must be {declared}, which is {{1}}", actual, declared
            )
        sources.setdefault(declared, dimension)
    for size, range_ in ranges.items():
        if size in sources and range_ != Range():
            source, value = sources[size], constant(size, I64)
            holds = value >= range_.low if range_.high is None else (value >= range_.low) & (value <= range_.high)
            rule = "and must be" if source.declared == size else f"which is {source.declared}, and {size} must be"
            check(holds, f"{source.subject} is {{0}}, {rule} {range_}", source.actual)


def _unknowns(size: sympy.Expr) -> list[sympy.Symbol]:
    return [name for name in sorted(size.free_symbols, key=str) if not sizes.is_bound(name)]


def _solve(dimension: _Dimension, unknown: sympy.Symbol) -> None:
    """Bind the symbol of a size that has the form `factor * unknown + offset`."""
    offset, term = dimension.declared.as_independent(unknown, as_Add=True)
    if (factor := term / unknown).has(unknown) or _unknowns(dimension.declared) != [unknown]:
        raise Unsupported(f"{dimension.subject} is {dimension.declared}, from which {unknown} cannot be found")
    rest = dimension.actual if offset == 0 else dimension.actual - offset
    size_from(value := rest if factor == 1 else rest / factor, unknown)
    if dimension.declared != unknown:
        message = f"{dimension.subject} is {{0}}, and must have the form {dimension.declared}"
        check(equal(dimension.actual, dimension.declared) & (value >= 0), message, dimension.actual)
