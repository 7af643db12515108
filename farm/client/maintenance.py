"""The `farm cache` commands, run by a server."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from cache.maintenance.garbage_collection import Collected
from cache.maintenance.reindex import Reindexed
from cache.maintenance.statistics import Statistics
from cache.maintenance.verify import Verified
from cache.removal import Removed
from farm.client.transport import Transport

Answer = TypeVar("Answer")


class RemoteMaintenance:
    """Has the methods of `LocalMaintenance`. None is retried, and only `stats` has a time-out."""

    def __init__(self, url: str, token: str | None) -> None:
        self._transport = Transport(url, token, retry_seconds=0)

    def stats(self) -> Statistics:
        return self._transport.ask(Statistics, "GET", "/v1/admin/stats")

    def gc(self, overrides: Mapping[str, Any]) -> Collected:
        return self._post(Collected, "gc", overrides)

    def verify(self) -> Verified:
        return self._post(Verified, "verify", {})

    def reindex(self) -> Reindexed:
        return self._post(Reindexed, "reindex", {})

    def purge(self, **chosen: Sequence[str]) -> Removed:
        return self._post(Removed, "purge", chosen)

    def _post(self, shape: type[Answer], name: str, body: Mapping[str, Any]) -> Answer:
        return self._transport.ask(shape, "POST", f"/v1/admin/{name}", json=body, timeout=None)
