"""Imports the compiler once, then forks warm compile processes for `workers.fork_client`.

Its commands are `fork`, with three descriptors, and a process id to kill. It answers with an id or an exit status.
"""

import contextlib
import json
import os
import resource
import signal
import socket
import sys
import traceback
from multiprocessing.connection import Connection

from workers import descendants
from workers.compiler import pipeline
from workers.compiler.parse import may_hold_resources
from workers.guard import PROGRESS_BYTES
from workers.messages import Reply, Request
from workers.targets import TARGETS
from workers.toolchain import toolchain_digest


def main(descriptor: str) -> None:
    control = socket.socket(fileno=int(descriptor))
    # Read now, while the files are the ones that were just imported.
    for kind in {target.kind for target in TARGETS.values()}:
        toolchain_digest(kind)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # Calls are inlined, and shape arithmetic is evaluated, by recursion.
    sys.setrecursionlimit(20_000)
    descendants.adopt_orphans()
    with contextlib.suppress(OSError):
        while (message := socket.recv_fds(control, 64, 3))[0]:
            answer = _fork(control, message[1]) if message[0] == b"fork" else _reap(int(message[0]))
            control.send(str(answer).encode())
    descendants.end_descendants()
    os._exit(0)


def _fork(control: socket.socket, descriptors: list[int]) -> int:
    if child := os.fork():
        # A group of its own, which its linker will share.
        os.setpgid(child, child)
        for descriptor in descriptors:
            os.close(descriptor)
        return child
    try:
        descendants.die_with_parent()
        control.close()
        _serve(*descriptors)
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


def _serve(channel: int, progress: int, log: int) -> None:
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.set_inheritable(channel, False)
    connection = Connection(channel)

    def announce(stage: str, orders: list[int]) -> None:
        # A file in memory, so that the guard is not woken for each stage, yet can read it after a crash.
        os.pwrite(progress, json.dumps([stage, orders]).encode().ljust(PROGRESS_BYTES), 0)

    while True:
        request = Request.unpack(connection.recv_bytes())
        reply = Reply(
            outcomes=tuple(pipeline.run(request, announce)),
            worker=f"{socket.gethostname()}:{os.getpid()}",
            peak_memory=resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
            retiring=may_hold_resources(request.source),
        )
        connection.send_bytes(reply.pack())
