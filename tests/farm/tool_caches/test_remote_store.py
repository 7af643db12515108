"""The client against a real server, and against sockets that fail in each way that a server can."""

import contextlib
import logging
import multiprocessing
import pickle
import random
import socketserver
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from farm.client.transport import CHECKSUM_HEADER
from farm.tool_caches import machine, remote_store
from farm.tool_caches.remote_store import RemoteStore
from tests.support import blob_path, sha256
from tests.support.services import free_port


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


@pytest.mark.parametrize("size", [0, 1, 20 * 2**20])
def test_what_a_writer_puts_a_reader_gets(server, size, caplog):
    name, data = f"jax/größe {size}?", random.Random(size).randbytes(size)
    reader = RemoteStore(server.url, server.reader)
    reader.put(name, data)
    assert reader.get(name) is None
    RemoteStore(server.url, server.writer).put(name, data)
    assert (reader.get(name) == data, warnings_in(caplog)) == (True, [])


def test_a_refused_write_stops_no_other(server, caplog):
    store = RemoteStore(server.url, server.writer)
    entries = {"triton/a": b"1", "jax/huge": bytes(33 * 2**20), "jax/huge too": bytes(33 * 2**20), "inductor/a": b"2"}
    for name, data in entries.items():
        store.put(name, data)
    assert [store.get(name) for name in entries] == [None, None, None, b"2"]
    assert ["refused an entry" in text for text in warnings_in(caplog)] == [True]


def test_a_blob_that_is_damaged_in_the_store_misses_and_is_repaired(server):
    store = RemoteStore(server.url, server.writer)
    store.put("jax/damaged", b"machine code")
    blob_path(server.home, sha256(b"machine code")).write_bytes(b"machine c0de")
    assert store.get("jax/damaged") is None
    store.put("jax/damaged", b"machine code")
    assert store.get("jax/damaged") == b"machine code"


def test_the_server_refuses_an_upload_that_was_damaged_on_its_way(server):
    headers = {"Authorization": f"Bearer {server.writer}", CHECKSUM_HEADER: sha256(b"sent")}
    assert server.http.put("/jax/garbled", content=b"came", headers=headers).status_code == 400
    assert server.http.get("/jax/garbled").status_code == 404


def test_threads_and_forks_each_get_their_own_answers(server):
    store = RemoteStore(server.url, server.writer)

    def round_trips(who):
        for name in (f"jax/{who}/{number}" for number in range(5)):
            store.put(name, name.encode())
            assert store.get(name) == name.encode()

    round_trips("parent")
    with ThreadPoolExecutor(3) as threads:
        running = threads.map(round_trips, "abc")
        children = [multiprocessing.get_context("fork").Process(target=round_trips, args=who) for who in "de"]
        for child in children:
            child.start()
        list(running)
    for child in children:
        child.join(60)
    assert [child.exitcode for child in children] == [0, 0]


@pytest.mark.parametrize("fault", ["away", "url", "token", "no token"])
def test_a_server_that_cannot_be_used_is_a_miss_with_one_warning(server, fault, caplog):
    url = {"away": f"http://127.0.0.1:{free_port()}", "url": "ftp://"}.get(fault, server.url)
    store = RemoteStore(url, None if fault == "no token" else "farm_wrong")
    for _ in range(3):
        assert store.get("jax/a") is None
        store.put("jax/a", b"1")
    assert len(warnings_in(caplog)) == 1


def head(status, body, checksum=None):
    fields = f"Content-Length: {len(body)}\r\nConnection: close\r\n{CHECKSUM_HEADER}: {checksum or sha256(body)}"
    return f"HTTP/1.1 {status} Status\r\n{fields}\r\n\r\n".encode()


# A response is a list of bytes to send and seconds to wait.
CODE = b"code" * 1000
FAULTS = {
    "silent": [1000],
    "frozen in mid-body": [head(200, CODE), CODE[:10], 1000],
    "trickling its head": [b"HTTP/1.1 200 OK\r\nX: ", *[b"x", 0.05] * 20_000],
    "trickling its body": [head(200, CODE), *[b"c", 0.05] * len(CODE)],
    "cut short": [head(200, CODE), CODE[:10]],
    "damaged": [head(200, CODE), CODE[::-1]],
    "not a farm": [b"HTTP/1.1 200 OK\r\nContent-Length: 7\r\n\r\nSign in"],
    "not HTTP": [b"SSH-2.0\r\n\r\n"],
    "failing": [head(500, b"")],
}


