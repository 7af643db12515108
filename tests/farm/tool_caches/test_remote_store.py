"""The client against sockets that fail in each way that a server can. A real one is in test_clients.py."""

import contextlib
import logging
import pickle
import socketserver
import threading
import time

import pytest

from farm.client.transport import CHECKSUM_HEADER
from farm.tool_caches import machine, remote_store
from farm.tool_caches.remote_store import RemoteStore
from tests.support import sha256
from tests.support.services import free_port


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


@pytest.mark.parametrize("url", ["http://127.0.0.1:{}", "ftp://"])
def test_a_server_that_cannot_be_reached_is_a_miss_with_one_warning(url, caplog):
    store = RemoteStore(url.format(free_port()), None)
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
