"""Makes an object file from constants and a little LLVM IR, and joins object files into one that exports little."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from workers.compiler.tools import llvm
from workers.compiler.tools.lld import link
from workers.compiler.tools.objcopy import objcopy

# These stay global, so that all the kernels in a user's program share one pool of threads.
_SHARED_SYMBOLS = "farm_pool*"


@dataclass(frozen=True)
class Linked:
    """What either interface makes of a kernel: its files, by artifact name, and the symbol that users refer to."""

    symbol: str
    artifacts: dict[str, bytes]


class Glue:
    """The LLVM IR that joins a kernel's parts to their caller.

    Each method that adds a constant returns its name, such as `@constant.3`, which is a pointer to it.
    """

    def __init__(self) -> None:
        self._lines: list[str] = []

    def add(self, line: str) -> None:
        self._lines.append(line)

    def constant(self, typed_value: str, placement: str = "") -> str:
        """Add a constant. `placement` follows its value, and may give a section and an alignment."""
        name = f"@constant.{len(self._lines)}"
        self.add(f"{name} = private constant {typed_value}{placement}")
        return name

    def array(self, type_: str, items: Sequence[str | int]) -> str:
        return self.constant(f"[{len(items)} x {type_}] [{', '.join(f'{type_} {item}' for item in items)}]")

    def data(self, data: bytes, placement: str = "") -> str:
        escaped = "\\" + data.hex("\\") if data else ""
        return self.constant(f'[{len(data)} x i8] c"{escaped}"', placement)

    def text(self, text: str) -> str:
        # Only what must be is escaped, since a source for TensorFlow's JIT may hold many megabytes of constants.
        data = text.encode() + b"\0"
        escaped = re.sub(rb'[^ -~]|["\\]', lambda byte: b"\\%02x" % ord(byte[0]), data).decode()
        return self.constant(f'[{len(data)} x i8] c"{escaped}"')

    def compiled(self, triple: str) -> bytes:
        machine = llvm.Machine.baseline(triple, level=1)
        # The optimizer drops what is private and unused, so the object does not import what only that calls.
        llvm.optimize(module := llvm.parse("\n".join(self._lines), machine), machine)
        return llvm.emit_object(module, machine)


def joined(objects: Sequence[bytes], exports: Mapping[str, str]) -> bytes:
    """Link objects into one, which exports each key of `exports` under the name that is its value.

    Every kernel has the same names inside, so the other symbols become local, apart from the thread pool's.
    """
    arguments = ["--wildcard", f"--keep-global-symbol={_SHARED_SYMBOLS}"]
    for old, new in exports.items():
        arguments += [f"--redefine-sym={old}={new}", f"--keep-global-symbol={old}", f"--keep-global-symbol={new}"]
    return objcopy(arguments, link(["--relocatable"], objects))
