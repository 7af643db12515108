"""How tasks are bundled into assignments, and what that costs in requests to a bucket."""

import contextlib
import dataclasses
from collections import Counter

import pytest

import farm.coordination.dispatcher
from benchmarks import stand_in
from cache.keys import digest_of
from cache.stores.urls import open_store
from farm.coordination.coordinator import Coordinator
from farm.coordination.jobs import Submission
from farm.coordination.pacing import MAX_TASKS_IN_A_ROUND, pace_for
from farm.spec.shards import ShardSpec
from tests.support import scale_by
from workers.pools.local import LocalPool
from workers.sandbox.fork_client import ForkServer
from workers.spec.messages import Limits
from workers.spec.options import Options


@pytest.fixture(scope="module")
def pool():
    with contextlib.closing(LocalPool(2, Limits(), ForkServer(stand_in.__name__))) as opened:
        yield opened


def build(cache, pool, monkeypatch, kernels, **pace):
    """Build kernels of one target each, and return their results' states."""
    changed = lambda *arguments: dataclasses.replace(pace_for(*arguments), **pace)  # noqa: E731
    monkeypatch.setattr(farm.coordination.dispatcher, "pace_for", changed)
    cache.add_blobs(sources := [scale_by(factor).encode() for factor in range(kernels)])
    specs = [ShardSpec(f"k{at}", "sm_80", digest_of(source), Options()) for at, source in enumerate(sources)]
    return Counter(each.state for each in Coordinator(cache, pool, pool).run(Submission(specs), print).results)


@pytest.mark.parametrize("seconds_per_source", [0.002, 0.03, 0.12, 1, 30])
@pytest.mark.parametrize("workers", [1, 16, 1000])
def test_a_pool_of_any_size_is_kept_busy_with_bounded_calls_and_rounds(workers, seconds_per_source):
    pace = pace_for(workers, seconds_per_source)
    calls_a_second = workers / (pace.bundle_size * seconds_per_source)
    assert calls_a_second <= 500 or pace.bundle_size == 128
    assert workers <= pace.low < pace.high
    assert (pace.high - pace.low) * pace.tasks_per_assignment <= MAX_TASKS_IN_A_ROUND


def test_even_a_task_that_travels_alone_costs_about_one_request(minio, open_at, tmp_path, pool, monkeypatch):
    cache, sent = open_at(minio.new_store(), tmp_path / "index"), Counter()
    events = open_store(cache.store.url)._client.meta.events
    events.register("before-send.s3", lambda request, **_: sent.update([request.method]))
    assert build(cache, pool, monkeypatch, 40, bundle_size=1) == {"compiled": 40}
    assert (sent["PUT"], sent.total() <= 1.2 * 40) == (1 + 40, True)


def test_a_worker_gives_back_what_it_has_no_time_for_and_nothing_is_lost(open_at, tmp_path, pool, monkeypatch):
    cache, assign, sizes = open_at(tmp_path, tmp_path / "index"), pool.assign, []
    monkeypatch.setattr(pool, "assign", lambda assignment: sizes.append(len(assignment.batches)) or assign(assignment))
    assert build(cache, pool, monkeypatch, 30, bundle_size=10, max_seconds=0) == {"compiled": 30}
    assert (len(sizes), max(sizes) > 1) == (30, True)
