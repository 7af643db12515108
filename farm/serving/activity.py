"""The time series behind the dashboard's charts.

Each server adds its own counts to the table `activity`, so the series outlast it and cover all servers.
"""

import threading
from collections import defaultdict
from dataclasses import dataclass

from sqlalchemy import delete, func, select

from cache.entries import Cache
from cache.index.bulk import insert_rows
from cache.index.schema import activity
from farm.coordination.observer import Observer

# Besides these two, there is a series for each way that a shard ends, and for each namespace's hits and misses.
SAVED, QUEUED = "saved_seconds", "queued"
# Counts are kept at two resolutions. This maps the length of a step to how long its rows are kept, in seconds.
_KEPT_BY_STEP = {10: 2 * 3600, 600: 31 * 86400}


def lookup_series(namespace: str) -> tuple[str, str]:
    """Return the names of the series of a namespace's hits and misses."""
    return f"hits:{namespace}", f"misses:{namespace}"


class ActivityCounter(Observer):
    """Counts events in memory until `store` is called, since a request must not wait for the write lock."""

    def __init__(self) -> None:
        self._counting = threading.Lock()
        self._counts: defaultdict[str, float] = defaultdict(float)

    def shards_ended(self, state: str, count: int) -> None:
        self._add({state: count})

    def time_saved(self, seconds: float) -> None:
        self._add({SAVED: seconds})

    def looked_up(self, namespace: str, hits: int, misses: int) -> None:
        self._add(dict(zip(lookup_series(namespace), (hits, misses), strict=True)))

    def store(self, cache: Cache, queued: int) -> None:
        """Add the counts to the index, with the length of the queue. If that fails, they wait for the next call."""
        with self._counting:
            counts = {series: value for series, value in self._counts.items() if value}
        if not counts and not queued:
            return
        with cache.database.writing() as connection:
            now = int(cache.clock())
            for step, kept in _KEPT_BY_STEP.items():
                start, has_this_step = now // step * step, activity.c.step == step
                reading = select(activity.c.series, activity.c.value).where(has_this_step, activity.c.start == start)
                before = dict(connection.execute(reading).all())
                after = {series: before.get(series, 0) + value for series, value in counts.items()}
                after[QUEUED] = max(before.get(QUEUED, 0), queued)
                rows = [{"step": step, "start": start, "series": name, "value": after[name]} for name in after]
                insert_rows(connection, activity, rows, present="replace")
                # Old rows are pruned once in each step, by its first write.
                if not before:
                    connection.execute(delete(activity).where(has_this_step, activity.c.start < now - kept))
        # The stored counts are subtracted and not cleared, since more events may have been counted meanwhile.
        self._add({series: -value for series, value in counts.items()})

    def _add(self, counts: dict[str, float]) -> None:
        with self._counting:
            for series, value in counts.items():
                self._counts[series] += value


@dataclass(frozen=True)
class History:
    """Each series over `length` equal intervals, of which the last is still running.

    A value is the interval's sum, except for `QUEUED`, where it is the peak.
    """

    start: int
    interval: int
    length: int
    _values: dict[str, list[float]]

    def __getitem__(self, series: str) -> list[float]:
        return self._values.get(series) or [0] * self.length

    def added(self, *series: str) -> list[float]:
        """Add several series together, interval by interval."""
        return [sum(values) for values in zip(*map(self.__getitem__, series), strict=True)]

    def total(self, *series: str) -> float:
        return sum(self.added(*series))


def read_history(cache: Cache, interval: int, length: int) -> History:
    """Read the last `length` intervals, each of `interval` seconds, which must be a multiple of a stored step."""
    step = max(step for step in _KEPT_BY_STEP if interval % step == 0)
    start = (int(cache.clock()) // interval + 1 - length) * interval
    # Each row gets the number of its interval, from 0.
    numbered = (
        select(((activity.c.start - start) // interval).label("number"), activity.c.series, activity.c.value)
        .where(activity.c.step == step, activity.c.start >= start, activity.c.start < start + interval * length)
        .subquery()
    )
    query = select(numbered.c.number, numbered.c.series, func.sum(numbered.c.value), func.max(numbered.c.value))
    values: dict[str, list[float]] = defaultdict(lambda: [0] * length)
    with cache.database.reading() as connection:
        for index, series, total, peak in connection.execute(query.group_by(numbered.c.number, numbered.c.series)):
            values[series][index] = peak if series == QUEUED else total
    return History(start, interval, length, dict(values))
