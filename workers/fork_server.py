"""Imports the compiler once, then forks warm compile processes for `workers.guard`.

Its commands are `fork`, with three descriptors, and a process id to kill. It answers with an id or an exit status.
"""

import ctypes
import gc
import json
import os
import resource
import signal
import socket
import traceback
from multiprocessing.connection import Connection

from workers.compiler import pipeline
from workers.compiler.parse import may_hold_resources
from workers.guard import PROGRESS_BYTES
from workers.messages import Reply, Request
from workers.targets import TARGETS
from workers.toolchain import toolchain_digest

_PR_SET_PDEATHSIG = 1


def main(descriptor: str) -> None:
    control = socket.socket(fileno=int(descriptor))
    # Read now, while the files are the ones that were just imported.
    for kind in {target.kind for target in TARGETS.values()}:
        toolchain_digest(kind)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # A collection would write to every imported object, and so copy its page into each child.
    gc.freeze()
    while True:
        command, descriptors, _, _ = socket.recv_fds(control, 64, 3)
        if not command:
            os._exit(0)
        answer = _fork(control, descriptors) if command == b"fork" else _reap(int(command))
        control.send(str(answer).encode())


def _fork(control: socket.socket, descriptors: list[int]) -> int:
    if child := os.fork():
        for descriptor in descriptors:
            os.close(descriptor)
        return child
    try:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        control.close()
        _serve(*descriptors)
    except EOFError:
        pass
    except BaseException:
        traceback.print_exc()
    os._exit(1)


def _reap(child: int) -> int:
    os.kill(child, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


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
