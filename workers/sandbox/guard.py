"""Sends requests to a compile process, and enforces its deadline and its memory cap.

A `SourceRequest` goes in and a `Reply` comes out. A process that crashes, freezes or passes a limit becomes a failure
for the targets that it was working on, and is replaced. If no process can be started at all, `PoolFault` is raised.

The deadline is for each stage, not for the whole request. The cap is on the resident memory of the compile process
alone, without its linker. Both are enforced by polling, so a process can overshoot them briefly.
"""

import contextlib
import json
import os
import select
import signal
import socket
from dataclasses import dataclass
from multiprocessing.connection import Connection

from workers.sandbox.descendants import status_field
from workers.sandbox.fork_client import ForkServer, crash_message, memory_file
from workers.sandbox.stalls import STALL_SECONDS, StallWatch, Timer, limit_transfers
from workers.spec.faults import PoolFault
from workers.spec.messages import Failure, Limits, Outcome, Reply, SourceRequest

# A request has at most this many compiles, so that their positions fit in the progress file of `PROGRESS_BYTES`.
MAX_COMPILES = 64
PROGRESS_BYTES = 512
# MLIR never frees a type or an attribute, so a process that has grown this far is replaced.
_RETIRE_AT_BYTES = 640 * 2**20
_WATCH_MILLISECONDS = 50
_LIMIT_HINT = "Split the kernel, or raise the limit with {}."


@dataclass(frozen=True)
class _PassedLimit:
    description: str
    hint: str


@dataclass(frozen=True)
class _Crash:
    outcome: Outcome
    # These are the positions in the request of the compiles that needed the stage in which the process died.
    compiles: list[int]
    # An earlier request or an outside signal may be to blame, so the request gets one more try in a new process.
    deserves_retry: bool


def _outcome_positions(request: SourceRequest) -> range:
    """Number a request's outcomes: one for each compile, or a single one if it only parses, partitions or links."""
    return range(len(request.compiles) or 1)


class _CompileProcess:
    def __init__(self, server: ForkServer, preload: str) -> None:
        self._server = server
        self.preload = preload
        try:
            with contextlib.ExitStack() as unless_forked:
                unless_forked.callback(os.close, progress := memory_file())
                unless_forked.callback(os.close, log := memory_file())
                near_end, far_end = socket.socketpair()
                limit_transfers(near_end, 2 * STALL_SECONDS)
                self._connection = unless_forked.enter_context(Connection(near_end.detach()))
                with far_end:
                    self._id = server.fork([far_end.fileno(), progress, log], preload)
                unless_forked.pop_all()
        except OSError as error:
            # Being short of descriptors or memory is no fault of the source.
            raise PoolFault(f"the compiler did not start: {error.strerror}") from None
        self._progress, self._log = progress, log
        self._has_replied = False
        self._replies = select.poll()
        self._replies.register(self._connection, select.POLLIN)

    def ask(self, request: SourceRequest, limits: Limits) -> Reply | _Crash:
        """Send a request and wait for the reply. After a `_Crash`, the process is gone."""
        os.ftruncate(self._progress, 0)
        try:
            self._connection.send_bytes(request.pack())
            if exceeded := self._await_reply(limits):
                return self._reap_as_crash(request, exceeded)
            reply = Reply.unpack(self._connection.recv_bytes())
        # A transfer that passes the socket's time limit raises BlockingIOError.
        except (TimeoutError, BlockingIOError):
            return self._reap_as_crash(request, None, has_frozen=True)
        except (EOFError, OSError):
            return self._reap_as_crash(request, None)
        self._has_replied = True
        return reply

    def end(self) -> None:
        self._server.reap(self._id)
        self._release()

    def _release(self) -> None:
        self._connection.close()
        os.close(self._progress)
        os.close(self._log)

    def _await_reply(self, limits: Limits) -> _PassedLimit | None:
        """Wait until the reply can be read and return None, or return the limit that the process passed first.

        The time limit applies to each stage. Raise TimeoutError if the process or its linker has frozen, which is no
        fault of the source.
        """
        stage, in_stage, watch = b"", Timer(), StallWatch(self._id, with_descendants=True)
        while not self._replies.poll(_WATCH_MILLISECONDS):
            if (current := os.pread(self._progress, PROGRESS_BYTES, 0)) != stage:
                stage = current
                in_stage.restart()
            if watch.has_stalled():
                raise TimeoutError
            if in_stage.read() - watch.stalled_seconds > limits.seconds:
                hint = _LIMIT_HINT.format("FARM_COMPILE_SECONDS")
                return _PassedLimit(f"passed its time limit of {limits.seconds:g} s", hint)
            if status_field(self._id, "VmRSS") * 1024 > limits.memory_mib * 2**20:
                hint = _LIMIT_HINT.format("FARM_COMPILE_MEMORY_MIB")
                return _PassedLimit(f"passed its memory limit of {limits.memory_mib} MiB", hint)
        return None

    def _reap_as_crash(self, request: SourceRequest, exceeded: _PassedLimit | None, has_frozen: bool = False) -> _Crash:
        status = self._server.reap(self._id)
        progress, message = os.pread(self._progress, PROGRESS_BYTES, 0), crash_message(self._log)
        self._release()
        # A process that died before it announced any stage fails the whole request, as if in the parser.
        stage, compiles = json.loads(progress) if progress else ("parse", list(_outcome_positions(request)))
        if exceeded:
            what, hint = exceeded.description, exceeded.hint
        elif has_frozen:
            what, hint = "froze", "Look for whatever suspends processes on this machine."
        elif any(sign in message for sign in ("MemoryError", "bad_alloc", "out of memory")):
            what, hint = "ran out of memory", "Split the kernel."
        else:
            what = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
            what += f": {message}" if message else ""
            hint = "Look for extreme nesting or sizes in the source. Otherwise, please report this with the source."
        failure = Failure(kind="crash", stage=stage, message=f"the compiler {what}", hint=hint)
        deserves_retry = not exceeded and (self._has_replied or status == -signal.SIGKILL)
        return _Crash(Outcome(failure=failure, is_over_limit=bool(exceeded)), compiles, deserves_retry)


