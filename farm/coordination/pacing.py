"""Decides how much work goes into an assignment, and how many assignments are in flight, from how long sources take."""

import math
from dataclasses import dataclass

from farm.coordination.queueing.queue import TASKS_PER_QUANTUM

# A call through Ray and a write to a bucket each cost milliseconds, so quick batches are bundled into an assignment of
# about this length.
_BUNDLE_SECONDS, _LARGEST_BUNDLE = 0.08, 128
# One driver makes all the calls. The assignments of a large pool are longer, so that it makes about this many a second.
_ASSIGNMENTS_PER_SECOND = 250
# Each worker is handed this many seconds of work ahead, within these numbers of assignments. More makes larger
# transactions, and less lets an urgent job in sooner.
_AHEAD_SECONDS = 0.6
_LEAST_AHEAD, _MOST_AHEAD = 2, 6
# Other writers and idle workers wait while tasks are claimed or recorded, so a round handles about this many at most.
MAX_TASKS_IN_A_ROUND = 4096
# A worker gives back the rest of an assignment that has taken this many times longer than was planned.
_MAX_OVERRUN = 12


@dataclass(frozen=True)
class Pace:
    # An assignment holds at most this many batches, and a worker begins none of them after this many seconds.
    bundle_size: int
    max_seconds: float
    # These bound the assignments in flight. While their number falls from high to low, reports collect unrecorded.
    low: int
    high: int

    @property
    def tasks_per_assignment(self) -> int:
        """A batch is guessed to hold a quantum of tasks."""
        return self.bundle_size * TASKS_PER_QUANTUM


def pace_for(workers: int, seconds_per_source: float) -> Pace:
    seconds = max(_BUNDLE_SECONDS, workers / _ASSIGNMENTS_PER_SECOND)
    bundle_size = min(max(int(seconds / seconds_per_source), 1), _LARGEST_BUNDLE)
    per_worker = min(max(math.ceil(_AHEAD_SECONDS / seconds_per_source / bundle_size), _LEAST_AHEAD), _MOST_AHEAD)
    high, in_a_round = per_worker * workers, MAX_TASKS_IN_A_ROUND // (bundle_size * TASKS_PER_QUANTUM)
    return Pace(bundle_size, _MAX_OVERRUN * seconds, max(math.ceil(per_worker / 3) * workers, high - in_a_round), high)
