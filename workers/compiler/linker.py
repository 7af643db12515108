"""Linking with lld, and the check that what a tool wrote is whole."""

import functools
import io
import marshal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from elftools.common.exceptions import ELFError
from elftools.elf.elffile import ELFFile

from workers.compiler.diagnostics import ToolError
from workers.toolchain import tool_path


@functools.cache
def _server() -> subprocess.Popen[bytes]:
    command = [sys.executable, "-I", "-S", str(Path(__file__).with_name("lld_server.py")), str(tool_path("lld"))]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)


def link(arguments: Sequence[str], inputs: Sequence[bytes]) -> bytes:
    server = _server()
    assert server.stdin and server.stdout
    try:
        server.stdin.write(marshal.dumps((list(arguments), list(inputs))))
        server.stdin.flush()
        output, messages = marshal.load(server.stdout)
    except (EOFError, BrokenPipeError):
        _server.cache_clear()
        raise ToolError("lld died") from None
    if output is None:
        raise ToolError(f"lld {' '.join(arguments)} failed: {messages.strip()}")
    whole_elf(output, "lld")
    return bytes(output)


def whole_elf(data: bytes, tool: str) -> Any:
    """A tool can exit 0 with half a file. Both header tables, one of which ends the file, must lie inside it."""
    try:
        elf = ELFFile(io.BytesIO(data))
    except ELFError as error:
        raise ToolError(f"{tool} wrote {len(data)} bytes that are not a whole ELF file: {error}") from None
    ends = (elf[f"e_{table}off"] + elf[f"e_{table}num"] * elf[f"e_{table}entsize"] for table in ("sh", "ph"))
    if not elf["e_shnum"] or max(ends) > len(data):
        raise ToolError(f"{tool} wrote {len(data)} bytes that are not a whole ELF file")
    return elf
