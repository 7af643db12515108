"""Moves blobs between an HTTP exchange and the blob service, for every route that sends or receives files."""

import time

from api.rest.exchanges import Exchange, Reply
from api.rest.hot_blobs import HotBlobs, HotResponse
from cache.blob_service.service import BlobService
from cache.namespaces import Blob
from farm.client.transport import CHECKSUM_HEADER

_BINARY = b"content-type: application/octet-stream\r\nx-content-type-options: nosniff\r\ncontent-length: %d\r\n"
# A PUT may change what a name holds, so no proxy may cache the response.
_MUTABLE = b"cache-control: no-store\r\n"
_IMMUTABLE = b'etag: "%s"\r\ncache-control: max-age=31536000, immutable\r\n'
# Each of these takes a digest, a size and a small body.
_BY_DIGEST = _IMMUTABLE + _BINARY + b"\r\n%s"
_BY_NAME = CHECKSUM_HEADER.lower().encode() + b": %s\r\n" + _MUTABLE + _BINARY + b"\r\n%s"


def empty_reply(status: int) -> Reply:
    return Reply(status, b"content-length: 0\r\n\r\n")


def bytes_reply(data: bytes) -> Reply:
    return Reply(200, b"%s%s\r\n%s" % (_MUTABLE, _BINARY % len(data), data))


class BlobTransfers:
    """Its methods take a name in a namespace, or with no namespace, a bare blob's digest.

    Those that send answer a GET or a HEAD, and return None for a miss. A HEAD or a 304 does not read the blob.
    """

    def __init__(self, blobs: BlobService, hot: HotBlobs) -> None:
        self.blobs = blobs
        self._hot = hot

    async def send_by_name(self, exchange: Exchange, namespace: str, name: str) -> Reply | None:
        """Send whatever a name holds."""
        if exchange.method == "HEAD":
            return _reply(_BY_NAME, blob) if (blob := await self.find(namespace, name)) else None
        if not (fetched := await self.blobs.fetch(namespace, name)):
            return None
        blob, data = fetched
        return self._streamed(exchange, _BY_NAME, blob) if data is None else _reply(_BY_NAME, blob, data)

    async def send_by_digest(self, exchange: Exchange, namespace: str | None, name: str, digest: str) -> Reply | None:
        """Send the blob with this digest. A small one that is fetched often is answered from memory from then on."""
        is_unchanged = (known := exchange.headers.get(b"if-none-match")) and f'"{digest}"'.encode() in known
        if is_unchanged or exchange.method == "HEAD":
            if not (blob := await self.find(namespace, name)) or blob.digest != digest:
                return None
            return Reply(304, _IMMUTABLE % digest.encode() + b"\r\n") if is_unchanged else _reply(_BY_DIGEST, blob)
        target, checked_at, removals = exchange.target, time.monotonic(), self.blobs.cache.removals
        if message := self._hot.message(target):
            if not await self.find(namespace, name):
                self._hot.drop(target)
                return None
            reply = Reply(200, message)
        else:
            if not (fetched := await self.blobs.fetch(namespace, name)) or fetched.blob.digest != digest:
                return None
            blob, data = fetched
            if data is None:
                return self._streamed(exchange, _BY_DIGEST, blob)
            reply = _reply(_BY_DIGEST, blob, data)
        if message or self._hot.is_wanted(target):
            self._hot.keep(target, HotResponse(reply.message, exchange.route.pattern, checked_at, removals))
        return reply

    async def find(self, namespace: str | None, name: str) -> Blob | None:
        return (await self.blobs.find(namespace, [name])).get(name)

    async def receive(self, exchange: Exchange, namespace: str | None, name: str, digest: str | None) -> None:
        """Store a request's body, which must have this digest if one is given."""
        exchange.reserve_file()
        with self.blobs.upload(digest, exchange.declared_size) as upload:
            while piece := await exchange.read():
                await upload.write(piece)
            await upload.commit(namespace, name)

    async def receive_bytes(self, exchange: Exchange) -> bytes:
        """Return a request's body. A large one waits on the disk until it is whole, since its client may stall."""
        exchange.reserve_file()
        with self.blobs.upload(size=exchange.declared_size) as upload:
            while piece := await exchange.read():
                await upload.write(piece)
            return await upload.contents()

    def _streamed(self, exchange: Exchange, form: bytes, blob: Blob) -> Reply:
        exchange.reserve_file()
        return _reply(form, blob)._replace(pieces=self.blobs.stream(blob))


def _reply(form: bytes, blob: Blob, data: bytes = b"") -> Reply:
    return Reply(200, form % (blob.digest.encode(), blob.size, data))
