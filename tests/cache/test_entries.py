import json

import pytest

from cache.database import Database
from cache.directory_store import DirectoryStore
from cache.entries import Cache, Provenance
from cache.errors import CacheError, MissingBlob
from cache.keys import digest_of
from cache.store import blob_name, entry_name

IMAGE, HOST = b"an image", b"host code"


@pytest.fixture
def cache(tmp_path):
    return Cache(DirectoryStore(tmp_path), Database(tmp_path / "index"))


def publish(cache, target="sm_80", image=IMAGE):
    entry = cache.write({"target": target}, {"cubin": image, "host": HOST}, {"registers": 8})
    with cache.database.writing() as connection:
        cache.index(connection, [(entry, Provenance("source", "worker", {"parse": 0.1}, 1))])
    return entry.key


def hits(cache, *keys):
    with cache.database.writing() as connection:
        return cache.hits(connection, keys)


def test_an_entry_is_a_hit_only_once_it_is_indexed(cache):
    key = cache.write({"target": "sm_80"}, {"cubin": IMAGE}, {}).key
    assert hits(cache, key) == set()
    assert hits(cache, publish(cache), "0" * 64) == {key}


def test_the_store_alone_describes_an_entry_and_holds_nothing_of_the_run(cache):
    key = publish(cache)
    assert json.loads(cache.store.get(entry_name(key))) == {
        "format": 1,
        "key": key,
        "parts": {"target": "sm_80"},
        "artifacts": {"cubin": digest_of(IMAGE), "host": digest_of(HOST)},
        "sizes": {digest_of(IMAGE): len(IMAGE), digest_of(HOST): len(HOST)},
        "metadata": {"registers": 8},
    }


@pytest.mark.parametrize("harm", [lambda path: path.unlink(), lambda path: path.write_bytes(b"an")])
def test_an_entry_whose_blob_is_gone_or_cut_short_is_a_miss(cache, tmp_path, harm):
    harmed, spared = publish(cache), publish(cache, "sm_90", b"another image")
    harm(tmp_path / blob_name(digest_of(IMAGE)))
    assert hits(cache, harmed, spared) == {spared}


def test_a_damaged_blob_is_never_served_and_publishing_repairs_it(cache, tmp_path):
    keys = publish(cache), publish(cache, "sm_90", b"another image")
    (tmp_path / blob_name(digest_of(HOST))).write_bytes(HOST.upper())
    with pytest.raises(MissingBlob, match="damaged"):
        cache.read(digest_of(HOST))
    assert hits(cache, *keys) == set()
    assert hits(cache, publish(cache)) == {keys[0]}
    assert cache.read(digest_of(HOST)) == HOST


def test_a_store_that_cannot_be_written_is_named(cache, tmp_path):
    (tmp_path / "blobs").write_text("in the way")
    with pytest.raises(CacheError, match="cannot write to the store"):
        publish(cache)
