"""The messages between a coordinator, its workers and their compile processes.

    coordinator --Assignment, of TaskBatches--> worker --SourceRequest, of CompileRequests--> compile process
    coordinator <--Report, of Results---------- worker <--Reply, of Outcomes----------------- compile process

An assignment and its report name blobs in the store. A source request and its reply carry the bytes themselves. After
changing any field, raise `VERSION` in `workers/pools/ray/protocol.py`.
"""

import functools
import math
from typing import Any, Literal, Self

import msgpack
import orjson
from pydantic import BaseModel, ConfigDict, Field

from cache.records import Entry
from cache.stores.packs import Place
from workers.spec.languages.language import Language, SourceError
from workers.spec.links import Link
from workers.spec.options import Options
from workers.spec.targets import TARGETS, Target
from workers.spec.toolchain import differing_package, missing_packages, toolchain_digest
from workers.spec.weights import Weight

# A failure that comes before the compiler has started names one of these as its stage.
TOOLCHAIN_CHECK, SOURCE_FETCH, PIECE_FETCH = "toolchain", "source", "pieces"
# A shard of another language than MLIR names this one if it cannot be given to that language's compiler.
LANGUAGE_CHECK = "language"
# A request without compiles has these two dumps: the form that keys are made from, and one that people can read.
CANONICAL_FORM, READABLE_FORM = "canonical.mlir", "readable.mlir"


# A step says what is wanted of a source. With `whole`, it is all the artifacts. With `plan`, it is the same unless the
# program is a model, which is only cut. With `plan_only`, any other program stops after the stage `loops` too. With
# `weights`, it is the bytes of the weights that the source holds. The others make a model's pieces, and take a kernel's
# description, the plan, and no source at all: see `plans.py`.
Step = Literal["whole", "plan", "plan_only", "weights", "kernel", "host", "assembly"]
PIECE_STEPS = ("kernel", "host", "assembly")


# These are the codes of the msgpack extensions.
_OPTIONS, _ENTRY = range(2)


class _Identity:
    """Makes options a memo's key by their identity, which is much quicker than comparing their thirty fields."""

    def __init__(self, options: Options) -> None:
        self.options = options

    def __hash__(self) -> int:
        return id(self.options)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.options is self.options


# Checking options takes longer than all the rest of a message, and a job's tasks share a few sets of them. So they
# travel as a msgpack extension, and each process packs or checks a set only once.
@functools.lru_cache(maxsize=64)
def _packed_options(given: _Identity) -> msgpack.ExtType:
    return msgpack.ExtType(_OPTIONS, msgpack.packb(given.options.model_dump()))


@functools.lru_cache(maxsize=64)
def _unpacked_options(data: bytes) -> Options:
    return Options.model_validate(msgpack.unpackb(data))


def _packable(value: object) -> object:
    # An entry is JSON by nature, and orjson reads its metadata three times as fast as msgpack does.
    if isinstance(value, Entry):
        return msgpack.ExtType(_ENTRY, orjson.dumps(value))
    return _packed_options(_Identity(value)) if isinstance(value, Options) else vars(value)


def _unpacked(code: int, data: bytes) -> Entry | Options:
    return Entry(**orjson.loads(data)) if code == _ENTRY else _unpacked_options(data)


class Message(BaseModel):
    """An immutable value that travels as msgpack."""

    model_config = ConfigDict(frozen=True)

    def pack(self) -> bytes:
        return bytes(msgpack.packb(self, default=_packable))

    @classmethod
    def unpack(cls, data: bytes) -> Self:
        return cls.model_validate(msgpack.unpackb(data, ext_hook=_unpacked))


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
    # The line is in this file, such as a header. It is empty for the source itself.
    file: str = ""

    @classmethod
    def of(cls, error: SourceError, stage: str) -> Self:
        return cls(kind="diagnostic", stage=stage, **error.model_dump())


