"""Other tools' protocols, request by request. test_clients.py has the tools themselves."""

import contextlib
import http.client
import random
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit
from xml.etree import ElementTree

import httpx
import pytest

from cache.keys import key_of
from cache.namespaces import Blob, Body, Namespace
from farm.cache_access.connections import open_cache
from farm.spec.locations import Locations
from tests.support import blob_path, farm_command, files_under, scalings, sha256, wait_until
from tests.support.caches import rot
from tests.support.server import Server

MIB = 2**20
LIMIT = 20 * MIB


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("protocols")
    # A sweep would change the store under a test that compares it.
    with contextlib.closing(Server(folder, "--max-blob-size", "20MiB", FARM_GC_INTERVAL="1d")) as running:
        yield running


@pytest.fixture
def noise(request):
    return random.Random(request.node.name).randbytes


def put_file(server, data):
    path = f"/bazel/cas/{sha256(data)}"
    assert server.http.put(path, content=data).status_code == 200
    return path


def raw_status(server, head, body=b""):
    """httpx would tidy the path up, and would not lie about a length."""
    address = urlsplit(server.url)
    with socket.create_connection((address.hostname, address.port), timeout=30) as connection:
        connection.sendall(f"{head}\r\nHost: localhost\r\n\r\n".encode() + body)
        return int(connection.recv(4096).split()[1])


def stored(server):
    return {name for name in files_under(server.home) if not name.startswith("index.sqlite")} - {"health-probe"}


def field(number, payload):
    assert len(payload) < 2**14
    return bytes([number << 3 | 2, len(payload) & 127 | 128, len(payload) >> 7]) + payload


def digest(number, data):
    assert len(data) < 2**14
    return field(number, field(1, sha256(data).encode()) + bytes([16, len(data) & 127 | 128, len(data) >> 7]))


@pytest.mark.parametrize(
    "path",
    [
        "/ccache/3f/" + "a" * 38,
        "/ccache/" + "k9" * 16 + "z",
        "/ccache/ac/" + "b" * 64,
        "/sccache/c/c/c/" + "c" * 64,
        "/sccache/.sccache_check",
        "/triton/KEY/n%C3%BAcleo%20%3F.cubin",
    ],
)
def test_a_name_is_written_replaced_and_deleted(server, path):
    missed = server.http.get(path)
    assert (missed.status_code, int(missed.headers["content-length"])) == (404, len(missed.content))
    for body in (b"first", b"", b"the third"):
        written = server.http.put(path, content=body)
        assert (written.status_code, written.headers["content-length"]) == (200, "0")
        assert [server.http.get(path).content for _ in range(3)] == [body] * 3
        assert server.http.head(path).headers["content-length"] == str(len(body))
    assert [server.http.request(method, path).status_code for method in ("DELETE", "HEAD", "DELETE")] == [200, 404, 404]
    assert server.http.put(path, content=b"the third").status_code == 200
    assert server.http.get(path).content == b"the third"


def test_no_namespace_answers_for_another_or_for_a_farm_key(server):
    (built,) = server.client.wait(server.client.submit(scalings([1]), ["sm_80"])).results
    (missing,) = server.client.lookup(scalings([2]), ["sm_80"]).results
    for key in (built.key, missing.key):
        assert server.http.put(f"/ccache/{key}", content=b"poison").status_code == 200
        assert [server.http.get(f"/{other}/{key}").status_code for other in ("sccache", "triton")] == [404, 404]
    assert server.http.get(f"/bazel/cas/{built.artifacts['cubin']}").status_code == 404
    inner = key_of({"namespace": "ccache", "name": built.key})
    found = server.client.lookup_keys([built.key, missing.key, inner]).results
    assert [each.artifacts for each in found] == [built.artifacts, {}, {}]
    assert server.client.entry(inner) is None


