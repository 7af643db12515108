"""How a job stands. The same models answer an embedded build and REST."""

from typing import Any, Literal

from pydantic import BaseModel

from workers.messages import Failure

PAGE_SIZE = 1000


class ShardResult(BaseModel):
    kernel: str
    target: str
    state: Literal["queued", "hit", "compiled", "failed", "cancelled"]
    key: str | None = None
    # The failure as one message, and in its parts.
    error: str | None = None
    failure: Failure | None = None
    # Name to SHA-256.
    artifacts: dict[str, str] = {}
    metadata: dict[str, Any] | None = None


class JobStatus(BaseModel):
    id: str
    state: Literal["queued", "running", "succeeded", "failed", "cancelled"]
    shards: int
    hits: int
    compiled: int
    failed: int
    results: list[ShardResult] = []
    # Where the next page of results starts, if there is one.
    next_offset: int | None = None

    @property
    def is_finished(self) -> bool:
        return self.state not in ("queued", "running")
