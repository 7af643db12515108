"""The caller's side of `workers.sandbox.fork_server`: starts it, and has it fork and reap compile processes."""

import contextlib
import os
import select
import signal
import socket
import subprocess
import threading

from workers.sandbox.descendants import status_field
from workers.sandbox.launch import python_command
from workers.sandbox.stalls import StallWatch
from workers.spec.faults import PoolFault

COMPILER = "workers.sandbox.compile_server"
_STOP_SECONDS = 2
_WATCH_MILLISECONDS = 250
ENVIRONMENT = {
    # Should anything import NumPy, its threads would spin and would not survive a fork.
    "OPENBLAS_NUM_THREADS": "1",
    "PYTHONHASHSEED": "0",
    # The assembler frees megabytes after each kernel. Handing them back to the system costs a sixth of its time.
    "MALLOC_TRIM_THRESHOLD_": str(128 * 2**20),
    "MALLOC_MMAP_THRESHOLD_": str(32 * 2**20),
}


def memory_file() -> int:
    """Create an anonymous file in memory, and return its descriptor."""
    return os.memfd_create("kernel-farm")


def crash_message(log: int) -> str:
    """Pick the line that tells why a process died, from the last 2,000 bytes of the output in the file `log`.

    That is the last line if they hold a Python traceback, and otherwise the first.
    """
    lines = os.pread(log, 2000, max(os.fstat(log).st_size - 2000, 0)).decode(errors="replace").strip().splitlines()
    is_python_error = any(line.startswith("Traceback") for line in lines)
    return (lines[-1] if is_python_error else lines[0]).strip() if lines else ""


class ForkServer:
    """A handle on a fork server process. The process starts on first use, and again if it dies or freezes."""

    def __init__(self, compiler: str = COMPILER) -> None:
        """`compiler` names a module whose `main` calls `workers.sandbox.fork_server.serve`."""
        self._compiler = compiler
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._control = socket.socket(socket.AF_UNIX)
        self._log = memory_file()
        self._is_closed = self._has_forked = False

    def start(self) -> None:
        """Start the process without waiting for its imports."""
        with self._lock:
            self._ensure_running()

    def fork(self, descriptors: list[int], preload: str = "") -> int:
        """Fork a compile process that inherits these descriptors and the module `preload`, and return its id."""
        with self._lock:
            # The first try may find a server that has frozen.
            for _ in range(2):
                self._ensure_running()
                if (child := self._send_command(f"fork {preload}".encode(), descriptors)) is not None:
                    self._has_forked = True
                    return child
            raise PoolFault(f"the compiler did not start: {crash_message(self._log)}")

    def reap(self, child: int) -> int:
        """Kill a compile process and return its exit status, which is minus the signal's number if one ended it.

        A process whose fork server has died was killed with it, and its id may be another's by now. It is left alone.
        """
        with self._lock:
            is_child_of_server = status_field(child, "PPid") == (self._process and self._process.pid)
            status = self._send_command(str(child).encode(), []) if is_child_of_server else None
            return -signal.SIGKILL if status is None else status

    def close(self) -> None:
        self._is_closed = True
        if self._process and not self._has_forked:
            # It may still be importing, while another thread holds the lock and waits for its answer.
            self._process.kill()
        with self._lock:
            self._stop()
            if self._log >= 0:
                os.close(self._log)
                self._log = -1

    def _ensure_running(self) -> None:
        if self._is_closed:
            raise PoolFault("the pool is closed")
        if self._process and self._process.poll() is None:
            return
        self._stop()
        self._control, far_end = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with far_end:
            self._process = self._spawn(far_end.fileno())

    def _spawn(self, control: int) -> subprocess.Popen[bytes]:
        # A session of its own keeps Ctrl-C from reaching the process, so its owner decides when it ends.
        return subprocess.Popen(
            python_command(self._compiler, control),
            pass_fds=[control],
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
            cwd="/",
            env={**os.environ, **ENVIRONMENT},
            start_new_session=True,
        )

    def _stop(self) -> None:
        with contextlib.suppress(OSError):
            # Closing would not be enough, since a fork of this process may hold the socket open too.
            self._control.shutdown(socket.SHUT_WR)
            # The server now ends its children, and its end of the socket closes as it exits.
            self._control.settimeout(_STOP_SECONDS)
            while self._control.recv(64):
                pass
        self._control.close()
        if self._process:
            self._process.kill()
            self._process.wait()
        self._process, self._has_forked = None, False

    def _send_command(self, command: bytes, descriptors: list[int]) -> int | None:
        """Return the server's answer. If it has died or frozen, stop it and return None."""
        try:
            socket.send_fds(self._control, [command], descriptors)
            self._await_answer()
            return int(self._control.recv(64))
        except (OSError, ValueError):
            self._stop()
            return None

    def _await_answer(self) -> None:
        """Wait until an answer can be read, or raise TimeoutError if the server has frozen.

        There is no deadline, since the first answer comes after the imports, which can take long on a busy machine.
        """
        assert self._process
        answers, watch = select.poll(), StallWatch(self._process.pid, with_descendants=False)
        answers.register(self._control, select.POLLIN)
        while not answers.poll(_WATCH_MILLISECONDS):
            if watch.has_stalled():
                self._process.kill()
                raise TimeoutError
