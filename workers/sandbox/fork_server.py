"""Forks warm compile processes for `workers.sandbox.fork_client`.

Its commands are `fork`, with three descriptors, and a process id to kill. It answers with an id or an exit status.
"""

import contextlib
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

# Given a request and a function to tell each stage to, it gives the outcomes and whether the process is now used up.
Compile = Callable[[SourceRequest, Callable[[str, list[int]], None]], tuple[list[Outcome], bool]]


def serve(descriptor: str, send: Compile) -> None:
    control = socket.socket(fileno=int(descriptor))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    descendants.adopt_orphans()
    descendants.wake_without_parent()
    with contextlib.suppress(OSError):
        while (message := socket.recv_fds(control, 64, 3))[0]:
            answer = _fork(control, message[1], send) if message[0] == b"fork" else _reap(int(message[0]))
            control.send(str(answer).encode())
    descendants.end_descendants()
    os._exit(0)


def _fork(control: socket.socket, descriptors: list[int], send: Compile) -> int:
    if child := os.fork():
        # A group of its own, which its linker will share.
        os.setpgid(child, child)
        for descriptor in descriptors:
            os.close(descriptor)
        return child
    try:
        descendants.die_with_parent()
        control.close()
        _answer(send, *descriptors)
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
            os.waitpid(-child, 0)
    return os.waitstatus_to_exitcode(status)


def _answer(send: Compile, channel: int, progress: int, log: int) -> None:
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.set_inheritable(channel, False)
    connection = Connection(channel)

    def announce(stage: str, compiles: list[int]) -> None:
        # A file in memory, so that the guard is not woken for each stage, yet can read it after a crash.
        os.pwrite(progress, json.dumps([stage, compiles]).encode().ljust(PROGRESS_BYTES), 0)

    while True:
        request = SourceRequest.unpack(connection.recv_bytes())
        outcomes, is_used_up = send(request, announce)
        reply = Reply(
            outcomes=tuple(outcomes),
            worker=f"{socket.gethostname()}:{os.getpid()}",
            peak_memory=resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
            retiring=is_used_up,
        )
        connection.send_bytes(reply.pack())
