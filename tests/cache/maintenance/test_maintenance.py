"""Garbage collection, verifying, reindexing and purging, over each store and each database."""

import pytest

from cache.errors import CacheError
from cache.index.uses import set_hold
from cache.keys import digest_of
from cache.maintenance.garbage_collection import Policy, collect
from cache.maintenance.purge import purge
from cache.maintenance.reindex import Reindexed, reindex
from cache.maintenance.statistics import statistics
from cache.maintenance.verify import verify
from cache.stores.store import blob_name, entry_name
from farm.coordination.observer import Observer
from farm.serving.deliveries import DeliveryTracker
from farm.serving.periodic_gc import PeriodicGc
from farm.spec.settings import ServerSettings
from tests.support.caches import HOST, IMAGE, Line, harm, hits, index, on_usual_pairs, publish, stored, task, write

pytestmark = on_usual_pairs
HOUR = 3600


def gc(cache, max_size=10**9, grace=HOUR, keep_jobs=100 * HOUR):
    return collect(cache, Policy(max_size, grace, keep_jobs))


def test_the_least_recently_used_go_first_and_no_more_than_must(cache):
    keys = []
    for number in range(4):
        keys.append(publish(cache, str(number).encode() * 10_000))
        cache.clock.ahead += HOUR
    hits(cache, keys[0])
    cache.clock.ahead += 2 * HOUR
    done = gc(cache, max_size=25_000)
    assert (hits(cache, *keys), done.entries, done.blobs) == ({keys[0], keys[3]}, 2, 2)
    assert (cache.read(digest_of(HOST)), len(stored(cache))) == (HOST, 5)
    assert 20_000 < done.size == statistics(cache).size < 25_000


def test_eviction_spares_what_was_just_hit_or_written(cache):
    old, hit = publish(cache), publish(cache, b"hit")
    cache.clock.ahead += 2 * HOUR
    cache.find([hit])
    written = publish(cache, b"written")
    assert gc(cache, max_size=0).size > 0
    assert hits(cache, old, hit, written) == {hit, written}


def test_a_jobs_sources_and_results_stay_until_the_grace_after_its_end(cache):
    (source,), line = cache.add_blobs([b"a source"]), Line(cache)
    key = publish(cache)
    job = line.submit(task(key, source), task("slow", source))
    done, slow = line.claim()
    line.do(line.queue.succeed, [done])
    cache.clock.ahead += 5 * HOUR
    assert gc(cache, max_size=0).bytes == 0
    line.do(line.queue.succeed, [slow])
    assert gc(cache, max_size=0).bytes == 0
    cache.clock.ahead += 2 * HOUR
    assert (gc(cache, max_size=0).size, stored(cache), line.status(job).state) == (0, set(), "succeeded")
    assert (gc(cache, keep_jobs=HOUR).jobs, line.status(job)) == (1, None)


def test_a_servers_eviction_spares_what_is_held_or_being_fetched_until_that_has_stopped(cache):
    settings = ServerSettings(max_size=0, grace=0, gc_interval=0)
    fetching, periodic_gc = (
        DeliveryTracker(cache, 0),
        PeriodicGc(cache, settings, Observer(), DeliveryTracker(cache, 0)),
    )

    def entries_after(seconds):
        cache.clock.ahead += seconds
        periodic_gc.work_if_due()
        return statistics(cache).entries

    publish(cache, b"fetched from another server")
    for _ in range(8):
        fetching.extend_eviction_grace()
        fetching.share()
        assert entries_after(12) == 1
    set_hold(cache.database, "a" * 32, [publish(cache, b"held by a build that is killed")], cache.clock())
    assert (entries_after(35), entries_after(HOUR)) == (1, 0)


def test_a_killed_commands_job_is_pruned_but_a_servers_is_never(cache):
    server, command = Line(cache), Line(cache, "a command", max_queued=None)
    accepted, abandoned = server.submit(task("a")), command.submit(task("b"))
    cache.clock.ahead += 1000 * HOUR
    assert gc(cache).jobs == 1
    assert (server.status(accepted).state, command.status(abandoned)) == ("queued", None)


def test_orphans_are_swept_after_the_grace_and_nobody_elses_files_are(cache):
    (source,) = cache.add_blobs([b"an entry's source"])
    publish(cache, source=source)
    cache.store.put({"blobs/ab/notes.txt": b"the user's"})
    kept = stored(cache)
    cache.add_blobs([b"sent and never used"])
    litter = [blob_name(digest_of(b"x")), entry_name("ab" * 32), "blobs/ab/.partial-1234"]
    cache.store.put(dict.fromkeys(litter, b"x"))
    assert (gc(cache).blobs, len(stored(cache) - kept)) == (0, 4)
    cache.clock.ahead += 2 * HOUR
    assert (gc(cache).blobs, stored(cache)) == (2, kept)


