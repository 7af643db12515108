"""How jobs, entries and workers stand. The same models answer an embedded build, REST and `Client`."""

from datetime import datetime
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from workers.pools.pool import Worker
from workers.spec.messages import Failure

PAGE_SIZE = 1000
# A job's id has 32 digits, and the start of one stands for it.
JOB_ID_PATTERN = r"^[0-9a-fA-F]{4,32}$"
JobState = Literal["queued", "running", "succeeded", "failed", "cancelled"]

# This says whether a lookup asks a bucket for the blobs of its hits, at a request for each. If the bucket does not
# answer, `try` goes by the index alone and `always` fails. A folder's blobs are checked by every lookup.
BlobCheck = Literal["never", "try", "always"]


class _Model(BaseModel):
    model_config = ConfigDict(defer_build=True)


class ShardResult(_Model):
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

    @property
    def is_built(self) -> bool:
        return self.state in ("hit", "compiled")


class JobSummary(_Model):
    id: str
    state: JobState
    shards: int
    hits: int
    compiled: int
    failed: int
    cancelled: int
    submitter: str
    priority: int
    created_at: datetime
    finished_at: datetime | None = None
    # The fault of the farm that holds it up, if one does.
    delay: str | None = None

    @property
    def is_finished(self) -> bool:
        return self.state not in ("queued", "running")

    @property
    def unfinished(self) -> int:
        return self.shards - self.hits - self.compiled - self.failed - self.cancelled


class JobStatus(JobSummary):
    results: list[ShardResult] = []
    # Where the next page of results starts, if there is one.
    next_offset: int | None = None

    def fail(self, result: ShardResult, failure: Failure) -> None:
        """A shard that was built must not be used after all."""
        self.hits -= result.state == "hit"
        self.compiled -= result.state == "compiled"
        self.failed += 1
        self.state = "failed" if self.state == "succeeded" else self.state
        result.state, result.failure = "failed", failure


class JobList(_Model):
    jobs: list[JobSummary]
    # What to pass as `before` for the next page, if there is one.
    next_before: str | None = None


class LookupResult(_Model):
    # Null in a lookup by key.
    kernel: str | None = None
    target: str | None = None
    # `failed` is a shard that a build is known to fail on.
    state: Literal["hit", "miss", "failed"]
    key: str | None = None
    error: str | None = None
    failure: Failure | None = None
    artifacts: dict[str, str] = {}
    # Only if it was asked for.
    metadata: dict[str, Any] | None = None


class Lookup(_Model):
    shards: int
    hits: int
    results: list[LookupResult]


class Cause(_Model):
    """One reason for a miss."""

    # A part of the key that differs from the last build's; or there was no such build, or nothing differs.
    kind: Literal["ir", "option", "tool", "target", "new", "evicted"]
    message: str
    # The option or the tool, and its value then and now.
    name: str | None = None
    before: Any = None
    after: Any = None
    # Of the canonical IR, in unified form.
    diff: str | None = None


class ExplainedResult(LookupResult):
    last_built_at: datetime | None = None
    causes: list[Cause] = []


class Explanation(_Model):
    shards: int
    hits: int
    results: list[ExplainedResult]


class CacheEntry(_Model):
    key: str
    # The digests that the key is made of.
    parts: dict[str, str]
    artifacts: dict[str, str]
    sizes: dict[str, int]
    metadata: dict[str, Any]


class WorkerStatus(Worker):
    server: str


class WorkerList(_Model):
    # The digest that a worker's must equal.
    toolchain: str
    workers: list[WorkerStatus]
