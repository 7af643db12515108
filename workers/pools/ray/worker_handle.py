"""The driver's handle on one worker: one CPU of a node, and the actor that holds that CPU while there is work.

A running handle has a thread, which creates the actor, checks that it matches the server, and feeds it assignments:

    resting -> starting -> idle <-> busy
    any of these -> resting, failed or refused, from which `worker_set` starts it again
"""

import contextlib
import threading
import time
from collections.abc import Callable, Sequence
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from cache.keys import key_of
from cache.stores.urls import open_store
from workers.pools.assignments import run_assignment
from workers.pools.pool import Worker
from workers.pools.ray.actor import CompileActor
from workers.pools.ray.protocol import VERSION, RayOptions, Tally
from workers.sandbox.stalls import Timer
from workers.spec.messages import Assignment, Reply, Report, SourceRequest
from workers.spec.toolchain import installation

_START_SECONDS = 60
# A worker is pinged this often, busy or idle, and is given up if it leaves a ping unanswered for this long.
_PING_SECONDS, _SILENCE_SECONDS = 2, 10
# A handle waits this long in each state before it starts again. Even a refused node is tried again, since it may be
# upgraded in place.
_RESTART_SECONDS = {"resting": 0, "failed": 3, "refused": 60}
# The second thread answers pings while the first compiles.
_ACTOR = ray.remote(num_cpus=1, max_concurrency=2)(CompileActor)


class QueuedAssignment(NamedTuple):
    id: int
    packed: bytes
    # These are the keys of its first batch, which a busy worker is shown to be building.
    first_keys: Sequence[str]


# Assignments come in through a queue that all handles share, and reports go out through a function. Both are packed,
# and go with the assignment's id.
AssignmentQueue = SimpleQueue[QueuedAssignment]
ReportSink = Callable[[int, bytes], None]
# This ends whichever handle takes it from the queue. So `stop` works only when it is called on all the handles.
_STOP = QueuedAssignment(-1, b"", ())


class _Refused(Exception):
    """The actor's toolchain, release or store is not the server's."""


class _Unresponsive(Exception):
    """The actor, its node or the network between has frozen. Ray itself would wait for ever."""


