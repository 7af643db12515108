"""Uploads the weights that a server lacks, each as a stream that is checked against its digest on the way."""

import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import httpx
from pydantic import BaseModel

from farm.client.transport import Transport
from farm.errors import UsageError
from farm.spec.kernels import WeightBytes, checked_pieces

MAX_ASKED_BLOBS = 10_000
_UPLOADS_AT_ONCE = 4
# A server answers once its store has the blob. It gets the usual two minutes, and more at this rate for a large one.
_PATIENCE_SECONDS, _SLOWEST_BYTES_PER_SECOND = 120, 5 * 2**20


class MissingBlobs(BaseModel):
    """Which of some blobs a server lacks, and the size in bytes of the largest that it takes."""

    missing: list[str]
    max_blob_size: int


@dataclass(frozen=True)
class InMemory:
    """A file that a source includes, which is uploaded as a weight is."""

    data: bytes
    label: str = "an included file"

    @property
    def size(self) -> int:
        return len(self.data)

    def pieces(self) -> Iterator[bytes]:
        yield self.data


class _Body:
    """A request's content that starts again at each attempt, unlike a generator."""

    def __init__(self, weight: WeightBytes, digest: str, is_abandoned: threading.Event) -> None:
        self._weight, self._digest, self._is_abandoned = weight, digest, is_abandoned

    def __iter__(self) -> Iterator[bytes]:
        for piece in checked_pieces(self._weight, self._digest):
            if self._is_abandoned.is_set():
                raise UsageError("the upload was abandoned")
            yield piece


def upload_weights(transport: Transport, weights: Mapping[str, WeightBytes]) -> None:
    """Make sure that the server has these weights. One that is over its limit is refused before any is sent."""
    missing: list[str] = []
    listed = list(weights)
    for start in range(0, len(listed), MAX_ASKED_BLOBS):
        digests = listed[start : start + MAX_ASKED_BLOBS]
        answer = transport.ask(MissingBlobs, "POST", "/v1/blobs/missing", json={"digests": digests})
        missing += filter(set(answer.missing).__contains__, digests)
        for weight in map(weights.__getitem__, missing):
            if weight.size > answer.max_blob_size:
                raise UsageError(
                    f"{weight.label} has {weight.size:,} bytes, and {transport.name} takes blobs of at most "
                    f"{answer.max_blob_size:,}: raise its --max-blob-size"
                )
    is_abandoned = threading.Event()

    def upload(digest: str) -> None:
        size = weights[digest].size
        answer_seconds = _PATIENCE_SECONDS + size / _SLOWEST_BYTES_PER_SECOND
        transport.request(
            "PUT",
            f"/v1/blobs/{digest}",
            content=_Body(weights[digest], digest, is_abandoned),
            headers={"Content-Length": str(size)},
            timeout=httpx.Timeout(_PATIENCE_SECONDS, connect=10, read=answer_seconds),
            is_long=True,
        )

    threads = ThreadPoolExecutor(_UPLOADS_AT_ONCE)
    try:
        list(threads.map(upload, missing))
    finally:
        # After an error or an interrupt, the other uploads stop at their next piece.
        is_abandoned.set()
        threads.shutdown(wait=False, cancel_futures=True)
