"""A command answers its hits without a job, and they count for as much as a job's would."""

import contextlib

import pytest
from sqlalchemy import delete, select, update

from cache.index.schema import entries, entry_names, last_builds, toolchains
from cache.index.uses import USE_RESOLUTION_SECONDS
from cache.stores.store import blob_name
from farm.coordination.coordinator import Coordinator
from farm.coordination.early_hits import find_early_hits
from farm.coordination.jobs import Submission
from farm.spec.shards import ShardSpec
from tests.support import scale_by, sha256
from tests.support.caches import harm, on_usual_pairs
from workers.pools.local import LocalPool
from workers.spec.messages import Limits
from workers.spec.options import Options

pytestmark = on_usual_pairs


@pytest.fixture(scope="module")
def pool():
    with contextlib.closing(LocalPool(1, Limits())) as opened:
        yield opened


def submission(cache, factors, project=""):
    sources = {name: scale_by(factor).encode() for name, factor in factors.items()}
    cache.add_blobs(sources.values())
    specs = [ShardSpec(name, "sm_80", sha256(source), Options()) for name, source in sources.items()]
    return Submission(specs, project=project)


def build(cache, pool, factors, project="", on_progress=lambda status: None):
    return Coordinator(cache, pool, pool).run(submission(cache, factors, project), on_progress)


def early_hits(cache, pool, factors, project=""):
    return find_early_hits(cache, Coordinator(cache, pool, pool).forms, submission(cache, factors, project), True)


def test_hits_keep_their_places_among_the_shards_that_are_compiled(cache, pool):
    first, seen = build(cache, pool, {"b": 2, "d": 4}), []
    status = build(cache, pool, {"a": 1, "b": 2, "c": 3, "d": 4}, on_progress=seen.append)
    assert [each.kernel for each in status.results] == ["a", "b", "c", "d"]
    assert status.results[1::2] == [each.model_copy(update={"state": "hit"}) for each in first.results]
    assert (status.state, status.shards, status.hits, status.compiled) == ("succeeded", 4, 2, 2)
    assert {(each.shards, each.hits) for each in seen} == {(4, 2)}


def test_an_early_hit_is_recorded_as_a_build_and_as_a_use(cache, pool):
    (built,) = build(cache, pool, {"old": 2}).results
    with cache.database.writing() as connection:
        (compiled,) = connection.execute(select(last_builds)).mappings()
        connection.execute(update(entries).values(last_used_at=0))
        connection.execute(delete(toolchains))

    assert early_hits(cache, pool, {"new": 2}, project="mine")[0].key == built.key
    with cache.database.reading() as connection:
        (hit,) = connection.execute(select(last_builds).where(last_builds.c.kernel == "new")).mappings()
        assert hit["built_at"] >= compiled["built_at"]
        assert dict(hit) == {**compiled, "kernel": "new", "project": "mine", "built_at": hit["built_at"]}
        assert set(connection.scalars(select(entry_names.c.kernel))) == {"old", "new"}
        assert connection.scalar(select(entries.c.last_used_at)) > 0
        assert compiled["parts"]["toolchain"] in set(connection.scalars(select(toolchains.c.digest)))


def test_an_entry_that_has_lost_a_blob_is_no_early_hit(cache, pool):
    (lost,), _ = build(cache, pool, {"lost": 2}).results, build(cache, pool, {"kept": 3})
    harm(cache, blob_name(lost.artifacts["cubin"]), None)
    assert list(early_hits(cache, pool, {"lost": 2, "kept": 3})) == [1]


def test_a_last_build_follows_a_kernel_back_at_once_and_is_otherwise_renewed_each_minute(cache, pool):
    def last_build():
        with cache.database.reading() as connection:
            return connection.execute(select(last_builds.c.key, last_builds.c.built_at)).one()

    (first,), _ = build(cache, pool, {"scale": 2}).results, build(cache, pool, {"scale": 3})
    assert early_hits(cache, pool, {"scale": 2})
    assert (reverted := last_build()).key == first.key
    early_hits(cache, pool, {"scale": 2})
    assert last_build() == reverted
    cache.clock.ahead += USE_RESOLUTION_SECONDS + 1
    early_hits(cache, pool, {"scale": 2})
    assert last_build().built_at > reverted.built_at + USE_RESOLUTION_SECONDS
