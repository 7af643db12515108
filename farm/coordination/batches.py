"""Groups claimed tasks into batches, each of which is one request to a compiler, and those into assignments."""

import functools
from collections.abc import Container, Iterable, Sequence
from typing import Any

from cache.entries import Cache
from cache.keys import key_of
from cache.stores.store import blob_name, entry_name
from farm.coordination.keying.parts import language_in, member_parts
from farm.coordination.queueing.tasks import PIECE_KINDS, Task
from workers.pools.inputs import blobs_to_read
from workers.sandbox.guard import MAX_COMPILES
from workers.spec.languages import LANGUAGES
from workers.spec.links import LINK, Link
from workers.spec.messages import Assignment, CompileRequest, TaskBatch
from workers.spec.options import Options
from workers.spec.weights import Weight


@functools.lru_cache(maxsize=1024)
def _compile_request(target: str, options: str, toolchain: str) -> CompileRequest:
    return CompileRequest(target=target, options=Options.model_validate_json(options), toolchain=toolchain)


def group_tasks(claimed: Sequence[Task], idle_workers: int, undivided: Container[str] = ()) -> list[list[Task]]:
    """Group tasks by source, so that they share their early stages.

    A link or an assembly is a group of its own. A source is split if it has more tasks than one request may hold. It is
    also split to occupy idle workers, unless it is among the `undivided`, whose early stages cost too much to repeat.
    """
    by_source: dict[tuple[str, str | None, str], list[Task]] = {}
    groups = []
    for task in claimed:
        if task.kind == LINK or task.step == "assembly":
            groups.append([task])
        else:
            by_source.setdefault((task.source, task.step, language_in(task.options)), []).append(task)
    for (_, _, language), of_source in by_source.items():
        of_source.sort(key=lambda task: task.target)
        size = LANGUAGES[language].batch_size if language else MAX_COMPILES
        groups += [of_source[start : start + size] for start in range(0, len(of_source), size)]
    while len(groups) < idle_workers:
        divisible = (each for each in groups if each[0].source not in undivided or language_in(each[0].options))
        largest = max(divisible, key=len, default=[])
        if len(largest) <= 1:
            break
        groups.remove(largest)
        groups += [largest[: len(largest) // 2], largest[len(largest) // 2 :]]
    return groups


def assignments_of(cache: Cache, bundles: Iterable[Sequence[Sequence[Task]]], max_seconds: float) -> list[Assignment]:
    """Make the message for each bundle of groups from `group_tasks`."""
    all_batches = [tuple(map(_batch_of, bundle)) for bundle in bundles]
    inputs = [_objects_to_read(cache, each) if cache.store.is_remote else set() for each in all_batches]
    places = cache.locate(set[str]().union(*inputs))
    return [
        Assignment(
            store=cache.store.url,
            batches=each,
            max_seconds=max_seconds,
            places={name: places[name] for name in names if name in places},
        )
        for each, names in zip(all_batches, inputs, strict=True)
    ]


def _objects_to_read(cache: Cache, batches: Sequence[TaskBatch]) -> set[str]:
    keys = [key for batch in batches for key in batch.member_keys]
    members = cache.entries(keys) if keys else []
    digests = set[str]().union(*map(blobs_to_read, batches), *(entry.sizes for entry in members))
    return {*map(blob_name, digests), *map(entry_name, keys)}


def _batch_of(group: Sequence[Task]) -> TaskBatch:
    first = group[0]
    common: dict[str, Any] = {
        "source": first.source,
        "parts": [task.parts for task in group],
        "weights": list(map(Weight.of, first.details.get("weights", ()))),
    }
    if first.kind == LINK:
        link = Link.model_validate_json(first.options)
        members = member_parts(first.parts["ir"], link)
        compiles = tuple(
            CompileRequest(target=name, options=link.members[name], toolchain=parts["toolchain"])
            for name, parts in members.items()
        )
        keys = tuple(map(key_of, members.values()))
        return TaskBatch(compiles=compiles, step="whole", link=link, member_keys=keys, **common)
    compiles = tuple(_compile_request(task.target, task.options, task.parts["toolchain"]) for task in group)
    common["step"] = first.step or (first.kind if first.kind in PIECE_KINDS else "plan")
    inputs = tuple(entry for task in group for entry in task.inputs)
    return TaskBatch(compiles=compiles, plan=first.details.get("plan", ""), inputs=inputs, **common)
