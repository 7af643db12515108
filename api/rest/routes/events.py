"""The server-sent events of /v1/jobs/{id}/events.

One task polls the index a few times a second, with a single query for all the jobs that are watched. It then wakes each
stream whose job has changed. So the load on the index does not grow with the number of streams.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field

from fastapi import Response
from fastapi.sse import EventSourceResponse, format_sse_event

from api.rest.problems import busy
from cache.errors import CacheError
from cache.index.bulk import batches
from farm.serving.service import Service
from farm.spec.status import JobSummary

_ROUND_SECONDS = 0.25
# Beyond this rate the polls slow down, so that sending events takes a bounded share of the server.
_EVENTS_A_SECOND = 400
# Other requests are served after each batch of this many events.
_EVENTS_AT_ONCE = 8
# A ping is a comment line. It keeps a proxy from closing a quiet stream, and detects a client that has vanished.
_PING_SECONDS, _PING = 15, b": ping\n\n"
_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


@dataclass(eq=False)
class _Watcher:
    """One open stream. It keeps only the latest event, so a client that reads slowly skips some and costs no memory."""

    job: str
    event: bytes
    is_over: bool
    has_news: asyncio.Event = field(default_factory=asyncio.Event)


class EventStreams:
    def __init__(self, service: Service, max_streams: int) -> None:
        self._service = service
        self._max_streams = max_streams
        self._watchers: set[_Watcher] = set()
        self._polling: asyncio.Task[None] | None = None

    def stream(self, job: JobSummary) -> Response:
        """Return the response that follows a job to its end, or a 503 if too many streams are open."""
        if len(self._watchers) >= self._max_streams and not job.is_finished:
            return busy(f"the server has its limit of {self._max_streams:,} event streams")
        return EventSourceResponse(self._follow(job), headers=_HEADERS)

    async def _follow(self, job: JobSummary) -> AsyncIterator[bytes]:
        self._watchers.add(watcher := _Watcher(job.id, _event_of(job), job.is_finished))
        if not self._polling or self._polling.done():
            self._polling = asyncio.create_task(self._poll())
        try:
            yield (sent := watcher.event)
            # A watcher that is woken with no new event sends a ping. One that is over still sends its last event first.
            while sent != watcher.event or not watcher.is_over:
                await watcher.has_news.wait()
                watcher.has_news.clear()
                yield _PING if sent == watcher.event else (sent := watcher.event)
        finally:
            self._watchers.discard(watcher)

    async def _poll(self) -> None:
        loop = asyncio.get_running_loop()
        pinged_at = loop.time()
        try:
            while self._watchers and not self._service.stopping.is_set():
                await asyncio.sleep(_ROUND_SECONDS)
                # The list is copied first, since a watcher that joins during the query may already have newer counts
                # than its result.
                watchers = list(self._watchers)
                if is_ping_due := loop.time() - pinged_at > _PING_SECONDS:
                    pinged_at = loop.time()
                await self._poll_once(watchers, is_ping_due)
        finally:
            for watcher in self._watchers:
                watcher.is_over = True
                watcher.has_news.set()

    async def _poll_once(self, watchers: Sequence[_Watcher], is_ping_due: bool) -> None:
        """Query the watched jobs, and wake the watchers that have news. While the index is down, none has any."""
        # This stays None if the query fails, which is not the same as finding that no watched job exists.
        latest = None
        with contextlib.suppress(CacheError):
            jobs = await asyncio.to_thread(self._service.summaries, {watcher.job for watcher in watchers})
            latest = {job.id: (_event_of(job), job.is_finished) for job in jobs}
        changed = []
        for watcher in watchers:
            known = watcher.event, watcher.is_over
            # A job that has been pruned has nothing more to tell.
            news = known if latest is None else latest.get(watcher.job, (watcher.event, True))
            if is_ping_due or news != known:
                changed.append((watcher, news))
        for batches_sent, batch in enumerate(batches(changed, _EVENTS_AT_ONCE), start=1):
            if self._service.stopping.is_set():
                return
            for watcher, news in batch:
                watcher.event, watcher.is_over = news
                watcher.has_news.set()
            is_in_allowance = batches_sent * _EVENTS_AT_ONCE <= _EVENTS_A_SECOND * _ROUND_SECONDS
            await asyncio.sleep(0 if is_in_allowance else _EVENTS_AT_ONCE / _EVENTS_A_SECOND)


def _event_of(job: JobSummary) -> bytes:
    return format_sse_event(data_str=job.model_dump_json())
