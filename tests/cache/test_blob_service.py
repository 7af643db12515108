"""The blob service by itself. The tests of REST, the tools' protocols and gRPC reach it through a server."""

import asyncio
import contextlib
import os
import random
from pathlib import Path

import pytest
from sqlalchemy import insert, select

from cache.blob_service import downloads
from cache.blob_service.service import BlobService
from cache.blob_service.threads import Batcher
from cache.blob_service.uploads import Mismatch
from cache.errors import CacheError, MissingBlob, Outage
from cache.index.schema import entries, removals
from cache.keys import digest_of
from cache.namespaces import Blob
from cache.stores.store import READ_BYTES, blob_name
from tests.support.caches import on_usual_pairs, rot, stored

on_a_folder = pytest.mark.parametrize(("store_url", "new_index"), [("folder", "sqlite")], indirect=True)
LARGE = random.Random(0).randbytes(5 * 2**20 + 7)


@pytest.fixture
def run():
    with asyncio.Runner() as runner:
        yield runner.run


@pytest.fixture
def service(cache):
    return BlobService(cache)


async def upload(service, data, namespace="ccache", name="name", **announced):
    with service.upload(**announced) as incoming:
        for start in range(0, len(data), 100_000):
            await incoming.write(data[start : start + 100_000])
        return await incoming.commit(namespace, name)


async def download(service, blob, *range_, into=None):
    pieces = [] if into is None else into
    async with contextlib.aclosing(service.stream(blob, *range_)) as stream:
        async for piece in stream:
            assert 0 < len(piece) <= READ_BYTES
            pieces.append(piece)
    return b"".join(pieces)


async def together(calls):
    return await asyncio.gather(*calls, return_exceptions=True)


def count_transactions(cache, monkeypatch):
    writing, begun = cache.database.writing, []
    monkeypatch.setattr(cache.database, "writing", lambda: begun.append(1) or writing())
    return begun


