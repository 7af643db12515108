"""Opens the store that a URL names."""

import functools
import os
from pathlib import Path

from cache.stores.directory import DirectoryStore
from cache.stores.overlay import SEPARATOR, OverlayStore
from cache.stores.s3 import SCHEME, S3Store
from cache.stores.store import Store


def open_store(url: str) -> Store:
    """Open `s3://bucket/prefix`, a folder's absolute path, or an overlay's `url`. Nothing is contacted yet."""
    return _open_in(os.getpid(), url)


@functools.lru_cache(maxsize=8)
def _open_in(process: int, url: str) -> Store:
    """Open a store once in each process: an S3 client takes 135 ms to make, and does not survive a fork.

    `process` serves only as a part of the memo's key.
    """
    if SEPARATOR in url:
        return OverlayStore(*map(open_store, url.split(SEPARATOR)))
    return S3Store(url) if url.startswith(SCHEME) else DirectoryStore(Path(url))
