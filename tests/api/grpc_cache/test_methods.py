"""The gRPC cache, call by call. test_bazel.py has Bazel itself, and test_limits.py has crowds."""

import contextlib
import random
import socket
import threading
import time

import grpc
import pytest

from api.grpc_cache.compression import zstd
from api.protocols import reapi
from tests.support import blob_path, files_under, rows, sha256, wait_until
from tests.support.grpc_client import GrpcClient, digest, pieces, resource, status_of
from tests.support.server import Server

MIB = 2**20
INVALID, NOT_FOUND = 3, 5


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    # A sweep would change the store under a test that compares it.
    folder = tmp_path_factory.mktemp("grpc")
    with contextlib.closing(
        Server(folder, "--max-blob-size", "20MiB", FARM_GC_INTERVAL="1d", FARM_GRACE="1s")
    ) as running:
        yield running


@pytest.fixture(scope="module")
def client(server):
    with contextlib.closing(GrpcClient(server.url)) as connected:
        yield connected


@pytest.fixture
def noise(request):
    return random.Random(request.node.name).randbytes


def upload_name(data, **options):
    return f"uploads/an-id/{resource(data, **options)}"


def progress(client, name):
    status = client.ask("QueryWriteStatus", resource_name=name)
    return status.committed_size, status.complete


def stored(server):
    return {name for name in files_under(server.home) if not name.startswith("index.sqlite")} - {"health-probe"}


def directory(files=(), directories=()):
    nodes = [[{"digest": digest(each)} for each in blobs] for blobs in (files, directories)]
    return reapi.Directory(files=nodes[0], directories=nodes[1]).SerializeToString()


# This comes first, since any download starts a burst.
def test_a_hit_or_a_download_lengthens_the_grace_period_of_eviction(server, client, noise):
    def burst():
        return rows(server.home, "SELECT value FROM facts WHERE name = 'deliveries'")

    client.put(data := noise(50))
    client.put_result(data, reapi.ActionResult(stdout_digest=digest(data)))
    assert burst() == []
    client.get_result(data)
    after_hit = wait_until(burst)
    client.read(resource(data))
    wait_until(lambda: burst() != after_hit)


def test_capabilities_are_those_of_a_cache_and_not_of_an_executor(client):
    cache = client.ask("GetCapabilities").cache_capabilities
    assert (cache.digest_functions, cache.supported_compressors) == ([reapi.SHA256], [reapi.ZSTD])
    assert cache.action_cache_update_capabilities.update_enabled
    client.put(largest := bytes(cache.max_batch_total_size_bytes))
    assert client.ask("BatchReadBlobs", digests=[digest(largest)]).responses[0].data == largest
    assert status_of(client.put, largest, b"1") == "INVALID_ARGUMENT"
    assert status_of(client.ask, "BatchReadBlobs", digests=[digest(largest), digest(b"1")]) == "INVALID_ARGUMENT"
    assert status_of(client.call, "Execute", b"") == "UNIMPLEMENTED"


def test_one_port_serves_both_protocols_however_the_first_bytes_are_cut(server):
    for first, rest, answer in [
        (b"PR", b"OPFIND /sccache/a HTTP/1.1\r\nHost: localhost\r\n\r\n", b"HTTP/1.1 207"),
        # The fourth byte of a frame is its type, which is 4 for the settings with which a server starts.
        (b"PR", b"I * HTTP/2.0\r\n\r\nSM\r\n\r\n", b"\4\0\0\0\0\0"),
    ]:
        with server.connect(first.decode()) as connection:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            time.sleep(0.05)
            connection.sendall(rest)
            assert answer in connection.recv(12)


def test_the_empty_blob_is_there_before_anybody_uploads_it(client):
    assert client.has(b"") and client.read(resource(b"")) == b""
    assert zstd.decompress(client.read(resource(b"", zstd=True))) == b""
    assert client.ask("BatchReadBlobs", digests=[digest(b"")]).responses[0].status.code == 0
    assert [page.directories for page in client.stream("GetTree", root_digest=digest(b""))] == [[b""]]
    assert client.write(pieces(upload_name(b""), b"")) == 0
    assert status_of(client.write, pieces(upload_name(b""), b"x")) == "INVALID_ARGUMENT"


