"""Emits calls from a host program into its support library, which is the LLVM IR in `host/`.

`HostCalls(builder, state).call("allocate", count, 4)` becomes:

    %bytes = arith.constant 4 : i64
    %data = func.call @farm_allocate(%state, %count, %bytes) : (!llvm.ptr, i64, i64) -> !llvm.ptr

The functions' signatures are read from their definitions, so to add one, define it there as `weak hidden @farm_NAME`.
"""

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from workers.compiler.ir.builder import Builder
from workers.compiler.ir.c_structs import Field, Struct
from workers.compiler.ir.core import POINTER, Op, Value, body_of, ops_in, symbol_of, type_text
from workers.compiler.ir.marks import CHECK, MAX_ARGUMENTS

# Together these are one LLVM module.
SUPPORT_FILES = tuple(Path(__file__).parents[2] / "host" / name for name in ("host.ll", "shapes.ll", "calls.ll"))

# The scratch words carry lists of any length to the library: a launch's arguments, or the values in a message.
# A launch may have a workspace after its kernel's arguments.
SCRATCH_WORDS = MAX_ARGUMENTS + 1
# The state of one call of the entry. It lives on the entry's stack, and most of the library's functions take it first.
STATE = Struct(
    "State",
    Field(f"int64_t scratch[{SCRATCH_WORDS}]"),
    Field("int64_t status", "This is 0, or the code of the first failure."),
    Field("const FarmRuntime *runtime"),
    Field("const FarmGeometry *geometries"),
    Field("const FarmTensor *arguments"),
    Field("FarmTensor *results"),
    Field("int64_t max_elements", "No tensor may have more elements than this."),
    Field("int64_t too_large_code", "A tensor that has more fails the call with this code."),
    Field("int64_t reads", "This counts the values that a CPU's host code has read from buffers."),
)
# A call of this function stands for the address of its `text` attribute, until the host stage gives the text a global.
TEXT = "farm_text"

_DEFINITION = re.compile(r"^define weak hidden (\w+) @(farm_\w+)\((.*)\)", re.MULTILINE)
_MLIR_TYPES = {"ptr": POINTER, "i64": "i64"}


@dataclass(frozen=True)
class _Signature:
    parameters: list[str]
    results: list[str]


@functools.cache
def _signatures() -> dict[str, _Signature]:
    """Return the MLIR types of each function that a host program may call, by its symbol."""
    signatures = {TEXT: _Signature([], [POINTER])}
    for path in SUPPORT_FILES:
        for result, symbol, parameters in _DEFINITION.findall(path.read_text("utf-8")):
            types = [_MLIR_TYPES[parameter.split()[0]] for parameter in parameters.split(",")]
            signatures[symbol] = _Signature(types, [] if result == "void" else [_MLIR_TYPES[result]])
    return signatures


class HostCalls:
    """Builds calls of the support library. An argument may be a value, a Python integer or a string.

    After a failed check, every later allocation, copy and launch does nothing. So a host program needs no early exit,
    and frees its buffers on the one path that it has.
    """

    def __init__(self, builder: Builder, state: Value) -> None:
        self._builder = builder
        self.state = state
        self._called: set[str] = set()

    def declare_called(self, module: Op) -> None:
        """Declare the functions that have been called so far. Unused declarations would slow down every later pass."""
        declared = {symbol_of(op) for op in ops_in(body_of(module))}
        with self._builder.at(body_of(module)):
            for symbol in sorted(self._called - declared):
                self._builder.declare(symbol, _signatures()[symbol].parameters, _signatures()[symbol].results)

    def pure(self, name: str, *arguments: Value | int | str) -> Value:
        """Call `farm_NAME` with just these arguments, and return its result. It may still write through a pointer."""
        return self._emit(name, arguments).results[0]

    def call(self, name: str, *arguments: Value | int | str) -> Value:
        """Call `farm_NAME` with the state and then these arguments, and return its result."""
        return self.pure(name, self.state, *arguments)

    def run(self, name: str, *arguments: Value | int | str) -> None:
        """Like `call`, for a function that has no result."""
        self._emit(name, (self.state, *arguments))

    def check(self, holds: Value, message: str, *values: Value | int) -> None:
        """Fail the call with `message` unless `holds`. In it, `%d` shows the next value, and `%s` the next shape."""
        operands = [self.word(value) if isinstance(value, int) else value for value in values]
        self._builder.op(CHECK, [holds, *operands], message=self._builder.string(message))

    def is_running(self) -> Value:
        """Test that nothing has failed so far."""
        return self._builder.compare("eq", self._builder.load_word(self.state, STATE.word_of("status")), 0)

    def stage(self, values: Sequence[Value | int]) -> None:
        """Store values in the scratch words, for the next call to read. Callers must keep to `SCRATCH_WORDS` values."""
        for index, value in enumerate(values):
            word = self.word(value) if isinstance(value, int) or type_text(value.type) != POINTER else value
            # The scratch words are the state's first field, so the state's address is theirs too.
            self._builder.store_word(self.state, index, word)

    def word(self, value: Value | int) -> Value:
        """Return an integer of any width as an i64. A narrower value is zero-extended."""
        return self._builder.constant(value) if isinstance(value, int) else self._builder.resize(value, "i64")

    def _emit(self, name: str, arguments: Sequence[Value | int | str]) -> Op:
        self._called.add(symbol := f"farm_{name}")
        signature = _signatures()[symbol]
        values = [self._argument(*pair) for pair in zip(arguments, signature.parameters, strict=True)]
        return self._builder.call(symbol, values, signature.results)

    def _argument(self, argument: Value | int | str, type_: str) -> Value:
        if isinstance(argument, str):
            return self._text(argument)
        return self.word(argument) if isinstance(argument, int) or type_ == "i64" else argument

    def _text(self, text: str) -> Value:
        self._called.add(TEXT)
        return self._builder.value("func.call", [], POINTER, callee=f"@{TEXT}", text=self._builder.string(text))
