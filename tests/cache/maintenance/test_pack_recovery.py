"""Packs when something else has gone wrong: an old or a lost index, a bucket that refuses, or a pack that is cut."""

import contextlib
import dataclasses

import pytest

import cache.maintenance.verify as verify_module
from cache.errors import DiskFull, Outage
from cache.index.sqlite import SqliteReader
from cache.keys import digest_of
from cache.maintenance.garbage_collection import Policy, collect
from cache.maintenance.purge import purge
from cache.maintenance.reindex import Reindexed, reindex
from cache.maintenance.repack import repack_all_dead
from cache.maintenance.verify import verify
from cache.namespaces import Blob, Body, Namespace
from cache.records import Entry
from cache.removal import Removed
from cache.stores.marker import MARKER
from cache.stores.store import PACKS, blob_name, entry_name
from cache.stores.urls import open_store
from tests.support.caches import add_together, harm, hits, image, index, listed, publish, stored, write

pytestmark = pytest.mark.parametrize(("store_url", "new_index"), [("s3", "sqlite")], indirect=True)
HOUR = 3600
ROOMY = Policy(10**9, HOUR, HOUR)


@pytest.fixture
def rebuilt(cache, open_at, new_index):
    """Opens the store with a new index, and reindexes it."""

    def rebuild():
        reindex(fresh := open_at(cache.store.url, new_index()))
        return fresh

    return rebuild


@pytest.fixture
def back_up(cache, open_at, new_index):
    """Opens the store with a copy of its index as that is now."""

    def copy():
        SqliteReader(cache.database._path).copy_to(place := new_index())
        return open_at(cache.store.url, place)

    return copy


@contextlib.contextmanager
def refusing(cache, method, error):
    """Have the bucket refuse to put or to delete packs."""
    real = getattr(bucket := open_store(cache.store.url), method)

    def refuse(names):
        if any(name.startswith(PACKS) for name in names):
            raise error("the bucket refuses")
        real(names)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(bucket, method, refuse)
        yield


def put(cache, **values):
    """Store ccache entries in one pack."""
    Namespace(cache, "ccache").put_many(
        {name: Body(Blob(digest_of(data), len(data)), data) for name, data in values.items()}
    )


def get(cache, *names):
    return {name: cache.read(blob.digest) for name, blob in Namespace(cache, "ccache").find(names).items()}


@pytest.mark.parametrize(
    "first",
    [
        reindex,
        verify,
        lambda old: old.read(digest_of(image(1))),
        lambda old: old.drop_lost([Entry.of({"ir": digest_of(image(1))}, {}, {}).key]),
        repack_all_dead,
    ],
    ids=["reindex", "verify", "read", "build", "repack"],
)
def test_an_index_from_before_a_repack_loses_nothing_whatever_is_done_with_it_first(cache, back_up, first):
    purged, *kept = add_together(cache, 4)
    cache.add_blobs([b"a weight", b"an unused source"])
    with cache.removing(Removed()) as removal:
        removal.blobs_and_their_entries([digest_of(b"an unused source")])
    old = back_up()
    purge(cache, keys=[purged])
    later = add_together(cache, 2, first=4)
    first(old)
    collect(old, ROOMY)
    assert hits(old, purged, *kept, *later) == {*kept, *later}
    assert [old.read(digest_of(each)) for each in (image(1), b"a weight")] == [image(1), b"a weight"]
    assert not (found := verify(old)).bad_blobs and not found.bad_records


@pytest.mark.parametrize("is_repacked", [False, True])
def test_an_old_index_takes_the_values_that_names_have_been_given_since(cache, back_up, is_repacked):
    put(cache, name=b"old", other=b"kept")
    old = back_up()
    put(cache, name=b"new")
    if is_repacked:
        collect(cache, ROOMY, sweep=False)
    assert reindex(old) == Reindexed(added=1)
    assert get(old, "name", "other") == {"name": b"new", "other": b"kept"}


def test_a_rebuilt_index_brings_back_no_value_that_was_replaced_or_deleted(cache, rebuilt):
    put(cache, replaced=b"old", deleted=b"old too", kept=b"k" * 9000)
    put(cache, replaced=b"new", deleted=b"new too")
    assert get(rebuilt(), "replaced", "deleted") == {"replaced": b"new", "deleted": b"new too"}
    assert Namespace(cache, "ccache").delete("deleted")
    assert get(rebuilt(), "replaced", "deleted") == {"replaced": b"new"}


