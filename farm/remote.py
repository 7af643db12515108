"""A server, as a build uses it."""

from collections.abc import Callable, Iterator, Sequence

from farm.client import Client, Wanted
from farm.kernels import Kernel
from farm.status import JobStatus
from workers.options import Options


class RemoteFarm(Client):
    def __init__(self, url: str, token: str | None, priority: int = 0) -> None:
        super().__init__(url, token)
        self._priority = priority

    def build(self, kernels: Sequence[Kernel], on_progress: Callable[[JobStatus], None]) -> JobStatus:
        return self.wait(self._submit(_wanted(kernels), self._priority), on_progress)


def _wanted(kernels: Sequence[Kernel]) -> Iterator[Wanted]:
    for kernel in kernels:
        by_options: dict[Options, list[str]] = {}
        for target, options in kernel.shards.items():
            by_options.setdefault(options, []).append(target)
        yield from (Wanted(kernel.name, kernel.source, options, targets) for options, targets in by_options.items())
