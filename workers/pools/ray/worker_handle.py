"""One CPU of a node, and the actor that holds it while there is work."""

import contextlib
import threading
import time
from collections.abc import Callable
from queue import Empty, SimpleQueue
from typing import Any

import msgpack
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from cache.keys import key_of
from cache.stores.urls import open_store
from workers.pools.assignments import carry_out
from workers.pools.pool import Worker
from workers.pools.ray.actor import CompileActor
from workers.pools.ray.protocol import VERSION, RayOptions
from workers.sandbox.stalls import Timer
from workers.spec.messages import Assignment, Reply, Report, SourceRequest
from workers.spec.toolchain import installation

_START_SECONDS = 60
# A worker is pinged this often, busy or idle, and is given up if it leaves a ping unanswered for this long.
_PING_SECONDS, _SILENCE_SECONDS = 2, 10
# Before another try. A refused node may be upgraded where it stands.
_PAUSES = {"resting": 0, "failed": 3, "refused": 60}
_ACTOR = ray.remote(num_cpus=1, max_concurrency=2)(CompileActor)

# Numbered assignments come in through a queue that all seats share, and reports go out through a function.
Work = SimpleQueue[tuple[int, bytes]]
Answer = Callable[[int, bytes], None]
_NO_WORK = (-1, b"")


class _Refused(Exception):
    pass


class _Silent(Exception):
    """The actor, its node or the network between has frozen. Ray itself would wait for ever."""


class WorkerHandle:
    def __init__(self, node: str, host: str, options: RayOptions, work: Work, answer: Answer) -> None:
        self.worker = Worker(name=host, node=node, state="resting")
        # When it may next be taken. Zero until it has been tried once.
        self.free_at = 0.0
        self.is_taken = False
        self._host = host
        self._options = options
        self._work = work
        self._answer = answer
        self._uses_store = not options.address or open_store(options.store).is_remote
        self._actor: Any = None
        self._assignment = b""
        self._is_gone = False

    def describe(self) -> Worker:
        """The keys are worked out here, a few times a second, and not for each of the many assignments between."""
        if (worker := self.worker).state != "busy":
            return worker
        first_batch = msgpack.unpackb(self._assignment)["batches"][0]
        return worker.model_copy(update={"building": tuple(map(key_of, first_batch["parts"]))})

    def take(self) -> None:
        self.is_taken = True
        if not self.worker.problem:
            self._update(state="starting")
        threading.Thread(target=self._stint, daemon=True).start()

    def remove(self) -> None:
        """Its node has left."""
        self._is_gone = True

    def dismiss(self) -> None:
        """End the seat's thread at once, whether it waits for its actor or for work."""
        self._is_gone = True
        self._work.put(_NO_WORK)
        with contextlib.suppress(Exception):
            ray.kill(self._actor)

    def _update(self, **changes: Any) -> None:
        self.worker = self.worker.model_copy(update=changes)

    def _stint(self) -> None:
        state, problem = "resting", None
        try:
            placement = NodeAffinitySchedulingStrategy(self.worker.node, soft=False)
            self._actor = _ACTOR.options(scheduling_strategy=placement).remote()
            self._admit()
            self._serve()
        except ray.exceptions.GetTimeoutError:
            # Something else holds the node's CPUs. Another seat may have better luck.
            pass
        except _Refused as refusal:
            state, problem = "refused", str(refusal)
        except Exception as error:
            state, problem = "failed", _last_line(error)
        self._update(name=self._host, state=state, problem=problem, memory=None)
        with contextlib.suppress(Exception):
            ray.kill(self._actor)
        self.free_at = time.monotonic() + _PAUSES[state]
        self.is_taken = False

    def _admit(self) -> None:
        introduction = ray.get(self._actor.introduce.remote(), timeout=_START_SECONDS)
        theirs, ours = introduction["toolchain"], installation()
        self._update(toolchain=key_of(theirs))
        if differing := sorted(name for name in theirs | ours if theirs.get(name) != ours.get(name)):
            listed = (f"{name} {theirs.get(name, 'none'):.12}, not {ours.get(name, 'none'):.12}" for name in differing)
            raise _Refused(f"its toolchain is not the server's: {'; '.join(listed)}")
        if introduction["protocol"] != VERSION:
            raise _Refused("it has another release of kernel-farm than the server")
        warming = self._actor.warm_up.remote(self._options.pack(), self._uses_store)
        store, memory = self._result_of(warming)
        if store != self._options.store_id:
            raise _Refused(f"it finds another store at {self._options.store}: check its AWS_ENDPOINT_URL")
        self._update(name=introduction["name"], state="idle", problem=None, memory=memory)

    def _serve(self) -> None:
        last_busy = time.monotonic()
        while not self._is_gone:
            try:
                number, assignment = self._work.get(timeout=_PING_SECONDS)
            except Empty:
                if self._options.address and time.monotonic() - last_busy > self._options.idle_seconds:
                    return
                if not self._is_still_there():
                    return
                continue
            if (number, assignment) == _NO_WORK:
                return
            self._assignment = assignment
            self._update(state="busy")
            try:
                packed = self._carry_out(assignment)
            except Exception as error:
                reason = f"the worker {self.worker.name} was lost: {_last_line(error)}"
                self._answer(number, Report(setback="loss", reason=reason).pack())
                self._note_loss(error)
                return
            self._answer(number, packed)
            # Not validated here: the server does that.
            report = msgpack.unpackb(packed)
            if report["setback"] == "loss":
                self._update(losses=self.worker.losses + 1)
                return
            self._count(report["results"], report["retried_crashes"])
            last_busy = time.monotonic()

    def _is_still_there(self) -> bool:
        try:
            self._ping()
        except (_Silent, ray.exceptions.RayError) as error:
            self._note_loss(error)
            return False
        return True

    def _note_loss(self, error: Exception) -> None:
        """A dead worker is simply replaced. Silence may be its whole node's, so that shows until a worker answers."""
        self._update(losses=self.worker.losses + 1)
        if isinstance(error, _Silent):
            raise error

    def _result_of(self, call: Any) -> Any:
        """Wait for a call, for as long as the actor shows signs of life."""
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
        raise _Silent(f"it did not answer for {_SILENCE_SECONDS} s")

    def _count(self, results: list[dict[str, Any]], retried_crashes: int) -> None:
        failures = [result["failure"]["kind"] for result in results if result["failure"]]
        self._update(
            state="idle",
            compiled=self.worker.compiled + len(results) - len(failures),
            crashes=self.worker.crashes + failures.count("crash") + retried_crashes,
            memory=(results and results[-1]["peak_memory"]) or self.worker.memory,
        )

    def _carry_out(self, assignment: bytes) -> bytes:
        if self._uses_store:
            return bytes(self._result_of(self._actor.carry_out.remote(assignment)))

        def send(request: SourceRequest) -> Reply:
            return Reply.unpack(self._result_of(self._actor.compile.remote(request.pack())))

        return carry_out(Assignment.unpack(assignment), send, self.worker.name).pack()


def _last_line(error: Exception) -> str:
    """Ray's messages run to pages. Where one holds a traceback, the cause comes last."""
    if isinstance(error, ray.exceptions.RayTaskError):
        return str(error.cause)
    lines = str(error).strip().splitlines() or [type(error).__name__]
    return (lines[-1] if any(line.startswith("Traceback") for line in lines) else lines[0]).strip()[:500]
