"""Bazel's HTTP cache: files under `cas/` by their digests, and the results of actions under `ac/`."""

import re
from collections.abc import Collection

from fastapi import APIRouter, HTTPException, Request, Response
from starlette.concurrency import run_in_threadpool

from api.protocols.action_results import EMPTY, Malformed
from api.protocols.bazel_cache import MAX_MESSAGE_BYTES, BazelCache, file_name
from api.protocols.key_value import ANY_NAME, MUTABLE, count_lookup, miss
from api.protocols.names import Name
from api.rest.blob_transfer import BINARY, NO_SNIFFING, immutable_headers, receive_upload, send_blob
from api.rest.hot_blobs import HotBlobs
from cache.namespaces import Namespace
from cache.streams import Spool
from farm.coordination.observer import Observer


def router(namespace: Namespace, bazel: BazelCache, hot: HotBlobs, observer: Observer) -> APIRouter:
    routes, cache = APIRouter(prefix=f"/{namespace.name}", include_in_schema=False), namespace.cache

    def still_cached(digests: Collection[str]) -> set[str]:
        """Return those of the digests that are still under `cas/`, so that `HotBlobs` can drop the others."""
        return {blob.digest for blob in namespace.find(map(file_name, digests)).values()}

    def send_file(digest: str, request: Request) -> Response:
        if digest == EMPTY.digest:
            return Response(media_type=BINARY)
        if not (blob := namespace.get(file_name(digest))) or blob.digest != digest:
            raise miss(namespace)
        # A small file that is fetched often is answered from memory from then on.
        return hot.offer(request, send_blob(cache, request, blob, immutable_headers(digest)), digest, still_cached)

    async def store_result(name: str, body: Spool) -> None:
        if body.size > MAX_MESSAGE_BYTES:
            raise HTTPException(413, f"the body is larger than the limit of {MAX_MESSAGE_BYTES >> 20} MiB for a result")
        contents = body.contents()
        try:
            await bazel.put_result(name, contents if isinstance(contents, bytes) else contents.read())
        except Malformed as error:
            raise HTTPException(400, str(error)) from None

    @routes.api_route(ANY_NAME, methods=["GET", "HEAD"])
    async def download(name: Name, request: Request) -> Response:
        if digest := _file_digest(name):
            return await run_in_threadpool(send_file, digest, request)
        result = await bazel.read_result(blob) if (blob := await bazel.find_result(name)) else None
        # Only action lookups count toward the hit rate, since Bazel asks only for files that a result has named.
        count_lookup(observer, namespace, request, is_hit=result is not None)
        if result is None:
            raise miss(namespace)
        return Response(result, media_type=BINARY, headers=MUTABLE | NO_SNIFFING)

    @routes.put(ANY_NAME)
    async def upload(name: Name, request: Request) -> Response:
        async with receive_upload(cache, request, digest := _file_digest(name)) as body:
            if digest:
                await run_in_threadpool(namespace.put, file_name(digest), body)
            else:
                await store_result(name, body)
        return Response()

    return routes


def _file_digest(name: str) -> str | None:
    """Return the digest in a `cas/` path, or None for an `ac/` path.

    Any prefix before `ac/` keeps projects' results apart. One before `cas/` is ignored, so that files are shared.
    """
    if not (match := re.fullmatch(r"(?:.+/)?(ac|cas)/([0-9a-f]{64})", name)):
        raise HTTPException(400, "Bazel's paths end in ac/ or cas/ and a SHA-256: 64 lower-case hexadecimal digits")
    return match[2] if match[1] == "cas" else None
