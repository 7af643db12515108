"""Streams a blob in verified pieces. A reader that stalls holds no thread, and one piece in memory.

A blob is checked before its first piece, so that a transport can still answer with a miss, and again as it goes out,
with the last piece held back. The first check is left out only for a very large blob that is unlikely to be damaged:
one in a bucket, which has checksums of its own, or one whose file has a valid seal. See `cache.seals`.
"""

import asyncio
import contextlib
import functools
import hashlib
import os
from collections.abc import AsyncGenerator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import BinaryIO

from cache import seals
from cache.blob_service.lookups import Lookups
from cache.blob_service.threads import Transfer
from cache.entries import Cache
from cache.errors import MissingBlob, error_for
from cache.namespaces import Blob
from cache.stores.store import READ_BYTES, blob_name
from cache.streams import verified_pieces

_ALWAYS_CHECKED_FIRST_BYTES = 64 * 2**20
# A blob with no local file is read once, into memory, if it is within the first size and all are within the second.
_IN_MEMORY_BYTES, _TOTAL_IN_MEMORY_BYTES = 4 * 2**20, 32 * 2**20
_CHECKING_THREADS, _READING_THREADS = 8, 16


class Downloads:
    """The state that all downloads share. It has threads of its own, so that downloads cannot starve other requests."""

    def __init__(self, cache: Cache, lookups: Lookups) -> None:
        self._cache = cache
        self._lookups = lookups
        self._checking = ThreadPoolExecutor(_CHECKING_THREADS, "kernel-farm-check")
        self._reading = ThreadPoolExecutor(_READING_THREADS, "kernel-farm-download")
        self._checks: dict[Blob, asyncio.Future[str | None]] = {}
        self._in_memory = 0

    async def stream(self, blob: Blob, offset: int, length: int | None) -> AsyncGenerator[bytes]:
        """Yield a range of a blob. All of the blob is read, since only the whole has a digest."""
        end, position, last = blob.size if length is None else min(offset + length, blob.size), 0, b""
        async with contextlib.aclosing(await self._source(blob)) as pieces:
            async for piece in pieces:
                wanted = piece[max(offset - position, 0) : max(end - position, 0)]
                position += len(piece)
                if position >= end:
                    last = last or wanted
                elif wanted:
                    yield wanted
        if last:
            yield last

    async def _source(self, blob: Blob) -> AsyncGenerator[bytes]:
        """Return a generator of all of a blob's pieces, which raises at its end, at the latest, if they were wrong."""
        if blob.size <= READ_BYTES:
            return self._from_memory(blob)
        if not self._cache.store.is_remote:
            loop, name = asyncio.get_running_loop(), blob_name(blob.digest)
            if file := await loop.run_in_executor(self._reading, self._cache.store.open_file, name):
                return self._from_file(blob, file)
        if blob.size <= _IN_MEMORY_BYTES and self._in_memory + blob.size <= _TOTAL_IN_MEMORY_BYTES:
            return self._from_memory(blob)
        return self._from_store(blob)

    async def _from_memory(self, blob: Blob) -> AsyncGenerator[bytes]:
        self._in_memory += blob.size
        try:
            if (data := (await self._lookups.read([blob])).get(blob.digest)) is None:
                raise MissingBlob(f"the blob {blob.digest} is damaged or not in the store")
            for start in range(0, len(data), READ_BYTES):
                yield data[start : start + READ_BYTES]
        finally:
            self._in_memory -= blob.size

    async def _from_store(self, blob: Blob) -> AsyncGenerator[bytes]:
        if blob.size <= _ALWAYS_CHECKED_FIRST_BYTES or not self._cache.store.is_remote:
            await self._shared(blob, lambda: self._cache.check(blob.digest))
        pieces = verified_pieces(self._cache, *blob)
        with contextlib.closing(Transfer(self._reading, pieces.close)) as transfer:
            while piece := await asyncio.shield(transfer.start(lambda: next(pieces, b""))):
                yield piece

    async def _from_file(self, blob: Blob, file: BinaryIO) -> AsyncGenerator[bytes]:
        with contextlib.closing(Transfer(self._reading, file.close)) as transfer, self._errors():
            descriptor, checksum = file.fileno(), seals.Checksum()
            expected = seals.sealed_checksum(descriptor, blob.digest)
            if not expected or blob.size <= _ALWAYS_CHECKED_FIRST_BYTES:
                expected = await self._shared(blob, lambda: self._check_file(blob))
            for position in range(0, blob.size, READ_BYTES):
                size = min(READ_BYTES, blob.size - position)
                if _is_cached(descriptor, position) and _is_cached(descriptor, position + size - 1):
                    # Other requests get their turn, even if this one's client keeps up.
                    await asyncio.sleep(0)
                    piece = os.pread(descriptor, size, position)
                else:
                    piece = await asyncio.shield(
                        transfer.start(functools.partial(os.pread, descriptor, size, position))
                    )
                if len(piece) < size:
                    break
                checksum.update(piece)
                yield piece
            if checksum.hexdigest() != expected:
                await asyncio.shield(transfer.start(lambda: self._reject_file(blob, descriptor)))

    def _shared(self, blob: Blob, check: Callable[[], str | None]) -> asyncio.Future[str | None]:
        """Run a check of a whole blob, or join the one that is running."""
        if not (running := self._checks.get(blob)):
            running = self._checks[blob] = asyncio.get_running_loop().run_in_executor(self._checking, check)
            running.add_done_callback(lambda _: self._checks.pop(blob))
        return asyncio.shield(running)

    def _check_file(self, blob: Blob) -> str | None:
        """Return the checksum of a blob's file, or raise `MissingBlob`. A file is sealed once it has passed."""
        if not (file := self._cache.store.open_file(blob_name(blob.digest))):
            self._cache.reject(blob.digest, is_absent=True)
        with file:
            descriptor = file.fileno()
            if (sealed := seals.sealed_checksum(descriptor, blob.digest)) and sealed == _checksum_of(file):
                return sealed
            description, hasher = seals.describe(descriptor, blob.digest), hashlib.sha256()
            checksum = _checksum_of(file, hasher.update)
            if hasher.hexdigest() != blob.digest:
                self._cache.reject(blob.digest, is_absent=False)
            seals.seal(descriptor, description, checksum)
            return checksum

    def _reject_file(self, blob: Blob, descriptor: int) -> None:
        # It may be the seal that is wrong. Then the blob stays, and its next download checks the digest.
        seals.unseal(descriptor)
        self._cache.reject(blob.digest, is_absent=False)

    @contextlib.contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise error_for(error)(f"cannot read from the store {self._cache.store.url}: {error.strerror}") from error


def _checksum_of(file: BinaryIO, also: Callable[[bytes], None] = lambda piece: None) -> str:
    checksum = seals.Checksum()
    file.seek(0)
    while piece := file.read(READ_BYTES):
        checksum.update(piece)
        also(piece)
    return checksum.hexdigest()


def _is_cached(descriptor: int, position: int) -> bool:
    """Return whether this byte of a file can be read without waiting for the disk."""
    try:
        return os.preadv(descriptor, [bytearray(1)], position, os.RWF_NOWAIT) == 1
    except OSError:
        return False
