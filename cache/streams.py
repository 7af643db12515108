"""Moves blobs of any size into and out of a cache in bounded memory."""

import contextlib
import functools
import hashlib
import tempfile
from collections.abc import Generator, Iterator, Sequence
from typing import BinaryIO

from cache import seals
from cache.entries import Cache
from cache.errors import CacheError, error_for
from cache.stores.directory import DirectoryStore
from cache.stores.store import PIECE_BYTES, Store, blob_name


class Spool:
    """Buffers an incoming blob, in memory or in a temporary file, while its digest is computed.

    The file has no name, so a crash leaves nothing behind. For a store in a folder it becomes the blob's own file.
    """

    def __init__(self, store: Store) -> None:
        self.size = 0
        self._store = store if isinstance(store, DirectoryStore) else None
        self._hasher = hashlib.sha256()
        self._checksum = seals.Checksum()
        self._in_memory = bytearray()
        self._file: BinaryIO | None = None

    @property
    def digest(self) -> str:
        return self._hasher.hexdigest()

    def write(self, piece: bytes) -> None:
        self.hash([piece])
        self.keep([piece])

    def hash(self, pieces: Sequence[bytes]) -> None:
        """Do the half of `write` that computes the digest. Another thread may do the other half meanwhile."""
        for piece in pieces:
            self._hasher.update(piece)

    def keep(self, pieces: Sequence[bytes]) -> None:
        """Do the half of `write` that holds the bytes."""
        self.size += sum(map(len, pieces))
        if self.size <= PIECE_BYTES:
            self._in_memory += b"".join(pieces)
            return
        with self._errors():
            if not self._file:
                self._file = self._store.new_file() if self._store else tempfile.TemporaryFile()  # noqa: SIM115
            for piece in (bytes(self._in_memory), *pieces):
                self._checksum.update(piece)
                self._file.write(piece)
        self._in_memory.clear()

    def contents(self) -> bytes | BinaryIO:
        """Return the blob as bytes if it is small, or else as a file that is positioned at its start."""
        if not self._file:
            return bytes(self._in_memory)
        with self._errors():
            self._file.seek(0)
            self._file.flush()
            descriptor = self._file.fileno()
            seals.seal(descriptor, seals.describe(descriptor, self.digest), self._checksum.hexdigest())
        return self._file

    def close(self) -> None:
        # On a full disk, closing fails to flush bytes that nobody will read anyway.
        with contextlib.suppress(OSError):
            if self._file:
                self._file.close()

    @contextlib.contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            folder = self._store.url if self._store else tempfile.gettempdir()
            raise error_for(error)(f"cannot hold a blob in {folder}: {error.strerror}") from error


def pieces_of(file: BinaryIO) -> Iterator[bytes]:
    """Yield the rest of a file, piece by piece."""
    return iter(functools.partial(file.read, PIECE_BYTES), b"")


def open_verified(cache: Cache, digest: str) -> BinaryIO:
    """Return a blob as an open file that can be mapped and outlives eviction, or raise `MissingBlob`.

    It is the store's own file if there is one, and otherwise a copy without a name in the temporary folder.
    """
    hasher, name = hashlib.sha256(), blob_name(digest)
    with contextlib.ExitStack() as on_failure:
        try:
            if file := cache.store.open_file(name):
                for piece in pieces_of(on_failure.enter_context(file)):
                    hasher.update(piece)
            else:
                file = on_failure.enter_context(tempfile.TemporaryFile())
                with cache.store.open(name) as pieces:
                    if pieces is None:
                        cache.reject(digest, is_absent=True)
                    for piece in pieces:
                        hasher.update(piece)
                        file.write(piece)
            file.seek(0)
        except OSError as error:
            raise CacheError(f"cannot copy the blob {digest} to {tempfile.gettempdir()}: {error.strerror}") from error
        if hasher.hexdigest() != digest:
            cache.reject(digest, is_absent=False)
        on_failure.pop_all()
        return file


def verified_pieces(cache: Cache, digest: str, size: int) -> Generator[bytes]:
    """Yield a blob piece by piece, and raise `MissingBlob` if it is absent or damaged.

    The last piece is held back until the digest has been checked, so nobody ever gets all `size` bytes of a damaged
    blob.
    """
    hasher, received, last_piece = hashlib.sha256(), 0, b""
    with cache.store.open(blob_name(digest)) as pieces:
        for piece in pieces or ():
            hasher.update(piece)
            if (received := received + len(piece)) > size:
                break
            if received < size:
                yield piece
            else:
                last_piece = piece
    if pieces is None or (received, hasher.hexdigest()) != (size, digest):
        cache.reject(digest, is_absent=pieces is None)
    yield last_piece
