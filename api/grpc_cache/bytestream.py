"""The service ByteStream, which moves one blob of any size in pieces, plain or compressed with zstd."""

import asyncio
import contextlib
from collections.abc import Hashable

from grpc import StatusCode

from api.grpc_cache.call_limits import SMALL_BYTES
from api.grpc_cache.calls import Call, Refusal, Stopped, invalid
from api.grpc_cache.compression import COMPRESSOR_BYTES, Expander, compress, compress_stream, expander_bytes
from api.grpc_cache.interrupted_uploads import InterruptedUploads
from api.grpc_cache.resources import MAX_REQUEST_BYTES, Resource, check_size, download_resource, upload_resource
from api.protocols import reapi
from api.protocols.action_results import EMPTY
from api.protocols.bazel_cache import NAMESPACE, BazelCache, file_name
from cache.blob_service.uploads import Upload
from cache.stores.store import PIECE_BYTES, READ_BYTES
from farm.serving.deliveries import DeliveryTracker

# A piece of a download exists as itself, as a message, on the wire, and in grpcio.
_COPIES = 4
_UPLOAD_BUFFER_BYTES = 2 * PIECE_BYTES


class ByteStream:
    def __init__(self, cache: BazelCache, deliveries: DeliveryTracker, max_blob_size: int) -> None:
        self._cache = cache
        self._deliveries = deliveries
        self._max_blob_size = max_blob_size
        self._interrupted = InterruptedUploads()

    def close(self) -> None:
        self._interrupted.close()

    async def read(self, call: Call) -> None:
        request = await call.request(reapi.ReadRequest)
        blob, is_compressed = download_resource(request.resource_name)
        offset, limit = request.read_offset, request.read_limit
        if not 0 <= offset <= blob.size:
            raise Refusal(StatusCode.OUT_OF_RANGE, f"the offset {offset:,} is outside the blob's {blob.size:,} bytes")
        if limit < 0 or (limit and is_compressed):
            raise invalid("a limit cannot be negative, and a compressed read cannot have one")
        length = min(limit or blob.size, blob.size - offset)

        if blob.size <= READ_BYTES:
            await call.reserve(_COPIES * blob.size)
            if (data := await self._cache.read_small(blob)) is None:
                raise _not_found()
            data = data[offset : offset + length]
            await self._send(call, await compress(data) if is_compressed else data)
            return
        if await self._cache.missing([blob]):
            raise _not_found()
        await call.reserve(_COPIES * READ_BYTES + is_compressed * COMPRESSOR_BYTES, with_file=True)
        async with contextlib.aclosing(self._cache.blobs.stream(blob, offset, length)) as pieces:
            async for piece in compress_stream(pieces, length) if is_compressed else pieces:
                await self._send(call, piece)

    async def write(self, call: Call) -> None:
        first = await call.request(reapi.WriteRequest, MAX_REQUEST_BYTES)
        blob, is_compressed = resource = upload_resource(first.resource_name)
        check_size(blob.size, self._max_blob_size)
        key = _upload_key(call, first.resource_name)
        # The protocol has a size that means "already there", since a compressed upload's real one is unknown.
        exists = blob != EMPTY and not await self._cache.missing([blob])
        size_if_exists = -1 if is_compressed else blob.size
        # If all the data has come anyway, it is checked and stored, which repairs a damaged copy.
        if exists and not (first.finish_write and first.write_offset == 0):
            self._interrupted.forget(key)
            await call.send(reapi.WriteResponse(committed_size=size_if_exists))
            return
        end = await self._receive(call, first, resource, key)
        await call.send(reapi.WriteResponse(committed_size=size_if_exists if exists else end))

    async def query_write_status(self, call: Call) -> None:
        """Say where an upload can go on.

        An unknown one has the size 0. ByteStream asks for NOT_FOUND there, on which Bazel would give the upload up.
        """
        request = await call.request(reapi.QueryWriteStatusRequest)
        blob = upload_resource(request.resource_name).blob
        is_complete = not await self._cache.missing([blob])
        size = blob.size if is_complete else self._interrupted.size(_upload_key(call, request.resource_name))
        await call.send(reapi.QueryWriteStatusResponse(committed_size=size, complete=is_complete))

    async def _send(self, call: Call, data: bytes) -> None:
        # Each piece counts, so that eviction keeps sparing results all through a long download.
        self._deliveries.extend_eviction_grace()
        if data:
            await call.send(reapi.ReadResponse(data=data))

    async def _receive(self, call: Call, request: reapi.WriteRequest, resource: Resource, key: Hashable) -> int:
        """Store the blob that starts with this request, and return the offset after its last.

        The first offset counts uncompressed bytes. Each later one adds the bytes that were sent, compressed or not.
        """
        name, offset = request.resource_name, request.write_offset
        upload = self._upload_at(offset, resource, key)
        sink = _Sink(call, upload, resource)
        try:
            while True:
                if request.resource_name not in ("", name):
                    raise invalid("the resource's name has changed in the middle of the stream")
                if request.write_offset != offset:
                    raise invalid(f"the request's offset is {request.write_offset:,}, but the stream is at {offset:,}")
                offset += await sink.add(request.data)
                following = await call.next_request(reapi.WriteRequest, MAX_REQUEST_BYTES)
                if request.finish_write:
                    break
                if following is None:
                    raise Stopped(StatusCode.INVALID_ARGUMENT, "the stream has ended without finish_write")
                request = following
            if following is not None:
                raise invalid("a request has come after the one with finish_write")
            sink.check_complete()
            await upload.commit(NAMESPACE, file_name(resource.blob.digest))
        except BaseException as error:
            # A client that has stopped, stalled or lost its connection has done nothing to spoil what it sent.
            if isinstance(error, Stopped | asyncio.CancelledError) and upload.received and not request.finish_write:
                self._interrupted.keep(key, upload)
            else:
                upload.close()
            raise
        upload.close()
        return offset

    def _upload_at(self, offset: int, resource: Resource, key: Hashable) -> Upload:
        """Resume an upload where it stopped, or start it again from 0. Any other offset discards it."""
        expected = self._interrupted.size(key)
        if offset == expected != 0:
            return self._interrupted.take(key)
        self._interrupted.forget(key)
        if offset != 0:
            raise invalid(f"the upload cannot go on at {offset:,}, since {expected:,} bytes had come: start it again")
        return self._cache.blobs.upload(resource.blob.digest, resource.blob.size)


