"""The events that a coordinator reports. The server turns them into metrics and the dashboard's charts."""

from collections.abc import Mapping, Sequence

from cache.removal import Removed


class Observer:
    """Ignores every event. A subclass must not block, since some events are reported under the write lock."""

    def shards_ended(self, state: str, count: int) -> None:
        """Shards have ended as `hit`, `compiled`, `failed` or `cancelled`."""

    def compiled(self, timings: Sequence[Mapping[str, float]]) -> None:
        """Tasks have been compiled. Each item has the seconds of one task's stages."""

    def time_saved(self, seconds: float) -> None:
        """Shards have hit entries that took this long to compile."""

    def looked_up(self, namespace: str, hits: int, misses: int) -> None:
        """A client has asked for entries, outside any job."""

    def set_back(self, kind: str, count: int) -> None:
        """Tasks have met a setback, such as a crash or an outage."""

    def collected(self, removed: Removed, size: int) -> None:
        """A garbage collection has ended, and left the cache at this size."""
