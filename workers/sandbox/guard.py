"""Runs the compiler in a child process with a deadline and a memory cap. MLIR and LLVM abort, hang and eat memory."""

import contextlib
import json
import os
import select
import signal
import socket
from dataclasses import dataclass
from multiprocessing.connection import Connection

from workers.sandbox.descendants import status_field
from workers.sandbox.fork_client import ForkServer, last_words, memory_file
from workers.sandbox.stalls import STALL_SECONDS, StallWatch, Timer, limit_transfers
from workers.spec.faults import PoolFault
from workers.spec.messages import Failure, Limits, Outcome, Reply, SourceRequest

MAX_COMPILES = 64
PROGRESS_BYTES = 512
# MLIR never frees a type or an attribute, so a process that has grown this far is replaced.
_RETIRE_AT_BYTES = 640 * 2**20
_WATCH_MILLISECONDS = 50
_ADVICE = "Split the kernel, or raise the limit with {}."


@dataclass(frozen=True)
class _Death:
    outcome: Outcome
    compiles: list[int]
    # Something other than this request may be to blame, so it deserves one more try in a new process.
    is_doubtful: bool


class _Child:
    def __init__(self, server: ForkServer) -> None:
        self._server = server
        try:
            with contextlib.ExitStack() as unless_forked:
                unless_forked.callback(os.close, progress := memory_file())
                unless_forked.callback(os.close, log := memory_file())
                near_end, far_end = socket.socketpair()
                limit_transfers(near_end, 2 * STALL_SECONDS)
                self._connection = unless_forked.enter_context(Connection(near_end.detach()))
                with far_end:
                    self._id = server.fork([far_end.fileno(), progress, log])
                unless_forked.pop_all()
        except OSError as error:
            # Being short of descriptors or memory is no fault of the source.
            raise PoolFault(f"the compiler did not start: {error.strerror}") from None
        self._progress, self._log = progress, log
        self._is_fresh = True
        self._replies = select.poll()
        self._replies.register(self._connection, select.POLLIN)

    def ask(self, request: SourceRequest, limits: Limits) -> Reply | _Death:
        """After a `_Death`, this child is gone."""
        os.ftruncate(self._progress, 0)
        try:
            self._connection.send_bytes(request.pack())
            if exceeded := self._watch(limits):
                return self._death(request, exceeded)
            reply = Reply.unpack(self._connection.recv_bytes())
        except (TimeoutError, BlockingIOError):
            return self._death(request, None, has_frozen=True)
        except (EOFError, OSError):
            return self._death(request, None)
        self._is_fresh = False
        return reply

    def end(self) -> None:
        self._server.reap(self._id)
        self._release()

    def _release(self) -> None:
        self._connection.close()
        os.close(self._progress)
        os.close(self._log)

    def _watch(self, limits: Limits) -> tuple[str, str] | None:
        """Wait for the reply. Gives the limit that was passed first, if any, and the advice for it.

        Raises TimeoutError if the process or its linker has frozen, which says nothing of the kernel.
        """
        stage, in_stage, watch = b"", Timer(), StallWatch(self._id, with_descendants=True)
        while not self._replies.poll(_WATCH_MILLISECONDS):
            if (current := os.pread(self._progress, PROGRESS_BYTES, 0)) != stage:
                stage = current
                in_stage.restart()
            if watch.has_stalled():
                raise TimeoutError
            if in_stage.read() - watch.still_seconds > limits.seconds:
                return f"passed its time limit of {limits.seconds:g} s", _ADVICE.format("FARM_COMPILE_SECONDS")
            if status_field(self._id, "VmRSS") * 1024 > limits.memory_mib * 2**20:
                return f"passed its memory limit of {limits.memory_mib} MiB", _ADVICE.format("FARM_COMPILE_MEMORY_MIB")
        return None

    def _death(self, request: SourceRequest, exceeded: tuple[str, str] | None, has_frozen: bool = False) -> _Death:
        status = self._server.reap(self._id)
        progress, said = os.pread(self._progress, PROGRESS_BYTES, 0), last_words(self._log)
        self._release()
        stage, compiles = json.loads(progress) if progress else ("parse", list(range(len(request.compiles) or 1)))
        if exceeded:
            what, hint = exceeded
        elif has_frozen:
            what, hint = "froze", "Look for whatever suspends processes on this machine."
        elif any(sign in said for sign in ("MemoryError", "bad_alloc", "out of memory")):
            what, hint = "ran out of memory", "Split the kernel."
        else:
            what = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
            what += f": {said}" if said else ""
            hint = "Look for extreme nesting or sizes in the source. Otherwise, please report this with the source."
        failure = Failure(kind="crash", stage=stage, message=f"the compiler {what}", hint=hint)
        is_doubtful = not exceeded and (not self._is_fresh or status == -signal.SIGKILL)
        return _Death(Outcome(failure=failure, is_over_limit=bool(exceeded)), compiles, is_doubtful)


class GuardedCompiler:
    """One compile process at a time, replaced as needed. For one thread."""

    def __init__(self, server: ForkServer, limits: Limits) -> None:
        self._server = server
        self._limits = limits
        self._child: _Child | None = None

    def run(self, request: SourceRequest) -> Reply:
        """A crash fails the compiles that needed the stage in which it happened. The others are built afresh."""
        assert len(request.compiles) <= MAX_COMPILES
        outcomes: dict[int, Outcome] = {}
        reply, retried = Reply(outcomes=()), 0
        while remaining := [number for number in range(len(request.compiles) or 1) if number not in outcomes]:
            compiles = tuple(wanted for number, wanted in enumerate(request.compiles) if number in remaining)
            part = request.model_copy(update={"compiles": compiles})
            answer = self._ask(part)
            if isinstance(answer, _Death) and answer.is_doubtful:
                retried += len(answer.compiles)
                answer = self._ask(part)
            if isinstance(answer, Reply) and not outcomes and not retried:
                return answer
            if isinstance(answer, _Death):
                outcomes.update((remaining[number], answer.outcome) for number in answer.compiles)
            else:
                reply = answer
                outcomes.update(zip(remaining, reply.outcomes, strict=True))
        in_order = tuple(outcomes[number] for number in sorted(outcomes))
        return reply.model_copy(update={"outcomes": in_order, "retried_crashes": retried})

    def close(self) -> None:
        if self._child:
            self._child.end()
            self._child = None

    def _ask(self, request: SourceRequest) -> Reply | _Death:
        self._child = self._child or _Child(self._server)
        answer = self._child.ask(request, self._limits)
        if isinstance(answer, _Death):
            self._child = None
        elif answer.retiring or answer.peak_memory > min(_RETIRE_AT_BYTES, self._limits.memory_mib * 2**20):
            self.close()
        return answer
