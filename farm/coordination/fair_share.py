"""Whose turn it is at the workers."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple


class Contender(NamedTuple):
    """A job with tasks that are ready."""

    job: str
    submitter: str
    priority: int
    served_at: float
    # Its tasks that workers hold now.
    load: int


def share_out(contenders: Sequence[Contender], count: int, turn: int) -> Counter[str]:
    """How many of `count` tasks each job gets, a `turn` at a time.

    The highest priority takes all. Within it, submitters get equal loads, and within a submitter's, its jobs do.
    """
    highest = max(each.priority for each in contenders)
    by_submitter: dict[str, list[Contender]] = defaultdict(list)
    for each in contenders:
        if each.priority == highest:
            by_submitter[each.submitter].append(each)
    standings = {
        submitter: (sum(each.load for each in own), max(each.served_at for each in own))
        for submitter, own in by_submitter.items()
    }
    shares: Counter[str] = Counter()
    for submitter, share in _deal(standings, count, turn).items():
        shares += _deal({each.job: (each.load, each.served_at) for each in by_submitter[submitter]}, share, turn)
    return shares


def _deal(standings: Mapping[str, tuple[int, float]], count: int, turn: int) -> Counter[str]:
    """Each turn goes to the lightest load, and among equals to whoever was served longest ago, or came first."""
    line = sorted((*standing, place, name) for place, (name, standing) in enumerate(standings.items()))
    shares: Counter[str] = Counter()
    for _ in range(0, count, turn):
        load, served_at, place, name = line[0]
        heapq.heapreplace(line, (load + turn, served_at, place, name))
        shares[name] += turn
    return shares
