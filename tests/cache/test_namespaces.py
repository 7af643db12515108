import contextlib
import random

import pytest

from cache.errors import MissingBlob
from cache.keys import digest_of
from cache.maintenance.garbage_collection import Policy, collect
from cache.maintenance.purge import purge
from cache.maintenance.reindex import reindex
from cache.maintenance.statistics import statistics
from cache.namespaces import Blob, Body, Namespace
from cache.stores.store import blob_name
from cache.streams import Spool, verified_pieces
from tests.support.caches import hits, on_usual_pairs, publish

pytestmark = on_usual_pairs
LARGE = random.Random(0).randbytes(3 * 2**20)


def put(namespace, name, data):
    with contextlib.closing(Spool(namespace.cache.store)) as body:
        for start in range(0, len(data), 100_000):
            body.write(data[start : start + 100_000])
        namespace.put_many({name: Body(Blob(body.digest, body.size), body.contents())})
    return Blob(digest_of(data), len(data))


def test_a_large_blob_streams_in_and_out_and_outlives_the_index(cache, open_at, new_index):
    blob = put(Namespace(cache, "ccache"), "a/b", LARGE)
    reindex(anew := open_at(cache.store.url, new_index()))
    assert (Namespace(anew, "ccache").get("a/b"), Namespace(anew, "sccache").get("a/b")) == (blob, None)
    pieces = list(verified_pieces(anew, *blob))
    assert (b"".join(pieces), max(map(len, pieces))) == (LARGE, 256 * 2**10)


@pytest.mark.parametrize("damaged", [LARGE[:-1], LARGE[::-1], LARGE[::-1] + LARGE], ids=["short", "changed", "long"])
def test_no_reader_gets_as_many_bytes_as_a_damaged_blob_should_have(cache, damaged):
    blob = put(namespace := Namespace(cache, "bazel"), "name", LARGE)
    cache.store.put({blob_name(blob.digest): damaged})
    received = 0
    with pytest.raises(MissingBlob):
        for piece in verified_pieces(cache, *blob):
            received += len(piece)
    assert (received < blob.size, namespace.get("name")) == (True, None)


def test_all_namespaces_share_one_budget_and_one_order_of_eviction(cache):
    ccache, triton = Namespace(cache, "ccache"), Namespace(cache, "triton")
    put(ccache, "old", b"1" * 10_000)
    put(triton, "used again", b"2" * 10_000)
    cache.clock.ahead += 100
    key = publish(cache)
    cache.clock.ahead += 100
    assert triton.get("used again")
    assert collect(cache, Policy(max_size=15_000, grace=0, keep_jobs=0)).entries == 1
    assert (ccache.get("old"), hits(cache, key)) == (None, {key})
    assert statistics(cache).namespaces == {"farm": 1, "triton": 1}
    assert purge(cache, namespaces=["triton"]).entries == 1
    assert statistics(cache).namespaces == {"farm": 1}
