"""A server, as a build uses it."""

import contextlib
import threading
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import TYPE_CHECKING

from farm.client.client import Client, Wanted
from farm.client.impatient_transport import ImpatientTransport
from farm.errors import FarmError, FarmUnavailable
from farm.shadowing import own_layers
from farm.spec.kernels import Kernel
from farm.spec.locations import Locations
from farm.spec.projects import NO_PROJECT
from farm.spec.status import Explanation, JobStatus, Lookup, LookupResult, ShardResult
from workers.spec.links import Interface
from workers.spec.options import Options

if TYPE_CHECKING:
    from farm.client.downloads import Downloads

# How long a build that has a fallback waits for a server that is silent, has gone away, is held up or has no workers.
IMPATIENT_SECONDS = 10
# It asks after the workers once its job has stood still for this long.
_WORKERS_SECONDS = 0.5


class RemoteFarm(Client):
    def __init__(
        self,
        url: str,
        token: str | None,
        local: Locations,
        priority: int = 0,
        *,
        is_impatient: bool = False,
        project: str = NO_PROJECT,
    ) -> None:
        super().__init__(url, token, project=project)
        if is_impatient:
            self._transport.close()
            self._transport = ImpatientTransport(url, token, IMPATIENT_SECONDS)
        self._local = local
        self._priority = priority
        self._is_impatient = is_impatient
        self._opening = threading.Lock()
        self._downloads: Downloads | None = None

    def build(self, kernels: Sequence[Kernel], on_progress: Callable[[JobStatus], None]) -> JobStatus:
        self._check_health()
        return self._follow(self._submit(_wanted(kernels), self._priority), on_progress)

    def link(
        self, kernels: Sequence[Kernel], interface: Interface, on_progress: Callable[[JobStatus], None]
    ) -> JobStatus:
        return self._follow(self._submit(_wanted(kernels), self._priority, link=interface), on_progress)

    def _follow(self, job: str, on_progress: Callable[[JobStatus], None]) -> JobStatus:
        moved_at, unfinished = time.monotonic(), None

        def watch(status: JobStatus) -> None:
            nonlocal moved_at, unfinished
            on_progress(status)
            if not self._is_impatient:
                return
            if status.unfinished != unfinished:
                moved_at, unfinished = time.monotonic(), status.unfinished
            # A slow kernel, or a place in line behind other jobs, is worth waiting for while there are workers.
            elif time.monotonic() - moved_at > _WORKERS_SECONDS and not status.delay and self._has_workers():
                moved_at = time.monotonic()
            elif time.monotonic() - moved_at > IMPATIENT_SECONDS:
                with contextlib.suppress(FarmError):
                    self.cancel(job)
                raise FarmUnavailable(f"the farm is held up: {status.delay or 'it has no workers'}")

        return self.wait(job, watch)

    def look_up(self, kernels: Sequence[Kernel], with_metadata: bool = False) -> Lookup:
        self._check_health()
        return self._ask_about(Lookup, "lookup", _wanted(kernels), metadata=with_metadata)

    def explain_misses(self, kernels: Sequence[Kernel]) -> Explanation:
        return self._ask_about(Explanation, "explain", _wanted(kernels))

    def fetch(self, results: Sequence[ShardResult | LookupResult]) -> None:
        # The local cache takes longer to load than a warm build that writes no files takes to run.
        with own_layers():
            from farm.client.downloads import Downloads
        with self._opening:
            self._downloads = self._downloads or Downloads(self._local, super().blob)
        self._downloads.fetch(results)

    def set_hold(self, hold: str, keys: Collection[str]) -> None:
        # It is tried once: a build whose hold is lost compiles again whatever is evicted.
        holding = self._transport.stream(
            "PUT", f"/v1/holds/{hold}", json={"keys": list(keys)}, timeout=IMPATIENT_SECONDS
        )
        # The RuntimeError is httpx's, for a client that was closed while a slow server kept this thread waiting.
        with contextlib.suppress(FarmError, RuntimeError), holding as response:
            response.read()

    def blob(self, digest: str) -> bytes:
        return self._downloads.blob(digest) if self._downloads else super().blob(digest)

    def close(self) -> None:
        super().close()
        if self._downloads:
            self._downloads.close()

    def _check_health(self) -> None:
        if isinstance(self._transport, ImpatientTransport):
            self._transport.check_health()

    def _has_workers(self) -> bool:
        return any(worker.state in ("idle", "busy") for worker in self.workers())


def _wanted(kernels: Sequence[Kernel]) -> Iterator[Wanted]:
    for kernel in kernels:
        by_options: dict[Options, list[str]] = {}
        for target, options in kernel.shards.items():
            by_options.setdefault(options, []).append(target)
        yield from (Wanted(kernel.name, kernel.source, options, targets) for options, targets in by_options.items())