def test_webdav_has_every_folder_and_only_the_files_that_were_written(server):
    def properties(path):
        answer = server.http.request("PROPFIND", path, headers={"Depth": "0"})
        assert answer.status_code == 207
        return {each.tag.removeprefix("{DAV:}"): each.text for each in ElementTree.fromstring(answer.text).iter()}

    assert {"collection", "getlastmodified"} <= properties("/sccache/<a>&/d/").keys()
    path = "/sccache/d/d/d/" + "d" * 64
    assert server.http.request("PROPFIND", path).status_code == 404
    server.http.put(path, content=b"12345")
    assert (properties(path)["getcontentlength"], "collection" in properties(path)) == ("5", False)


@pytest.mark.parametrize("lost", ["file", "stdout", "stderr", "tree", "file in the root", "file in a child"])
def test_a_bazel_result_is_a_hit_only_while_all_that_it_names_is_there(server, noise, lost):
    blobs = {name: noise(50) for name in ("file", "stdout", "stderr", "file in the root", "file in a child")}
    directories = [field(1, digest(2, blobs[name])) for name in ("file in the root", "file in a child")]
    blobs["tree"] = field(1, directories[0]) + field(2, directories[1])
    files = field(2, digest(2, blobs["file"])) + field(2, digest(2, b""))
    result = files + field(3, digest(3, blobs["tree"])) + digest(6, blobs["stdout"]) + digest(8, blobs["stderr"])
    path = f"/bazel/ac/{sha256(noise(8))}"
    assert server.http.put(path, content=result).status_code == 200
    for name in blobs.keys() - {lost}:
        put_file(server, blobs[name])
    assert server.http.get(path).status_code == 404
    put_file(server, blobs[lost])
    assert server.http.get(path).content == result
    assert server.http.get(path.replace("/ac/", "/another project/ac/")).status_code == 404
    blob_path(server.home, sha256(blobs[lost])).unlink()
    assert server.http.head(path).status_code == 404


def test_bazel_always_finds_the_empty_blob_but_no_empty_result_that_an_earlier_release_stored(server):
    locations = Locations(str(server.home), server.home / "index.sqlite")
    with contextlib.closing((cache := open_cache(locations)).database):
        Namespace(cache, "bazel").put_many({f"ac/{'e' * 64}": Body(Blob(sha256(b""), 0), b"")})
    assert server.http.get(f"/bazel/ac/{'e' * 64}").status_code == 404
    answer = server.http.get(f"/bazel/cas/{sha256(b'')}")
    assert (answer.status_code, answer.content) == (200, b"")