class WorkerHandle:
    def __init__(
        self, node: str, host: str, options: RayOptions, assignments: AssignmentQueue, send_report: ReportSink
    ) -> None:
        self.worker = Worker(name=host, node=node, state="resting")
        # This is the earliest time at which it may start again. It is zero until it has run once.
        self.restart_at = 0.0
        self.is_running = False
        self._host = host
        self._options = options
        self._assignments = assignments
        self._send_report = send_report
        # A cluster's nodes cannot reach a folder on the server's machine, so the driver then reads and writes it for
        # them.
        self._uses_store = not options.address or open_store(options.store).is_remote
        self._actor: Any = None
        self._is_gone = False

    def start(self) -> None:
        self.is_running = True
        # A worker that failed or was refused goes on showing that until a new actor has passed the checks.
        if not self.worker.problem:
            self._update(state="starting")
        threading.Thread(target=self._run, daemon=True).start()

    def remove(self) -> None:
        """Let the thread end by itself, because the node has left the cluster."""
        self._is_gone = True

    def stop(self) -> None:
        """End the thread at once, whether it is waiting for its actor or for an assignment."""
        self._is_gone = True
        self._assignments.put(_STOP)
        with contextlib.suppress(Exception):
            ray.kill(self._actor)

    def _update(self, **changes: Any) -> None:
        self.worker = self.worker.model_copy(update=changes)

    def _run(self) -> None:
        state, problem = "resting", None
        try:
            placement = NodeAffinitySchedulingStrategy(self.worker.node, soft=False)
            self._actor = _ACTOR.options(scheduling_strategy=placement).remote()
            self._check_and_warm_up()
            self._serve()
        except ray.exceptions.GetTimeoutError:
            # Something else holds the node's CPUs. A handle on another node may have better luck.
            pass
        except _Refused as refusal:
            state, problem = "refused", str(refusal)
        except Exception as error:
            state, problem = "failed", _short_message(error)
        self._update(name=self._host, state=state, problem=problem, memory=None, building=())
        with contextlib.suppress(Exception):
            ray.kill(self._actor)
        self.restart_at = time.monotonic() + _RESTART_SECONDS[state]
        self.is_running = False

    def _check_and_warm_up(self) -> None:
        """Raise _Refused unless the actor has the server's toolchain, release and store. Start its compiler."""
        introduction = ray.get(self._actor.introduce.remote(), timeout=_START_SECONDS)
        theirs, ours = introduction["toolchain"], installation()
        self._update(toolchain=key_of(theirs))
        if differing := sorted(name for name in theirs | ours if theirs.get(name) != ours.get(name)):
            listed = (f"{name} {theirs.get(name, 'none'):.12}, not {ours.get(name, 'none'):.12}" for name in differing)
            raise _Refused(f"its toolchain is not the server's: {'; '.join(listed)}")
        if introduction["protocol"] != VERSION:
            raise _Refused("it has another release of kernel-farm than the server")
        warming = self._actor.warm_up.remote(self._options.pack(), self._uses_store)
        store_id, memory = self._result_of(warming)
        if store_id != self._options.store_id:
            raise _Refused(f"it finds another store at {self._options.store}: check its AWS_ENDPOINT_URL")
        self._update(name=introduction["name"], state="idle", problem=None, memory=memory)

    def _serve(self) -> None:
        """Feed assignments to the actor until it is lost or stopped or, on a cluster, has been idle for long enough."""
        last_busy = time.monotonic()
        while not self._is_gone:
            try:
                assignment = self._assignments.get(timeout=_PING_SECONDS)
            except Empty:
                if self._options.address and time.monotonic() - last_busy > self._options.idle_seconds:
                    return
                if not self._is_alive():
                    return
                continue
            if assignment is _STOP:
                return
            self._update(state="busy", building=tuple(assignment.first_keys))
            try:
                report, tally = self._run_assignment(assignment.packed)
            except Exception as error:
                reason = f"the worker {self.worker.name} was lost: {_short_message(error)}"
                self._send_report(assignment.id, Report(setback="loss", reason=reason).pack())
                self._note_loss(error)
                return
            self._send_report(assignment.id, report)
            if tally.is_loss:
                # The actor lives but cannot compile, as after an upgrade on its node. A new one is checked afresh.
                self._update(losses=self.worker.losses + 1)
                return
            self._count(tally)
            last_busy = time.monotonic()

    def _is_alive(self) -> bool:
        """Ping the actor. Return False if it is dead, and raise _Unresponsive if it is silent."""
        try:
            self._ping()
        except (_Unresponsive, ray.exceptions.RayError) as error:
            self._note_loss(error)
            return False
        return True

    def _note_loss(self, error: Exception) -> None:
        """Count a lost actor, and raise again if it was unresponsive.

        A dead actor is simply replaced. Silence may mean that its whole node has frozen, so the worker shows as failed
        until a new actor answers.
        """
        self._update(losses=self.worker.losses + 1)
        if isinstance(error, _Unresponsive):
            raise error

    def _result_of(self, call: Any) -> Any:
        """Wait for a call's result, for as long as the actor answers pings."""
        while True:
            with contextlib.suppress(ray.exceptions.GetTimeoutError):
                return ray.get(call, timeout=_PING_SECONDS)
            self._ping()

    def _ping(self) -> None:
        ping, waited = self._actor.ping.remote(), Timer()
        while waited.read() < _SILENCE_SECONDS:
            with contextlib.suppress(ray.exceptions.GetTimeoutError):
                ray.get(ping, timeout=1)
                return
        raise _Unresponsive(f"it did not answer for {_SILENCE_SECONDS} s")

    def _count(self, tally: Tally) -> None:
        self._update(
            state="idle",
            building=(),
            compiled=self.worker.compiled + tally.compiled,
            crashes=self.worker.crashes + tally.crashes,
            memory=tally.memory or self.worker.memory,
        )

    def _run_assignment(self, assignment: bytes) -> tuple[bytes, Tally]:
        """Return the packed report. If the actor cannot reach the store, the driver does all but the compiling."""
        if self._uses_store:
            packed, tally = self._result_of(self._actor.run_assignment.remote(assignment))
            return packed, Tally.unpack(tally)

        def send(request: SourceRequest) -> Reply:
            return Reply.unpack(self._result_of(self._actor.compile.remote(request.pack())))

        report = run_assignment(Assignment.unpack(assignment), send, self.worker.name)
        return report.pack(), Tally.of(report)


def _short_message(error: Exception) -> str:
    """Cut one of Ray's messages, which run to pages, down to the line with the cause. In a traceback it comes last."""
    if isinstance(error, ray.exceptions.RayTaskError):
        return str(error.cause)
    lines = str(error).strip().splitlines() or [type(error).__name__]
    return (lines[-1] if any(line.startswith("Traceback") for line in lines) else lines[0]).strip()[:500]
