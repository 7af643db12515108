"""Event streams on a real index, without a server, so that their queries can be counted."""

import asyncio
import contextlib

from sqlalchemy import Engine, event

from api.rest.routes.events import EventStreams
from farm.coordination.job_status import job_summaries
from farm.coordination.jobs import Submission
from farm.serving.activity import ActivityCounter
from farm.serving.service import Service
from farm.spec.settings import ServerSettings
from farm.spec.shards import ShardSpec
from workers.pools.local import LocalPool
from workers.spec.messages import Limits
from workers.spec.options import Options


def test_the_watchers_of_all_jobs_share_one_query(open_at, tmp_path):
    cache, queries = open_at(tmp_path / "store", tmp_path / "index.sqlite"), []

    def note_query(connection, cursor, statement, *rest):
        if "FROM jobs" in statement:
            queries.append(statement)

    async def watch(summary):
        return [each async for each in streams.stream(summary).body_iterator]

    async def watch_all(summaries):
        return await asyncio.gather(*map(watch, summaries))

    with contextlib.ExitStack() as opened:
        pool = opened.enter_context(contextlib.closing(LocalPool(1, Limits())))
        service = Service(cache, pool, pool, ServerSettings.read(), ActivityCounter())
        streams = EventStreams(service, max_streams=100)
        jobs = [service.jobs.create(Submission([ShardSpec(name, "sm_80", "0" * 64, Options())])) for name in "ab"]
        # Each stream starts from its job's state before the cancellation, and so ends with the first poll.
        queued = job_summaries(cache.database, jobs)
        for job in jobs:
            service.jobs.cancel(job)
        event.listen(Engine, "before_cursor_execute", note_query)
        opened.callback(event.remove, Engine, "before_cursor_execute", note_query)
        received = asyncio.run(watch_all(queued * 50))
    assert [(b'"queued"' in first, b'"cancelled"' in last) for first, last in received] == [(True, True)] * 100
    # On a busy machine, a second poll may start while the streams close.
    assert len(queries) in (1, 2)
