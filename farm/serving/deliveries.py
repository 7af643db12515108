"""How far back a server's own eviction must stay, so that clients which take no hold can fetch what they were promised.

Bazel, or a script over REST, never says when it has finished. So whatever was used since the present run of lookups and
downloads began counts as being fetched.
"""

from cache.entries import Cache
from cache.index.facts import read_fact, write_fact
from cache.index.uses import USE_RESOLUTION_SECONDS

# A client has this long to notice that its job has ended.
_LEAST_GRACE_SECONDS = 10
# A pause of this length ends a run.
_PAUSE_SECONDS = 30
# A server that is never quiet must still keep its budget.
_LONGEST_RUN_SECONDS = 600
_FACT = "deliveries"


class DeliveryTracker:
    def __init__(self, cache: Cache, grace: float) -> None:
        self._cache = cache
        self._grace = grace
        self._has_news = False

    def note(self) -> None:
        """Results have just been named or sent. It never waits."""
        self._has_news = True

    def share(self) -> None:
        """Any server on the index may be the next to evict, so the run's first and last moments are kept there."""
        if not self._has_news or self._grace >= _spared_during(_LONGEST_RUN_SECONDS):
            return
        self._has_news = False
        with self._cache.database.writing() as connection:
            now = self._cache.clock()
            first, last = read_fact(connection, _FACT) or (now, now)
            write_fact(connection, _FACT, [first if now - last < _PAUSE_SECONDS else now, now])

    def least_grace(self) -> float:
        self.share()
        with self._cache.database.reading() as connection:
            first, last = read_fact(connection, _FACT) or (0, 0)
        now = self._cache.clock()
        is_running = now - last < _PAUSE_SECONDS
        return _spared_during(min(now - first, _LONGEST_RUN_SECONDS)) if is_running else _LEAST_GRACE_SECONDS


def _spared_during(run_seconds: float) -> float:
    """A hit does not mark an entry that was marked a moment ago, so its last use may seem that much older."""
    return run_seconds + _LEAST_GRACE_SECONDS + USE_RESOLUTION_SECONDS
