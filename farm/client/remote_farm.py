"""`RemoteFarm`, which runs a build on a server."""

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, BinaryIO

from cache.errors import CacheError
from farm.client.blob_files import download_file
from farm.client.client import Client, requests_for
from farm.client.fail_fast_transport import FailFastTransport
from farm.errors import ArtifactError, FarmError, FarmUnavailable
from farm.inspection.differences import file_diff
from farm.shadowed_packages import own_packages
from farm.spec.kernels import Kernel
from farm.spec.locations import Locations
from farm.spec.projects import NO_PROJECT
from farm.spec.status import BlobCheck, Explanation, JobStatus, Lookup, LookupResult, ShardResult
from workers.spec.links import Interface

if TYPE_CHECKING:
    from farm.client.downloads import Downloads

# A build that has a fallback waits this long for a server that is silent, gone, held up or without workers.
FAIL_FAST_SECONDS = 10
# Such a build asks whether there are workers once its job has made no progress for this long.
_WORKER_CHECK_SECONDS = 0.5


class RemoteFarm(Client):
    """A `Farm` over REST. What `fetch` downloads is kept in the `local` cache.

    With `fail_fast`, it soon raises `FarmUnavailable` if the server makes no progress, so that the caller can build
    locally.
    """

    def __init__(
        self,
        url: str,
        token: str | None,
        local: Locations,
        priority: int = 0,
        *,
        fail_fast: bool = False,
        project: str = NO_PROJECT,
    ) -> None:
        super().__init__(url, token, project=project)
        if fail_fast:
            self._transport.close()
            self._transport = FailFastTransport(url, token, FAIL_FAST_SECONDS)
        self._local = local
        self._priority = priority
        self._fail_fast = fail_fast
        self._opening = threading.Lock()
        self._downloads: Downloads | None = None

    def build(self, kernels: Sequence[Kernel], on_progress: Callable[[JobStatus], None]) -> JobStatus:
        self._check_health()
        return self._follow(self._submit(requests_for(kernels), self._priority), on_progress)

    def link(
        self, kernels: Sequence[Kernel], interface: Interface, on_progress: Callable[[JobStatus], None]
    ) -> JobStatus:
        return self._follow(self._submit(requests_for(kernels), self._priority, link=interface), on_progress)

    def _follow(self, job: str, on_progress: Callable[[JobStatus], None]) -> JobStatus:
        """Wait for a job. With `fail_fast`, cancel it and raise if it stalls for a fault of the farm."""
        # This is when the job last advanced, or the farm was last seen to be able to advance it.
        healthy_at, unfinished = time.monotonic(), None

        def watch(status: JobStatus) -> None:
            nonlocal healthy_at, unfinished
            on_progress(status)
            if not self._fail_fast:
                return
            if status.unfinished != unfinished:
                healthy_at, unfinished = time.monotonic(), status.unfinished
            # A slow kernel, or a place in line behind other jobs, is worth waiting for while there are workers.
            elif time.monotonic() - healthy_at > _WORKER_CHECK_SECONDS and not status.delay and self._has_workers():
                healthy_at = time.monotonic()
            elif time.monotonic() - healthy_at > FAIL_FAST_SECONDS:
                with contextlib.suppress(FarmError):
                    self.cancel(job)
                raise FarmUnavailable(f"the farm is held up: {status.delay or 'it has no workers'}")

        return self.wait(job, watch)

    def look_up(
        self, kernels: Sequence[Kernel], with_metadata: bool = False, check_blobs: BlobCheck = "never"
    ) -> Lookup:
        self._check_health()
        return self._ask_about(Lookup, "lookup", requests_for(kernels), metadata=with_metadata, check_blobs=check_blobs)

    def explain_misses(self, kernels: Sequence[Kernel]) -> Explanation:
        explanation = self._ask_about(Explanation, "explain", requests_for(kernels))
        files = {digest: data for kernel in kernels for digest, data in kernel.files.items()}

        @functools.cache
        def diff(before: str, after: str) -> str | None:
            with contextlib.suppress(ArtifactError):
                return file_diff(self.blob(before), files[after])
            return None

        # Explaining uploads nothing, so the server cannot compare a header that has just been edited.
        for cause in (cause for result in explanation.results for cause in result.causes):
            if cause.kind == "ir" and not cause.diff and cause.before and cause.after in files:
                cause.diff = diff(cause.before, cause.after)
        return explanation

    def fetch(self, results: Sequence[ShardResult | LookupResult]) -> None:
        # This import is late because it takes longer than a warm build that writes no files.
        with own_packages():
            from farm.client.downloads import Downloads
        with self._opening:
            self._downloads = self._downloads or Downloads(self._local, super().blob, self._download_file)
        self._downloads.fetch(results)

    def set_hold(self, hold: str, keys: Collection[str]) -> None:
        # `stream` sends only once. That will do, since a build without its hold just compiles again what is evicted.
        holding = self._transport.stream(
            "PUT", f"/v1/holds/{hold}", json={"keys": list(keys)}, timeout=FAIL_FAST_SECONDS
        )
        # The RuntimeError is httpx's, for a client that was closed while a slow server kept this thread waiting.
        with contextlib.suppress(FarmError, RuntimeError), holding as response:
            response.read()

    def blob(self, digest: str) -> bytes:
        return self._downloads.blob(digest) if self._downloads else super().blob(digest)

    def open_blob(self, digest: str) -> BinaryIO:
        try:
            return self._downloads.open_blob(digest) if self._downloads else self._download_file(digest, None)
        except CacheError as error:
            raise FarmUnavailable(str(error)) from None

    def _download_file(self, digest: str, folder: str | None) -> BinaryIO:
        return download_file(self._transport, digest, folder)

    def close(self) -> None:
        super().close()
        if self._downloads:
            self._downloads.close()

    def _check_health(self) -> None:
        """With `fail_fast`, raise now if the server is down, before any source is sent."""
        if isinstance(self._transport, FailFastTransport):
            self._transport.check_health()

    def _has_workers(self) -> bool:
        return any(worker.state in ("idle", "busy") for worker in self.workers())
