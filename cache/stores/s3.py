"""An object store in an S3 bucket, which must exist already.

boto3 finds the endpoint, the region and the credentials in its usual ways, except that it asks EC2's metadata server
only if AWS_EC2_METADATA_DISABLED is `false`.
"""

import base64
import contextlib
import functools
import hashlib
import io
import os
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from http import HTTPStatus
from typing import Any, BinaryIO

from cache.errors import CacheError, DiskFull, Outage
from cache.stores.store import PIECE_BYTES, READ_BYTES, Item, ListedObject, Outcome, Store

SCHEME = "s3://"
_PARALLEL_REQUESTS = 16
_MAX_DELETED_AT_ONCE = 1000
# One PUT takes at most 5 GiB, and must start again after any failure. So an object of this size goes up in parts.
_MULTIPART_BYTES = 64 * 2**20
# Each multipart upload holds this many parts of 8 MiB in memory, and only this many uploads run at once.
_PARALLEL_PARTS = _PARALLEL_MULTIPART_UPLOADS = 3
_FULL_CODES = ("XMinioStorageFull", "XMinioAdminBucketQuotaExceeded", "QuotaExceeded", "InsufficientCapacity")
_TRANSIENT_CODES = ("RequestTimeout", "SlowDown", "BadDigest", "XAmzContentChecksumMismatch", "ExpiredToken")


class S3Store(Store):
    is_remote = True

    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/")
        self._bucket, _, self._prefix = f"{self.url}/".removeprefix(SCHEME).partition("/")
        self._connecting = threading.Lock()
        self._connected: Any = None
        self._requests = ThreadPoolExecutor(_PARALLEL_REQUESTS, "kernel-farm-s3")
        self._multipart_uploads = threading.Semaphore(_PARALLEL_MULTIPART_UPLOADS)

    def put(self, objects: Mapping[str, bytes | BinaryIO]) -> None:
        small = {name: contents for name, contents in objects.items() if _length(contents) < _MULTIPART_BYTES}
        # Reading the results waits for every upload, and raises the first error.
        for _ in self.in_parallel(lambda name: self._put(name, small[name]), small):
            pass
        # These take long, so they stay in the caller's thread and leave the shared ones to other requests.
        for name, contents in objects.items():
            if name not in small:
                self._put_in_parts(name, io.BytesIO(contents) if isinstance(contents, bytes) else contents)

    def flush(self, names: Collection[str]) -> None:
        """Do nothing: an object is durable once its PUT is answered."""

    @contextlib.contextmanager
    def open(self, name: str) -> Iterator[Iterator[bytes] | None]:
        with contextlib.ExitStack() as opened:
            pieces = None
            with self._errors("read from"), contextlib.suppress(self._client.exceptions.NoSuchKey):
                body = self._client.get_object(Bucket=self._bucket, Key=self._prefix + name)["Body"]
                opened.callback(body.close)
                pieces = self._pieces(body)
            yield pieces

    def get_range(self, name: str, offset: int, size: int) -> bytes | None:
        wanted = {"Bucket": self._bucket, "Key": self._prefix + name, "Range": f"bytes={offset}-{offset + size - 1}"}
        with self._errors("read from"):
            try:
                with contextlib.closing(self._client.get_object(**wanted)["Body"]) as body:
                    return bytes(body.read())
            except self._client.exceptions.NoSuchKey:
                return None
            except self._client.exceptions.ClientError as error:
                if error.response["ResponseMetadata"]["HTTPStatusCode"] != HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                    raise
        return b""

    def in_parallel(self, request: Callable[[Item], Outcome], items: Iterable[Item]) -> Iterator[Outcome]:
        listed = [*items]
        return self._requests.map(request, listed) if len(listed) > 1 else map(request, listed)

    def known_missing(self, sizes: Mapping[str, int]) -> set[str]:
        return set()

    def find_missing(self, sizes: Mapping[str, int]) -> set[str]:
        stored_sizes = self.in_parallel(self._size_of, sizes)
        return {name for name, size in zip(sizes, stored_sizes, strict=True) if size != sizes[name]}

    def list(self, folder: str, digit: str) -> Iterator[ListedObject]:
        with self._errors("list"):
            paginator = self._client.get_paginator("list_objects_v2")
            for page in paginator.paginate(Bucket=self._bucket, Prefix=f"{self._prefix}{folder}/{digit}"):
                for each in page.get("Contents", ()):
                    yield ListedObject(
                        each["Key"].removeprefix(self._prefix), each["Size"], each["LastModified"].timestamp()
                    )

    def delete(self, names: Collection[str]) -> None:
        keys = [{"Key": self._prefix + name} for name in names]
        for start in range(0, len(keys), _MAX_DELETED_AT_ONCE):
            with self._errors("delete from"):
                request = {"Objects": keys[start : start + _MAX_DELETED_AT_ONCE], "Quiet": True}
                for refusal in self._client.delete_objects(Bucket=self._bucket, Delete=request).get("Errors", ()):
                    raise CacheError(f"cannot delete from the store {self.url}: {refusal['Message']}")

    def _put(self, name: str, contents: bytes | BinaryIO) -> None:
        with self._errors("write to"):
            self._client.put_object(
                Bucket=self._bucket, Key=self._prefix + name, Body=contents, ContentMD5=_md5(contents)
            )

    def _put_in_parts(self, name: str, contents: BinaryIO) -> None:
        """Make a multipart upload. boto3 chooses the parts' size, and aborts the upload if a part fails for good."""
        from boto3.s3.transfer import TransferConfig

        # Only the classic client sends its requests through the handler that adds Content-MD5.
        settings = TransferConfig(
            multipart_threshold=1, max_concurrency=_PARALLEL_PARTS, preferred_transfer_client="classic"
        )
        settings.max_in_memory_upload_chunks = _PARALLEL_PARTS
        with self._multipart_uploads, self._errors("write to"):
            self._client.upload_fileobj(contents, self._bucket, self._prefix + name, Config=settings)

    def _size_of(self, name: str) -> int | None:
        """Return an object's size, or None if it is absent.

        The answer to a HEAD has no body, so a missing bucket looks the same. `Cache.forget` reads before it removes.
        """
        with self._errors("read from"):
            try:
                return int(self._client.head_object(Bucket=self._bucket, Key=self._prefix + name)["ContentLength"])
            except self._client.exceptions.ClientError as error:
                if error.response["ResponseMetadata"]["HTTPStatusCode"] != 404:
                    raise
        return None

    def _pieces(self, body: Any) -> Iterator[bytes]:
        with self._errors("read from"):
            yield from body.iter_chunks(READ_BYTES)

    @property
    def _client(self) -> Any:
        with self._connecting:
            self._connected = self._connected or _new_client()
            return self._connected

    @contextlib.contextmanager
    def _errors(self, doing: str) -> Iterator[None]:
        """Turn boto3's exceptions into the kinds of `CacheError`."""
        from botocore import exceptions

        failed = f"cannot {doing} the store {self.url}"
        try:
            yield
        except exceptions.ClientError as error:
            code, status = error.response["Error"].get("Code"), error.response["ResponseMetadata"]["HTTPStatusCode"]
            is_transient = status >= 500 or status == 429 or code in _TRANSIENT_CODES
            kind = DiskFull if code in _FULL_CODES else Outage if is_transient else CacheError
            raise kind(f"{failed}: {error.response['Error'].get('Message')} ({code})") from None
        except exceptions.NoCredentialsError:
            advice = "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_EC2_METADATA_DISABLED=false on EC2"
            raise CacheError(f"{failed}: there are no credentials: {advice}") from None
        except (exceptions.ConnectionError, exceptions.HTTPClientError, exceptions.IncompleteReadError) as error:
            raise Outage(f"{failed}: {error}") from None
        except (exceptions.BotoCoreError, ValueError) as error:
            raise CacheError(f"{failed}: {error}") from None


