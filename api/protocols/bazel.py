"""Bazel's HTTP cache: files under `cas/` by their digests, and the results of actions under `ac/`."""

import re

from starlette.exceptions import HTTPException

from api.protocols.action_results import EMPTY, Malformed
from api.protocols.bazel_cache import MAX_MESSAGE_BYTES, NAMESPACE, BazelCache, file_name
from api.protocols.key_value import DONE, count_lookup, miss, pattern_of
from api.protocols.names import name_in
from api.rest.blob_transfer import BlobTransfers, bytes_reply
from api.rest.exchanges import Exchange, Reply, Route
from farm.coordination.observer import Observer

_NAME = re.compile(r"(?:[^/]+/)*?(ac|cas)/([0-9a-f]{64})")
# Nearly every request is for such a path, which needs no other check.
_PLAIN_FILE_PATH = re.compile(rf"/{NAMESPACE}/cas/([0-9a-f]{{64}})")


def route(bazel: BazelCache, transfers: BlobTransfers, observer: Observer) -> Route:
    async def download(exchange: Exchange) -> Reply:
        if digest := _file_digest(exchange.path):
            # Bazel takes it that every cache holds the empty file, whether or not anybody has uploaded it.
            if digest == EMPTY.digest:
                return bytes_reply(b"")
            return await transfers.send_by_digest(exchange, NAMESPACE, file_name(digest), digest) or miss(NAMESPACE)
        result = await bazel.read_result(blob) if (blob := await bazel.find_result(name_in(exchange.path))) else None
        # Only action lookups count toward the hit rate, since Bazel asks only for files that a result has named.
        count_lookup(observer, NAMESPACE, exchange, is_hit=result is not None)
        return miss(NAMESPACE) if result is None else bytes_reply(result)

    async def upload(exchange: Exchange) -> Reply:
        if digest := _file_digest(exchange.path):
            await transfers.receive(exchange, NAMESPACE, file_name(digest), digest)
            return DONE
        if exchange.max_body_bytes > MAX_MESSAGE_BYTES:
            exchange.limit_body(MAX_MESSAGE_BYTES, "a result")
        try:
            await bazel.put_result(name_in(exchange.path), await transfers.receive_bytes(exchange))
        except Malformed as error:
            raise HTTPException(400, str(error)) from None
        return DONE

    return Route(pattern_of(NAMESPACE), {"GET": download, "HEAD": download, "PUT": upload})


def _file_digest(path: str) -> str | None:
    """Return the digest in a `cas/` path, or None for an `ac/` path.

    Any prefix before `ac/` keeps projects' results apart. One before `cas/` is ignored, so that files are shared.
    """
    if plain := _PLAIN_FILE_PATH.fullmatch(path):
        return plain[1]
    if not (match := _NAME.fullmatch(name_in(path))):
        raise HTTPException(400, "Bazel's paths end in ac/ or cas/ and a SHA-256: 64 lower-case hexadecimal digits")
    return match[2] if match[1] == "cas" else None
