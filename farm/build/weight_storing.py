"""Puts the weights of an embedded build into its cache, in bounded memory. Those that are there are not read."""

import contextlib
import io
from collections.abc import Iterator, Sequence
from typing import BinaryIO, cast

from cache.entries import Cache
from cache.stores.store import PIECE_BYTES
from cache.streams import Spool
from farm.spec.kernels import Kernel, WeightBytes, checked_pieces

# Small weights are stored together, up to this many bytes at once, which spares transactions and a bucket's latency.
_BATCH_BYTES = 64 * PIECE_BYTES


def store_weights(cache: Cache, kernels: Sequence[Kernel]) -> None:
    if not (weights := {digest: weight for kernel in kernels for digest, weight in kernel.weights.items()}):
        return
    stored = cache.keep_blobs(weights)
    batch: dict[str, tuple[bytes | BinaryIO, int]] = {}
    batch_bytes = 0
    for digest, weight in weights.items():
        if stored.get(digest) == weight.size:
            continue
        if weight.size > _BATCH_BYTES // 4:
            _store_large(cache, digest, weight)
            continue
        batch[digest] = b"".join(checked_pieces(weight, digest)), weight.size
        if (batch_bytes := batch_bytes + weight.size) >= _BATCH_BYTES:
            cache.add_digested(batch)
            batch, batch_bytes = {}, 0
    if batch:
        cache.add_digested(batch)


def _store_large(cache: Cache, digest: str, weight: WeightBytes) -> None:
    if not cache.store.is_remote:
        cache.add_digested({digest: (cast(BinaryIO, _CheckedFile(weight, digest)), weight.size)})
        return
    # A bucket's client seeks in a file and reads it more than once, so it gets a copy that has been checked.
    with contextlib.closing(Spool(cache.store)) as spool:
        for piece in checked_pieces(weight, digest):
            spool.write(piece)
        cache.add_digested({digest: (spool.contents(), weight.size)})


class _CheckedFile(io.RawIOBase):
    """A weight as a file that can be read in order, and again from its start. It raises if the weight has changed."""

    def __init__(self, weight: WeightBytes, digest: str) -> None:
        self._weight, self._digest = weight, digest
        self.seek(0)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if (offset, whence) != (0, io.SEEK_SET):
            raise io.UnsupportedOperation("a weight can be read only from its start")
        self._pieces: Iterator[bytes] = checked_pieces(self._weight, self._digest)
        self._unread = b""
        return 0

    def read(self, size: int = -1) -> bytes:
        if size < 0:
            return self.readall()
        piece = self._unread or next(self._pieces, b"")
        self._unread = piece[size:]
        return piece[:size]
