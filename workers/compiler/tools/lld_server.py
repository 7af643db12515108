"""The helper process that runs lld for one compile process. `lld` starts it.

It reads marshalled (arguments, input files) from standard input, and answers with (output or None, messages). It
imports almost nothing, so that it is quick to fork. The lld is the one inside IREE's compiler library, whose path is
the only argument.
"""

import ctypes
import marshal
import os
import sys
from typing import BinaryIO

# A process's first link costs 4 ms and the next ones 0.4, but each leaves signal callbacks behind, and LLVM aborts
# when the fourth finds their table full.
LINKS_PER_FORK = 3


def link(library: ctypes.CDLL, arguments: list[str], inputs: list[bytes]) -> tuple[bytes | None, str]:
    """Run lld once on files in memory. Return its output, or None if it failed, and its messages."""
    output, messages, *files = (os.fdopen(os.memfd_create("lld"), "w+b", 0) for _ in range(2 + len(inputs)))
    for file, contents in zip(files, inputs, strict=True):
        file.write(contents)
    os.dup2(output.fileno(), 1)
    os.dup2(messages.fileno(), 2)
    paths = [f"/proc/self/fd/{file.fileno()}" for file in files]
    words = [word.encode() for word in ("lld", "-flavor", "gnu", "--threads=1", *arguments, *paths, "-o", "-")]
    status = library.ireeCompilerRunLldMain(len(words), (ctypes.c_char_p * (len(words) + 1))(*words))
    output.seek(0)
    messages.seek(0)
    return None if status else output.read(), messages.read().decode(errors="replace")


def serve(library: ctypes.CDLL, requests: BinaryIO, replies: BinaryIO) -> None:
    """Answer a few requests in a forked child. A failed link ends the child, since lld may be left in a bad state."""
    for _ in range(LINKS_PER_FORK):
        reply = link(library, *marshal.load(requests))
        marshal.dump(reply, replies)
        replies.flush()
        if reply[0] is None:
            return


def main() -> None:
    """Load lld once, and fork one child after another to use it, until a child finds the pipes closed or crashes."""
    library = ctypes.CDLL(sys.argv[1])
    # `link` redirects standard output to catch what lld writes, so the replies need a descriptor of their own.
    replies = os.fdopen(os.dup(1), "wb")
    while True:
        if not (child := os.fork()):
            try:
                serve(library, sys.stdin.buffer, replies)
            except (EOFError, BrokenPipeError):
                os._exit(1)
            os._exit(0)
        if os.waitpid(child, 0)[1]:
            return


if __name__ == "__main__":
    main()