class GuardedCompiler:
    """Owns one compile process at a time, and replaces it as needed. It is not thread-safe."""

    def __init__(self, server: ForkServer, limits: Limits) -> None:
        self._server = server
        self._limits = limits
        self._process: _CompileProcess | None = None

    def run(self, request: SourceRequest) -> Reply:
        """Compile a request, and return an outcome for each of its compiles, or a single one if it has none.

        A crash fails only the compiles that needed the stage in which it happened. The rest are sent to a new process.
        A crash that may not be the request's fault is first retried once.
        """
        assert len(request.compiles) <= MAX_COMPILES
        outcomes: dict[int, Outcome] = {}
        reply, retried = Reply(outcomes=()), 0
        while remaining := [position for position in _outcome_positions(request) if position not in outcomes]:
            compiles = tuple(wanted for position, wanted in enumerate(request.compiles) if position in remaining)
            rest = request.model_copy(update={"compiles": compiles})
            answer = self._ask(rest)
            if isinstance(answer, _Crash) and answer.deserves_retry:
                retried += len(answer.compiles)
                answer = self._ask(rest)
            if isinstance(answer, Reply) and not outcomes and not retried:
                return answer
            if isinstance(answer, _Crash):
                # The crash gives positions in `rest`, which `remaining` maps to those in the whole request.
                outcomes.update((remaining[position], answer.outcome) for position in answer.compiles)
            else:
                reply = answer
                outcomes.update(zip(remaining, reply.outcomes, strict=True))
        in_order = tuple(outcomes[position] for position in sorted(outcomes))
        return reply.model_copy(update={"outcomes": in_order, "retried_crashes": retried})

    def close(self) -> None:
        if self._process:
            self._process.end()
            self._process = None

    def _ask(self, request: SourceRequest) -> Reply | _Crash:
        language = request.compiles[0].options.language if request.compiles else None
        preload = language.compiler.partition(":")[0] if language and language.is_preloaded else ""
        if self._process and preload not in ("", self._process.preload):
            self.close()
        self._process = self._process or _CompileProcess(self._server, preload)
        answer = self._process.ask(request, self._limits)
        if isinstance(answer, _Crash):
            self._process = None
        elif answer.retiring or answer.peak_memory > min(_RETIRE_AT_BYTES, self._limits.memory_mib * 2**20):
            self.close()
        return answer
