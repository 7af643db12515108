"""What both stores promise."""

import io
import os
import re

import pytest

import cache.stores.s3
from cache.errors import CacheError, Outage
from cache.stores.store import BLOBS, PIECE_BYTES
from cache.stores.urls import open_store


@pytest.fixture
def store(store_url):
    return open_store(store_url)


def test_an_object_is_read_back_replaced_and_deleted(store):
    assert store.get("blobs/ab/one") is None
    store.put({"blobs/ab/one": b"first", "blobs/ab/empty": b""})
    store.put({"blobs/ab/one": b"other"})
    store.flush(["blobs/ab/one"])
    assert (store.get("blobs/ab/one"), store.get("blobs/ab/empty")) == (b"other", b"")
    store.delete(["blobs/ab/one", "blobs/ab/never"])
    assert store.get("blobs/ab/one") is None


def test_a_large_object_goes_in_as_a_file_and_comes_out_in_pieces(store):
    data = bytes(range(256)) * (3 * PIECE_BYTES // 256) + b"tail"
    store.put({"blobs/ab/large": io.BytesIO(data)})
    with store.open("blobs/ab/large") as pieces, store.open("blobs/ab/never") as nothing:
        read = list(pieces)
    assert (b"".join(read), max(map(len, read)) <= PIECE_BYTES, nothing) == (data, True, None)


def test_listing_and_deleting_go_past_a_thousand(store):
    names = {f"blobs/a{number % 16:x}/{number}" for number in range(1010)}
    store.put(dict.fromkeys([*names, "blobs/b0/other", "entries/a0/other"], b"abc"))
    store.flush(names)
    assert {(each.name, each.size) for each in store.list(BLOBS, "a")} == {(name, 3) for name in names}
    store.delete(names)
    assert (list(store.list(BLOBS, "a")), store.get("blobs/b0/other")) == ([], b"abc")


def test_a_prefix_is_a_store_of_its_own(minio):
    url = minio.new_store()
    open_store(url).put({"blobs/ab/one": b"ours"})
    assert (open_store(f"{url}es").get("blobs/ab/one"), list(open_store(url.rpartition("/")[0]).list(BLOBS, "a"))) == (
        None,
        [],
    )


def test_a_missing_bucket_is_no_miss(minio):
    with pytest.raises(CacheError, match=r"s3://no-such-bucket: .*NoSuchBucket") as raised:
        open_store("s3://no-such-bucket").get("blobs/ab/one")
    assert not isinstance(raised.value, Outage)


def test_a_store_that_is_down_is_an_outage_that_passes(minio):
    store = open_store(minio.new_store())
    store.put({"blobs/ab/one": b"kept"})
    with minio.stopped(), pytest.raises(Outage, match="Could not connect"):
        store.get("blobs/ab/one")
    assert store.get("blobs/ab/one") == b"kept"


@pytest.mark.parametrize("damaged", [b"", b"who", b"whale", b"whole and more"])
def test_a_folder_replaces_a_damaged_file_and_leaves_a_sound_one_alone(tmp_path, damaged):
    store, path = open_store(str(tmp_path)), tmp_path / "blobs/ab/one"
    store.put({"blobs/ab/one": damaged})
    store.put({"blobs/ab/one": b"whole"})
    repaired = path.stat().st_ino
    store.put({"blobs/ab/one": b"whole"})
    assert (path.read_bytes(), path.stat().st_ino, list(path.parent.iterdir())) == (b"whole", repaired, [path])


def test_a_folder_names_its_own_file_without_copying_it_and_can_store_it_again(tmp_path):
    store = open_store(str(tmp_path))
    store.put({"blobs/ab/other": b""})
    with store.new_file() as file:
        file.write(b"staged")
        for is_first in (True, False):
            file.seek(0)
            store.put({"blobs/ab/one": file})
            assert (store.get("blobs/ab/one"), os.fstat(file.fileno()).st_nlink) == (b"staged", is_first)
            store.delete(["blobs/ab/one"])


def test_a_folder_that_cannot_be_written_is_named(tmp_path):
    (tmp_path / "blobs").write_text("in the way")
    with pytest.raises(CacheError, match=f"cannot write to the store {tmp_path}"):
        open_store(str(tmp_path)).put({"blobs/ab/one": b""})


def test_requests_carry_the_one_checksum_that_every_s3_store_knows(minio):
    store, sent = open_store(minio.new_store()), []
    store._client.meta.events.register("before-send.s3", lambda request, **_: sent.append(request.headers))
    store.put({"blobs/ab/bytes": b"one", "blobs/ab/file": io.BytesIO(b"two")})
    store.delete(["blobs/ab/bytes"])
    checksums = [[name.lower() for name in each if re.search("(?i)md5|checksum|trailer", name)] for each in sent]
    assert checksums == [["content-md5"]] * 3
    assert (store.get("blobs/ab/bytes"), store.get("blobs/ab/file")) == (None, b"two")


def test_a_very_large_object_goes_up_in_parts_that_each_carry_that_checksum(minio, monkeypatch):
    monkeypatch.setattr(cache.stores.s3, "_MULTIPART_BYTES", 2**20)
    store, sent, data = open_store(minio.new_store()), [], bytes(range(251)) * 40_000
    store._client.meta.events.register("before-send.s3", lambda request, **_: sent.append(request.headers))
    store.put({"blobs/ab/file": (file := io.BytesIO(data))})
    checksums = [[name.lower() for name in each if re.search("(?i)md5|checksum|trailer", name)] for each in sent]
    assert checksums == [[], ["content-md5"], ["content-md5"], []]
    # A cache writes the file again if an eviction gets in between.
    assert (store.get("blobs/ab/file"), file.closed) == (data, False)