def language_refusal(language: Language, target: Target, machine: str) -> Failure | None:
    """Return why a shard in another language than MLIR fails before it is compiled here, on `machine`, if it does."""
    if refusal := language.refusal_of(target):
        return Failure(kind="diagnostic", stage=LANGUAGE_CHECK, message=refusal, hint="`farm targets` lists the GPUs.")
    if language.error:
        return Failure.of(language.error, language.name)
    if missing := missing_packages(language.name):
        message = f"{machine} cannot compile {language.title}, since it lacks {', '.join(missing)}"
        hint = f"Run `pip install 'kernel-farm[{language.name}]'` there, and start it again."
        return Failure(kind="fault", stage=LANGUAGE_CHECK, message=message, hint=hint)
    if differing := differing_package(language):
        package, theirs, ours = differing
        message = f"the client has {package} {theirs[:80] or 'of no stated version'}, and {machine} has {ours}"
        hint = f"Run `pip install {package}=={ours}` on the client."
        return Failure(kind="fault", stage=LANGUAGE_CHECK, message=message, hint=hint)
    return None


def lost_source(reason: str) -> Failure:
    return Failure(kind="fault", stage=SOURCE_FETCH, message=reason, hint="Submit it again.")


class CompileRequest(Message):
    """One target to build a source for."""

    target: str
    options: Options
    # This is the digest that went into the key. A process with another toolchain refuses the request.
    toolchain: str

    @classmethod
    def of(cls, target: str, options: Options) -> Self:
        """Make a request for the toolchain that is installed here."""
        row = TARGETS[target]
        toolchain = toolchain_digest(row, emulated=options.emulates(row), language=options.language_name)
        return cls(target=target, options=options, toolchain=toolchain)


# A tier is a set of ops that a cluster may hold. A reason says why an op was left out of every cluster.
Tier = Literal["tier0", "tier1", "tier1metadata", "tier1reductions", "all"]
Reason = Literal[
    "tier", "type", "attribute", "control", "unused", "rank", "shape", "value", "refused", "cycle", "small", "constant"
]


class Partitioning(Message):
    """How to cut a TensorFlow graph into clusters that can be compiled."""

    # Each cluster's name starts with this.
    name: str = "graph"
    tier: Tier = "all"
    min_cluster_size: int = Field(default=1, ge=1, le=2**31)
    max_cluster_size: int | None = Field(default=None, ge=1, le=2**31)


class GraphOp(Message):
    """An op of the graph, with its place in the source."""

    op: str
    line: int | None
    column: int | None


class LeftOut(GraphOp):
    """An op that is in no cluster, and why."""

    reason: Reason
    message: str


class Cluster(Message):
    """A part of a graph, as a function that compiles on its own."""

    name: str
    source: str
    # This counts its ops, apart from the constants.
    size: int
    arguments: tuple[str, ...]
    results: tuple[str, ...]
    # There is one of these for each line of `source`, from its second on.
    ops: tuple[GraphOp, ...]


class Partition(Message):
    # This is the graph, with a call in place of each cluster.
    remaining: str
    clusters: tuple[Cluster, ...]
    left_out: tuple[LeftOut, ...]


class Outcome(Message):
    """What a compile process made of one compile, link, partition or source: a failure, or the fields that apply."""

    failure: Failure | None = None
    # The failure is a time or memory limit, which another try would only meet again.
    is_over_limit: bool = False
    ir_digest: str = ""
    weights: tuple[Weight, ...] = ()
    # The artifact and the metadata are those of a model's plan.
    is_plan: bool = False
    artifacts: dict[str, bytes] = {}
    metadata: dict[str, Any] = {}
    stage_seconds: dict[str, float] = {}
    # This maps file names to text, in the order of the stages.
    dumps: dict[str, str] = {}
    partition: Partition | None = None


class Linking(Message):
    """A link to make, with the members that have been built for it."""

    link: Link
    toolchain: str
    # These are keyed by the target's name.
    built: dict[str, Outcome]
    weights: tuple[Weight, ...] = ()
    # These are the weights' bytes by digest, if they are small enough to go into the object.
    weight_data: dict[str, bytes] = {}


