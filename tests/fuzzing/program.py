"""A generated program as plain data: lines of JAX, the arrays to call them on, and the options to compile them with."""

import functools
import re
import textwrap
from dataclasses import dataclass, field

import ml_dtypes
import numpy as np

from tests.fuzzing.ranges import Range
from tests.workers.compiler.xla import jax

BOOLEANS = ("bool",)
SIGNED = ("int8", "int16", "int32", "int64")
UNSIGNED = ("uint8", "uint16", "uint32", "uint64")
INTEGERS = SIGNED + UNSIGNED
FLOATS = ("float16", "bfloat16", "float32", "float64")
NUMBERS = INTEGERS + FLOATS
DTYPES = BOOLEANS + NUMBERS

# These are all the names that a program's lines may use, besides those of its values.
NAMESPACE = {"jax": jax, "jnp": jax.numpy, "lax": jax.lax, "np": np, "ml_dtypes": ml_dtypes}
_MOST_PRINTED_ELEMENTS = 300


@dataclass(frozen=True)
class Value:
    """A tensor of the program. A symbolic size is held as its text, such as "2*a + 1"."""

    name: str
    shape: tuple[int | str, ...]
    dtype: str
    # This has a meaning for floats only.
    range: Range = field(default_factory=Range)
    # This is the relative error that the value may have. One that has any is a result, and no op reads it.
    tolerance: float = 0

    def __str__(self):
        return self.name

    @property
    def rank(self):
        return len(self.shape)

    def spec(self, scope):
        sizes = [size if isinstance(size, int) else _symbolic(size, scope) for size in self.shape]
        return jax.ShapeDtypeStruct(sizes, self.dtype)


@functools.lru_cache(maxsize=256)
def _symbolic(text, scope):
    return jax.export.symbolic_shape(text, scope=scope)[0]


@dataclass(frozen=True)
class Statement:
    """An assignment to `results`, after the definitions of any loop bodies or branches that it uses."""

    results: tuple[Value, ...]
    source: str


@dataclass(frozen=True, eq=False)
class Program:
    inputs: tuple[Value, ...]
    statements: tuple[Statement, ...]
    results: tuple[Value, ...]
    # Each call has an array for each input. A program with symbolic sizes is compiled once for all its calls.
    calls: tuple[tuple[np.ndarray, ...], ...]
    # JAX lowers some functions differently for each platform.
    platform: str = "cpu"
    options: dict = field(default_factory=dict)

    @property
    def source(self):
        return function_source("program", self.inputs, self.statements, f"[{listed(self.results)}]")

    def export(self):
        scope = jax.export.SymbolicScope()
        function = jax.jit(define(self.source), keep_unused=True)
        # XLA runs the module on the CPU, whichever platform it was lowered for.
        unchecked = [jax.export.DisabledSafetyCheck.platform()]
        with jax.enable_x64():
            exporter = jax.export.export(function, platforms=[self.platform], disabled_checks=unchecked)
            return exporter(*(value.spec(scope) for value in self.inputs))

    def __str__(self):
        lines = [f"# Lowered for {self.platform}, and compiled with the options {self.options}."]
        lines += [f"# {value}: {value.dtype}[{listed(value.shape)}]" for value in self.inputs]
        lines.append(self.source)
        lines += [f"program({listed(map(_array_source, arrays))})" for arrays in self.calls]
        return "\n".join(lines)


def stablehlo_of(exported):
    """The module's text, without the locations that would name the caller's files."""
    with jax.interpreters.mlir.make_ir_context():
        return exported.mlir_module(serialized=False).operation.get_asm(enable_debug_info=False)


def listed(items):
    return ", ".join(map(str, items))


def function_source(name, parameters, statements, returned):
    body = "\n".join([*(statement.source for statement in statements), f"return {returned}"])
    return f"def {name}({listed(parameters)}):\n{textwrap.indent(body, '    ')}"


def define(source):
    """The function that `source` defines."""
    defined = {}
    exec(source, dict(NAMESPACE), defined)
    (function,) = defined.values()
    return function


def names_in(source):
    return set(re.findall(r"\b[xv]\d+\b", source))


def _array_source(array):
    shown = array.astype(np.float64) if array.dtype.name in FLOATS else array
    elements = shown.ravel()[:_MOST_PRINTED_ELEMENTS].tolist()
    more = ", ..." if array.size > len(elements) else ""
    return f"np.array([{listed(elements)}{more}], {array.dtype.name!r}).reshape({array.shape})"
