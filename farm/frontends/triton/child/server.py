"""The child's main loop. Each request and each answer is one line of JSON, and `tracer.py` is the other end.

    {"ask": "installation"}                     the digest of Triton's own files, which is in the keys of its cache
    {"ask": "describe", "target": ..., ...}     a function's parameters, and the configurations of its autotuner
    {"ask": "trace", "target": ..., ...}        the IR of one shard, and what Triton's cache would call it
    {"ask": "dependencies"}                     all that the answers so far have depended on

An answer that has `error` is a mistake in the user's code. One that has `is_bound` refuses the request, since the
user's code has learnt of another target in this process.
"""

import json
import os
import socket
import sys
import threading
import time
import warnings

from farm.frontends.triton.child.dependencies import Recorder

_WATCH_SECONDS = 1


def main(descriptor: str) -> None:
    # The first entry was put there only to find this module.
    del sys.path[0]
    threading.Thread(target=_end_with, args=[os.getppid()], daemon=True).start()
    # The user's own program will show Triton's notices. Here they would be repeated for each file.
    warnings.filterwarnings("ignore", module=r"triton\.")
    recorder = Recorder()
    from farm.frontends.triton.child.program import Program

    with recorder.paused():
        connection = socket.socket(fileno=int(descriptor))
        connection.set_inheritable(False)
    requests = map(json.loads, connection.makefile("rb"))
    program = Program(recorder, **next(requests))
    for request in requests:
        answer = {"all": recorder.dependencies()} if request["ask"] == "dependencies" else program.answer(**request)
        sys.stdout.flush()
        connection.sendall(json.dumps(answer).encode() + b"\n")
    # The user's threads and exit handlers are not waited for.
    os._exit(0)


def _end_with(parent: int) -> None:
    """Exit if the client dies while the user's code hangs."""
    while os.getppid() == parent:
        time.sleep(_WATCH_SECONDS)
    os._exit(1)
