"""The tuner's handle on the child process that runs built programs. `device_server.py` is the other end.

A request and its reply are each one line of JSON. A child that has failed is not trusted again, since a wrong program
may have written anywhere, and the next request starts another.
"""

import json
import os
import signal
import socket
import subprocess
import time
from pathlib import Path
from typing import Any

from farm.errors import RunError
from farm.tuning.inputs import Inputs
from farm.tuning.measurements import Effort, Measurement
from workers.sandbox.launch import python_command

# Nothing is known of the default's speed at first, so it gets this many times a candidate's patience.
_FIRST_CALL_FACTOR = 30
# A candidate may take this many times as long as the default before it counts as hanging.
_SLOWDOWN = 20


class NoDevice(RunError):
    """This machine cannot run the target at all."""


class Rejected(Exception):
    """A program hung, crashed, failed or gave other values. The message completes a sentence that starts with "it"."""


class DeviceProcess:
    def __init__(self, runner: str, default: Path, inputs: Inputs, patience: float) -> None:
        """`default` is the folder of the program that gives the expected values. `patience` is in seconds."""
        self._opening = {"runner": runner, "default": str(default), "inputs": inputs.model_dump()}
        self._patience = patience
        self._child: subprocess.Popen[bytes] | None = None
        # The default took this long to load, and to give one sample.
        self._load_seconds = self._sample_seconds = 0.0
        # This is the least share of finite values in any of its results.
        self.finite_share = 1.0

    def compare(self, base: Path, trial: Path, effort: Effort) -> Measurement:
        """Check the values of the program in `trial`, and time it in turns with `base`.

        Raise `Rejected` if the trial is at fault, and `RunError` if the default cannot be run.
        """
        if not self._child:
            self._start()
        expected = self._load_seconds + 2 * (effort.turns + 1) * self._sample_seconds
        request = {"base": str(base), "trial": str(trial), "effort": effort}
        return Measurement(**self._ask(request, self._patience + effort.seconds + _SLOWDOWN * expected))

    def close(self) -> None:
        if child := self._child:
            self._child = None
            child.kill()
            child.wait()
            self._replies.close()
            self._socket.close()

    def _start(self) -> None:
        self._socket, far_end = socket.socketpair()
        with far_end:
            command = python_command("farm.tuning.device_server", far_end.fileno())
            # NumPy's own threads would only take cores from the program's.
            environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
            # In a process group of its own, it is spared the terminal's Ctrl-C, which would look like a crash.
            self._child = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[far_end.fileno()],
                env=environment,
                process_group=0,
            )
        self._replies = self._socket.makefile("rb")
        try:
            reply = self._ask(self._opening, _FIRST_CALL_FACTOR * self._patience)
        except Rejected as problem:
            raise RunError(f"its default {problem}") from None
        self._load_seconds, self._sample_seconds = reply["load_seconds"], reply["sample_seconds"]
        self.finite_share = reply["finite_share"]

    def _ask(self, request: dict[str, Any], seconds: float) -> dict[str, Any]:
        assert self._child
        started = time.monotonic()
        self._socket.settimeout(seconds)
        try:
            self._socket.sendall(json.dumps(request | {"deadline": seconds}).encode() + b"\n")
            line = self._replies.readline()
        except TimeoutError:
            self.close()
            raise Rejected(f"hangs: it gave no answer in {time.monotonic() - started:.0f} s") from None
        except ConnectionError:
            line = b""
        reply: dict[str, Any] = json.loads(line) if line.endswith(b"\n") else {"problem": _death(self._child.wait())}
        if "problem" in reply or "no_device" in reply:
            self.close()
            raise NoDevice(reply["no_device"]) if "no_device" in reply else Rejected(reply["problem"])
        return reply


def _death(code: int) -> str:
    return f"crashes: {signal.strsignal(-code)}" if code < 0 else f"crashes: its process ended with status {code}"
