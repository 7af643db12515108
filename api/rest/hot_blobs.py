"""Small blobs that many want at once, kept in memory as whole answers.

Only answers to a digest are kept, and only once checked, so what is sent is right even if it has just been evicted.
"""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Container
from dataclasses import dataclass

from fastapi import Request, Response

from cache.entries import Cache

# How long another process's purge or eviction may go unnoticed, and how long a blob stays without being asked for.
_FRESH_SECONDS, _HOT_SECONDS = 1, 10
_MAX_BLOB_BYTES, _MAX_TOTAL_BYTES, _MAX_BLOBS = 256 * 2**10, 32 * 2**20, 4096

# Gives those of some digests that a route still has.
Holder = Callable[[Collection[str]], Container[str]]


@dataclass(slots=True)
class Answer:
    # Its own headers, the empty line and the body.
    message: bytes
    route: str
    digest: str
    holder: Holder
    asked_at: float


class HotBlobs:
    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._changing = threading.Lock()
        self._answers: dict[bytes, Answer] = {}
        self._size = 0
        self._seen_at: dict[bytes, float] = {}
        self._checked_at, self._removals = time.monotonic(), cache.removals

    def answer(self, path: bytes) -> Answer | None:
        """It never waits. Without an answer, the request takes its usual route, which ends in `note`."""
        if (answer := self._answers.get(path)) and self._is_fresh(now := time.monotonic()):
            answer.asked_at = now
            return answer
        return None

    def note(self, request: Request, response: Response, digest: str, holder: Holder) -> Response:
        """A blob is hot from its second GET on. Most are fetched once, and would only take the others' room."""
        body, path, now = getattr(response, "body", b""), request.scope["raw_path"], time.monotonic()
        if 0 < len(body) <= _MAX_BLOB_BYTES and self._changing.acquire(blocking=False):
            try:
                if not self._is_fresh(now):
                    self._check(now)
                has_room = self._size < _MAX_TOTAL_BYTES and len(self._answers) < _MAX_BLOBS
                if has_room and path in self._seen_at and path not in self._answers:
                    headers = b"".join(b"%s: %s\r\n" % header for header in response.raw_headers)
                    route = request.scope["route"].path
                    self._answers[path] = Answer(b"%s\r\n%s" % (headers, body), route, digest, holder, now)
                    self._size += len(body)
                self._seen_at[path] = now
            finally:
                self._changing.release()
        return response

    @property
    def age(self) -> float:
        return time.monotonic() - self._checked_at

    def refresh(self) -> None:
        with self._changing:
            self._check(time.monotonic())

    def _is_fresh(self, now: float) -> bool:
        return now - self._checked_at < _FRESH_SECONDS and self._removals == self._cache.removals

    def _check(self, now: float) -> None:
        """One query for each route, which also counts as a use of what it finds."""
        removals = self._cache.removals
        recent = {path: each for path, each in self._answers.items() if now - each.asked_at < _HOT_SECONDS}
        digests: dict[Holder, set[str]] = defaultdict(set)
        for answer in recent.values():
            digests[answer.holder].add(answer.digest)
        held = {holder: holder(own) for holder, own in digests.items()}
        self._answers = {path: each for path, each in recent.items() if each.digest in held[each.holder]}
        self._size = sum(len(answer.message) for answer in self._answers.values())
        self._seen_at = {path: at for path, at in self._seen_at.items() if now - at < _HOT_SECONDS}
        self._checked_at, self._removals = now, removals
