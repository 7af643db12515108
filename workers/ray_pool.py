"""Compile processes under Ray. Ray can end its driver, so the driver is a process that this pool supervises."""

import contextlib
import itertools
import logging
import os
import shutil
import signal
import site
import socket
import subprocess
import tempfile
import threading
from concurrent.futures import Future
from multiprocessing.connection import Connection
from pathlib import Path

import msgpack

from workers.launch import ROOT, python_command
from workers.messages import Limits, Reply, Request
from workers.pool import PoolFault

_log = logging.getLogger(__name__)
_START_SECONDS = 120
_STOP_SECONDS = 20
_RESTART_PAUSE_SECONDS = 2
# Ray puts sockets under its folder, and a socket's path has little more than 100 characters.
_MAX_TEMPORARY_ROOT = 24

# By default Ray reports usage, probes cloud metadata services and opens a socket towards a public DNS server.
_SILENCE = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled://",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}


class _Driver:
    """One run of `workers.ray_driver`, with a Ray of its own in a private folder."""

    def __init__(self, size: int, limits: Limits) -> None:
        is_short = len(tempfile.gettempdir()) <= _MAX_TEMPORARY_ROOT
        self._home = Path(tempfile.mkdtemp(prefix="farm-", dir=None if is_short else "/tmp"))
        # Ray takes this file to mean that it knows where it runs, and then asks no metadata service.
        (self._home / "ray_bootstrap_config.yaml").write_text("{}")
        environment = {
            **{name: value for name, value in os.environ.items() if not name.startswith("RAY_")},
            **_SILENCE,
            "RAY_worker_niceness": "0",
            "HOME": str(self._home),
            "PYTHONUSERBASE": site.getuserbase(),
            "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
        }
        near_end, far_end = socket.socketpair()
        self.connection = Connection(near_end.detach())
        with far_end, (self._home / "driver.log").open("wb") as log:
            # The driver's working folder leads every Ray worker's sys.path, so it must not be the user's.
            self._process = subprocess.Popen(
                python_command("workers.ray_driver", far_end.fileno(), size, limits.model_dump_json()),
                pass_fds=[far_end.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=self._home,
                env=environment,
                start_new_session=True,
            )

    def wait_until_ready(self) -> None:
        with contextlib.suppress(EOFError, OSError):
            if self.connection.poll(_START_SECONDS):
                self.connection.recv_bytes()
                return
        log = self._home / "driver.log"
        last_lines = log.read_text(errors="replace").strip().splitlines()[-1:] if log.exists() else []
        raise PoolFault(f"Ray did not start: {''.join(last_lines) or 'it gave no reason'}")

    def ask_to_stop(self) -> None:
        self._process.terminate()

    def stop(self) -> None:
        self.ask_to_stop()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_STOP_SECONDS)
        # Whatever Ray left behind is in the group that the driver led.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self.connection.close()
        shutil.rmtree(self._home, ignore_errors=True)


class RayPool:
    def __init__(self, size: int, limits: Limits) -> None:
        """Returns when Ray and its workers are up."""
        self.size = size
        self._limits = limits
        self._numbers = itertools.count()
        self._waiting: dict[int, Future[Reply]] = {}
        self._sending = threading.Lock()
        self._closing = threading.Event()
        self._driver = _Driver(size, limits)
        try:
            self._driver.wait_until_ready()
        except BaseException:
            self._driver.stop()
            raise
        self._supervisor = threading.Thread(target=self._supervise, name="ray-supervisor", daemon=True)
        self._supervisor.start()

    def submit(self, request: Request) -> Future[Reply]:
        future: Future[Reply] = Future()
        # Once sent, a request cannot be called back.
        future.set_running_or_notify_cancel()
        number = next(self._numbers)
        with self._sending, contextlib.suppress(OSError):
            # If the driver is gone, the supervisor is about to fail everything that waits.
            self._waiting[number] = future
            self._driver.connection.send_bytes(msgpack.packb([number, request.pack()]))
        return future

    def close(self) -> None:
        self._closing.set()
        while self._supervisor.is_alive():
            self._driver.ask_to_stop()
            self._supervisor.join(_RESTART_PAUSE_SECONDS)

    def _supervise(self) -> None:
        while True:
            self._relay_replies()
            self._driver.stop()
            if self._closing.wait(_RESTART_PAUSE_SECONDS):
                return
            _log.warning("Ray's driver ended. Starting Ray again.")
            with self._sending:
                lost, self._waiting = self._waiting, {}
                self._driver = _Driver(self.size, self._limits)
            for future in lost.values():
                future.set_exception(PoolFault("Ray's driver ended"))
            try:
                self._driver.wait_until_ready()
            except PoolFault as fault:
                _log.error("%s", fault)
                self._driver.ask_to_stop()

    def _relay_replies(self) -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                number, reply, fault = msgpack.unpackb(self._driver.connection.recv_bytes())
                future = self._waiting.pop(number)
                if fault:
                    future.set_exception(PoolFault(fault))
                else:
                    future.set_result(Reply.unpack(reply))
