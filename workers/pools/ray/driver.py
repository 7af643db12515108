"""Ray's driver: a process between the server and its crew of actors."""

import contextlib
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
from workers.pools.ray.protocol import ASSIGN, CENSUS, ERROR, REPORT, RayOptions
from workers.pools.ray.worker_set import WorkerSet
from workers.sandbox import descendants

_ROUND_SECONDS = 0.25
# Leaving in good order takes the head's help, and the head may be gone.
_LEAVE_SECONDS = 5


def main(descriptor: str, described_options: str) -> None:
    os.set_inheritable(int(descriptor), False)
    descendants.adopt_orphans()
    descendants.wake_without_parent()
    _Driver(Connection(int(descriptor)), RayOptions.model_validate_json(described_options)).run()


class _Driver:
    """It ends when its connection closes, whether the server stopped or was killed, and whatever Ray is stuck in."""

    def __init__(self, connection: Connection, options: RayOptions) -> None:
        self._connection = connection
        self._options = options
        self._sending = threading.Lock()
        self._crew = WorkerSet(options, lambda number, report: self._send(REPORT, number, report))
        self._is_dismissed = threading.Event()

    def run(self) -> NoReturn:
        threading.Thread(target=self._listen, daemon=True).start()
        try:
            node = cluster.connect(self._options, Path.home())
            # Ray has installed a handler of its own.
            signal.signal(signal.SIGTERM, lambda *_: self._is_dismissed.set())
            self._follow_until_dismissed(node)
        except BaseException as error:
            traceback.print_exc()
            self._send(ERROR, " ".join(str(error).split())[:500] or type(error).__name__)
        _end()

    def _follow_until_dismissed(self, node: cluster.OwnNode) -> None:
        while not self._is_dismissed.is_set():
            node.check_processes()
            node.check_membership(census := self._crew.follow())
            self._send(CENSUS, census.pack())
            self._is_dismissed.wait(_ROUND_SECONDS)
        if self._options.address:
            self._crew.request(0)
        self._crew.dismiss()
        node.leave()

    def _listen(self) -> NoReturn:
        with contextlib.suppress(EOFError, OSError):
            while True:
                kind, *fields = msgpack.unpackb(self._connection.recv_bytes())
                if kind == ASSIGN:
                    self._crew.work.put((fields[0], fields[1]))
                else:
                    self._crew.backlog = fields[0]
        self._is_dismissed.set()
        time.sleep(_LEAVE_SECONDS)
        _end()

    def _send(self, *frame: object) -> None:
        with self._sending, contextlib.suppress(OSError):
            self._connection.send_bytes(msgpack.packb(frame))


def _end() -> NoReturn:
    descendants.end_descendants()
    shutil.rmtree(Path.home(), ignore_errors=True)
    os._exit(0)
