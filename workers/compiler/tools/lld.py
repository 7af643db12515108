"""Links object files with lld. Inputs and output are bytes, and no file is written.

lld runs in a helper process, `lld_server`, because LLVM aborts after a few links in one process. `start` or the
first link starts it, and later ones use it again. Its pipes have no lock, so only one thread may link at a time.
"""

import functools
import marshal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from workers.compiler.tools.elf import check_whole
from workers.compiler.tools.errors import ToolError
from workers.spec.toolchain import tool_path

# Each input takes two descriptors, and a process may be allowed only 1,024.
_MAX_INPUTS = 400


@functools.cache
def _server() -> subprocess.Popen[bytes]:
    command = [sys.executable, "-I", "-S", str(Path(__file__).with_name("lld_server.py")), str(tool_path("lld"))]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)


def start() -> None:
    """Start the server, if it is not running, and do not wait while it loads lld."""
    _server()


def _ask(request: bytes) -> tuple[bytes | None, str] | None:
    """Send the server a request. Return None if it has died, so that the next request starts another.

    Otherwise return lld's output, which is None if the link failed, and its messages.
    """
    server = _server()
    assert server.stdin and server.stdout
    try:
        server.stdin.write(request)
        server.stdin.flush()
        output, messages = marshal.load(server.stdout)
    except (EOFError, BrokenPipeError):
        _server.cache_clear()
        return None
    return output, messages


def link(arguments: Sequence[str], inputs: Sequence[bytes]) -> bytes:
    """Link `inputs` with these flags of `ld.lld`, and return the output. Raise `ToolError` if that fails."""
    request = marshal.dumps((list(arguments), list(inputs)))
    # The first try may find a server that died while it was idle.
    output, messages = _ask(request) or _ask(request) or (None, "it died")
    if output is None:
        raise ToolError(f"lld {' '.join(arguments)} failed: {messages.strip()}")
    check_whole(output, "lld")
    return output


def within_limit(objects: Sequence[bytes]) -> Sequence[bytes]:
    """Merge objects, in order, until they are few enough for one link."""
    if len(objects) <= _MAX_INPUTS:
        return objects
    groups = (objects[start : start + _MAX_INPUTS] for start in range(0, len(objects), _MAX_INPUTS))
    return within_limit([link(["--relocatable"], group) for group in groups])
