"""A cache in memory of whole HTTP responses for small blobs that are fetched often.

Routes offer their responses to `HotBlobs.offer`, and `api.rest.connection` sends them again without running a route.
Only verified responses for a digest are kept, so the bytes are right even if the blob has just been evicted.
"""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Container
from dataclasses import dataclass

from fastapi import Request, Response

from cache.entries import Cache

# Another process's purge or eviction may go unnoticed for this long.
_FRESH_SECONDS = 1
# A blob is dropped when nobody has asked for it for this long.
_HOT_SECONDS = 10
_MAX_BLOB_BYTES, _MAX_TOTAL_BYTES, _MAX_BLOBS = 256 * 2**10, 32 * 2**20, 4096

# Each route supplies a function that takes digests, and returns those that are still in its part of the cache.
FindPresent = Callable[[Collection[str]], Container[str]]


@dataclass(slots=True)
class HotResponse:
    # This holds the route's headers, the empty line and the body. The connection adds the status line and the date.
    message: bytes
    route: str
    digest: str
    find_present: FindPresent
    asked_at: float


class HotBlobs:
    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._lock = threading.Lock()
        self._responses: dict[bytes, HotResponse] = {}
        self._size = 0
        self._seen_at: dict[bytes, float] = {}
        self._checked_at, self._removals = time.monotonic(), cache.removals

    def find(self, path: bytes) -> HotResponse | None:
        """Return the response for a path, without ever waiting. On None, the request goes to its route as usual."""
        if (hot := self._responses.get(path)) and self._is_fresh(now := time.monotonic()):
            hot.asked_at = now
            return hot
        return None

    def offer(self, request: Request, response: Response, digest: str, find_present: FindPresent) -> Response:
        """Offer a route's response to be kept in memory, and return it unchanged.

        A blob is kept from its second GET on. Most are fetched only once, and would take the room of the others.
        """
        body, path, now = getattr(response, "body", b""), request.scope["raw_path"], time.monotonic()
        # A HEAD, a 304 and a streamed download have no body here. If another thread has the lock, this GET is not
        # counted.
        if 0 < len(body) <= _MAX_BLOB_BYTES and self._lock.acquire(blocking=False):
            try:
                if not self._is_fresh(now):
                    self._prune(now)
                has_room = self._size < _MAX_TOTAL_BYTES and len(self._responses) < _MAX_BLOBS
                if has_room and path in self._seen_at and path not in self._responses:
                    headers = b"".join(b"%s: %s\r\n" % header for header in response.raw_headers)
                    route = request.scope["route"].path
                    self._responses[path] = HotResponse(b"%s\r\n%s" % (headers, body), route, digest, find_present, now)
                    self._size += len(body)
                self._seen_at[path] = now
            finally:
                self._lock.release()
        return response

    @property
    def age(self) -> float:
        """The seconds since the blobs were last checked against the index."""
        return time.monotonic() - self._checked_at

    def refresh(self) -> None:
        with self._lock:
            self._prune(time.monotonic())

    def _is_fresh(self, now: float) -> bool:
        """Return whether the blobs were checked recently, and this process has removed nothing from the cache since."""
        return now - self._checked_at < _FRESH_SECONDS and self._removals == self._cache.removals

    def _prune(self, now: float) -> None:
        """Drop the blobs that have gone cold or left the cache. Each route's query also marks the rest as used."""
        removals = self._cache.removals
        recent = {path: each for path, each in self._responses.items() if now - each.asked_at < _HOT_SECONDS}
        digests: dict[FindPresent, set[str]] = defaultdict(set)
        for hot in recent.values():
            digests[hot.find_present].add(hot.digest)
        present = {find_present: find_present(of_route) for find_present, of_route in digests.items()}
        self._responses = {path: each for path, each in recent.items() if each.digest in present[each.find_present]}
        self._size = sum(len(hot.message) for hot in self._responses.values())
        self._seen_at = {path: at for path, at in self._seen_at.items() if now - at < _HOT_SECONDS}
        self._checked_at, self._removals = now, removals