@pytest.fixture
def faulty(monkeypatch):
    """A server that gives every request `response`, and counts them. The client's patience is made short."""
    monkeypatch.setattr(remote_store, "_PATIENCE_SECONDS", 0.3)
    monkeypatch.setattr(remote_store, "_ROUND_TRIP_SECONDS", 0.01)
    ended = threading.Event()

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            with contextlib.suppress(OSError):
                listener.requests.append(self.request.recv(4096))
                for step in listener.response:
                    if isinstance(step, bytes):
                        self.request.sendall(step)
                    elif ended.wait(step):
                        return

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as listener:
        listener.requests, listener.url = [], f"http://127.0.0.1:{listener.server_address[1]}"
        threading.Thread(target=listener.serve_forever, args=[0.02]).start()
        yield listener
        ended.set()
        listener.shutdown()


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_response_is_a_miss_and_is_waited_for_once(faulty, fault, caplog):
    faulty.response, store = FAULTS[fault], RemoteStore(faulty.url, None)
    for number in range(20):
        assert store.get(f"jax/{number}") is None
        store.put(f"jax/{number}", CODE)
    assert (len(faulty.requests) <= 1, len(warnings_in(caplog))) == (True, 1)


def test_a_server_that_stops_reading_an_upload_is_given_up(faulty, caplog):
    faulty.response, store = FAULTS["silent"], RemoteStore(faulty.url, None)
    for _ in range(2):
        store.put("jax/large", bytes(16 * 2**20))
    assert (len(faulty.requests) <= 1, len(warnings_in(caplog))) == (True, 1)


def test_a_server_that_is_slow_at_every_key_is_given_up(faulty, caplog):
    faulty.response, store = [0.1, head(404, b"")], RemoteStore(faulty.url, None)
    assert {store.get(f"jax/{number}") for number in range(50)} == {None}
    assert (len(faulty.requests) <= 4, len(warnings_in(caplog))) == (True, 1)


def test_a_large_entry_may_outlast_the_patience_while_it_keeps_coming(faulty, monkeypatch):
    monkeypatch.setattr(remote_store, "_PATIENCE_SECONDS", 2)
    piece = bytes(2**20)
    faulty.response = [head(200, piece * 25), *[piece, 0.1] * 25]
    assert RemoteStore(faulty.url, None).get("jax/large") == piece * 25


def test_a_server_that_comes_back_is_used_again(faulty, monkeypatch):
    monkeypatch.setattr(remote_store, "_PATIENCE_SECONDS", 5)
    monkeypatch.setattr(remote_store, "_FIRST_REST_SECONDS", 0.05)
    faulty.response, store = FAULTS["failing"], RemoteStore(faulty.url, None)
    assert store.get("jax/a") is None
    faulty.response = [head(200, CODE), CODE]
    time.sleep(0.05)
    assert store.get("jax/a") == CODE


def test_a_worker_that_is_sent_the_store_knows_of_an_outage(faulty, caplog):
    faulty.response, store = FAULTS["failing"], RemoteStore(faulty.url, "a worker's token")
    assert store.get("jax/a") is pickle.loads(pickle.dumps(store)).get("jax/a") is None
    assert (len(faulty.requests) <= 1, len(warnings_in(caplog))) == (True, 1)


def test_a_machines_kind_follows_its_cpus_model_and_features_only(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "CPU_INFO", tmp_path / "cpuinfo")

    def kind(cores=1, model=2, flags="sse2 avx2", clock=2500):
        core = "processor\t: {}\nmodel\t\t: {}\ncpu MHz\t\t: {}\nflags\t\t: {}\n\n"
        machine.CPU_INFO.write_text("".join(core.format(number, model, clock, flags) for number in range(cores)))
        return machine.machine_kind.__wrapped__()

    assert kind() == kind(cores=8) == kind(clock=3100)
    assert len({kind(), kind(model=3), kind(flags="sse2")}) == 3
