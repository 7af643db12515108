"""A cache in memory of whole HTTP responses for small blobs that are fetched often.

Only verified responses for a digest are kept, so the bytes are right even if the blob has just been evicted. A response
is fresh for a second after the index last had its blob. Then the next request goes to the index, and renews it.
"""

from collections import OrderedDict
from typing import NamedTuple

from cache.entries import Cache

# Another process's purge or eviction may go unnoticed for this long.
_FRESH_SECONDS = 1
_MAX_TOTAL_BYTES, _MAX_BLOBS = 32 * 2**20, 4096
_MAX_TARGET_BYTES = 256


class HotResponse(NamedTuple):
    message: bytes
    pattern: str
    # These two were noted just before the index was asked.
    checked_at: float
    removals: int


class HotBlobs:
    """Responses by their requests' targets. Only the event loop's thread uses it."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._responses: OrderedDict[bytes, HotResponse] = OrderedDict()
        self._size = 0
        self._seen: set[bytes] = set()

    def find(self, target: bytes, now: float) -> HotResponse | None:
        """Return a response that was checked recently, if this process has removed nothing from the cache since."""
        hot = self._responses.get(target)
        return hot if hot and now - hot.checked_at < _FRESH_SECONDS and hot.removals == self._cache.removals else None

    def message(self, target: bytes) -> bytes | None:
        """Return a response however old, so that renewing it takes no read from the store."""
        return hot.message if (hot := self._responses.get(target)) else None

    def is_wanted(self, target: bytes) -> bool:
        """Count a GET. A blob is kept from its second on, as most are fetched once and would displace others."""
        if target in self._seen:
            return True
        if len(self._seen) >= _MAX_BLOBS:
            self._seen.clear()
        if len(target) <= _MAX_TARGET_BYTES:
            self._seen.add(target)
        return False

    def keep(self, target: bytes, response: HotResponse) -> None:
        """Add or renew a response, and make room by dropping those that were renewed longest ago."""
        self.drop(target)
        self._responses[target] = response
        self._size += len(response.message)
        while self._size > _MAX_TOTAL_BYTES or len(self._responses) > _MAX_BLOBS:
            self.drop(next(iter(self._responses)))

    def drop(self, target: bytes) -> None:
        if dropped := self._responses.pop(target, None):
            self._size -= len(dropped.message)
