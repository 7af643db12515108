"""Takes a model's shard from its plan, through its pieces, to its assembly, and gives weights to cached programs.

    compile --the worker returns a plan--> assembly --pieces are missing--> waits on a task for each --> assembly

The task's row keeps only which kernels it has waited for, and which of those failed. What it needs next is worked out
from the cache each time that it is claimed. So a piece that is evicted is built again, and any process may die.
"""

import dataclasses
import functools
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from sqlalchemy import Connection

from cache.entries import Cache, IndexedEntry
from cache.index.memos import DIAGNOSTICS
from cache.indexing import Provenance
from cache.keys import canonical_json, digest_of, key_of
from cache.records import FARM, INTERMEDIATE
from farm.coordination.keying.parts import diagnostic_key
from farm.coordination.queueing.queue import TaskQueue
from farm.coordination.queueing.tasks import Task
from farm.spec.status import KernelResult
from workers.spec.messages import Failure
from workers.spec.options import Options
from workers.spec.plans import PLAN_ARTIFACT, PlannedKernel, piece_parts, plan_parts, planned_kernels
from workers.spec.targets import TARGETS
from workers.spec.weights import program_parts

# A cache that is evicted as fast as it is filled could keep a model from ever being assembled. So after this many tries
# one worker builds it whole, which gives the same bytes.
_MAX_TRIES = 4


def kernel_parts(shard_parts: Mapping[str, str], options: str, kernel: PlannedKernel) -> dict[str, str]:
    """Return the parts of a kernel's key, for a shard with these parts and this JSON of its options."""
    digest = digest_of(_kernel_options(options, shard_parts["target"], kernel.name).encode())
    return piece_parts("kernel", kernel.digest, {**shard_parts, "options": digest})


def _kernel_options(options: str, target: str, kernel: str) -> str:
    return _keyed(_for_kernels(options).with_tuning_of(kernel), target)


def _host_options(options: str, target: str) -> str:
    """A GPU's host code computes the grids of the tuned kernels. A CPU's only calls them, however they are tuned."""
    if not TARGETS[target].cpu:
        return options
    return _keyed(Options.model_validate_json(options).with_tuning_of(None), target)


@functools.lru_cache(maxsize=256)
def _for_kernels(options: str) -> Options:
    return Options.model_validate_json(options).for_kernels()


@functools.lru_cache(maxsize=256)
def _keyed(options: Options, target: str) -> str:
    return canonical_json(options.keyed(TARGETS[target]))


class Models:
    """Every method runs in the transaction that claimed the tasks."""

    def __init__(self, cache: Cache, queue: TaskQueue) -> None:
        self._cache = cache
        self._queue = queue

    def prepare(self, connection: Connection, claimed: Sequence[Task]) -> list[Task]:
        """Return the tasks that can go to a worker now, with their inputs. The others wait again, or have failed."""
        with_weights = {task.key: key_of(program_parts(task.parts)) for task in claimed if _may_bind(task)}
        programs = self._cache.indexed(connection, with_weights.values(), FARM)
        ready = []
        for task in claimed:
            if task.kind in ("compile", "assembly") and _tries(task) >= _MAX_TRIES:
                ready.append(dataclasses.replace(task, step="whole"))
            elif program := programs.get(with_weights.get(task.key, "")):
                ready.append(_binding(task, program))
            elif task.kind != "assembly":
                ready.append(task)
            elif assembly := self._advance(connection, task):
                ready.append(assembly)
        return ready

    def _advance(self, connection: Connection, task: Task) -> Task | None:
        """Return the task with its pieces if they are all in the cache. Otherwise queue those, or fail its shards."""
        plan_key = key_of(plan_parts(task.source, task.parts))
        if not (plan := self._cache.indexed(connection, [plan_key], INTERMEDIATE).get(plan_key)):
            return dataclasses.replace(task, step="plan")
        kernels = planned_kernels(plan.entry.metadata)
        pieces = _piece_tasks(task, plan.entry.artifacts[PLAN_ARTIFACT], kernels)
        keys = [piece.key for piece in pieces]
        # Reading every piece's details would be wasted while some are missing.
        cached = self._cache.hits(connection, keys, INTERMEDIATE)
        if not (missing := [piece for piece in pieces if piece.key not in cached]):
            built = self._cache.indexed(connection, keys, INTERMEDIATE)
            if len(built) == len(keys):
                return _assembly(task, plan, kernels, [built[key] for key in keys])
        if failure := _first_failure(task, keys, kernels):
            if failure.kind == "diagnostic":
                remembered = {diagnostic_key(task.source, task.target, task.options): failure.model_dump()}
                DIAGNOSTICS.remember(connection, remembered, self._cache.clock())
            # The failure has this source's line numbers.
            self._queue.fail(connection, [(task, failure)], this_source_only=True)
            return None
        awaited = {*task.details.get("awaited", ()), *(piece.source for piece in missing)}
        details = {**task.details, "awaited": sorted(awaited), "rounds": task.details.get("rounds", 0) + 1}
        self._queue.wait_for(connection, dataclasses.replace(task, details=details), missing)
        return None