@pytest.mark.parametrize("is_rebuilt_first", [False, True])
def test_a_replaced_value_does_not_outlast_the_one_that_replaced_it(cache, rebuilt, is_rebuilt_first):
    put(cache, name=b"old", kept=b"k" * 9000)
    put(cache, name=b"n" * 9000)
    cache = rebuilt() if is_rebuilt_first else cache
    cache.clock.ahead += 2 * HOUR
    get(cache, "kept")
    assert collect(cache, Policy(12_000, HOUR, HOUR), sweep=False).entries == 1
    assert get(rebuilt(), "name", "kept").keys() == {"kept"}


def test_verifying_writes_back_no_record_that_has_been_replaced_meanwhile(cache, rebuilt, monkeypatch):
    put(cache, name=b"old")
    (record,) = (name for name in stored(cache) if name.endswith(".json"))
    harm(cache, record, cache.store.get(record).upper())
    write_objects = verify_module.write_objects

    def replace_meanwhile(store, blobs, records):
        if records:
            put(cache, name=b"new")
        return write_objects(store, blobs, records)

    monkeypatch.setattr(verify_module, "write_objects", replace_meanwhile)
    verify(cache)
    monkeypatch.undo()
    assert (verify(cache).bad_records, get(rebuilt(), "name")) == ([], {"name": b"new"})


def test_a_value_that_is_replaced_while_it_is_being_verified_is_no_damage(cache, monkeypatch):
    put(cache, name=b"old")
    get_many, values = cache.store.get_many, [b"new"]

    def replace_after(names):
        found = get_many(names)
        if values and any(name.endswith(".json") for name in names):
            put(cache, name=values.pop())
        return found

    monkeypatch.setattr(cache.store, "get_many", replace_after)
    assert (verify(cache).bad_records, get(cache, "name")) == ([], {"name": b"new"})


@pytest.mark.parametrize(("method", "error"), [("delete", Outage), ("put", Outage), ("put", DiskFull)])
def test_the_next_collection_finishes_a_purge_that_the_bucket_refused(cache, rebuilt, method, error):
    purged, *kept = add_together(cache, 9)
    with refusing(cache, method, error), pytest.raises(error):
        purge(cache, keys=[purged])
    assert hits(cache, purged, *kept) == set(kept)
    collect(cache, ROOMY, sweep=False)
    assert (hits(rebuilt(), purged, *kept), len(listed(cache, PACKS))) == (set(kept), 1)


def test_a_purge_reaches_the_copy_of_a_worker_that_never_reported(cache, rebuilt):
    write(cache)
    purge(cache, keys=[key := publish(cache)])
    assert (hits(rebuilt(), key), stored(cache)) == (set(), set())


def test_a_result_that_is_purged_while_it_is_on_its_way_does_not_stay_in_its_pack(cache, rebuilt):
    key, claimed_at = publish(cache), cache.clock()
    purge(cache, keys=[key])
    late = write(cache)
    assert index(cache, late._replace(written=dataclasses.replace(late.written, since=claimed_at))) == set()
    collect(cache, ROOMY, sweep=False)
    assert hits(rebuilt(), key) == set()


def test_a_collection_makes_room_in_a_bucket_that_has_none_for_a_copy(cache):
    evicted, (*half_evicted, used) = add_together(cache, 3), add_together(cache, 3, first=3)
    cache.clock.ahead += 2 * HOUR
    hits(cache, used)
    with refusing(cache, "put", DiskFull), pytest.raises(DiskFull):
        collect(cache, Policy(0, HOUR, HOUR))
    assert stored(cache).isdisjoint(map(entry_name, evicted))
    assert (hits(cache, *half_evicted, used), cache.read(digest_of(image(5)))) == ({used}, image(5))
    collect(cache, Policy(0, HOUR, HOUR), sweep=False)
    assert stored(cache) == {entry_name(used), blob_name(digest_of(image(5)))}


def test_reindexing_notices_a_pack_that_has_been_cut_short(cache):
    keys = add_together(cache, 3)
    harm(cache, entry_name(keys[1]), b"{")
    assert (reindex(cache).dropped, hits(cache, *keys)) == (2, {keys[0]})
    assert not (found := verify(cache)).bad_blobs and not found.bad_records


def test_a_bucket_and_its_index_may_move_to_a_folder_and_back(cache, open_at, minio, tmp_path):
    keys, folder, index_file = add_together(cache, 3), open_store(str(tmp_path / "copy")), cache.database._path
    folder.put(cache.store.get_many([MARKER, *(each.name for each in listed(cache, PACKS))]))
    reindex(moved := open_at(folder.url, index_file))
    (bucket := open_store(minio.new_store())).put(folder.get_many([MARKER, *stored(moved)]))
    back = open_at(bucket.url, index_file)
    assert (reindex(back), hits(back, *keys), back.read(digest_of(image(1)))) == (Reindexed(), set(keys), image(1))
