"""`Upload`, which takes a blob piece by piece, and stores it only if it is the blob that its sender announced.

A small blob stays in memory, and joins a group commit. For a large one, three things go on at once: the event loop
gathers the next pieces, one thread hashes the last ones, and another writes them to a file.
"""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from typing import Self

from cache.blob_service.commits import Commits
from cache.blob_service.threads import Transfer
from cache.namespaces import Blob, Body
from cache.stores.store import PIECE_BYTES, READ_BYTES, Store
from cache.streams import Spool

_SPOOLING_THREADS, _COMMITTING_THREADS = 8, 16
# Pieces are handed to the threads in rounds. Longer rounds are cheaper, but all large uploads share the second size.
_MAX_ROUND_BYTES, _TOTAL_ROUND_BYTES = 4 * 2**20, 16 * 2**20
_MAX_ROUND_PIECES = 1024


class Mismatch(ValueError):
    """An upload's bytes do not have the digest or the size that was announced. Nothing has been stored."""


class Uploads:
    """The state that all uploads share."""

    def __init__(self, store: Store, commits: Commits) -> None:
        self.store = store
        self.commits = commits
        self.spooling = ThreadPoolExecutor(_SPOOLING_THREADS, "kernel-farm-upload")
        # Committing to a bucket takes as long as the upload did, so it must not take the threads of other uploads.
        self.committing = ThreadPoolExecutor(_COMMITTING_THREADS, "kernel-farm-commit")
        self.large: set[Upload] = set()

    @property
    def round_bytes(self) -> int:
        return max(min(_TOTAL_ROUND_BYTES // len(self.large), _MAX_ROUND_BYTES), READ_BYTES)


class Upload:
    """One incoming blob. Close it, or use it in a `with` block: unless it was committed, that leaves nothing behind.

    It may stay open between requests, for a transport that resumes uploads. A piece counts as `received` even if its
    `write` is cancelled.
    """

    def __init__(self, uploads: Uploads, digest: str | None, size: int | None) -> None:
        self.received = 0
        self._uploads, self._digest, self._size = uploads, digest, size
        self._spool = Spool(uploads.store)
        # The rest is used only once the blob has outgrown memory.
        self._transfer: Transfer | None = None
        self._round: list[asyncio.Future[None]] = []
        self._gathered: list[bytes] = []
        self._gathered_bytes = 0

    async def write(self, piece: bytes) -> None:
        """Add a piece, waiting if the disk is behind. Raise `Mismatch` at once if it goes past the announced size."""
        if self._size is not None and self.received + len(piece) > self._size:
            raise Mismatch(f"the body is larger than the {self._size:,} bytes that were announced")
        self.received += len(piece)
        if self.received <= PIECE_BYTES:
            self._spool.write(piece)
            return
        if not self._transfer:
            self._transfer = Transfer(self._uploads.spooling, self._spool.close)
            self._uploads.large.add(self)
        self._gathered.append(piece)
        self._gathered_bytes += len(piece)
        if self._gathered_bytes >= self._uploads.round_bytes or len(self._gathered) >= _MAX_ROUND_PIECES:
            await self._start_round(self._transfer)

    async def commit(self, namespace: str | None = None, name: str = "") -> Blob:
        """Store the blob under a name in a namespace, or else bare. It is a hit as soon as this returns."""
        blob, commits = await self._checked(), self._uploads.commits

        def bodies() -> dict[str, Body]:
            return {name if namespace else blob.digest: Body(blob, self._spool.contents())}

        if self._transfer:
            storing = self._transfer.start(lambda: commits.alone(namespace, bodies()), self._uploads.committing)
            await asyncio.shield(storing)
        else:
            await commits.in_a_batch(namespace, bodies())
        return blob

    async def contents(self) -> bytes:
        """Return the blob in place of storing it, for a message that must be parsed first."""

        def read() -> bytes:
            contents = self._spool.contents()
            return contents if isinstance(contents, bytes) else contents.read()

        await self._checked()
        return await asyncio.shield(self._transfer.start(read)) if self._transfer else read()

    def close(self) -> None:
        if self._transfer and self in self._uploads.large:
            self._uploads.large.remove(self)
            self._transfer.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def _checked(self) -> Blob:
        if self._size not in (None, self.received):
            raise Mismatch(f"the body has {self.received:,} bytes, not {self._size:,}")
        if self._transfer:
            await self._start_round(self._transfer)
            await self._end_round()
        if self._digest not in (None, digest := self._spool.digest):
            raise Mismatch(f"the body's SHA-256 is {digest}, not {self._digest}")
        return Blob(digest, self.received)

    async def _start_round(self, transfer: Transfer) -> None:
        await self._end_round()
        pieces, self._gathered, self._gathered_bytes = self._gathered, [], 0
        self._round = [
            transfer.start(lambda: self._spool.hash(pieces)),
            transfer.start(lambda: self._spool.keep(pieces)),
        ]

    async def _end_round(self) -> None:
        """Wait for the threads. A round that failed stays, so that it fails whatever is tried later."""
        for half in self._round:
            await asyncio.shield(half)
