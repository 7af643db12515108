"""/cache: the cache's size, the hit rate of each namespace, and a search of its entries."""

import threading
from dataclasses import dataclass
from typing import Annotated

import cachetools
from fastapi import APIRouter, Query, Request, Response

from api.dashboard.charts import PERIODS, Chart, PeriodName, hit_rate_chart
from api.dashboard.parameters import SearchText
from api.dashboard.rendering import render
from api.dashboard.visitors import CurrentVisitor
from cache.maintenance.statistics import Usage, usage
from cache.records import FARM, INTERMEDIATE, NAMESPACES
from farm.inspection.search import MIN_DIGITS, search
from farm.serving.activity import History, lookup_series, read_history
from farm.serving.service import Service

# Measuring the cache reads every entry, so the result is reused for one second for each this many entries.
_ENTRIES_A_SECOND = 10_000


@dataclass(frozen=True)
class Row:
    """One row of the table of hit rates. The farm's own namespace has two: one asked by jobs, and one by lookups."""

    namespace: str
    asked_by: str
    entries: int
    hits: float
    misses: float
    chart: Chart


def router(service: Service) -> APIRouter:
    routes = APIRouter()

    def expiry(_: object, measured: Usage, now: float) -> float:
        return now + sum(measured.namespaces.values()) / _ENTRIES_A_SECOND

    @cachetools.cached(cachetools.TLRUCache(1, expiry), condition=threading.Condition())
    def recent_usage() -> Usage:
        return usage(service.cache)

    @routes.get("/cache")
    def cache(
        request: Request,
        _: CurrentVisitor,
        period: PeriodName = "24h",
        q: SearchText = "",
        namespace: Annotated[str, Query(pattern=f"^({'|'.join(NAMESPACES)})?$")] = "",
        page: Annotated[int, Query(ge=1, le=10**6)] = 1,
    ) -> Response:
        history = read_history(service.cache, PERIODS[period].interval, PERIODS[period].length)
        used = recent_usage()
        matches = search(service.cache.database, q, namespace, page) if q or namespace else None
        return render(
            request,
            "cache.html",
            is_live=not matches,
            used=used,
            budget=service.settings.max_size,
            period=period,
            rows=_rows(history, used),
            q=q,
            namespace=namespace,
            page=page,
            found=matches,
            intermediate=INTERMEDIATE,
            min_digits=MIN_DIGITS,
        )

    return routes


def _rows(history: History, used: Usage) -> list[Row]:
    def row(namespace: str, asked_by: str, hits: list[float], misses: list[float]) -> Row:
        entries = used.namespaces.get(namespace, 0)
        return Row(namespace, asked_by, entries, sum(hits), sum(misses), hit_rate_chart(history, hits, misses))

    looked_up = [
        row(
            namespace, "lookups" if namespace == FARM else "", *(history[series] for series in lookup_series(namespace))
        )
        for namespace in NAMESPACES
    ]
    return [row(FARM, "jobs", history["hit"], history.added("compiled", "failed")), *looked_up]
