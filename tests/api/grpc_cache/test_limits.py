"""The gRPC cache under crowds of stalled, greedy and vanishing clients, and beside the server's other work."""

import contextlib
import random
import signal
import struct
import threading
import time

import pytest
from h2.connection import H2Connection
from h2.events import ResponseReceived, TrailersReceived

from api.grpc_cache.compression import zstd
from api.protocols import reapi
from tests.support import scalings, sha256, wait_until
from tests.support.grpc_client import PATHS, GrpcClient, digest, pieces, resource, status_of
from tests.support.server import Server
from workers.sandbox.descendants import status_field

pytestmark = pytest.mark.large
MIB = 2**20
DATA = random.Random(0).randbytes(16 * MIB)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with contextlib.closing(Server(tmp_path_factory.mktemp("crowded"))) as running:
        yield running


@pytest.fixture
def client(server):
    """Yield a healthy client. Afterwards, the server must have closed its descriptors, and have logged no fault."""
    with contextlib.closing(GrpcClient(server.url)) as connected:
        connected.write(pieces(f"uploads/id/{resource(DATA)}", DATA))
        descriptors = server.own.num_fds()
        yield connected
        # Some interrupted uploads are kept, and the index opens more connections under load.
        wait_until(lambda: server.own.num_fds() < descriptors + 64)
    assert [event for event in server.events() if event["level"] != "info"] == []


@contextlib.contextmanager
def growth_under(server, limit):
    """Check how far the server's memory peaks above what it holds now."""
    with open(f"/proc/{server.own.pid}/clear_refs", "w") as peak:  # noqa: PTH123
        peak.write("5")
    before = server.own.memory_info().rss
    yield
    growth = 1024 * status_field(server.own.pid, "VmHWM") - before
    print(f"the server grew by {growth >> 20} MiB")
    assert -MIB < growth < limit


class RawClient:
    """Speaks HTTP/2 itself, since gRPC's own client can neither stop inside a message nor leave one unread."""

    def __init__(self, server):
        self.socket, self.http, self.statuses = server.connect(), H2Connection(), []
        self.http.initiate_connection()
        self.exchange()

    def close(self):
        self.socket.close()

    def exchange(self):
        """Send what is due, and read once. No data is ever acknowledged, so the server's window never opens again."""
        self.socket.sendall(self.http.data_to_send())
        if not (data := self.socket.recv(MIB)):
            raise ConnectionResetError
        for event in self.http.receive_data(data):
            if isinstance(event, ResponseReceived | TrailersReceived):
                self.statuses += [int(value) for name, value in event.headers if name == b"grpc-status"]

    def call(self, method, message, claimed_size=None):
        stream = self.http.get_next_available_stream_id()
        headers = {":method": "POST", ":scheme": "http", ":path": PATHS[method], ":authority": "localhost"}
        self.http.send_headers(stream, [*headers.items(), ("te", "trailers"), ("content-type", "application/grpc")])
        unsent = memoryview(struct.pack(">BI", 0, claimed_size or len(message)) + message)
        while unsent:
            while not (size := min(self.http.local_flow_control_window(stream), 2**14)):
                self.exchange()
            self.http.send_data(stream, bytes(unsent[:size]))
            unsent = unsent[size:]
        self.socket.sendall(self.http.data_to_send())


@contextlib.contextmanager
def raw_clients(server, count):
    with contextlib.ExitStack() as connected:
        yield [connected.enter_context(contextlib.closing(RawClient(server))) for _ in range(count)]


@pytest.mark.parametrize("is_compressed", [False, True])
def test_stalled_downloads_take_bounded_memory_and_make_way(server, client, is_compressed):
    request = reapi.ReadRequest(resource_name=resource(DATA, zstd=is_compressed)).SerializeToString()
    with growth_under(server, 300 * MIB), raw_clients(server, 4) as crowd:
        for stalled in crowd * 250:
            stalled.call("Read", request)
        assert client.has(DATA) and server.http.get("/healthz?part=index").is_success
        assert client.read(resource(DATA)) == DATA


