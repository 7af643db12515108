"""What a coordinator and a compile process say to each other."""

from typing import Any, Literal, Self

import msgpack
from pydantic import BaseModel, ConfigDict, Field

from cache.records import Entry
from workers.spec.links import Link
from workers.spec.options import Options
from workers.spec.targets import TARGETS
from workers.spec.toolchain import toolchain_digest

# The stages of failures that come before the compiler's own.
TOOLCHAIN_CHECK, SOURCE_FETCH = "toolchain", "source"
# The dumps of a request without compiles: the form that keys are made from, and the one that people read.
CANONICAL_FORM, READABLE_FORM = "canonical.mlir", "readable.mlir"


class Message(BaseModel):
    model_config = ConfigDict(frozen=True)

    def pack(self) -> bytes:
        return bytes(msgpack.packb(self.model_dump()))

    @classmethod
    def unpack(cls, data: bytes) -> Self:
        return cls.model_validate(msgpack.unpackb(data))


class Failure(Message):
    """Why a shard has no result.

    A `diagnostic` is the compiler's verdict on the source and the only kind that is cached. A `crash` is a compiler
    that died, hung or ran out of memory. A `fault` is the farm's own. A `miss` and a `mismatch` are a client's: it was
    told not to compile, or the bytes are not the ones that it expected.
    """

    kind: Literal["diagnostic", "crash", "fault", "miss", "mismatch"]
    stage: str
    message: str
    hint: str = ""
    line: int | None = None
    column: int | None = None


def lost_source(reason: str) -> Failure:
    return Failure(kind="fault", stage=SOURCE_FETCH, message=reason, hint="Submit it again.")


class CompileRequest(Message):
    target: str
    options: Options
    # The digest that went into the key. A process with another toolchain refuses the request.
    toolchain: str

    @classmethod
    def of(cls, target: str, options: Options) -> Self:
        """Make a request for the toolchain that is installed here."""
        row = TARGETS[target]
        return cls(target=target, options=options, toolchain=toolchain_digest(row, emulated=options.emulates(row)))


Tier = Literal["tier0", "tier1", "tier1metadata", "tier1reductions", "all"]
Reason = Literal[
    "tier", "type", "attribute", "control", "unused", "rank", "shape", "value", "refused", "cycle", "small", "constant"
]


class Partitioning(Message):
    """How to cut a graph."""

    # What the clusters' names start with.
    name: str = "graph"
    tier: Tier = "all"
    min_cluster_size: int = Field(default=1, ge=1, le=2**31)
    max_cluster_size: int | None = Field(default=None, ge=1, le=2**31)


class GraphOp(Message):
    op: str
    line: int | None
    column: int | None


class LeftOut(GraphOp):
    reason: Reason
    message: str


class Cluster(Message):
    name: str
    source: str
    # Its ops, not counting the constants.
    size: int
    arguments: tuple[str, ...]
    results: tuple[str, ...]
    # One for each line of the source, from its second on.
    ops: tuple[GraphOp, ...]


class Partition(Message):
    # The graph, with a call for each cluster.
    remaining: str
    clusters: tuple[Cluster, ...]
    left_out: tuple[LeftOut, ...]


class Outcome(Message):
    failure: Failure | None = None
    # The failure is a time or memory limit, which another try would only meet again.
    is_over_limit: bool = False
    ir_digest: str = ""
    artifacts: dict[str, bytes] = {}
    metadata: dict[str, Any] = {}
    stage_seconds: dict[str, float] = {}
    # File name to text, in the order of the stages.
    dumps: dict[str, str] = {}
    partition: Partition | None = None


class Linking(Message):
    link: Link
    toolchain: str
    # By target.
    built: dict[str, Outcome]


class SourceRequest(Message):
    """One source and the shards to build from it. With none, it asks for a digest, a partition or a link."""

    source: bytes
    compiles: tuple[CompileRequest, ...] = ()
    dump_stages: bool = False
    partitioning: Partitioning | None = None
    linking: Linking | None = None


class Reply(Message):
    """An outcome per compile, or a single one for a request without compiles."""

    outcomes: tuple[Outcome, ...]
    worker: str = ""
    peak_memory: int = 0
    # The process will take no further request.
    retiring: bool = False
    # Compiles on which a compile process died and which the guard tried again, so that no outcome tells of it.
    retried_crashes: int = 0


class TaskBatch(Message):
    """A source to fetch, and what to build from it."""

    source: str
    compiles: tuple[CompileRequest, ...]
    # For each result, the parts of its key.
    parts: tuple[dict[str, str], ...]
    # With a link, that is the one result. The compiles are its members, and these are their keys.
    link: Link | None = None
    member_keys: tuple[str, ...] = ()


class Assignment(Message):
    """Work for one worker, which reads from this store and puts the entries there."""

    store: str
    batches: tuple[TaskBatch, ...]


class Result(Message):
    failure: Failure | None = None
    is_over_limit: bool = False
    entry: Entry | None = None
    record_size: int = 0
    stage_seconds: dict[str, float] = {}
    peak_memory: int = 0
    # An equal share of the time that its batch took.
    seconds: float = 0


# outage: the store or Ray does not answer. refusal: the store says no. loss: the worker died, or could not compile.
# eviction: the result was removed as it was written. crash: the compiler died.
SetbackKind = Literal["outage", "refusal", "loss", "eviction", "crash"]


class Report(Message):
    """A result for each task of an assignment, or a setback for them all. A lost source is a failure."""

    results: tuple[Result, ...] = ()
    setback: SetbackKind | None = None
    reason: str = ""
    # The refusal is for lack of space, which may pass.
    is_disk_full: bool = False
    worker: str = ""
    seconds: float = 0
    # The sum over its replies.
    retried_crashes: int = 0


class Limits(Message):
    """For any one stage, and for a compile process."""

    seconds: float = Field(default=120, gt=0)
    memory_mib: int = Field(default=4096, gt=0)
