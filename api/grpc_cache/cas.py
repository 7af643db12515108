"""The service ContentAddressableStorage, which finds, stores and fetches small blobs in batches."""

import asyncio
import contextlib
import re
from collections.abc import Iterable

from grpc import StatusCode

from api.grpc_cache.calls import USUAL_MESSAGE_BYTES, Call, Refusal, invalid
from api.grpc_cache.compression import Expander, compress
from api.grpc_cache.resources import MAX_BATCH_BYTES, blob_of, check_digest_function, check_size
from api.protocols import reapi
from api.protocols.action_results import is_valid
from api.protocols.bazel_cache import MAX_DIRECTORY_BYTES, NAMESPACE, BazelCache, file_name
from cache.errors import DiskFull
from cache.keys import digest_of
from cache.namespaces import Blob
from farm.serving.deliveries import DeliveryTracker

# A digest takes at least this much on the wire, so no real request has more items than `_MAX_ITEMS`.
_DIGEST_BYTES = 68
_MAX_ITEMS = USUAL_MESSAGE_BYTES // _DIGEST_BYTES
# This is about what one item of a batch takes in memory, apart from its data.
_ITEM_BYTES = 512
_PAGE_BYTES = 2**20
_PAGE_DIRECTORIES = 10_000
# A batch lets other calls run after this many items.
_ITEMS_AT_ONCE = 256
_NOT_FOUND = Refusal(StatusCode.NOT_FOUND, "the blob is not in the cache")


