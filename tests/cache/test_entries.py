"""What a cache promises, over each store and each database."""

import json

import pytest

from cache.errors import MissingBlob
from cache.keys import digest_of
from cache.stores.marker import MARKER
from cache.stores.store import blob_name, entry_name
from cache.streams import open_verified
from farm.errors import FarmUnavailable
from tests.support.caches import HOST, IMAGE, harm, hits, index, on_usual_pairs, publish, write


def test_an_entry_is_a_hit_only_once_it_is_indexed(cache):
    written = write(cache)
    key = written.entry.key
    assert (hits(cache, key), cache.entry(key)) == (set(), None)
    index(cache, written)
    assert (hits(cache, key, "0" * 64), cache.entry(key)) == ({key}, written.entry)


def test_the_store_alone_describes_an_entry_and_holds_nothing_of_the_run(cache):
    key = publish(cache, worker="somewhere:1")
    assert json.loads(cache.store.get(entry_name(key))) == {
        "format": 1,
        "key": key,
        "parts": {"ir": "an image", "toolchain": "0" * 64},
        "artifacts": {"cubin": digest_of(IMAGE), "host": digest_of(HOST)},
        "sizes": {digest_of(IMAGE): len(IMAGE), digest_of(HOST): len(HOST)},
        "metadata": {"registers": 8},
    }


@pytest.mark.parametrize("left", [None, b"an"])
def test_a_folder_shows_without_a_read_that_a_blob_is_gone_or_cut_short(open_at, tmp_path, left):
    cache = open_at(tmp_path, tmp_path / "index")
    harmed, spared = publish(cache), publish(cache, b"another image")
    path = tmp_path / blob_name(digest_of(IMAGE))
    path.write_bytes(left) if left else path.unlink()
    assert hits(cache, harmed, spared) == {spared}
    assert hits(cache, publish(cache), spared) == {harmed, spared}


@pytest.mark.parametrize("left", [None, HOST[:4], HOST.upper()])
def test_a_lost_truncated_or_altered_blob_is_never_served_and_publishing_repairs_it(cache, left):
    keys, name = (publish(cache), publish(cache, b"another image")), blob_name(digest_of(HOST))
    harm(cache, name, left)
    with pytest.raises(MissingBlob, match="damaged" if left else "not in the store"):
        cache.read(digest_of(HOST))
    assert hits(cache, *keys) == set()
    assert hits(cache, publish(cache), *keys) == {keys[0]}
    assert cache.read(digest_of(HOST)) == HOST


def test_a_blob_that_the_index_has_is_not_written_again(cache):
    assert cache.add_blobs([b"one"]) == [digest_of(b"one")]
    assert cache.add_blobs([b"one", b"two", b"two"]) == [digest_of(b"two")]
    assert cache.blob_sizes([digest_of(b"two"), "0" * 64]) == {digest_of(b"two"): 3}


def test_an_index_is_refused_with_another_store_than_its_own(store_url, new_index, open_at, tmp_path):
    publish(open_at(store_url, place := new_index()))
    with pytest.raises(FarmUnavailable, match="describes another store"):
        open_at(tmp_path / "mistyped", place)


def test_a_store_from_a_later_release_is_refused(open_at, tmp_path):
    (tmp_path / MARKER).write_text('{"format": 3}')
    with pytest.raises(FarmUnavailable, match="later kernel-farm"):
        open_at(tmp_path, tmp_path / "index")


@on_usual_pairs
def test_an_opened_blob_is_verified_and_outlives_its_deletion(cache):
    key, _ = publish(cache), publish(cache, b"another image")
    with open_verified(cache, digest_of(IMAGE)) as file:
        harm(cache, blob_name(digest_of(IMAGE)), None)
        assert file.read() == IMAGE
    harm(cache, blob_name(digest_of(HOST)), HOST[::-1])
    for blob, problem in ((HOST, "damaged"), (IMAGE, "not in the store")):
        with pytest.raises(MissingBlob, match=problem):
            open_verified(cache, digest_of(blob))
    assert hits(cache, key) == set()
