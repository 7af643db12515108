"""What packs add to a bucket's maintenance: dead members, moved members, and packs that nobody has indexed."""

import json

import pytest

import cache.maintenance.repack as repack_module
from cache.keys import digest_of
from cache.maintenance.garbage_collection import Policy, collect
from cache.maintenance.purge import purge
from cache.maintenance.reindex import Reindexed, reindex
from cache.maintenance.repack import repack
from cache.maintenance.verify import verify
from cache.stores.marker import MARKER
from cache.stores.packs import MAX_PACKED_BYTES, pack_name
from cache.stores.store import BLOBS, ENTRIES, PACKS, blob_name, entry_name
from cache.stores.unpacking import UnpackingStore
from cache.stores.urls import open_store
from tests.support.caches import HOST, IMAGE, add_together, hits, image, index, listed, publish, stored, write

pytestmark = pytest.mark.parametrize(("store_url", "new_index"), [("s3", "sqlite")], indirect=True)
HOUR = 3600


def requests_of(cache):
    sent = []
    open_store(cache.store.url)._client.meta.events.register(
        "before-send.s3", lambda request, **_: sent.append(request.method)
    )
    return sent


def test_small_objects_are_written_read_and_checked_with_one_request_each_time(cache):
    sent = requests_of(cache)
    keys = add_together(cache, 500)
    names = {blob_name(digest_of(image(number))): image(number) for number in range(500)}
    assert (cache.store.get_many(names), cache.drop_lost(keys), sent) == (names, set(), ["PUT", "GET", "GET"])


def test_blobs_of_any_size_are_read_back_and_outlive_the_index(cache, open_at, new_index):
    contents = [b"", b"x" * MAX_PACKED_BYTES, b"y" * (MAX_PACKED_BYTES + 1)]
    contents += [bytes([number]) * MAX_PACKED_BYTES for number in range(16)]
    # So many members make a table that is longer than the first read of it.
    keys = add_together(cache, 500)
    cache.add_blobs(contents)
    assert (len(listed(cache, BLOBS, ENTRIES)), len(listed(cache, PACKS))) == (1, 3)
    assert reindex(fresh := open_at(cache.store.url, new_index())) == Reindexed(added=500)
    assert ([fresh.read(digest_of(each)) for each in contents], hits(fresh, *keys)) == (contents, set(keys))


def test_a_bucket_from_before_packs_opens_whole_and_then_shuts_earlier_releases_out(store_url, open_at, new_index):
    old = publish(cache := open_at(store_url, place := new_index()), packs=False)
    marker = json.loads(cache.store.get(MARKER))
    cache.store.put({MARKER: json.dumps(marker | {"format": 1}).encode()})
    new = publish(cache := open_at(store_url, place), b"shares the host code")
    assert json.loads(cache.store.get(MARKER)) == {"format": 2, "id": marker["id"]}
    reindex(fresh := open_at(store_url, new_index()))
    for each in (cache, fresh):
        assert (hits(each, old, new), each.drop_lost([old, new])) == ({old, new}, set())
        assert (each.read(digest_of(IMAGE)), each.read(digest_of(HOST))) == (IMAGE, HOST)
        assert not (found := verify(each)).bad_blobs and not found.bad_records
    cache.clock.ahead += 2 * HOUR
    assert (collect(cache, Policy(0, HOUR, HOUR)).size, stored(cache)) == (0, set())


def test_a_bucket_that_is_copied_to_a_folder_opens_there(cache, open_at, tmp_path):
    keys, copy = add_together(cache, 3), open_store(str(tmp_path / "copy"))
    copy.put(cache.store.get_many([MARKER, *(each.name for each in listed(cache, PACKS))]))
    reindex(opened := open_at(copy.url, tmp_path / "its index"))
    assert (hits(opened, *keys), opened.read(digest_of(image(1))), listed(opened, PACKS)) == (set(keys), image(1), [])