class SourceRequest(Message):
    """One source and the targets to build it for. With no targets, it asks for a digest, a partition or a link."""

    source: bytes
    compiles: tuple[CompileRequest, ...] = ()
    step: Step = "whole"
    # These are the bytes of the compiles' `Language.files`, by digest.
    files: dict[str, bytes] = {}
    # An assembly joins these: the host program's outcome, and then each kernel's.
    pieces: tuple[Outcome, ...] = ()
    dump_stages: bool = False
    partitioning: Partitioning | None = None
    linking: Linking | None = None


class Reply(Message):
    """The answer to a `SourceRequest`: an outcome for each compile, or a single one if there were none."""

    outcomes: tuple[Outcome, ...]
    worker: str = ""
    # This is the most memory, in bytes, that the process has had resident, in this request or an earlier one.
    peak_memory: int = 0
    # The process will take no further request.
    retiring: bool = False
    # This counts the compiles that were tried again after their process died, since no outcome shows that.
    retried_crashes: int = 0


class TaskBatch(Message):
    """The tasks of one source, which a worker fetches once and compiles in one request."""

    # This is the digest of the source's blob. For a kernel it is that of its description, which is in the blob `plan`.
    source: str
    plan: str = ""
    # With `bind`, nothing is compiled: the programs are in the cache already, and only get their weights.
    step: Step | Literal["bind"] = "plan"
    # An assembly is the only task of its batch, and these are its pieces. For `bind`, they are each task's program.
    inputs: tuple[Entry, ...] = ()
    # Each task's entry gets these. A batch has one source, so they are the same for all its tasks.
    weights: tuple[Weight, ...] = ()
    compiles: tuple[CompileRequest, ...]
    # These are the parts of each task's key.
    parts: tuple[dict[str, str], ...]
    # A link is the only task of its batch. The compiles are then its members, and `member_keys` are their keys.
    link: Link | None = None
    member_keys: tuple[str, ...] = ()


class Assignment(Message):
    """Work for one worker, which reads the sources from the store at this URL and writes the entries there."""

    store: str
    batches: tuple[TaskBatch, ...]
    # The worker begins no further batch after this long, in case they take much longer than the coordinator expected.
    max_seconds: float = math.inf
    # A worker has no index, so this says where to find those of its inputs that are in packs.
    places: dict[str, Place] = {}


class Result(Message):
    """What became of one task: a failure, or the entries that the worker has written to the store."""

    failure: Failure | None = None
    is_over_limit: bool = False
    # The task's own entry comes first. A shard with weights also has its program's, unless that was in the cache.
    # A model's shard first gets only its plan's.
    entries: tuple[Entry, ...] = ()
    # These are the lengths in bytes of the entries' records.
    record_sizes: tuple[int, ...] = ()
    # The failure is that these blobs are missing or damaged.
    lost: tuple[str, ...] = ()
    stage_seconds: dict[str, float] = {}
    peak_memory: int = 0
    # This is an equal share of the time that its batch took.
    seconds: float = 0


# A setback is trouble after which a task is tried again. In an outage, the store or Ray does not answer. In a refusal,
# the store rejects a write. In a loss, the worker died or could not compile. In an eviction, the result was removed as
# it was written. In a crash, the compiler died.
SetbackKind = Literal["outage", "refusal", "loss", "eviction", "crash"]


class Report(Message):
    """The answer to an `Assignment`: a result for each task that was attempted, or one setback for them all."""

    results: tuple[Result, ...] = ()
    # These are the members of the packs that the worker has written.
    places: dict[str, Place] = {}
    setback: SetbackKind | None = None
    reason: str = ""
    # The refusal is for lack of space, which may pass.
    is_disk_full: bool = False
    worker: str = ""
    seconds: float = 0
    # This is the sum over the assignment's replies.
    retried_crashes: int = 0


class Limits(Message):
    """The time that any one stage may take, and the memory that a compile process may use."""

    seconds: float = Field(default=120, gt=0)
    memory_mib: int = Field(default=4096, gt=0)
