"""Collects garbage on a server's schedule. Of the servers that share an index, only one does so in each interval."""

import logging

from cache.entries import Cache
from cache.index.facts import read_fact, write_fact
from farm.cache_access.maintenance import LocalMaintenance
from farm.coordination.observer import Observer
from farm.serving.deliveries import DeliveryTracker
from farm.spec.settings import ServerSettings

_log = logging.getLogger(__name__)


class PeriodicGc:
    def __init__(self, cache: Cache, settings: ServerSettings, observer: Observer, deliveries: DeliveryTracker) -> None:
        self._cache = cache
        self._settings = settings
        self._observer = observer
        self._deliveries = deliveries
        self._checked_at = cache.clock()

    def work_if_due(self) -> None:
        """Collect garbage if `gc_interval` has passed, with a sweep if `sweep_interval` has too."""
        if self._cache.clock() - self._checked_at < self._settings.gc_interval:
            return
        self._checked_at = self._cache.clock()
        if not self._claim("collected_at", self._settings.gc_interval):
            return
        sweep = self._claim("swept_at", self._settings.sweep_interval)
        # The floor applies to finished jobs too, since a client may still be paging through one's results.
        least_grace = self._deliveries.least_grace()
        times = {
            "grace": max(self._settings.grace, least_grace),
            "keep_jobs": max(self._settings.keep_jobs, least_grace),
        }
        outcome = LocalMaintenance(self._cache, self._settings).gc(times, sweep=sweep)
        self._observer.collected(outcome, outcome.size)
        if outcome.bytes or outcome.jobs:
            _log.info("garbage was collected", extra=vars(outcome))
        if outcome.size > self._settings.max_size:
            _log.warning("the cache is over its budget, and all of it is in use", extra={"size": outcome.size})

    def _claim(self, name: str, interval: float) -> bool:
        """Return whether no server has done this within `interval`, and if so, record that this one does it now."""
        with self._cache.database.writing() as connection:
            is_due: bool = self._cache.clock() - (read_fact(connection, name) or 0) >= interval
            if is_due:
                write_fact(connection, name, self._cache.clock())
        return is_due