def _new_client() -> Any:
    import boto3
    import botocore.config
    import botocore.session

    session = botocore.session.get_session()
    # By default boto3 asks a cloud metadata address for credentials. Here the user must turn that on.
    if os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() != "false":
        session.get_component("credential_provider").remove("iam-role")
    settings = botocore.config.Config(
        connect_timeout=5,
        read_timeout=30,
        retries={"mode": "standard", "total_max_attempts": 3},
        max_pool_connections=4 * _PARALLEL_REQUESTS,
        # Every read is checked against its SHA-256, which also tells damage from an outage.
        response_checksum_validation="when_required",
        # Uploads carry Content-MD5 instead. Older MinIO and other stores refuse the trailing checksums of boto3.
        request_checksum_calculation="when_required",
        # "auto" would ask the metadata address too.
        defaults_mode="standard",
    )
    client = boto3.Session(botocore_session=session).client("s3", config=settings)
    for operation in ("DeleteObjects", "UploadPart"):
        client.meta.events.register(f"before-sign.s3.{operation}", _checksum_with_md5)
    return client


def _checksum_with_md5(request: Any, **_: object) -> None:
    """Give a request Content-MD5 as its only checksum. boto3 sends none, or a CRC that older stores refuse."""
    for name in [name for name in request.headers if "checksum" in name.lower() or name.lower() == "content-md5"]:
        del request.headers[name]
    request.headers["Content-MD5"] = _md5(request.body)


def _length(contents: bytes | BinaryIO) -> int:
    """Return how many bytes an upload of these contents would send."""
    if isinstance(contents, bytes):
        return len(contents)
    start, end = contents.tell(), contents.seek(0, os.SEEK_END)
    contents.seek(start)
    return end - start


def _md5(contents: bytes | BinaryIO) -> str:
    hasher = hashlib.md5(usedforsecurity=False)
    if isinstance(contents, bytes):
        hasher.update(contents)
    else:
        start = contents.tell()
        for piece in iter(functools.partial(contents.read, PIECE_BYTES), b""):
            hasher.update(piece)
        contents.seek(start)
    return base64.b64encode(hasher.digest()).decode()