def test_bad_uploads_are_refused_and_leave_nothing_behind(server, noise):
    before, large, name = stored(server), noise(3 * MIB), sha256(b"other")
    for path, body, status, cause in [
        (f"/bazel/cas/{name}", b"small", 400, sha256(b"small")),
        (f"/bazel/cas/{name}", large, 400, sha256(large)),
        (f"/v1/blobs/{name}", large, 400, sha256(large)),
        (f"/bazel/ac/{name}", b"\xff\xff", 400, "ActionResult"),
        (f"/bazel/ac/{name}", b"", 400, "names no output"),
        (f"/bazel/ac/{name}", field(9, field(1, b"only a worker's name")), 400, "names no output"),
        (f"/bazel/ac/{name}", field(2, field(1, b"only a path")), 400, "lacks a SHA-256"),
        (f"/bazel/ac/{name}", field(3, field(1, b"only a path")), 400, "lacks a SHA-256"),
        (f"/bazel/ac/{name}", field(2, b"") * 500_001, 400, "500,000 items"),
        (f"/bazel/cas/{name.upper()}", b"other", 400, "lower-case"),
        ("/bazel/elsewhere", b"", 400, "ac/ or cas/"),
        ("/ccache/", b"x", 400, "give a name"),
        ("/ccache/" + "n" * 1025, b"x", 414, "1,024 bytes"),
        ("/ccache/chunked", iter([large] * 7), 413, "20 MiB for a blob"),
    ]:
        refusal = server.http.put(path, content=body)
        assert (refusal.status_code, cause in refusal.json()["detail"]) == (status, True), refusal.text
    assert raw_status(server, f"PUT /ccache/declared HTTP/1.1\r\nContent-Length: {LIMIT + 1}") == 413
    for path in (
        "ccache/../v1/x",
        "sccache/a/%2e%2e/b",
        "triton/..%2f..%2fx",
        "ccache/a%00",
        "ccache/a%5cb",
        "ccache/%ff",
    ):
        assert raw_status(server, f"PUT /{path} HTTP/1.1\r\nContent-Length: 1", b"x") == 400
    assert raw_status(server, f"GET /bazel/../cas/{name} HTTP/1.1") == 400

    refused = server.metric("farm_http_requests_total", status="400")
    address = urlsplit(server.url)
    for framing in (f"Content-Length: {LIMIT}\r\n\r\n", f"Transfer-Encoding: chunked\r\n\r\n{LIMIT:x}\r\n"):
        with socket.create_connection((address.hostname, address.port)) as connection:
            connection.sendall(f"PUT /ccache/cut HTTP/1.1\r\nHost: localhost\r\n{framing}".encode() + large)
    wait_until(lambda: server.metric("farm_http_requests_total", status="400") == refused + 2)
    assert (server.http.get("/ccache/cut").status_code, stored(server)) == (404, before)


@pytest.mark.parametrize(("route", "size"), [("/bazel/cas", 100), ("/ccache", MIB), ("/v1/blobs", 5 * MIB)])
def test_a_damaged_blob_is_never_served_as_good_and_a_put_repairs_it(server, noise, route, size):
    data = noise(size)
    path = f"{route}/{sha256(data)}"
    assert server.http.put(path, content=data).is_success
    blob_path(server.home, sha256(data)).write_bytes(bytes([data[0] ^ 1]) + data[1:])
    assert server.http.get(path).status_code == 404
    assert server.http.put(path, content=data).is_success
    assert server.http.get(path).content == data


def test_a_hot_blob_is_answered_as_any_other_until_it_is_purged(server, noise):
    path = put_file(server, data := noise(5000))
    answers = [server.http.get(path) for _ in range(5)]
    assert {(each.content, each.headers["etag"], each.headers["content-length"]) for each in answers} == {
        (data, f'"{sha256(data)}"', "5000")
    }
    assert server.http.get(path, headers={"If-None-Match": answers[0].headers["etag"]}).status_code == 304
    assert server.http.get(path, headers={"Host": "elsewhere.example"}).status_code == 403
    assert server.http.post("/v1/admin/purge", json={"namespaces": ["bazel"]}).json()["entries"] > 0
    assert server.http.get(path).status_code == 404


def test_a_hot_blob_keeps_its_place_among_pipelined_requests_and_notices_another_process(server, noise):
    hot, cold = put_file(server, data := noise(5000)), put_file(server, other := noise(6000))
    assert {server.http.get(hot).content for _ in range(3)} == {data}
    address, request = urlsplit(server.url), "GET {} HTTP/1.1\r\nHost: localhost\r\n{}\r\n"
    requests = [request.format(path, "") for path in (hot, hot, cold, hot)]
    with socket.create_connection((address.hostname, address.port), timeout=30) as connection:
        connection.sendall("".join([*requests, request.format(hot, "Connection: close\r\n")]).encode())
        answers = connection.makefile("rb").read().split(b"HTTP/1.1 200 OK\r\n")[1:]
    assert [answer.partition(b"\r\n\r\n")[2] for answer in answers] == [data, data, other, data, data]
    farm_command("cache", "purge", "--namespace", "bazel", "--store", server.home)
    wait_until(lambda: server.http.get(hot).status_code == 404)


