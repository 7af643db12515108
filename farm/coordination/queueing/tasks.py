"""`Task`: the work for one key, as the queue holds it and as the dispatcher sends it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from cache.indexing import Provenance
from cache.records import Entry
from workers.spec.messages import Step

# These tasks make the pieces of a model. No shard waits on one directly: its assembly does.
PIECE_KINDS = ("host", "kernel")
# These fields of a task are the columns of its row.
COLUMNS = ("key", "source", "target", "options", "parts", "kind", "setbacks", "details", "leased_for")


@dataclass(frozen=True)
class Task:
    """`source` is a digest, and `options` is JSON.

    A shard's task is a `compile` or a `link`. A `compile` becomes an `assembly` once its program has turned out to be a
    model. The source of a `host` task is the plan, and that of a `kernel` task is the kernel's description.
    """

    key: str
    source: str
    target: str
    options: str
    parts: Mapping[str, str]
    kind: str = "compile"
    setbacks: Mapping[str, int] = field(default_factory=dict)
    # A shard's task has its `weights` here, and a kernel's the `plan` that describes it. `models.py` keeps an
    # assembly's progress here too.
    details: Mapping[str, Any] = field(default_factory=dict)
    leased_for: str | None = None

    # `Models.prepare` may fill in the rest, once the task has been claimed. They say what the worker is to do, with
    # which entries, and what those have cost.
    step: Step | Literal["bind"] | None = None
    inputs: Sequence[Entry] = ()
    earlier_cost: Provenance | None = None