@pytest.mark.parametrize("size", [1, 70_000, 2**18, 2**18 + 1, 5 * MIB])
@pytest.mark.parametrize("is_compressed", [False, True])
def test_a_blob_goes_up_and_any_part_of_it_comes_down(server, client, noise, size, is_compressed):
    data = (noise(size // 2 + 1) + bytes(size))[:size]
    # Two frames, with one between them that a decoder must skip.
    wire = zstd.compress(data[:9]) + b"\x50\x2a\x4d\x18\1\0\0\0x" + zstd.compress(data[9:]) if is_compressed else data
    name = f"an/instance/{upload_name(data, zstd=is_compressed)}/some/metadata"
    assert (status_of(client.read, resource(data)), progress(client, name)) == ("NOT_FOUND", (0, False))
    assert (client.write(pieces(name, wire)), progress(client, name)) == (len(wire), (size, True))
    assert server.http.get(f"/bazel/cas/{sha256(data)}").content == data
    for offset, limit in [(0, 0), (1, 0), (size // 2, 3), (size // 3, size), (size, 0)]:
        assert client.read(f"other/{resource(data)}", offset, limit) == data[offset:][: limit or None]
        assert zstd.decompress(client.read(resource(data, zstd=True), offset)) == data[offset:]
    assert client.write(pieces(name, wire)) == (-1 if is_compressed else size)


def test_an_upload_of_a_cached_blob_ends_before_it_has_all_been_sent(client, noise):
    client.put(data := noise(200_000))
    has_ended = threading.Event()

    def first_piece_only():
        yield next(pieces(upload_name(data), data))
        has_ended.wait()

    try:
        assert client.write(first_piece_only()) == len(data)
    finally:
        has_ended.set()


def test_a_bad_read_gets_its_own_status(client, noise):
    client.put(data := noise(100))
    for name, offset, limit, status in [
        (resource(data), -1, 0, "OUT_OF_RANGE"),
        (resource(data), 101, 0, "OUT_OF_RANGE"),
        (resource(data), 0, -1, "INVALID_ARGUMENT"),
        (resource(data, zstd=True), 0, 1, "INVALID_ARGUMENT"),
        (f"blobs/{sha256(data)}/99", 0, 0, "NOT_FOUND"),
        (f"blobs/{sha256(data)}/{MIB}", 0, 0, "NOT_FOUND"),
        (f"blobs/{sha256(data)}/0", 0, 0, "NOT_FOUND"),
        (f"blobs/{sha256(data)}/-100", 0, 0, "INVALID_ARGUMENT"),
        (f"blobs/{sha256(data).upper()}/100", 0, 0, "INVALID_ARGUMENT"),
        (f"blobs/blake3/{sha256(data)}/100", 0, 0, "INVALID_ARGUMENT"),
        (f"compressed-blobs/brotli/{sha256(data)}/100", 0, 0, "INVALID_ARGUMENT"),
        ("", 0, 0, "INVALID_ARGUMENT"),
    ]:
        assert status_of(client.read, name, offset, limit) == status, (name, offset, limit)


@pytest.mark.parametrize("size", [100, MIB])
def test_a_damaged_blob_is_not_found_and_an_upload_repairs_it(server, client, noise, size):
    client.put(data := noise(size))
    blob_path(server.home, sha256(data)).write_bytes(bytes([data[0] ^ 1]) + data[1:])
    assert (status_of(client.read, resource(data)), client.has(data)) == ("NOT_FOUND", False)
    client.write(pieces(upload_name(data), data))
    assert client.read(resource(data)) == data


def test_bad_uploads_are_refused_and_store_nothing(server, client, noise):
    data, before = noise(2 * MIB), stored(server)
    plain, packed, wire = upload_name(data), upload_name(data, zstd=True), zstd.compress(data)
    first, second, *rest = pieces(plain, data)
    renamed = reapi.WriteRequest(resource_name=packed, write_offset=second.write_offset, data=second.data)
    bomb = zstd.compress(bytes(16 * MIB)) * 64
    wide = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 27})
    for requests, reason in [
        (pieces(plain, data[:-1] + bytes([data[-1] ^ 1])), "SHA-256"),
        (pieces(plain, data[:-1]), "bytes"),
        (pieces(plain, data + b"x"), "larger"),
        (pieces(plain, data[5:], offset=5), "cannot go on at 5"),
        (pieces(plain, data, offset=-1), "cannot go on at -1"),
        ([first, *rest], "offset"),
        ([first, second, second, *rest], "offset"),
        ([first, renamed, *rest], "name has changed"),
        ([first, second, *rest, reapi.WriteRequest(write_offset=len(data))], "after the one with finish_write"),
        ([], "no request"),
        ([b"\xff"], "not a protobuf"),
        (pieces(resource(data), data), "uploads/UUID"),
        (pieces(f"uploads/id/blobs/{sha256(data)}/{20 * MIB + 1}", data), "limit of 20 MiB"),
        (pieces(packed, bomb), "expands past"),
        (pieces(packed, wire + zstd.compress(b"x")), "expands past"),
        (pieces(packed, wire[:-1]), "middle of a frame"),
        (pieces(packed, data), "not zstd"),
        (pieces(packed, zstd.compress(data[::-1])), "SHA-256"),
        (pieces(upload_name(b"x", zstd=True), zstd.compress(b"") * 10_000, size=MIB), "far larger"),
        (pieces(upload_name(bytes(9 * MIB), zstd=True), wide.compress(bytes(9 * MIB)) + wide.flush()), "memory"),
    ]:
        refusal = client.start_write(requests).exception()
        assert (refusal.code().name, reason in refusal.details()) == ("INVALID_ARGUMENT", True), (reason, refusal)
        assert (progress(client, plain), progress(client, packed)) == ((0, False), (0, False))
    wait_until(lambda: stored(server) == before)


@pytest.mark.parametrize("is_compressed", [False, True])
@pytest.mark.parametrize("ending", ["closed", "cancelled", "disconnected"])
def test_a_stream_that_stops_stores_nothing_and_can_be_resumed(server, client, noise, is_compressed, ending):
    data, encode = noise(3 * MIB), zstd.compress if is_compressed else bytes
    name, has_ended = upload_name(data, zstd=is_compressed), threading.Event()

    def first_part():
        yield from pieces(name, encode(data[: 2 * MIB]), finish=False)
        has_sent.set()
        if ending != "closed":
            has_ended.wait()

    def interrupt():
        has_sent.clear(), has_ended.clear()
        ended = server.metric("farm_grpc_requests_total", method="Write")
        with contextlib.closing(GrpcClient(server.url)) as sender:
            writing = sender.start_write(first_part())
            has_sent.wait()
            if ending == "closed":
                assert status_of(writing.result) == "INVALID_ARGUMENT"
            elif ending == "cancelled":
                writing.cancel()
        has_ended.set()
        wait_until(lambda: server.metric("farm_grpc_requests_total", method="Write") > ended)
        offset, is_complete = progress(client, name)
        assert (0 < offset <= 2 * MIB, is_complete, client.has(data)) == (True, False, False)
        return offset

    has_sent = threading.Event()
    wrong = interrupt() + 1
    assert status_of(client.write, pieces(name, encode(data[wrong:]), offset=wrong)) == "INVALID_ARGUMENT"
    assert (progress(client, name), client.has(data)) == ((0, False), False)
    rest = encode(data[(offset := interrupt()) :])
    assert client.write(pieces(name, rest, offset=offset)) == offset + len(rest)
    assert client.read(resource(data)) == data


def test_each_item_of_a_batch_has_its_own_status(client, noise):
    good, packed, wrong, bombed, short, odd = (noise(50) * 20 for _ in range(6))
    items = [
        {"digest": digest(good), "data": good},
        {"digest": digest(packed), "data": zstd.compress(packed), "compressor": reapi.ZSTD},
        {"digest": digest(wrong), "data": good},
        {"digest": digest(bombed), "data": zstd.compress(bombed + bytes(16 * MIB)), "compressor": reapi.ZSTD},
        {"digest": {"hash": sha256(short), "size_bytes": 999}, "data": short},
        {"digest": digest(odd), "data": odd, "compressor": 2},
        {"digest": {"hash": "../x", "size_bytes": 1}, "data": b"x"},
    ]
    answers = client.ask("BatchUpdateBlobs", requests=items).responses
    assert [each.status.code for each in answers] == [0, 0, *[INVALID] * 5]
    digests = [each.digest for each in answers]
    assert client.ask("FindMissingBlobs", blob_digests=digests[:-1]).missing_blob_digests == digests[2:-1]
    assert status_of(client.ask, "FindMissingBlobs", blob_digests=digests) == "INVALID_ARGUMENT"
    assert status_of(client.ask, "FindMissingBlobs", blob_digests=digests[:1], digest_function=9) == "INVALID_ARGUMENT"
    assert not client.has(short)

    answers = client.ask("BatchReadBlobs", digests=digests).responses
    assert [each.status.code for each in answers] == [0, 0, *[NOT_FOUND] * 4, INVALID]
    assert [each.data for each in answers[:3]] == [good, packed, b""]
    (answer,) = client.ask("BatchReadBlobs", digests=digests[:1], acceptable_compressors=[reapi.ZSTD]).responses
    assert (answer.compressor, zstd.decompress(answer.data)) == (reapi.ZSTD, good)


def test_a_tree_comes_in_pages_without_its_missing_parts(client, noise):
    def pages(root, **fields):
        answers = client.stream("GetTree", root_digest=digest(root), **fields)
        return [(list(page.directories), page.next_page_token) for page in answers]

    # The last field is a symbolic link, which our .proto does not name.
    shared, lost = directory([noise(9)]) + b"\x1a\x03\x0a\x01l", directory([noise(9)])
    middles = [directory([noise(9)], [shared]) for _ in range(2)]
    root = directory([], [*middles, lost])
    assert status_of(pages, root) == "NOT_FOUND"
    client.put(root, shared, *middles, b"\xff")
    ((everything, token),) = pages(root)
    assert (sorted(everything), token) == (sorted([root, shared, *middles]), "")
    (first, token), second = pages(root, page_size=2)
    assert ([*first, *second[0]], second[1], pages(root, page_token=token)) == (everything, "", [second])
    assert status_of(pages, root, page_token="x") == status_of(pages, b"\xff") == "INVALID_ARGUMENT"


def test_results_are_shared_with_http_byte_for_byte_and_kept_apart_by_instance(server, client, noise):
    client.put(file := noise(50))
    # This starts with execution_metadata and ends with a field of the future, neither of which our .proto names.
    result = b"\x4a\x03\x0a\x01w" + reapi.ActionResult(output_files=[{"digest": digest(file)}]).SerializeToString()
    result += b"\xf8\x07\x01"
    by_grpc, by_http, counted = noise(8), noise(8), {"namespace": "bazel", "name": "farm_lookups_total"}
    before = [server.metric(result=kind, **counted) for kind in ("hit", "miss")]
    assert client.put_result(by_grpc, result, instance_name="a/b") == result
    server.http.put(f"/bazel/ac/{sha256(by_http)}", content=result).raise_for_status()
    assert client.get_result(by_http) == client.get_result(by_grpc, instance_name="a/b") == result
    assert status_of(client.get_result, by_grpc) == "NOT_FOUND"
    assert [server.metric(result=kind, **counted) for kind in ("hit", "miss")] == [before[0] + 2, before[1] + 1]
    assert server.http.get(f"/bazel/a/b/ac/{sha256(by_grpc)}").content == result
    for bad in (b"", b"\xff", reapi.ActionResult(output_files=[{"path": b"no digest"}])):
        assert status_of(client.put_result, by_grpc, bad) == "INVALID_ARGUMENT"


@pytest.mark.parametrize("lost", range(7))
def test_a_result_is_a_hit_only_while_all_that_it_names_is_there(server, client, noise, lost):
    file, stdout, in_tree, in_child = (noise(50) for _ in range(4))
    tree = reapi.Tree(root=reapi.Directory.FromString(directory([in_tree]))).SerializeToString()
    root = directory([b""], [child := directory([in_child]), b""])
    folders = [{"tree_digest": digest(tree)}, {"root_directory_digest": digest(root)}]
    fields = {"output_files": [{"digest": digest(file)}], "stdout_digest": digest(stdout)}
    result = client.put_result(action := noise(8), reapi.ActionResult(output_directories=folders, **fields))
    blobs = [file, stdout, in_tree, in_child, tree, root, child]
    client.put(*blobs[:lost], *blobs[lost + 1 :])
    assert status_of(client.get_result, action) == "NOT_FOUND"
    client.put(blobs[lost])
    assert client.get_result(action) == result


def test_outputs_are_inlined_on_request_as_far_as_they_fit(client, noise):
    client.put(out := noise(9), err := noise(9), small := noise(9), other := noise(9), large := noise(2 * MIB))
    files = [{"path": b"%d" % number, "digest": digest(data)} for number, data in enumerate([large, small, other])]
    result = reapi.ActionResult(output_files=files, stdout_digest=digest(out), stderr_digest=digest(err))
    unnamed = b"\x4a\x03\x0a\x01w"
    client.put_result(action := noise(8), result.SerializeToString() + unnamed)
    answer = client.get_result(action, inline_stdout=True, inline_output_files=[b"0", b"1"])
    result.stdout_raw, result.output_files[1].contents = out, small
    assert answer == result.SerializeToString() + unnamed


def test_an_output_that_comes_inside_its_result_is_checked_and_stored(client, noise):
    data, action = noise(50), noise(8)
    forged = reapi.ActionResult(output_files=[{"digest": digest(data), "contents": noise(50)}])
    assert (status_of(client.put_result, action, forged), client.has(data)) == ("INVALID_ARGUMENT", False)
    result = client.put_result(action, reapi.ActionResult(output_files=[{"digest": digest(data), "contents": data}]))
    assert (client.get_result(action), client.read(resource(data))) == (result, data)


def test_a_request_that_grpc_itself_has_compressed_is_not_expanded(server):
    with contextlib.closing(GrpcClient(server.url, default_compression_algorithm=grpc.Compression.Gzip)) as client:
        assert status_of(client.put, bytes(MIB)) == "UNIMPLEMENTED"


def test_without_tokens_only_localhost_is_answered(server):
    for host, status in [("localhost:1", "OK"), ("farm.example", "PERMISSION_DENIED")]:
        with contextlib.closing(GrpcClient(server.url, default_authority=host)) as client:
            assert status_of(client.has, b"x") == status


# This comes last, since it locks the server.
def test_every_method_needs_a_token_and_writing_needs_its_scope(server, client, noise):
    data = noise(50)
    result = reapi.ActionResult(stdout_digest=digest(data))

    def statuses(client):
        writes = [lambda: client.put(data), lambda: client.write(pieces(upload_name(data), data))]
        writes += [lambda: client.put_result(data, result)]
        reads = [lambda: client.has(data), lambda: client.get_result(data), lambda: client.read(resource(data))]
        reads += [lambda: client.ask("GetCapabilities"), lambda: progress(client, upload_name(data))]
        reads += [lambda: client.ask("BatchReadBlobs"), lambda: list(client.stream("GetTree", root_digest=digest(b"")))]
        return set(map(status_of, writes)), set(map(status_of, reads))

    writer, other = server.token("bazel", "cache-write:bazel"), server.token("jax", "cache-write:jax")
    assert statuses(client) == ({"UNAUTHENTICATED"}, {"UNAUTHENTICATED"})
    for token, writing, reading in [
        ("farm_wrong", "UNAUTHENTICATED", "UNAUTHENTICATED"),
        (writer, "OK", "OK"),
        (other, "PERMISSION_DENIED", "OK"),
    ]:
        with contextlib.closing(GrpcClient(server.url, token, default_authority="farm.example")) as caller:
            assert statuses(caller) == ({writing}, {reading})
            if reading == "OK":
                updates = caller.ask("GetCapabilities").cache_capabilities.action_cache_update_capabilities
                assert updates.update_enabled == (writing == "OK")
    events = server.events()
    assert {"UNAUTHENTICATED", "PERMISSION_DENIED"} <= {event.get("status") for event in events}
    assert ([event for event in events if event["level"] != "info"], writer in server.log()) == ([], False)
