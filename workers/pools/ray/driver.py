"""The main program of Ray's driver, which `driver_process` starts as a child of the server.

Assignments come in from the server and go to the workers. Their reports go back, along with the cluster's state a few
times a second. HOME is a private temporary folder here, which the driver removes when it ends.
"""

import contextlib
import gc
import os
import shutil
import signal
import threading
import time
import traceback
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NoReturn

import msgpack

from workers.pools.ray import cluster
from workers.pools.ray.protocol import ASSIGN, ERROR, REPORT, STATE, RayOptions
from workers.pools.ray.worker_handle import QueuedAssignment
from workers.pools.ray.worker_set import WorkerSet
from workers.sandbox import descendants

_ROUND_SECONDS = 0.25
# An orderly shutdown needs the head, which may be gone, so the driver exits after this long regardless.
_LEAVE_SECONDS = 5


def main(descriptor: str, options_json: str) -> None:
    gc.set_threshold(50_000)
    os.set_inheritable(int(descriptor), False)
    descendants.adopt_orphans()
    descendants.wake_without_parent()
    _Driver(Connection(int(descriptor)), RayOptions.model_validate_json(options_json)).run()


class _Driver:
    """Runs until Ray fails, SIGTERM comes, or the connection closes because the server stopped or was killed.

    A closed connection ends the process even if the main thread is stuck in a call of Ray's.
    """

    def __init__(self, connection: Connection, options: RayOptions) -> None:
        self._connection = connection
        self._options = options
        self._sending = threading.Lock()
        self._workers = WorkerSet(options, lambda assignment_id, report: self._send(REPORT, assignment_id, report))
        self._stopping = threading.Event()

    def run(self) -> NoReturn:
        threading.Thread(target=self._listen, daemon=True).start()
        try:
            node = cluster.connect(self._options, Path.home())
            # This replaces the handler that Ray has just installed.
            signal.signal(signal.SIGTERM, lambda *_: self._stopping.set())
            self._poll_until_stopped(node)
        except BaseException as error:
            traceback.print_exc()
            self._send(ERROR, " ".join(str(error).split())[:500] or type(error).__name__)
        _clean_up_and_exit()

    def _poll_until_stopped(self, node: cluster.OwnNode) -> None:
        while not self._stopping.is_set():
            node.check_processes()
            node.check_membership(state := self._workers.update())
            self._send(STATE, state.pack())
            self._stopping.wait(_ROUND_SECONDS)
        if self._options.address:
            # A cluster outlives this driver, and its autoscaler would go on providing the CPUs that were last asked
            # for.
            self._workers.request_cpus(0)
        self._workers.stop()
        node.leave()

    def _listen(self) -> NoReturn:
        with contextlib.suppress(EOFError, OSError):
            while True:
                kind, *fields = msgpack.unpackb(self._connection.recv_bytes())
                if kind == ASSIGN:
                    self._workers.assignments.put(QueuedAssignment(*fields))
                else:
                    # The only other kind of frame is BACKLOG.
                    self._workers.backlog = fields[0]
        self._stopping.set()
        time.sleep(_LEAVE_SECONDS)
        _clean_up_and_exit()

    def _send(self, *frame: object) -> None:
        with self._sending, contextlib.suppress(OSError):
            self._connection.send_bytes(msgpack.packb(frame))


def _clean_up_and_exit() -> NoReturn:
    descendants.end_descendants()
    shutil.rmtree(Path.home(), ignore_errors=True)
    os._exit(0)
