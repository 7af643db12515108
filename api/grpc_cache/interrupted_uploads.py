"""Keeps the uploads whose streams have stopped, for a while, so that their clients can resume them."""

import asyncio
from collections.abc import Hashable

from cache.blob_service.uploads import Upload

# Each may hold a file and a buffer. The files come out of the descriptors that the server keeps from connections.
_MAX_UPLOADS = 32
_KEPT_SECONDS = 120


class InterruptedUploads:
    """None of these is in the cache. One that is forgotten leaves nothing behind, and its client starts again."""

    def __init__(self) -> None:
        self._kept: dict[Hashable, tuple[Upload, asyncio.TimerHandle]] = {}

    def keep(self, key: Hashable, upload: Upload) -> None:
        self.forget(key)
        if len(self._kept) >= _MAX_UPLOADS:
            self.forget(next(iter(self._kept)))
        self._kept[key] = upload, asyncio.get_running_loop().call_later(_KEPT_SECONDS, self.forget, key)

    def size(self, key: Hashable) -> int:
        """Return the offset at which an upload can go on, which is 0 if it is not kept."""
        return self._kept[key][0].received if key in self._kept else 0

    def take(self, key: Hashable) -> Upload:
        upload, expiry = self._kept.pop(key)
        expiry.cancel()
        return upload

    def forget(self, key: Hashable) -> None:
        if key in self._kept:
            self.take(key).close()

    def close(self) -> None:
        for key in list(self._kept):
            self.forget(key)