class ContentAddressableStorage:
    def __init__(self, cache: BazelCache, deliveries: DeliveryTracker, max_blob_size: int) -> None:
        self._cache = cache
        self._deliveries = deliveries
        self._max_blob_size = max_blob_size

    async def find_missing(self, call: Call) -> None:
        request = await call.request(reapi.FindMissingBlobsRequest)
        _check_batch(request.digest_function, len(request.blob_digests))
        await call.reserve(_ITEM_BYTES * len(request.blob_digests))
        blobs = dict.fromkeys(map(blob_of, request.blob_digests))
        missing = await self._cache.missing(blobs)
        # The client will not upload the others, and is about to name them in a result or to fetch them.
        if len(missing) < len(blobs):
            self._deliveries.extend_eviction_grace()
        digests = [reapi.Digest(hash=blob.digest, size_bytes=blob.size) for blob in blobs if blob in missing]
        await call.send(reapi.FindMissingBlobsResponse(missing_blob_digests=digests))

    async def batch_update(self, call: Call) -> None:
        # Clients send many full batches at once. Reserving first makes the rest wait on the client's side.
        await call.reserve(2 * USUAL_MESSAGE_BYTES)
        request = await call.request(reapi.BatchUpdateBlobsRequest)
        _check_batch(request.digest_function, len(request.requests))
        total = _total_size(item.digest for item in request.requests)
        await call.reserve(2 * total + _ITEM_BYTES * len(request.requests))
        response, files = reapi.BatchUpdateBlobsResponse(), {}
        for number, item in enumerate(request.requests, 1):
            status = reapi.Status()
            try:
                files[file_name(item.digest.hash)] = await self._contents_of(item)
            except Refusal as refusal:
                status = _status_of(refusal)
            response.responses.add(digest=item.digest, status=status)
            if number % _ITEMS_AT_ONCE == 0:
                await asyncio.sleep(0)
        try:
            if files:
                await self._cache.blobs.put(NAMESPACE, files)
        except DiskFull as error:
            for answer in response.responses:
                if not answer.status.code:
                    answer.status.CopyFrom(_status_of(Refusal(StatusCode.RESOURCE_EXHAUSTED, str(error))))
        await call.send(response)

    async def batch_read(self, call: Call) -> None:
        request = await call.request(reapi.BatchReadBlobsRequest)
        _check_batch(request.digest_function, len(request.digests))
        await call.reserve(4 * _total_size(request.digests) + _ITEM_BYTES * len(request.digests))
        contents = await self._cache.read(_valid_blobs(request.digests))
        response, accepts_zstd = reapi.BatchReadBlobsResponse(), reapi.ZSTD in request.acceptable_compressors
        for number, digest in enumerate(request.digests, 1):
            answer = response.responses.add(digest=digest, status=reapi.Status())
            try:
                data = contents[blob_of(digest)]
            except (Refusal, KeyError) as error:
                answer.status.CopyFrom(_status_of(error if isinstance(error, Refusal) else _NOT_FOUND))
            else:
                if accepts_zstd and len(compressed := await compress(data)) < len(data):
                    data, answer.compressor = compressed, reapi.ZSTD
                answer.data = data
            if number % _ITEMS_AT_ONCE == 0:
                await asyncio.sleep(0)
        if contents:
            self._deliveries.extend_eviction_grace()
        await call.send(response)

    async def get_tree(self, call: Call) -> None:
        """Send every Directory below a root, in pages. A page's token is the number of directories before it."""
        request = await call.request(reapi.GetTreeRequest)
        check_digest_function(request.digest_function)
        root = blob_of(request.root_digest)
        if request.page_size < 0 or not re.fullmatch("[0-9]{0,9}", request.page_token):
            raise invalid("the page's size is negative, or its token is not one that this server gave")
        start, page_size = int(request.page_token or 0), min(request.page_size or _PAGE_DIRECTORIES, _PAGE_DIRECTORIES)
        await call.reserve(3 * MAX_DIRECTORY_BYTES)
        if await self._cache.missing([root]):
            raise Refusal(StatusCode.NOT_FOUND, "the root is not in the cache")
        page, page_bytes, count = reapi.GetTreeResponse(), 0, 0
        async with contextlib.aclosing(self._cache.walk(root)) as directories:
            async for message, _, _ in directories:
                self._deliveries.extend_eviction_grace()
                if page.directories and (len(page.directories) == page_size or page_bytes + len(message) > _PAGE_BYTES):
                    page.next_page_token = str(count)
                    await call.send(page)
                    page, page_bytes = reapi.GetTreeResponse(), 0
                if count >= start:
                    page.directories.append(message)
                    page_bytes += len(message)
                count += 1
        if not count:
            raise Refusal(StatusCode.NOT_FOUND, "the root is damaged, and no longer in the cache")
        await call.send(page)

    async def _contents_of(self, item: reapi.BatchUpdateBlobsRequest.Request) -> bytes:
        """Return an item's uncompressed bytes, if they match its digest."""
        blob, data = blob_of(item.digest), item.data
        check_size(blob.size, self._max_blob_size)
        if item.compressor == reapi.ZSTD:
            expander = Expander(blob.size)
            data = b"".join([piece async for piece in expander.expand(data)])
            expander.check_complete()
        elif item.compressor != reapi.IDENTITY:
            raise invalid("this server's only compressor is zstd")
        if (actual := Blob(digest_of(data), len(data))) != blob:
            raise invalid(f"the data's digest is {actual.digest}/{actual.size}")
        return data


def _check_batch(function: int, items: int) -> None:
    check_digest_function(function)
    if items > _MAX_ITEMS:
        raise invalid(f"a request has at most {_MAX_ITEMS:,} digests")


def _total_size(digests: Iterable[reapi.Digest]) -> int:
    if (total := sum(max(digest.size_bytes, 0) for digest in digests)) > MAX_BATCH_BYTES:
        raise invalid(f"the blobs of a batch have at most {MAX_BATCH_BYTES:,} bytes in all: use ByteStream")
    return total


def _valid_blobs(digests: Iterable[reapi.Digest]) -> list[Blob]:
    return [blob_of(digest) for digest in digests if is_valid(digest)]


def _status_of(refusal: Refusal) -> reapi.Status:
    return reapi.Status(code=refusal.status.value[0], message=str(refusal))
