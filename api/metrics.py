"""The Prometheus metrics that /metrics exports."""

import functools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from cache.removal import Removed
from farm.coordination.job_counts import ENDINGS
from farm.serving.activity import ActivityCounter
from farm.serving.service import Service
from workers.pools.pool import WorkerState
from workers.spec.messages import SetbackKind

_COMPILE_BUCKETS = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 30, 120)


class Metrics(ActivityCounter):
    """Counts the coordinator's events for Prometheus, on top of the base class's counts for the dashboard."""

    def __init__(self) -> None:
        super().__init__()
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        counter = functools.partial(Counter, namespace="farm", registry=self.registry)
        self._gauge = functools.partial(Gauge, namespace="farm", registry=self.registry)
        self._shards = counter("shards", "Shards that this server ended.", ["state"])
        self._compiles = Histogram(
            "farm_compile_seconds", "Time to compile one key.", buckets=_COMPILE_BUCKETS, registry=self.registry
        )
        # Prometheus's `labels` takes a lock and checks its arguments, so it is cached wherever it is called often.
        self._stages = functools.cache(
            counter("stage_seconds", "Time in each stage of the compiler.", ["stage"]).labels
        )
        self._saved = counter("saved_seconds", "What the shards that hit took to compile.")
        self._lookups = functools.cache(counter("lookups", "Keys and names asked for.", ["namespace", "result"]).labels)
        self._setbacks = counter("setbacks", "Tasks that met a fault or a crash.", ["kind"])
        self._evicted_entries = counter("evicted_entries", "Entries that this server evicted.")
        self._evicted_bytes = counter("evicted_bytes", "Bytes that this server freed.")
        self._size = self._gauge("cache_bytes", "The cache's size when this server last collected garbage.")
        self._requests = functools.cache(counter("http_requests", "Requests.", ["method", "route", "status"]).labels)
        self._calls = functools.cache(counter("grpc_requests", "gRPC calls.", ["method", "status"]).labels)
        # A series that starts at zero has a rate from its first event on.
        for state in ENDINGS:
            self._shards.labels(state)
        for kind in get_args(SetbackKind):
            self._setbacks.labels(kind)

    def watch(self, service: Service) -> None:
        """Add the gauges that are read from the service at each scrape."""

        def workers_in(state: str) -> Callable[[], float]:
            return lambda: sum(worker.state == state for worker in service.pool.workers)

        self._gauge("queued_shards", "Unfinished shards, over all servers.").set_function(lambda: service.backlog)
        self._gauge("cache_budget_bytes", "The size that the cache is kept within.").set(service.settings.max_size)
        workers = self._gauge("workers", "This server's workers.", ["state"])
        for state in get_args(WorkerState):
            workers.labels(state).set_function(workers_in(state))

    def answered(self, method: str, route: str, status: int) -> None:
        """Count an HTTP response."""
        self._requests(method, route, status).inc()

    def answered_call(self, method: str, status: str) -> None:
        """Count a gRPC call that has ended."""
        self._calls(method, status).inc()

    def shards_ended(self, state: str, count: int) -> None:
        super().shards_ended(state, count)
        self._shards.labels(state).inc(count)

    def time_saved(self, seconds: float) -> None:
        super().time_saved(seconds)
        self._saved.inc(seconds)

    def looked_up(self, namespace: str, hits: int, misses: int) -> None:
        super().looked_up(namespace, hits, misses)
        self._lookups(namespace, "hit").inc(hits)
        self._lookups(namespace, "miss").inc(misses)

    def compiled(self, timings: Sequence[Mapping[str, float]]) -> None:
        totals: defaultdict[str, float] = defaultdict(float)
        # Giving new weights to a cached program runs no stage, and is no compile.
        for stage_seconds in filter(None, timings):
            self._compiles.observe(sum(stage_seconds.values()))
            for stage, seconds in stage_seconds.items():
                totals[stage] += seconds
        for stage, seconds in totals.items():
            self._stages(stage).inc(seconds)

    def set_back(self, kind: str, count: int) -> None:
        self._setbacks.labels(kind).inc(count)

    def collected(self, removed: Removed, size: int) -> None:
        self._evicted_entries.inc(removed.entries)
        self._evicted_bytes.inc(removed.bytes)
        self._size.set(size)