def test_an_evicted_member_stays_dead_and_its_room_is_freed_when_that_is_worth_it(cache):
    evicted, *others = add_together(cache, 40)
    cache.clock.ahead += 2 * HOUR
    hits(cache, *others)
    budget = collect(cache, Policy(10**9, HOUR, HOUR)).size - 1
    assert collect(cache, Policy(budget, HOUR, HOUR), sweep=False).entries == 1
    assert (reindex(cache).added, hits(cache, evicted), entry_name(evicted) in stored(cache)) == (0, set(), True)
    collect(cache, Policy(budget, HOUR, HOUR))
    assert (hits(cache, evicted, *others), len(stored(cache))) == (set(others), 2 * 39)
    assert not (found := verify(cache)).bad_blobs and not found.bad_records


def test_a_purge_leaves_no_copy_for_a_rebuilt_index_to_find(cache, open_at, new_index):
    add_together(cache, 10)
    purged, *others = add_together(cache, 10)
    purge(cache, keys=[purged])
    reindex(fresh := open_at(cache.store.url, new_index()))
    assert (hits(fresh, purged, *others), len(stored(cache))) == (set(others), 2 * 9)


def test_a_pack_that_was_never_reported_is_indexed_without_what_has_been_purged_since(cache):
    purged, kept = write(cache).entry.key, write(cache, b"kept", b"its own host code").entry.key
    purge(cache, keys=[publish(cache)])
    cache.clock.ahead += 1000 * HOUR
    collect(cache, Policy(10**9, 2000 * HOUR, 0))
    assert (hits(cache, purged, kept), entry_name(purged) in stored(cache)) == ({kept}, False)


def test_a_result_whose_pack_is_swept_away_before_it_is_reported_is_not_indexed(cache):
    key, late = publish(cache), write(cache)
    collect(cache, Policy(10**9, HOUR, HOUR))
    assert (len(listed(cache, PACKS)), index(cache, late)) == (1, set())
    assert (hits(cache, key), cache.read(digest_of(IMAGE))) == ({key}, IMAGE)


@pytest.mark.parametrize("read", ["get", "get_many", "find_missing"])
def test_a_reader_follows_a_member_that_moves_just_after_it_was_located(cache, read):
    to_purge, name = add_together(cache, 2)[1:], blob_name(digest_of(image(0)))

    def locate_and_then_repack(names):
        places = cache.locate(names)
        if to_purge:
            purge(cache, keys=[to_purge.pop()])
        return places

    store = UnpackingStore(open_store(cache.store.url), locate_and_then_repack)
    argument, expected = {
        "get": (name, image(0)),
        "get_many": ([name], {name: image(0)}),
        "find_missing": ({name: len(image(0))}, set()),
    }[read]
    assert getattr(store, read)(argument) == expected


def test_a_member_that_is_purged_while_its_pack_is_being_copied_is_not_in_the_copy(cache, monkeypatch):
    first, second, kept = add_together(cache, 3)
    write_pack, to_purge = repack_module.write_pack, [second]

    def purge_meanwhile(store, members, copy_of):
        if to_purge:
            purge(cache, keys=[to_purge.pop()])
        return write_pack(store, members, copy_of)

    monkeypatch.setattr(repack_module, "write_pack", purge_meanwhile)
    purge(cache, keys=[first])
    assert (stored(cache), hits(cache, kept)) == ({entry_name(kept), blob_name(digest_of(image(2)))}, {kept})


def test_a_pack_with_a_damaged_table_is_litter_unless_the_index_knows_its_members(cache):
    key = publish(cache)
    (known,) = listed(cache, PACKS)
    cache.store.put({known.name: b"\0" * 12 + cache.store.get(known.name)[12:], pack_name("ab" * 16): b"KFPACK1\n"})
    cache.store.put({"packs/ab/notes.txt": b"the user's"})
    cache.clock.ahead += 2 * HOUR
    collect(cache, Policy(10**9, HOUR, HOUR))
    repack(cache, tolerated_bytes=0)
    assert {each.name for each in listed(cache, PACKS)} == {known.name, "packs/ab/notes.txt"}
    assert (hits(cache, key), cache.read(digest_of(IMAGE))) == ({key}, IMAGE)
