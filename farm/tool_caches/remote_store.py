"""Gets and puts bytes by name in a server's caches for other tools. A failure of any kind is a miss.

A cache must never cost much more than the compilation that it saves, so the client has a small store of patience. Slow
requests use it up, and fast ones restore it. When it runs out, or a request fails, the server is given a rest.
"""

import concurrent.futures
import contextlib
import hashlib
import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import quote

from farm.client.transport import CHECKSUM_HEADER, Transport
from farm.errors import AccessDenied, FarmUnavailable, UsageError
from farm.fork_locks import IMPORTING

_log = logging.getLogger(__name__)
# This is the longest silence within a request, and the most that slow requests may lose in all.
_PATIENCE_SECONDS = 5.0
# A request uses up patience once it has had this long, plus the time that its bytes take at the slowest rate.
_ROUND_TRIP_SECONDS = 0.25
_SLOWEST_BYTES_PER_SECOND = 2**20
# The server is silent while it moves an upload to its store, which is allowed to be this slow.
_STORED_BYTES_PER_SECOND = 20 * 2**20
# A rest doubles with each failure in a row.
_FIRST_REST_SECONDS, _LONGEST_REST_SECONDS = 60.0, 900.0
_PIECE_BYTES = 2**18


class _Deadline:
    """The time by which a request must end. It moves back as long as bytes keep moving."""

    def __init__(self, seconds: float) -> None:
        self._time = time.monotonic() + seconds

    def seconds_left(self) -> float:
        return self._time - time.monotonic()

    def extend(self, moved_bytes: int) -> None:
        """Credit some progress, or raise if it comes too late, which ends a request that nobody waits for any more."""
        if self.seconds_left() <= 0:
            raise TimeoutError
        self._time += moved_bytes / _SLOWEST_BYTES_PER_SECOND


