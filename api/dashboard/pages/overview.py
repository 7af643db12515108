"""The front page: charts of throughput, hit rate, queue depth and time saved, and recent jobs and failures."""

from collections import Counter
from dataclasses import dataclass

from fastapi import APIRouter, Request, Response

from api.dashboard import formatting, shell_commands
from api.dashboard.charts import PERIODS, Chart, PeriodName, bar_chart, hit_rate_chart
from api.dashboard.rendering import render
from api.dashboard.visitors import CurrentVisitor, own_url
from farm.inspection.failures import recent_failures
from farm.inspection.jobs import job_titles, running_and_finished
from farm.serving.activity import QUEUED, SAVED, History, read_history
from farm.serving.service import Service

_LISTED = 6
_ENDINGS = ("compiled", "hit", "failed")
_SECONDS_IN = {"s": 1, "min": 60, "h": 3600, "day": 86400}


@dataclass(frozen=True)
class Figure:
    """One card of the page: a headline number, with a chart of its history."""

    title: str
    value: str
    unit: str
    note: str
    chart: Chart


def router(service: Service) -> APIRouter:
    routes, database = APIRouter(), service.cache.database

    @routes.get("/")
    def overview(request: Request, _: CurrentVisitor, period: PeriodName = "15m") -> Response:
        running, finished = running_and_finished(database, _LISTED)
        history = read_history(service.cache, PERIODS[period].interval, PERIODS[period].length)
        queued = sum(job.unfinished for job in running)
        return render(
            request,
            "overview.html",
            is_live=True,
            first_job=None if running or finished else shell_commands.first_job(own_url(request)),
            problem=service.pool.problem,
            period=period,
            figures=[_throughput(service, history), _hit_rate(history), _queue(history, queued), _saved(history)],
            has_history=history.total(*_ENDINGS) > 0,
            running=running[:_LISTED],
            unlisted=Counter(job.state for job in running[_LISTED:]),
            finished=finished,
            titles=job_titles(database, [job.id for job in (*running[:_LISTED], *finished)]),
            failures=recent_failures(database, _LISTED),
            now=database.clock(),
        )

    return routes


def _throughput(service: Service, history: History) -> Figure:
    # The present rate is taken over the interval that is in progress and the whole one before it.
    recent = read_history(service.cache, interval=10, length=2)
    rate = recent.total(*_ENDINGS) / (service.cache.clock() - recent.start)
    # A bar of a long period averages over hours, so the scale takes the shortest unit in which its peak reaches 1.
    peak = max(history.added(*_ENDINGS))
    unit = next((name for name, seconds in _SECONDS_IN.items() if peak * seconds >= history.interval), "s")
    chart = bar_chart(
        history,
        {state: [count * _SECONDS_IN[unit] / history.interval for count in history[state]] for state in _ENDINGS},
        lambda top: f"{formatting.number(top)}/{unit}",
        lambda at: ", ".join(f"{history[state][at]:,.0f} {state}" for state in _ENDINGS),
    )
    note = f"{formatting.counted(history.total(*_ENDINGS), 'shard')} in this period"
    return Figure("Throughput", formatting.number(rate), "shards/s now", note, chart)


def _hit_rate(history: History) -> Figure:
    hits, ended = history.total("hit"), history.total(*_ENDINGS)
    note = f"{hits:,.0f} of {formatting.counted(ended, 'shard')}"
    chart = hit_rate_chart(history, history["hit"], history.added("compiled", "failed"))
    return Figure("Hit rate", formatting.percent(hits / ended if ended else None), "", note, chart)


def _queue(history: History, queued: int) -> Figure:
    peaks = history[QUEUED]
    chart = bar_chart(history, {"depth": peaks}, formatting.number, lambda at: f"up to {peaks[at]:,.0f} waiting")
    return Figure("Queue depth", f"{queued:,}", "shards now", f"{max(*peaks, queued):,.0f} at most", chart)


def _saved(history: History) -> Figure:
    saved = history[SAVED]
    chart = bar_chart(
        history, {"saved": saved}, formatting.duration, lambda at: f"{formatting.duration(saved[at])} saved"
    )
    note = f"By {formatting.counted(history.total('hit'), 'hit')}"
    return Figure("Compile time saved", formatting.duration(sum(saved)), "", note, chart)