def test_stalled_uploads_take_bounded_memory_make_way_and_get_a_status(server, client):
    with growth_under(server, 300 * MIB), raw_clients(server, 2) as crowd:
        for number, stalled in enumerate(crowd * 150):
            request = reapi.WriteRequest(
                resource_name=f"uploads/{number}/{resource(DATA[1:999_999])}", data=DATA[:200_000]
            )
            stalled.call("Write", request.SerializeToString())
        client.write(pieces(f"uploads/id/{resource(DATA[2:])}", DATA[2:]))
        while not crowd[0].statuses:
            crowd[0].exchange()
    # This is DEADLINE_EXCEEDED.
    assert (set(crowd[0].statuses), client.has(DATA[2:]), client.has(DATA[1:999_999])) == ({4}, True, False)


def test_a_connection_with_too_many_unfinished_requests_is_closed(server, client):
    with growth_under(server, 500 * MIB), raw_clients(server, 1) as (greedy,), pytest.raises(ConnectionError):
        for _ in range(64):
            greedy.call("FindMissingBlobs", DATA, claimed_size=2 * len(DATA))
    with raw_clients(server, 1) as (boaster,):
        boaster.call("FindMissingBlobs", b"", claimed_size=2**31)
        while not boaster.statuses:
            boaster.exchange()
    # This is RESOURCE_EXHAUSTED.
    assert (boaster.statuses, client.has(DATA)) == ([8], True)


def test_more_full_batches_than_fit_in_memory_wait_their_turn(server, client):
    request = reapi.BatchUpdateBlobsRequest(requests=[{"digest": digest(data := DATA[: 3 * MIB]), "data": data}])
    updating, wire = client.channel.unary_unary(PATHS["BatchUpdateBlobs"]), request.SerializeToString()
    with growth_under(server, 300 * MIB):
        calls = [updating.future(wire, timeout=100) for _ in range(160)]
        assert {status_of(each.result) for each in calls} == {"OK"}


def test_zstd_bombs_take_bounded_memory(server, client):
    # Each would expand to 64 GiB.
    bomb = zstd.compress(bytes(64 * MIB)) * 1000
    names = [f"uploads/{number}/compressed-blobs/zstd/{sha256(bomb)}/{10 * MIB}" for number in range(60)]
    with growth_under(server, 300 * MIB):
        writes = [client.start_write(pieces(name, bomb, size=MIB)) for name in names]
        assert {status_of(each.result) for each in writes} == {"INVALID_ARGUMENT"}


def test_calls_that_are_cancelled_at_any_moment_leave_nothing_behind(server, client):
    chance = random.Random(0)
    for _ in range(25):
        with contextlib.closing(GrpcClient(server.url)) as fickle:
            fickle.has(DATA)
            uploads = [chance.randbytes(chance.choice([100, 2 * MIB])) for _ in range(4)]
            calls = [fickle.start_write(pieces(f"uploads/id/{resource(data)}", data)) for data in uploads]
            calls += [fickle.stream("Read", resource_name=resource(data)) for data in (DATA, b"", b"x", DATA)]
            for call in chance.sample(calls, 5):
                time.sleep(chance.random() / 100)
                call.cancel()
    assert client.read(resource(DATA)) == DATA


def test_the_servers_children_are_replaced_while_calls_are_under_way(start_server):
    client = GrpcClient((server := start_server()).url)
    client.put(data := DATA[:MIB])
    has_built, failures = threading.Event(), []

    def keep_calling():
        while not has_built.wait(0.01):
            failures.append(status_of(client.read, resource(data)))

    (caller := threading.Thread(target=keep_calling)).start()
    try:
        for child in server.own.children():
            child.kill()
        assert server.client.wait(server.client.submit(scalings([5]), ["sm_80"])).state == "succeeded"
    finally:
        has_built.set()
        caller.join()
        client.close()
    assert set(failures) == {"OK"}


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_stops_a_server_that_has_stalled_calls(start_server, tmp_path, stop):
    (scratch := tmp_path / "t").mkdir()
    server = start_server(TMPDIR=str(scratch))
    server.http.put(f"/bazel/cas/{sha256(DATA)}", content=DATA)
    with raw_clients(server, 1) as (stalled,):
        stalled.call("Read", reapi.ReadRequest(resource_name=resource(DATA)).SerializeToString())
        stalled.call("Write", next(pieces(f"uploads/id/{resource(DATA[1:])}", DATA[1:])).SerializeToString())
        # So not even SIGKILL could leave the socket's folder behind.
        assert list(scratch.glob("farm-grpc-*")) == []
        server.own.send_signal(stop)
        assert server.process.wait(30) == 0
    assert [event for event in server.events() if event["level"] != "info"] == []