def test_racing_writers_of_one_name_leave_one_whole_value(server, noise):
    bodies = [noise(2000) for _ in range(16)]
    with ThreadPoolExecutor(8) as writers:
        assert {
            each.status_code
            for each in writers.map(lambda body: server.http.put("/ccache/raced", content=body), bodies)
        } == {200}
    assert server.http.get("/ccache/raced").content in bodies
    assert server.http.post("/v1/admin/verify").json()["bad_records"] == []


@pytest.mark.parametrize("framing", ["Content-Length: 12", "Transfer-Encoding: chunked"])
def test_an_upload_that_asks_for_another_protocol_is_refused_and_not_taken_for_empty(server, framing):
    head = (
        f"PUT /ccache/upgraded HTTP/1.1\r\nHost: localhost\r\nConnection: Upgrade\r\nUpgrade: h2c\r\n{framing}\r\n\r\n"
    )
    with server.connect(head + "2\r\nab\r\n0\r\n\r\n") as connection, connection.makefile("rb") as answers:
        answer = answers.read()
    assert (answer.split()[1], b"Upgrade" in answer) == (b"400", True)
    assert server.http.get("/ccache/upgraded").status_code == 404


def test_requests_that_arrive_together_or_in_pieces_are_answered_in_order(server, noise):
    data, head = noise(300_000), "{} HTTP/1.1\r\nHost: localhost\r\n{}\r\n"
    requests = [
        (head.format("PUT /ccache/piped", f"Content-Length: {len(data)}\r\n").encode() + data, 200, b""),
        (head.format("GET /ccache/piped", "").encode(), 200, data),
        (head.format("GET /v1/jobs/none/such", "").encode(), 404, None),
        (head.format("PUT /bazel/elsewhere", "Content-Length: 3\r\n").encode() + b"GET", 400, None),
        (
            head.format("PUT /ccache/piped", "Transfer-Encoding: chunked\r\n").encode() + b"2\r\nab\r\n0\r\n\r\n",
            200,
            b"",
        ),
        (head.format("GET /ccache/piped", "").encode(), 200, b"ab"),
        (head.format("GET /ccache/%70iped?query", "").encode(), 200, b"ab"),
        (head.format("GET /ccache/../piped", "").encode(), 400, None),
        (head.format("GET /v1/workers", "").encode(), 200, None),
        (head.format("POST /ccache/piped", "").encode(), 405, None),
    ]
    with server.connect() as connection, connection.makefile("rb") as answers:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

        def expect(status, body):
            answered = int(answers.readline().split()[1])
            content = answers.read(int(http.client.parse_headers(answers)["content-length"]))
            assert (answered, content) == (status, content if body is None else body)

        for cut in (0, 5, -2):
            for request, status, body in requests:
                connection.sendall(request[:cut])
                time.sleep(0.01)
                connection.sendall(request[cut:])
                expect(status, body)
        connection.sendall(b"".join(request for request, _, _ in requests))
        for _, status, body in requests:
            expect(status, body)
        # This body looks like the request before it, which is not parsed when it comes again.
        get = requests[5][0]
        connection.sendall(get)
        expect(200, b"ab")
        connection.sendall(
            head.format("PUT /ccache/piped", f"Content-Length: {len(get)}\r\nExpect: 100-continue\r\n").encode()
        )
        assert answers.read(25) == b"HTTP/1.1 100 Continue\r\n\r\n"
        connection.sendall(get)
        expect(200, b"")
        connection.sendall(get)
        expect(200, get)


@pytest.mark.large
def test_a_huge_blob_that_rots_on_the_disk_is_cut_short_and_then_a_miss(start_server, noise):
    server, data = start_server(), noise(MIB) * 65
    file = blob_path(server.home, sha256(data))
    path = put_file(server, data)
    assert server.http.get(path).content == data
    rot(file)
    with pytest.raises(httpx.RemoteProtocolError, match="without sending complete message body"):
        server.http.get(path)
    assert server.http.get(path).status_code == 404
