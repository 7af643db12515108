"""Compresses and expands blobs with zstd, piece by piece, in bounded memory and without holding up the event loop."""

import asyncio
import sys
from collections.abc import AsyncIterator

from api.grpc_cache.calls import invalid
from cache.stores.store import READ_BYTES

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

# Blobs are stored uncompressed, so each download pays for its compression. This level keeps up with a network.
_LEVEL = 1
COMPRESSOR_BYTES = 2 * 2**20
# zstd's format recommends that every decoder support this window, and levels up to 19 need no more.
_WINDOW_LOG = 23
_INLINE_BYTES = 32 * 2**10


def expander_bytes(size: int) -> int:
    """Return the memory that expanding takes. Only the part of the window that has been written to takes any."""
    return min(size, 2**_WINDOW_LOG)


async def compress(data: bytes) -> bytes:
    if len(data) <= _INLINE_BYTES:
        return zstd.compress(data, _LEVEL)
    return await asyncio.to_thread(zstd.compress, data, _LEVEL)


async def compress_stream(pieces: AsyncIterator[bytes], size: int) -> AsyncIterator[bytes]:
    """Yield one frame, which holds the `size` bytes of these pieces."""
    compressor = zstd.ZstdCompressor(_LEVEL)
    compressor.set_pledged_input_size(size)
    async for piece in pieces:
        if compressed := await asyncio.to_thread(compressor.compress, piece):
            yield compressed
    yield compressor.flush()


class Expander:
    """Expands any number of frames, which may be cut anywhere, and which must not hold more than `size` bytes."""

    def __init__(self, size: int) -> None:
        self._room = size
        # Frames can be empty, so the input needs a limit of its own. No real compressor comes near this one.
        self._input_room = 2 * size + 2**16
        # A frame may claim any window if the whole blob is smaller than the largest that is allowed.
        self._options: dict[int, int] = {}
        if size > 2**_WINDOW_LOG:
            self._options[zstd.DecompressionParameter.window_log_max] = _WINDOW_LOG
        self._frame: zstd.ZstdDecompressor | None = None

    async def expand(self, data: bytes) -> AsyncIterator[bytes]:
        self._input_room -= len(data)
        if self._input_room < 0:
            raise invalid("the compressed data is far larger than the blob")
        for start in range(0, len(data), _INLINE_BYTES):
            unread = data[start : start + _INLINE_BYTES]
            while unread or (self._frame and not self._frame.needs_input):
                piece, unread = self._step(unread)
                if piece:
                    yield piece
                await asyncio.sleep(0)

    def check_complete(self) -> None:
        if self._frame:
            raise invalid("the compressed data ends in the middle of a frame")

    def _step(self, data: bytes) -> tuple[bytes, bytes]:
        """Return the next piece, and whatever part of `data` lies beyond the end of the frame."""
        frame = self._frame or zstd.ZstdDecompressor(options=self._options)
        try:
            piece = frame.decompress(data, min(READ_BYTES, self._room + 1))
        except zstd.ZstdError as error:
            raise invalid(f"the data is not zstd that this server can read: {error}") from None
        self._room -= len(piece)
        if self._room < 0:
            raise invalid("the compressed data expands past the size in its digest")
        self._frame = None if frame.eof else frame
        return piece, frame.unused_data