class RemoteStore:
    """A server's caches, in which a name is `NAMESPACE/KEY`. `store_for` gives the process's one instance.

    It holds no lock, so a fork may come at any time. A race between threads can only change the length of a rest.
    """

    def __init__(self, url: str, token: str | None) -> None:
        self._url, self._token = url, token
        # These are keyed by process id, since a forked child must not use its parent's sockets.
        self._transports: dict[int, Transport] = {}
        self._patience = _PATIENCE_SECONDS
        self._next_rest = _FIRST_REST_SECONDS
        self._resting_until = 0.0
        self._read_only_namespaces: set[str] = set()
        self._warnings: dict[str, object] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """Tell a worker process of an outage, so that it neither waits for the server nor warns again."""
        return store_for, (self._url, self._token), (self._resting_until, self._warnings.copy())

    def __setstate__(self, state: tuple[float, dict[str, object]]) -> None:
        resting_until, warnings = state
        self._resting_until = max(self._resting_until, resting_until)
        self._warnings |= warnings

    def get(self, name: str) -> bytes | None:
        """Return what a name holds, once its checksum has been verified."""
        if time.monotonic() < self._resting_until:
            return None
        try:
            return self._within_deadline(lambda transport, deadline: _download(transport, name, deadline))
        except Exception as error:
            self._rest(error)
            return None

    def put(self, name: str, data: bytes) -> None:
        namespace = name.partition("/")[0]
        if time.monotonic() < self._resting_until or namespace in self._read_only_namespaces:
            return
        try:
            self._within_deadline(lambda transport, deadline: _upload(transport, name, data, deadline))
        except AccessDenied as error:
            self._read_only_namespaces.add(namespace)
            # A token that only reads is somebody's choice, whereas a missing one is probably an oversight.
            _log.log(logging.INFO if self._token else logging.WARNING, "kernel-farm's cache is read-only: %s", error)
        except UsageError as error:
            self._warn_once("kernel-farm's cache refused an entry: %s", error)
        except Exception as error:
            self._rest(error)

    def _within_deadline(self, request: Callable[[Transport, _Deadline], bytes | None]) -> bytes | None:
        """Make a request from another thread, since a socket's time-out stops neither a trickle nor a DNS lookup."""
        transport = self._transport()
        deadline = _Deadline(self._patience + _ROUND_TRIP_SECONDS)
        answer: concurrent.futures.Future[bytes | None] = concurrent.futures.Future()

        def run() -> None:
            try:
                answer.set_result(request(transport, deadline))
            except Exception as error:
                answer.set_exception(error)

        threading.Thread(target=run, name="kernel-farm-cache", daemon=True).start()
        with contextlib.suppress(TimeoutError):
            while not answer.done() and deadline.seconds_left() > 0:
                concurrent.futures.wait([answer], deadline.seconds_left())
            result = answer.result(timeout=0)
            self._patience = min(max(deadline.seconds_left(), 0), _PATIENCE_SECONDS)
            if self._patience == _PATIENCE_SECONDS:
                self._next_rest = _FIRST_REST_SECONDS
            return result
        raise FarmUnavailable(f"the farm at {transport.name} is too slow")

    def _transport(self) -> Transport:
        """Return this process's connections. They are made at the first request, so that a bad URL is a miss too."""
        if (pid := os.getpid()) not in self._transports:
            with IMPORTING:
                self._transports = {pid: Transport(self._url, self._token, retry_seconds=0, timeout=_PATIENCE_SECONDS)}
        return self._transports[pid]

    def _rest(self, error: Exception) -> None:
        # Requests that fail together count as one failure.
        if time.monotonic() >= self._resting_until:
            self._resting_until = time.monotonic() + self._next_rest
            self._next_rest = min(2 * self._next_rest, _LONGEST_REST_SECONDS)
            self._patience = _PATIENCE_SECONDS
        self._warn_once("kernel-farm's cache is not used until it works again: %s", error)

    def _warn_once(self, message: str, error: Exception) -> None:
        # `setdefault` is atomic, so only one thread finds its own mark there.
        is_first = self._warnings.setdefault(message, mark := object()) is mark
        _log.log(logging.WARNING if is_first else logging.INFO, message, error)


_stores: dict[tuple[str, str | None], RemoteStore] = {}


def store_for(url: str, token: str | None) -> RemoteStore:
    """Return the store that all of this process's tools share, so that one outage costs one wait and one warning."""
    return _stores.setdefault((url, token), RemoteStore(url, token))


def _download(transport: Transport, name: str, deadline: _Deadline) -> bytes | None:
    with transport.stream("GET", f"/{quote(name)}", allow=404) as response:
        pieces = []
        # A miss's body is read too, so that the connection can be used again.
        for piece in response.iter_bytes():
            deadline.extend(len(piece))
            pieces.append(piece)
    if not response.is_success:
        return None
    data = b"".join(pieces)
    if hashlib.sha256(data).hexdigest() != response.headers.get(CHECKSUM_HEADER):
        raise FarmUnavailable(f"{transport.name} sent an entry whose checksum is wrong or missing")
    return data


def _upload(transport: Transport, name: str, data: bytes, deadline: _Deadline) -> None:
    def pieces() -> Iterator[bytes]:
        for start in range(0, len(data), _PIECE_BYTES):
            yield (piece := data[start : start + _PIECE_BYTES])
            deadline.extend(len(piece))

    headers = {CHECKSUM_HEADER: hashlib.sha256(data).hexdigest(), "Content-Length": str(len(data))}
    silence = _PATIENCE_SECONDS + len(data) / _STORED_BYTES_PER_SECOND
    # httpx takes the time-outs for connecting, reading, writing and waiting for a free connection.
    timeout = (_PATIENCE_SECONDS, silence, _PATIENCE_SECONDS, _PATIENCE_SECONDS)
    with transport.stream("PUT", f"/{quote(name)}", content=pieces(), headers=headers, timeout=timeout) as response:
        response.read()