def _may_bind(task: Task) -> bool:
    return task.kind in ("compile", "assembly") and "weights" in task.parts


def _tries(task: Task) -> int:
    return int(task.details.get("rounds", 0)) + task.setbacks.get("eviction", 0)


def _piece_tasks(task: Task, plan: str, kernels: Sequence[PlannedKernel]) -> list[Task]:
    """Return a task for the host program, and then one for each kernel. `plan` is the digest of the plan's blob."""
    options = _host_options(task.options, task.target)
    host = piece_parts("host", plan, {**task.parts, "options": digest_of(options.encode())})
    pieces = [Task(key_of(host), plan, task.target, options, host, "host")]
    for kernel in kernels:
        options = _kernel_options(task.options, task.target, kernel.name)
        parts = kernel_parts(task.parts, task.options, kernel)
        pieces.append(Task(key_of(parts), kernel.digest, task.target, options, parts, "kernel", details={"plan": plan}))
    return pieces


def _first_failure(task: Task, keys: Sequence[str], kernels: Sequence[PlannedKernel]) -> Failure | None:
    """Return the failure of the first kernel that has one, with its place, or else that of the host program."""
    failed = {key: Failure(**failure) for key, failure in task.details.get("failed", {}).items()}
    of_kernels = (kernel.blamed(failed[key]) for kernel, key in zip(kernels, keys[1:], strict=True) if key in failed)
    return next(of_kernels, failed.get(keys[0]))


def _assembly(task: Task, plan: IndexedEntry, kernels: Sequence[PlannedKernel], pieces: Sequence[IndexedEntry]) -> Task:
    """Return the task with its pieces, and with what they cost, which is the time that a hit on the shard saves."""
    stage_seconds: Counter[str] = Counter()
    # The host program goes last, so that the stages are listed in the order in which any other program runs them.
    for each in (plan, *pieces[1:], pieces[0]):
        stage_seconds.update(each.provenance.stage_seconds or {})
    awaited = set(task.details.get("awaited", ()))
    results = [
        KernelResult(
            key=piece.entry.key,
            state="compiled" if kernel.digest in awaited else "hit",
            seconds=piece.provenance.seconds,
            **kernel.model_dump(include={"name", "launches", "ops", "lines"}),
        ).model_dump()
        for kernel, piece in zip(kernels, pieces[1:], strict=True)
    ]
    cost = Provenance(
        stage_seconds=stage_seconds,
        peak_memory=max(each.provenance.peak_memory or 0 for each in (plan, *pieces)),
        seconds=sum(each.provenance.seconds or 0 for each in (plan, *pieces)),
        kernels=results,
        pieces={each.entry.key: each.provenance.worker for each in (plan, *pieces)},
    )
    return dataclasses.replace(task, step="assembly", inputs=[each.entry for each in pieces], earlier_cost=cost)


def _binding(task: Task, program: IndexedEntry) -> Task:
    kernels = as_hits(program.provenance.kernels, is_same_source=program.provenance.source == task.source)
    cost = dataclasses.replace(program.provenance, kernels=kernels or None)
    return dataclasses.replace(task, step="bind", inputs=[program.entry], earlier_cost=cost)


def as_hits(kernels: Sequence[Mapping[str, Any]] | None, *, is_same_source: bool) -> list[dict[str, Any]]:
    """Report an entry's kernels for a shard that has hit it. Lines hold only for the source that it was built from."""
    return [{**each, "state": "hit", "lines": each["lines"] if is_same_source else []} for each in kernels or ()]
