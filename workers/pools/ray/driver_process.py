"""The server's handle on one run of `workers.pools.ray.driver`.

The driver gets a private HOME, and an environment that keeps Ray from contacting any host outside its own cluster.
"""

import contextlib
import os
import shutil
import signal
import site
import socket
import subprocess
import tempfile
import threading
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import msgpack

from workers.pools.ray.protocol import ERROR, RayOptions
from workers.sandbox.launch import ROOT, python_command
from workers.sandbox.stalls import is_stopped, limit_transfers
from workers.spec.faults import PoolFault

_STOP_SECONDS = 15
_TRANSFER_SECONDS = 30
# Ray puts sockets under its folder, and a socket's path has little more than 100 characters.
_MAX_TEMPORARY_ROOT = 24

# By default Ray reports usage, probes cloud metadata services and opens a socket towards a public DNS server.
SILENCE = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled://",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    # Otherwise a call that comes after the shutdown starts a new Ray, with its default settings.
    "RAY_ENABLE_AUTO_CONNECT": "0",
}


def private_home() -> Path:
    """Create a temporary folder to be HOME for Ray's processes."""
    is_short = len(tempfile.gettempdir()) <= _MAX_TEMPORARY_ROOT
    home = Path(tempfile.mkdtemp(prefix="farm-", dir=None if is_short else "/tmp"))
    # Ray takes this file to mean that it knows where it runs, and then asks no metadata service.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    return home


class DriverProcess:
    """Starts a driver, and exchanges the frames of `protocol` with it."""

    def __init__(self, options: RayOptions) -> None:
        self._sending = threading.Lock()
        # The pool tries again every second, so a failed start must leave nothing behind.
        with contextlib.ExitStack() as unless_started:
            self._home = private_home()
            unless_started.callback(shutil.rmtree, self._home, ignore_errors=True)
            # These folders hold the credentials for the store and for a cluster.
            for name in (".aws", ".ray") if options.address else (".aws",):
                (self._home / name).symlink_to(Path.home() / name)
            self._socket, far_end = socket.socketpair()
            unless_started.enter_context(self._socket)
            with far_end, (self._home / "driver.log").open("wb") as log:
                limit_transfers(self._socket, _TRANSFER_SECONDS)
                self._connection = unless_started.enter_context(Connection(os.dup(self._socket.fileno())))
                # The driver's working folder leads every Ray worker's sys.path, so it must not be the user's.
                self._process = subprocess.Popen(
                    python_command("workers.pools.ray.driver", far_end.fileno(), options.model_dump_json()),
                    pass_fds=[far_end.fileno()],
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    cwd=self._home,
                    env=_environment(options, self._home),
                    start_new_session=True,
                )
            unless_started.pop_all()

    def send(self, *frame: object) -> None:
        """Send a frame. This never raises: if the driver is gone, the next `receive` says so."""
        with self._sending:
            try:
                self._connection.send_bytes(msgpack.packb(frame))
            except OSError:
                # Part of the frame may have gone out, so nothing can follow it.
                self.disconnect()

    @property
    def is_stopped(self) -> bool:
        """Whether a signal or a debugger has suspended the driver. This does not say whether `stop` was called."""
        return is_stopped(self._process.pid)

    def receive(self, seconds: float) -> list[Any] | None:
        """Return the next frame, or None if none came in time. Raise PoolFault if the driver has failed or ended."""
        try:
            if not self._connection.poll(seconds):
                return None
            frame: list[Any] = msgpack.unpackb(self._connection.recv_bytes())
        except (EOFError, OSError):
            raise PoolFault(f"its driver ended. {self._cause_of_exit()}".strip()) from None
        if frame[0] == ERROR:
            raise PoolFault(frame[1])
        return frame

    def disconnect(self) -> None:
        """Shut the connection from any thread. The driver exits, and a waiting `receive` or `send` ends."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def stop(self) -> None:
        """End the driver and all of Ray's processes, and remove their folder. A second call does nothing."""
        if self._connection.closed:
            # The driver's process id may belong to another process by now.
            return
        self.disconnect()
        # Only the driver knows all of Ray's processes, so one that is stopped has to run again to end them.
        self._process.send_signal(signal.SIGCONT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_STOP_SECONDS)
        # Whatever Ray left behind is in the group that the driver led.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        with self._sending:
            self._connection.close()
        self._socket.close()
        shutil.rmtree(self._home, ignore_errors=True)

    def _cause_of_exit(self) -> str:
        """Return the last line of the driver's log. After SIGKILL that line would mislead, so name the signal."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            if self._process.wait(1) == -signal.SIGKILL:
                return "It was killed by SIGKILL."
        with contextlib.suppress(OSError, IndexError):
            return (self._home / "driver.log").read_text(errors="replace").strip().splitlines()[-1][:300]
        return ""


def _environment(options: RayOptions, home: Path) -> dict[str, str]:
    return {
        **{name: value for name, value in os.environ.items() if _is_passed_on(name, options)},
        **SILENCE,
        "RAY_worker_niceness": "0",
        "HOME": str(home),
        # Packages that were installed with `pip --user` are found through the real HOME.
        "PYTHONUSERBASE": site.getuserbase(),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
    }


def _is_passed_on(name: str, options: RayOptions) -> bool:
    """Decide whether the driver inherits a variable. It gets a cluster's token and TLS settings, but no farm secret."""
    if name.startswith("RAY_"):
        return bool(options.address) and name != "RAY_ADDRESS"
    return not name.startswith("FARM_")
