import pytest
from sqlalchemy import func, select

from cache.errors import Outage
from cache.index.schema import activity
from farm.serving.activity import QUEUED, ActivityCounter, read_history


@pytest.fixture
def cache(tmp_path, new_index, open_at):
    """A cache whose clock stands at the start of a day."""
    opened = open_at(tmp_path / "store", new_index())
    opened.now = 20_000 * 86400
    opened.clock = lambda: opened.now
    return opened


def test_servers_counts_add_up_and_the_queue_keeps_its_peak(cache):
    one, other = ActivityCounter(), ActivityCounter()
    for seconds, tally, hits, queued in ((1, one, 3, 50), (2, other, 4, 20), (15, one, 5, 30), (70, one, 1, 0)):
        cache.now = 20_000 * 86400 + seconds
        tally.shards_ended("hit", hits)
        tally.store(cache, queued)
    by_minute = read_history(cache, 60, 3)
    assert (by_minute["hit"], by_minute[QUEUED], by_minute["failed"]) == ([0, 12, 1], [0, 50, 0], [0, 0, 0])
    assert read_history(cache, 1800, 2)["hit"] == [0, 13]


def test_counts_outlast_an_outage_and_are_stored_once(cache, monkeypatch):
    def refuse():
        raise Outage("down")

    (tally := ActivityCounter()).looked_up("ccache", 2, 1)
    with monkeypatch.context() as patch, pytest.raises(Outage):
        patch.setattr(cache.database, "writing", refuse)
        tally.store(cache, 0)
    tally.store(cache, 0)
    tally.store(cache, 0)
    history = read_history(cache, 10, 1)
    assert (history["hits:ccache"], history["misses:ccache"]) == ([2], [1])


def test_old_counts_go_and_the_coarse_ones_last(cache):
    def oldest():
        tally.store(cache, 1)
        with cache.database.reading() as connection:
            found = connection.execute(select(activity.c.step, func.min(activity.c.start)).group_by(activity.c.step))
            return {step: (cache.now - start) // 86400 for step, start in found}

    tally = ActivityCounter()
    assert oldest() == {10: 0, 600: 0}
    cache.now += 30 * 86400
    assert oldest() == {10: 0, 600: 30}
    cache.now += 2 * 86400
    assert oldest() == {10: 0, 600: 2}
