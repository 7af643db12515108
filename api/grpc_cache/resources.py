"""Reads what a request refers to: a digest, the name of an action's result, or a ByteStream resource's name."""

import re
from typing import NamedTuple

from api.grpc_cache.calls import invalid
from api.protocols import reapi
from api.protocols.action_results import is_valid
from api.protocols.bazel_cache import MAX_MESSAGE_BYTES
from api.protocols.names import MAX_NAME_BYTES
from cache.namespaces import Blob
from farm.spec.settings import format_size

# The largest request holds the largest ActionResult.
MAX_REQUEST_BYTES = MAX_MESSAGE_BYTES + 2**16
# This leaves a quarter of gRPC's usual limit on a message for the digests and the statuses.
MAX_BATCH_BYTES = 3 * 2**20
_BLOB = r"(?:blobs|(?P<zstd>compressed-blobs/zstd))/(?P<hash>[0-9a-f]{64})/(?P<size>[0-9]{1,18})"
_DOWNLOAD = re.compile(rf"(?:.*/)?{_BLOB}")
_UPLOAD = re.compile(rf"(?:.*?/)?uploads/[^/]+/{_BLOB}(?:/.*)?")


class Resource(NamedTuple):
    """A blob that ByteStream moves. Its digest and size are always those of the uncompressed bytes."""

    blob: Blob
    is_compressed: bool


def check_digest_function(function: int) -> None:
    if function not in (reapi.UNKNOWN, reapi.SHA256):
        raise invalid("this server's only digest function is SHA-256")


def blob_of(digest: reapi.Digest) -> Blob:
    if not is_valid(digest):
        raise invalid("a digest is a SHA-256 in 64 lower-case hexadecimal digits, and a size that is not negative")
    return Blob(digest.hash, digest.size_bytes)


def check_size(size: int, max_blob_size: int) -> None:
    if size > max_blob_size:
        raise invalid(f"the blob is larger than the limit of {format_size(max_blob_size)}")


def result_name(instance: str, action: reapi.Digest) -> str:
    """Return the name that the result has over HTTP too, where the instance is a prefix of the path."""
    name = f"{instance}/ac/{blob_of(action).digest}"
    if len(name.encode()) > MAX_NAME_BYTES:
        raise invalid("the instance's name is too long")
    return "/".join(part for part in name.split("/") if part)


def download_resource(name: str) -> Resource:
    return _resource(_DOWNLOAD, name, "[INSTANCE/]")


def upload_resource(name: str) -> Resource:
    return _resource(_UPLOAD, name, "[INSTANCE/]uploads/UUID/")


def _resource(pattern: re.Pattern[str], name: str, prefix: str) -> Resource:
    if len(name) > 2 * MAX_NAME_BYTES or not (match := pattern.fullmatch(name)):
        raise invalid(f"the resource must be {prefix}blobs/SHA256/SIZE or {prefix}compressed-blobs/zstd/SHA256/SIZE")
    return Resource(Blob(match["hash"], int(match["size"])), is_compressed=bool(match["zstd"]))