@on_usual_pairs
@pytest.mark.parametrize("size", [0, 5000, READ_BYTES + 1, len(LARGE)])
def test_any_range_of_an_upload_comes_back(service, run, size):
    blob = run(upload(service, data := LARGE[:size], digest=digest_of(LARGE[:size]), size=size))
    assert run(service.fetch("ccache", "name")) == (blob, data if size <= READ_BYTES else None)
    assert run(service.find(None, [blob.digest, "0" * 64])) == {blob.digest: Blob(digest_of(data), size)}
    for offset, length in [(0, None), (size, None), (size // 2, None), (1, 10), (size // 3, READ_BYTES), (0, 0)]:
        assert run(download(service, blob, offset, length)) == data[offset:][:length]


@on_a_folder
@pytest.mark.parametrize("size", [5000, len(LARGE)])
def test_an_upload_that_is_not_what_was_announced_stores_nothing(cache, service, run, size):
    for announced in ({"digest": "0" * 64}, {"size": size - 1}, {"size": size + 1}):
        with pytest.raises(Mismatch):
            run(upload(service, LARGE[:size], **announced))
    assert (stored(cache), run(service.find("ccache", ["name"]))) == (set(), {})


@on_a_folder
def test_an_upload_goes_on_after_its_writer_is_cancelled(service, run):
    async def resume():
        with service.upload(digest_of(data := LARGE * 3)) as incoming:
            while incoming.received < len(data):
                writing = asyncio.ensure_future(incoming.write(data[incoming.received :][: 2**20]))
                await asyncio.sleep(0)
                writing.cancel()
            return await download(service, await incoming.commit()) == data

    assert run(resume())


@on_usual_pairs
def test_uploads_share_a_transaction_and_repeating_them_takes_none(cache, service, run, monkeypatch):
    contents, begun = {f"name {number}": b"%d" % number for number in range(50)}, count_transactions(cache, monkeypatch)
    for _ in range(2):
        run(together(upload(service, data, name=name) for name, data in contents.items()))
        assert len(begun) == 1
    fetched = run(together(service.fetch("ccache", name) for name in [*contents, "absent"]))
    assert [each and each.data for each in fetched] == [*contents.values(), None]
    assert run(service.fetch("triton", "name 0")) is None


@on_a_folder
@pytest.mark.parametrize("namespace", ["ccache", None])
@pytest.mark.parametrize("obstacle", ["folder", "tombstone"])
def test_an_upload_that_cannot_be_stored_fails_alone(cache, service, run, monkeypatch, namespace, obstacle):
    monkeypatch.setattr("cache.entries._WRITE_ATTEMPTS", 1)
    if obstacle == "folder":
        Path(cache.store.url, blob_name(digest_of(b"bad"))).mkdir(parents=True)
    else:
        # A process that is killed while it evicts a blob leaves this for some minutes.
        with cache.database.writing() as connection:
            connection.execute(insert(removals).values(name=blob_name(digest_of(b"bad")), until=cache.clock() + 300))
    contents = [b"before", b"bad", b"after"]
    before, bad, after = run(together(upload(service, data, namespace, digest_of(data)) for data in contents))
    assert isinstance(bad, CacheError)
    assert run(service.find(namespace, list(map(digest_of, contents)))) == {
        digest_of(b"before"): before,
        digest_of(b"after"): after,
    }


@on_a_folder
def test_a_repeated_upload_repairs_a_blob_that_nobody_has_found_damaged(cache, service, run):
    blob = run(upload(service, b"whole"))
    rot(Path(cache.store.url, blob_name(blob.digest)))
    run(upload(service, b"whole"))
    assert run(service.read([blob])) == {blob.digest: b"whole"}


@on_a_folder
def test_a_damaged_blob_does_not_spoil_the_others_in_its_batch(cache, service, run):
    blobs = [run(upload(service, name.encode(), name=name)) for name in ("sound", "rotten", "long", "lost")]
    _, rotten, long, lost = (Path(cache.store.url, blob_name(blob.digest)) for blob in blobs)
    rot(rotten)
    long.write_bytes(b"longer")
    lost.unlink()
    fetched = run(together(service.fetch("ccache", name) for name in ("sound", "rotten", "long", "lost")))
    assert fetched == [(blobs[0], b"sound"), None, None, None]
    assert run(service.find("ccache", ["sound", "rotten", "long", "lost"])) == {"sound": blobs[0]}


@on_usual_pairs
def test_finding_marks_an_entry_as_used_at_once_and_fetching_does_so_soon(cache, service, run):
    def marked():
        with cache.database.reading() as connection:
            return sum(at > cache.clock() - 60 for at in connection.scalars(select(entries.c.last_used_at)))

    run(service.put("ccache", {"found": b"1", "fetched": b"2", "unused": b"3"}))
    cache.clock.ahead += 100
    assert (len(run(service.find("ccache", ["found"]))), marked()) == (1, 1)
    assert run(service.fetch("ccache", "fetched"))
    run(asyncio.wait_for(together(asyncio.all_tasks(run.__self__.get_loop())), 60))
    assert marked() == 2


@on_a_folder
@pytest.mark.parametrize("is_huge", [False, True])
@pytest.mark.parametrize("damage", ["written", "truncated", "longer", "rotten", "lost"])
def test_a_damaged_file_is_found_before_its_first_piece_unless_a_huge_one_rots(
    cache, service, run, monkeypatch, damage, is_huge
):
    monkeypatch.setattr(downloads, "_ALWAYS_CHECKED_FIRST_BYTES", 0 if is_huge else len(LARGE))
    blob, pieces = run(upload(service, LARGE)), []
    path = Path(cache.store.url, blob_name(blob.digest))
    {
        "written": lambda: (rot(path), os.utime(path, (1, 1))),
        "truncated": lambda: os.truncate(path, READ_BYTES),
        "longer": lambda: os.truncate(path, blob.size + 1),
        "rotten": lambda: rot(path),
        "lost": path.unlink,
    }[damage]()
    with pytest.raises(MissingBlob):
        run(download(service, blob, into=pieces))
    assert sum(map(len, pieces)) < (blob.size if is_huge and damage == "rotten" else 1)
    assert run(service.find("ccache", ["name"])) == {}


@on_usual_pairs
def test_no_range_of_a_huge_blob_that_was_replaced_is_sent_whole(cache, service, run, monkeypatch):
    monkeypatch.setattr(downloads, "_ALWAYS_CHECKED_FIRST_BYTES", 0)
    blob, pieces = run(upload(service, LARGE)), []
    cache.store.put({blob_name(blob.digest): LARGE[:-1] + b"?"})
    with pytest.raises(MissingBlob):
        run(download(service, blob, 0, 10, into=pieces))
    assert (pieces, run(service.find("ccache", ["name"]))) == ([], {})


@on_a_folder
def test_a_sound_file_is_served_without_a_seal_and_outlives_a_wrong_one(cache, service, run, monkeypatch):
    monkeypatch.setattr(downloads, "_ALWAYS_CHECKED_FIRST_BYTES", 0)
    (digest,) = cache.add_blobs([LARGE])
    blob, path = Blob(digest, len(LARGE)), Path(cache.store.url, blob_name(digest))
    assert run(download(service, blob)) == LARGE
    if not (attributes := [name for name in os.listxattr(path) if "seal" in name]):
        pytest.skip("this file system has no extended attributes")
    os.setxattr(path, attributes[0], os.getxattr(path, attributes[0]) + b"0")
    with pytest.raises(MissingBlob):
        run(download(service, blob))
    assert run(download(service, blob)) == LARGE


def test_a_batch_that_fails_or_loses_a_waiter_leaves_the_next_unharmed(run):
    def work(items):
        if "fault" in items:
            raise Outage("down")
        return [item.upper() for item in items]

    async def submit(*items):
        futures = [batcher.submit(item) for item in items]
        futures[0].cancel()
        return await together(futures[1:])

    batcher = Batcher(work, 1, linger_seconds=0.001)
    assert [type(each) for each in run(submit("left", "fault", "beside it"))] == [Outage, Outage]
    assert run(submit("left", *["item"] * 300)) == ["ITEM"] * 300
