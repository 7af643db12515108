"""What a coordinator needs of a pool."""

from concurrent.futures import Future
from typing import Protocol

from workers.messages import Reply, Request


class PoolFault(Exception):
    """The pool lost a request through no fault of its source. It may be submitted again."""


class Pool(Protocol):
    @property
    def size(self) -> int:
        """How many requests run at once."""

    def submit(self, request: Request) -> Future[Reply]: ...

    def close(self) -> None:
        """End every process that the pool started, without waiting for work."""
