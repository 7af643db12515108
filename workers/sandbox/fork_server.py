"""The fork server's main loop, and that of each compile process that it forks.

`workers.sandbox.fork_client` sends it two commands over a Unix socket:

- `fork`, with three descriptors: a channel for requests, a progress file and a log. The answer is the child's id.
  A module's name may follow the word. The server then imports it first, and so has it for all later children.
- A child's id, to kill that child. The answer is its exit status.

A compile process reads a `SourceRequest` from its channel and writes back a `Reply`, until the channel closes.
"""

import contextlib
import importlib
import json
import os
import resource
import signal
import socket
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection

from workers.sandbox import descendants
from workers.sandbox.guard import PROGRESS_BYTES
from workers.spec.messages import Outcome, Reply, SourceRequest

# The compiler takes a request and a callback through which it announces each stage. It returns the outcomes, and
# whether the process must be replaced before the next request.
Compiler = Callable[[SourceRequest, Callable[[str, list[int]], None]], tuple[list[Outcome], bool]]


def serve(descriptor: str, send: Compiler) -> None:
    """Answer commands on the socket with this descriptor. When it closes, end every descendant and exit.

    `send` is the compiler. It is called for each request, in the compile processes and never in this one.
    """
    control = socket.socket(fileno=int(descriptor))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    descendants.adopt_orphans()
    descendants.wake_without_parent()
    children: set[int] = set()
    with contextlib.suppress(OSError):
        while True:
            command, descriptors, _, _ = socket.recv_fds(control, bufsize=256, maxfds=3)
            if not command:
                break
            if command.startswith(b"fork"):
                for module in command.decode().split()[1:]:
                    # If this fails, it fails again in the child, where that becomes the shard's failure.
                    with contextlib.suppress(Exception):
                        importlib.import_module(module)
                children.add(answer := _fork(control, descriptors, send))
            else:
                children.discard(int(command))
                answer = _reap(int(command))
            control.send(str(answer).encode())
    with contextlib.suppress(OSError):
        # A command waits for all this as it exits. A process takes long to free its memory, so all are killed at once.
        for child in children:
            os.killpg(child, signal.SIGKILL)
        for child in children:
            _reap(child)
    descendants.end_descendants()
    os._exit(0)


def _fork(control: socket.socket, descriptors: list[int], compiler: Compiler) -> int:
    """Fork a compile process and return its id. In the child, this answers requests and never returns."""
    if child := os.fork():
        # The child gets a process group of its own, so that `_reap` kills its linker along with it.
        os.setpgid(child, child)
        for descriptor in descriptors:
            os.close(descriptor)
        return child
    try:
        descendants.die_with_parent()
        control.close()
        _answer_requests(compiler, *descriptors)
    except EOFError:
        pass
    except BaseException:
        traceback.print_exc()
    os._exit(1)


def _reap(child: int) -> int:
    os.killpg(child, signal.SIGKILL)
    status = os.waitpid(child, 0)[1]
    with contextlib.suppress(ChildProcessError):
        while True:
            # A negative id means any process of that group, such as a linker, which this process has adopted.
            os.waitpid(-child, 0)
    return os.waitstatus_to_exitcode(status)


def _answer_requests(compiler: Compiler, channel: int, progress: int, log: int) -> None:
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.set_inheritable(channel, False)
    connection = Connection(channel)

    def announce(stage: str, compiles: list[int]) -> None:
        # Progress goes to a file and not to the channel, so that the guard is not woken for each stage, yet can read
        # the last one after a crash.
        os.pwrite(progress, json.dumps([stage, compiles]).encode().ljust(PROGRESS_BYTES), 0)

    while True:
        request = SourceRequest.unpack(connection.recv_bytes())
        outcomes, must_retire = compiler(request, announce)
        reply = Reply(
            outcomes=tuple(outcomes),
            worker=f"{socket.gethostname()}:{os.getpid()}",
            peak_memory=resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
            retiring=must_retire,
        )
        connection.send_bytes(reply.pack())
