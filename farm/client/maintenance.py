"""The cache's upkeep, done here or by a server."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from cache.entries import Cache
from cache.maintenance.collection import Collected, Policy, collect
from cache.maintenance.purging import purge
from cache.maintenance.reindexing import Reindexed, reindex
from cache.maintenance.statistics import Statistics, statistics
from cache.maintenance.verification import Verified, verify
from cache.records import NAMESPACES
from cache.removal import Removed
from farm.client.transport import Transport
from farm.errors import UsageError
from farm.spec.settings import UpkeepSettings

Answer = TypeVar("Answer")
WORKER_PATTERN = r"^[!-~]{1,300}$"
TOOLCHAIN_PATTERN = r"^[0-9a-f]{8,64}$"
NAMESPACE_PATTERN = f"^({'|'.join(NAMESPACES)})$"


class LocalUpkeep:
    def __init__(self, cache: Cache, settings: UpkeepSettings) -> None:
        self._cache = cache
        self._settings = settings

    def stats(self) -> Statistics:
        return statistics(self._cache)

    def gc(self, overrides: Mapping[str, Any], *, sweep: bool = True) -> Collected:
        settings = self._settings.model_copy(update=overrides)
        return collect(self._cache, Policy(settings.max_size, settings.grace, settings.keep_jobs), sweep=sweep)

    def verify(self) -> Verified:
        return verify(self._cache)

    def reindex(self) -> Reindexed:
        return reindex(self._cache)

    def purge(self, **chosen: Sequence[str]) -> Removed:
        if not any(chosen.values()):
            raise UsageError("name what to purge: a key, a worker, a toolchain or a namespace")
        return purge(self._cache, **chosen)


class RemoteUpkeep:
    def __init__(self, url: str, token: str | None) -> None:
        self._transport = Transport(url, token, retry_seconds=0)

    def stats(self) -> Statistics:
        return self._transport.ask(Statistics, "GET", "/v1/admin/stats")

    def gc(self, overrides: Mapping[str, Any]) -> Collected:
        return self._order(Collected, "gc", overrides)

    def verify(self) -> Verified:
        return self._order(Verified, "verify", {})

    def reindex(self) -> Reindexed:
        return self._order(Reindexed, "reindex", {})

    def purge(self, **chosen: Sequence[str]) -> Removed:
        return self._order(Removed, "purge", chosen)

    def _order(self, shape: type[Answer], name: str, body: Mapping[str, Any]) -> Answer:
        return self._transport.ask(shape, "POST", f"/v1/admin/{name}", json=body, timeout=None)