def test_a_sweep_with_a_new_index_deletes_nothing_but_indexes_it(cache, new_index, open_at):
    key, fresh = publish(cache), open_at(cache.store.url, new_index())
    fresh.clock.ahead += 2 * HOUR
    assert (gc(fresh).bytes, hits(fresh, key)) == (0, {key})


def test_a_result_whose_blob_is_evicted_as_it_is_written_is_not_indexed(cache):
    publish(cache)
    cache.clock.ahead += 2 * HOUR
    late = write(cache, b"shares the host code", packs=False)
    collect(cache, Policy(0, HOUR, HOUR), sweep=False)
    assert (cache.store.get(blob_name(digest_of(HOST))), index(cache, late)) == (None, set())
    assert hits(cache, publish(cache, b"shares the host code")) == {late.entry.key}


def test_reindexing_restores_whole_entries_and_only_those(cache, new_index, open_at):
    names = (b"whole", b"lacking", b"cut", b"garbled")
    whole, lacking, cut, garbled = keys = [publish(cache, name, packs=False) for name in names]
    cache.store.delete([blob_name(digest_of(b"lacking"))])
    cache.store.put({blob_name(digest_of(b"cut")): b"c", entry_name(garbled): b'{"format": 1, "key"'})
    fresh = open_at(cache.store.url, new_index())
    assert (reindex(fresh), hits(fresh, *keys)) == (Reindexed(added=1, unusable=3), {whole})
    assert fresh.entry(whole) == cache.entry(whole)
    assert (reindex(cache).dropped, hits(cache, lacking, cut, whole)) == (2, {whole})


def test_a_record_from_a_later_release_stops_a_sweep_before_it_deletes(cache):
    cache.store.put({entry_name("ab" * 32): b'{"format": 2}', blob_name(digest_of(IMAGE)): IMAGE})
    cache.clock.ahead += 2 * HOUR
    with pytest.raises(CacheError, match="later kernel-farm"):
        gc(cache)
    assert len(stored(cache)) == 2


def test_verifying_drops_damaged_blobs_and_mends_records(cache):
    damaged, unrecorded = publish(cache), publish(cache, b"another image")
    record = cache.store.get(entry_name(unrecorded))
    harm(cache, blob_name(digest_of(IMAGE)), IMAGE.upper())
    harm(cache, entry_name(unrecorded), record.upper())
    found = verify(cache)
    assert (found.blobs, found.bad_blobs, found.dropped_entries, found.bad_records) == (
        3,
        [digest_of(IMAGE)],
        1,
        [unrecorded],
    )
    assert (hits(cache, damaged, unrecorded), cache.store.get(entry_name(unrecorded))) == ({unrecorded}, record)
    assert not (again := verify(cache)).bad_blobs and not again.bad_records


def test_purging_by_key_worker_or_toolchain_is_for_good(cache):
    keys = a, b, c, d, e = [
        publish(cache, b"a", worker="good:1"),
        publish(cache, b"b", worker="bad_host:1"),
        publish(cache, b"c", worker="bad_host:22"),
        publish(cache, b"d", worker="bad-host:1", toolchain="abcdef12" + "0" * 56),
        publish(cache, b"e", worker="bad_hostess:1"),
    ]
    assert statistics(cache).workers["bad_host"] == 2
    assert (purge(cache, workers=["bad_host:2"]).entries, purge(cache, workers=["bad_host"]).entries) == (0, 2)
    assert hits(cache, a, b, c, d, e) == {a, d, e}
    assert purge(cache, keys=[a], toolchains=["abcdef12"]).blobs == 2
    assert (reindex(cache).added, hits(cache, *keys), len(stored(cache))) == (0, {e}, 3)


def test_what_a_large_lookup_found_is_spared_even_by_an_eviction_that_had_begun(cache, monkeypatch):
    found, _ = publish(cache, b"found"), publish(cache, b"forgotten")
    cache.clock.ahead += 1000
    removing = cache.removing

    def look_up_first(total):
        assert cache.find([found, *(f"{number:064}" for number in range(1000))]).keys() == {found}
        return removing(total)

    monkeypatch.setattr(cache, "removing", look_up_first)
    assert collect(cache, Policy(max_size=0, grace=100, keep_jobs=0), sweep=False).entries == 1
    assert hits(cache, found) == {found}


def test_large_lookups_leave_no_growing_pile_of_notes_where_nobody_collects(cache):
    key = publish(cache)
    for _ in range(3):
        cache.clock.ahead += 1000
        cache.find([key, *(f"{number:064}" for number in range(1000))])
    with cache.database.reading() as connection:
        assert connection.exec_driver_sql("SELECT count(*) FROM uses").scalar() == 1
        assert connection.exec_driver_sql("SELECT last_used_at FROM entries").scalar() > cache.clock() - 1100
