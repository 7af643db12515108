"""Divides the workers among the jobs that have tasks ready."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Contender:
    """A job with tasks that are ready."""

    job: str
    submitter: str
    priority: int
    # This is when it last had tasks claimed, or 0 if it never has.
    served_at: float
    # Workers hold this many of its tasks now.
    load: int


def share_out(contenders: Sequence[Contender], count: int, quantum: int) -> Counter[str]:
    """Decide how many of `count` tasks each job gets, in multiples of `quantum`, so the total may be rounded up.

    The highest priority takes all. Within it, submitters get equal loads, and so do the jobs of each submitter. A
    job may be given more than it has ready, so `TaskQueue.claim` asks again for the rest.
    """
    highest = max(each.priority for each in contenders)
    by_submitter: dict[str, list[Contender]] = defaultdict(list)
    for each in contenders:
        if each.priority == highest:
            by_submitter[each.submitter].append(each)
    standings = {
        submitter: (sum(each.load for each in jobs), max(each.served_at for each in jobs))
        for submitter, jobs in by_submitter.items()
    }
    shares: Counter[str] = Counter()
    for submitter, share in _deal(standings, count, quantum).items():
        shares += _deal({each.job: (each.load, each.served_at) for each in by_submitter[submitter]}, share, quantum)
    return shares


def _deal(standings: Mapping[str, tuple[int, float]], count: int, quantum: int) -> Counter[str]:
    """Deal out `count` among names, each of which has a load and a time when it was last served.

    Each quantum goes to the lightest load, and among equals to whoever was served longest ago, or came first.
    """
    # A sorted list is a valid heap.
    heap = sorted((*standing, place, name) for place, (name, standing) in enumerate(standings.items()))
    shares: Counter[str] = Counter()
    for _ in range(0, count, quantum):
        load, served_at, place, name = heap[0]
        heapq.heapreplace(heap, (load + quantum, served_at, place, name))
        shares[name] += quantum
    return shares
