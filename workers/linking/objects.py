"""Object files: made from constants and a little LLVM IR, joined, and left with only the symbols that are wanted."""

import subprocess
from collections.abc import Mapping, Sequence

from workers.compiler.tools import llvm
from workers.compiler.tools.elf import check_whole
from workers.compiler.tools.errors import ToolError
from workers.compiler.tools.lld import link
from workers.spec.toolchain import tool_path

# The kernels of a program share one pool of threads.
_SHARED_SYMBOLS = "farm_pool*"


class Glue:
    """The LLVM IR that joins a kernel's parts to their caller."""

    def __init__(self) -> None:
        self._lines: list[str] = []

    def add(self, line: str) -> None:
        self._lines.append(line)

    def constant(self, typed_value: str, placement: str = "") -> str:
        """Gives a pointer to it."""
        name = f"@constant.{len(self._lines)}"
        self.add(f"{name} = private constant {typed_value}{placement}")
        return f"ptr {name}"

    def array(self, type_: str, items: Sequence[str]) -> str:
        return self.constant(f"[{len(items)} x {type_}] [{', '.join(f'{type_} {item}' for item in items)}]")

    def data(self, data: bytes, placement: str = "") -> str:
        escaped = "\\" + data.hex("\\")
        return self.constant(f'[{len(data)} x i8] c"{escaped}"', placement)

    def text(self, text: str) -> str:
        return self.data(text.encode() + b"\0")

    def compiled(self, triple: str) -> bytes:
        machine = llvm.Machine.baseline(triple, level=1)
        # Drops what is private and unused, with what it imports.
        llvm.optimize(module := llvm.parse("\n".join(self._lines), machine), machine)
        return llvm.emit_object(module, machine)


def joined(objects: Sequence[bytes], exports: Mapping[str, str]) -> bytes:
    """Every kernel has the same names inside, so all become local but `exports`: each with its new name."""
    command = [str(tool_path("objcopy")), "--wildcard", f"--keep-global-symbol={_SHARED_SYMBOLS}"]
    for old, new in exports.items():
        command += [f"--redefine-sym={old}={new}", f"--keep-global-symbol={old}", f"--keep-global-symbol={new}"]
    done = subprocess.run([*command, "-", "-"], input=link(["--relocatable"], objects), capture_output=True)
    if done.returncode:
        raise ToolError(f"llvm-objcopy failed: {done.stderr.decode(errors='replace').strip()}")
    check_whole(done.stdout, "llvm-objcopy")
    return done.stdout
