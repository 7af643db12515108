"""Lengthens the grace period of a server's eviction while clients are fetching results.

Bazel, or a script over REST, takes no hold and never says when it has finished. So lookups and downloads without a long
pause between them count as one burst, and eviction spares whatever was used since the present burst began, up to
`_LONGEST_BURST_SECONDS` ago. This applies to the server's periodic collection, and not to `farm cache gc`.
"""

from cache.entries import Cache
from cache.index.facts import read_fact, write_fact
from cache.index.uses import USE_RESOLUTION_SECONDS

# A client has this long to notice that its job has ended.
_LEAST_GRACE_SECONDS = 10
# A pause of this length ends a burst.
_PAUSE_SECONDS = 30
# A server that is never quiet must still keep its budget.
_LONGEST_BURST_SECONDS = 600
_FACT = "deliveries"


class DeliveryTracker:
    def __init__(self, cache: Cache, grace: float) -> None:
        self._cache = cache
        self._grace = grace
        self._has_delivered = False

    def extend_eviction_grace(self) -> None:
        """Start or prolong the whole cache's burst, as results have just been named or sent. This never waits."""
        self._has_delivered = True

    def share(self) -> None:
        """Write the burst's first and last moments to the index, since any server may be the next to evict."""
        # A configured grace period that covers the longest burst never needs lengthening.
        if not self._has_delivered or self._grace >= _spared_during(_LONGEST_BURST_SECONDS):
            return
        self._has_delivered = False
        with self._cache.database.writing() as connection:
            now = self._cache.clock()
            first, last = read_fact(connection, _FACT) or (now, now)
            began_at = first if now - last < _PAUSE_SECONDS else now
            write_fact(connection, _FACT, [began_at, now])

    def least_grace(self) -> float:
        """Return the shortest grace period, in seconds, that spares what the present burst has used."""
        self.share()
        with self._cache.database.reading() as connection:
            first, last = read_fact(connection, _FACT) or (0, 0)
        now = self._cache.clock()
        is_in_burst = now - last < _PAUSE_SECONDS
        return _spared_during(min(now - first, _LONGEST_BURST_SECONDS)) if is_in_burst else _LEAST_GRACE_SECONDS


def _spared_during(burst_seconds: float) -> float:
    """Add the margins to a burst's length. An entry's mark of use may be older than its last hit."""
    return burst_seconds + _LEAST_GRACE_SECONDS + USE_RESOLUTION_SECONDS
