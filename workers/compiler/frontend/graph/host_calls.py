"""Calls from a host program into its support library, `support/host.ll`."""

from collections.abc import Sequence

from workers.compiler.ir.builder import Builder
from workers.compiler.ir.core import POINTER, Op, Value

# Words in the state of one run. The first ones are scratch space for a launch's or a message's values.
SCRATCH_WORDS = 64
STATE_WORDS = SCRATCH_WORDS + 7
# Stands for the address of its `text` attribute until the host stage gives the text a global.
TEXT = "farm_text"

# Name to parameters and result: `p` is a pointer and `i` a 64-bit integer.
_FUNCTIONS = {
    "allocate": ("pii", "p"),
    "argument": ("pi", "p"),
    "argument_shape": ("pi", "p"),
    "begin": ("pppppii", ""),
    "broadcast_shapes": ("ppp", "i"),
    "call": ("pppppii", ""),
    "check": ("pip", ""),
    "copy": ("pppii", ""),
    "deliver": ("pipii", "p"),
    "element_count": ("p", "i"),
    "end": ("pi", "i"),
    "free": ("pp", ""),
    "launch": ("ppi", ""),
    "merge_dimensions": ("ppiip", ""),
    "multiply": ("ii", "i"),
    "print": ("ppppi", ""),
    "read": ("ppi", "i"),
    "result": ("piii", "p"),
    "set_result": ("pip", ""),
    "set_result_shape": ("pip", ""),
    "shapes_match": ("pp", "i"),
    "status": ("p", "i"),
    "text": ("", "p"),
}
_TYPES = {"p": POINTER, "i": "i64"}


def declare_support(builder: Builder, declared: frozenset[str] = frozenset()) -> None:
    for name, (parameters, result) in _FUNCTIONS.items():
        if f"farm_{name}" not in declared:
            builder.declare(f"farm_{name}", [_TYPES[each] for each in parameters], [_TYPES[each] for each in result])


class HostCalls:
    """After a failed check, every later allocation, copy and launch does nothing.

    So a host program needs no early exit, and frees its buffers on the one path that it has.
    """

    def __init__(self, builder: Builder, state: Value) -> None:
        self._builder = builder
        self.state = state

    def pure(self, name: str, *arguments: Value | int | str) -> Value:
        parameters, result = _FUNCTIONS[name]
        values = [
            self.word(argument) if kind == "i" else self._text(argument) if isinstance(argument, str) else argument
            for kind, argument in zip(parameters, arguments, strict=True)
        ]
        call: Op = self._builder.call(f"farm_{name}", values, [_TYPES[each] for each in result])
        return call.results[0] if result else None

    def call(self, name: str, *arguments: Value | int | str) -> Value:
        """A function that takes the state of the run first."""
        return self.pure(name, self.state, *arguments)

    def check(self, holds: Value, message: str, *values: Value | int) -> None:
        """In `message`, `%d` stands for the next value as a number and `%s` for it as a shape."""
        self.stage(values)
        self.call("check", holds, message)

    def stage(self, values: Sequence[Value | int]) -> None:
        for index, value in enumerate(values):
            is_pointer = not isinstance(value, int) and str(value.type) == POINTER
            self._builder.store_word(self.state, index, value if is_pointer else self.word(value))

    def word(self, value: Value | int) -> Value:
        return self._builder.constant(value) if isinstance(value, int) else self._builder.resize(value, "i64")

    def _text(self, text: str) -> Value:
        return self._builder.value("func.call", [], POINTER, callee=f"@{TEXT}", text=self._builder.string(text))
