"""Runs `llvm-objcopy` on an object file in memory, to rename its symbols or to make them local."""

import subprocess
from collections.abc import Sequence

from workers.compiler.tools.elf import check_whole
from workers.compiler.tools.errors import ToolError
from workers.spec.toolchain import tool_path


def objcopy(arguments: Sequence[str], object_file: bytes) -> bytes:
    done = subprocess.run([str(tool_path("objcopy")), *arguments, "-", "-"], input=object_file, capture_output=True)
    if done.returncode:
        raise ToolError(f"llvm-objcopy failed: {done.stderr.decode(errors='replace').strip()}")
    check_whole(done.stdout, "llvm-objcopy")
    return done.stdout
