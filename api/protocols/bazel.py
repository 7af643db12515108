"""Bazel's HTTP cache: files under `cas/` by their digests, and the results of actions under `ac/`."""

import re
from collections.abc import Collection

from fastapi import APIRouter, HTTPException, Request, Response
from starlette.concurrency import run_in_threadpool

from api.protocols.action_results import Malformed, blobs_of_result, blobs_of_tree
from api.protocols.key_value import ANY_NAME, MUTABLE, count_lookup, miss
from api.protocols.names import Name
from api.rest.blob_transfer import BINARY, NO_SNIFFING, immutable_headers, receive_upload, send_blob
from api.rest.hot_blobs import HotBlobs
from cache.errors import MissingBlob
from cache.keys import digest_of
from cache.namespaces import Blob, Namespace
from cache.streams import Spool
from farm.coordination.observer import Observer

# Results and trees are parsed in memory, so they have a limit of their own.
MAX_MESSAGE_BYTES = 32 * 2**20
_EMPTY = digest_of(b"")


def router(namespace: Namespace, hot: HotBlobs, observer: Observer) -> APIRouter:
    routes, cache = APIRouter(prefix=f"/{namespace.name}", include_in_schema=False), namespace.cache

    def has_all(blobs: Collection[Blob]) -> bool:
        """Return whether all are cached. This marks them as used, so they are not evicted before Bazel fetches them.

        The parsers leave out the empty blob, so a result is a hit even if nobody has uploaded that.
        """
        cached = namespace.find(f"cas/{blob.digest}" for blob in blobs)
        return all(cached.get(f"cas/{blob.digest}") == blob for blob in blobs)

    def still_cached(digests: Collection[str]) -> set[str]:
        """Return those of the digests that are still under `cas/`, so that `HotBlobs` can drop the others."""
        return {blob.digest for blob in namespace.find(f"cas/{digest}" for digest in digests).values()}

    def result_if_outputs_cached(name: str) -> bytes | None:
        """Return a result only if all its files are cached too. Given one whose files are gone, Bazel may fail."""
        if not (blob := namespace.get(name)) or blob.size > MAX_MESSAGE_BYTES:
            return None
        try:
            files, trees = blobs_of_result(result := cache.read(blob.digest))
            if not has_all(files | trees) or any(tree.size > MAX_MESSAGE_BYTES for tree in trees):
                return None
            return result if all(has_all(blobs_of_tree(cache.read(tree.digest))) for tree in trees) else None
        except (MissingBlob, Malformed):
            return None

    def store_result(name: str, body: Spool) -> None:
        if body.size > MAX_MESSAGE_BYTES:
            raise HTTPException(413, f"the body is larger than the limit of {MAX_MESSAGE_BYTES >> 20} MiB for a result")
        contents = body.contents()
        # The result is parsed only to reject a malformed one. Its outputs are checked when it is fetched.
        try:
            blobs_of_result(contents if isinstance(contents, bytes) else contents.read())
        except Malformed as error:
            raise HTTPException(400, str(error)) from None
        namespace.put(name, body)

    @routes.api_route(ANY_NAME, methods=["GET", "HEAD"])
    def download(name: Name, request: Request) -> Response:
        if not (digest := _file_digest(name)):
            result = result_if_outputs_cached(name)
            # Only action lookups count toward the hit rate, since Bazel asks only for files that a result has named.
            count_lookup(observer, namespace, request, is_hit=result is not None)
            if result is None:
                raise miss(namespace)
            return Response(result, media_type=BINARY, headers=MUTABLE | NO_SNIFFING)
        # Bazel takes it that every cache holds the empty file, whether or not anybody has uploaded it.
        if digest == _EMPTY:
            return Response(media_type=BINARY)
        if not (blob := namespace.get(f"cas/{digest}")) or blob.digest != digest:
            raise miss(namespace)
        # A small file that is fetched often is answered from memory from then on.
        return hot.offer(request, send_blob(cache, request, blob, immutable_headers(digest)), digest, still_cached)

    @routes.put(ANY_NAME)
    async def upload(name: Name, request: Request) -> Response:
        async with receive_upload(cache, request, digest := _file_digest(name)) as body:
            if digest:
                await run_in_threadpool(namespace.put, f"cas/{digest}", body)
            else:
                await run_in_threadpool(store_result, name, body)
        return Response()

    return routes


def _file_digest(name: str) -> str | None:
    """Return the digest in a `cas/` path, or None for an `ac/` path.

    Any prefix before `ac/` keeps projects' results apart. One before `cas/` is ignored, so that files are shared.
    """
    if not (match := re.fullmatch(r"(?:.+/)?(ac|cas)/([0-9a-f]{64})", name)):
        raise HTTPException(400, "Bazel's paths end in ac/ or cas/ and a SHA-256: 64 lower-case hexadecimal digits")
    return match[2] if match[1] == "cas" else None
