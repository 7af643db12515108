"""The `farm cache` commands, run on a cache that this process has opened."""

from collections.abc import Mapping, Sequence
from typing import Any

from cache.entries import Cache
from cache.maintenance.garbage_collection import Collected, Policy, collect
from cache.maintenance.purge import purge
from cache.maintenance.reindex import Reindexed, reindex
from cache.maintenance.statistics import Statistics, statistics
from cache.maintenance.verify import Verified, verify
from cache.records import NAMESPACES
from cache.removal import Removed
from farm.errors import UsageError
from farm.spec.settings import MaintenanceSettings

# The command and the REST route both check the arguments of `purge` against these.
WORKER_PATTERN = r"^[!-~]{1,300}$"
TOOLCHAIN_PATTERN = r"^[0-9a-f]{8,64}$"
NAMESPACE_PATTERN = f"^({'|'.join(NAMESPACES)})$"


class LocalMaintenance:
    """Runs each command directly. `RemoteMaintenance` has the same methods, and asks a server."""

    def __init__(self, cache: Cache, settings: MaintenanceSettings) -> None:
        self._cache = cache
        self._settings = settings

    def stats(self) -> Statistics:
        return statistics(self._cache)

    def gc(self, overrides: Mapping[str, Any], *, sweep: bool = True) -> Collected:
        """Collect garbage. `overrides` replaces any of the settings `max_size`, `grace` and `keep_jobs`."""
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
