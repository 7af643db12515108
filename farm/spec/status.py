"""The models of jobs, lookups, entries and workers. An embedded build, REST and `Client` all answer with these."""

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


class KernelResult(_Model):
    """One distinct kernel of a model, for one target."""

    # This is its symbol in the device image.
    name: str
    key: str
    # Only `explain` says `miss`, of a kernel that a build would compile.
    state: Literal["hit", "compiled", "miss"]
    # Compiling it took this long, whenever that was.
    seconds: float | None = None
    # The host code launches it in this many places.
    launches: int
    ops: list[str]
    # Each is a line or a range of lines in the source, such as "12-15", or a place that a `loc(…)` names, such as
    # "model.py:33". They are left out if the entry was built from another spelling of the source.
    lines: list[str]


class ShardResult(_Model):
    kernel: str
    target: str
    state: Literal["queued", "hit", "compiled", "failed", "cancelled"]
    key: str | None = None
    # `error` is the failure as one message, and `failure` has it in parts.
    error: str | None = None
    failure: Failure | None = None
    # This maps each artifact's name to its SHA-256.
    artifacts: dict[str, str] = {}
    metadata: dict[str, Any] | None = None
    # Only a model has these. A program of a few kernels is compiled in one piece.
    kernels: list[KernelResult] = []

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
    # This describes the fault of the farm that holds the job up, if one does.
    delay: str | None = None

    @property
    def is_finished(self) -> bool:
        return self.state not in ("queued", "running")

    @property
    def unfinished(self) -> int:
        return self.shards - self.hits - self.compiled - self.failed - self.cancelled


class JobStatus(JobSummary):
    results: list[ShardResult] = []
    # The next page of results starts here, if there is one.
    next_offset: int | None = None
    # The job's models are waiting for this many kernels, each for one target.
    kernels_left: int = 0

    def fail(self, result: ShardResult, failure: Failure) -> None:
        """Turn a built shard into a failed one and correct the counts, when a later check rejects it."""
        self.hits -= result.state == "hit"
        self.compiled -= result.state == "compiled"
        self.failed += 1
        self.state = "failed" if self.state == "succeeded" else self.state
        result.state, result.failure = "failed", failure


class JobList(_Model):
    jobs: list[JobSummary]
    # Pass this as `before` to get the next page, if there is one.
    next_before: str | None = None


class LookupResult(_Model):
    # These two are null in a lookup by key.
    kernel: str | None = None
    target: str | None = None
    # `failed` is a shard that a build is known to fail on.
    state: Literal["hit", "miss", "failed"]
    key: str | None = None
    error: str | None = None
    failure: Failure | None = None
    artifacts: dict[str, str] = {}
    # This is filled in only if the request asked for it.
    metadata: dict[str, Any] | None = None
    # The miss lacks only its weights. A build gives them to the cached program, and counts the shard as a hit.
    is_program_cached: bool = False


class Lookup(_Model):
    shards: int
    hits: int
    results: list[LookupResult]


class Cause(_Model):
    """One reason for a miss."""

    # The first five kinds name a part of the key that differs from the last build's. `new` means that there was no such
    # build, and `evicted` that nothing differs.
    kind: Literal["ir", "weights", "option", "tool", "target", "new", "evicted"]
    message: str
    # These give the option or the tool that changed, and its value then and now.
    name: str | None = None
    before: Any = None
    after: Any = None
    # This is a unified diff of the canonical IR.
    diff: str | None = None


class ExplainedResult(LookupResult):
    last_built_at: datetime | None = None
    causes: list[Cause] = []
    # For a model that misses, these are what a build would find. For a hit, they are what its entry's build found.
    kernels: list[KernelResult] = []


class Explanation(_Model):
    shards: int
    hits: int
    results: list[ExplainedResult]


class CacheEntry(_Model):
    key: str
    # The key is the hash of these parts.
    parts: dict[str, str]
    artifacts: dict[str, str]
    sizes: dict[str, int]
    metadata: dict[str, Any]


class WorkerStatus(Worker):
    server: str


class WorkerList(_Model):
    # A worker is used only if its toolchain has this digest.
    toolchain: str
    workers: list[WorkerStatus]