class _Sink:
    """Passes the data of one stream's requests on to its upload, uncompressed."""

    def __init__(self, call: Call, upload: Upload, resource: Resource) -> None:
        self._call = call
        self._upload = upload
        size = resource.blob.size
        self._expander = Expander(size - upload.received) if resource.is_compressed else None
        self._unreserved = min(size, _UPLOAD_BUFFER_BYTES) + resource.is_compressed * expander_bytes(size)

    async def add(self, data: bytes) -> int:
        """Add one request's data, and return its size on the wire."""
        # A stream that stalls near its start should not be in anybody's way. But a few bytes can expand to any size.
        if self._unreserved > SMALL_BYTES and (self._expander or self._upload.received + len(data) > SMALL_BYTES):
            await self._call.reserve(self._unreserved, with_file=True)
            self._unreserved = 0
        if self._expander:
            async for piece in self._expander.expand(data):
                await self._upload.write(piece)
        else:
            await self._upload.write(data)
        return len(data)

    def check_complete(self) -> None:
        if self._expander:
            self._expander.check_complete()


def _not_found() -> Refusal:
    return Refusal(StatusCode.NOT_FOUND, "the blob is not in the cache")


def _upload_key(call: Call, resource_name: str) -> Hashable:
    """Name an upload, so that nobody but its sender can resume or discard it."""
    return call.caller.name, resource_name
