"""Streams a blob of any size from a server into a temporary file."""

import contextlib
import hashlib
import tempfile
from typing import BinaryIO
from urllib.parse import quote

import httpx

from cache.errors import CacheError
from farm.client.transport import TransientError, Transport
from farm.errors import ArtifactError

# A server verifies a whole blob before it sends any of it. So it may be silent for this long, plus the time that it
# takes to read the blob at this rate.
_SILENCE_SECONDS, _MIN_BYTES_PER_SECOND = 120, 10 * 2**20


def download_file(transport: Transport, digest: str, folder: str | None) -> BinaryIO:
    """Return a blob as a checked file without a name, in this folder or else in the temporary one.

    Raise `ArtifactError` if the server lacks the blob or has it damaged, and `CacheError` if the disk fails.
    """
    try:
        with contextlib.ExitStack() as on_failure:
            file = on_failure.enter_context(tempfile.TemporaryFile(dir=folder))
            if not _download(transport, digest, file):
                raise ArtifactError(f"the blob {digest} is missing or damaged on {transport.name}")
            file.seek(0)
            on_failure.pop_all()
            return file
    except OSError as error:
        raise CacheError(f"cannot hold a download in {folder or tempfile.gettempdir()}: {error.strerror}") from None


def _download(transport: Transport, digest: str, file: BinaryIO) -> bool:
    """Fill the file, and return whether it has the blob. A download that breaks off starts again."""
    path, furthest = f"/v1/blobs/{quote(digest, safe='')}", 0
    if not (head := transport.request("HEAD", path, allow=404)).is_success:
        return False
    size = int(length) if (length := head.headers.get("content-length", "")).isdecimal() else 0
    timeout = httpx.Timeout(_SILENCE_SECONDS + size / _MIN_BYTES_PER_SECOND, connect=10)

    def attempt() -> bool:
        nonlocal furthest
        hasher = hashlib.sha256()
        file.truncate(file.seek(0))
        with transport.stream("GET", path, allow=404, timeout=timeout) as response:
            for piece in response.iter_bytes():
                hasher.update(piece)
                file.write(piece)
                furthest = max(furthest, file.tell())
        return response.is_success and hasher.hexdigest() == digest

    while True:
        before = furthest
        try:
            return transport.retrying()(attempt)
        except TransientError:
            # The time for retries counts from the first attempt, so a long download uses it up before any outage.
            if furthest == before:
                raise
