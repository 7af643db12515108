"""A model's plan, which cuts it into pieces that are compiled and cached on their own.

    source --plan--> kernels + host program       once for all the targets that agree
    kernel x target --> object                    keyed by the kernel's content, so that models share it
    host program x target --> host code           beside the kernels, since it needs none of them
    objects + host code --assembly--> artifacts

A program with fewer than three distinct loop bodies has no plan, and is compiled in one go.
"""

from collections.abc import Mapping
from typing import Any, Literal

from cache.records import INTERMEDIATE
from workers.spec.messages import Failure, Message

# The entry of a plan has one artifact, of this name. Its metadata lists the `PlannedKernel`s under "kernels".
PLAN_ARTIFACT = "plan"
_MAX_NAMED_IN_MESSAGES = 8


class Plan(Message):
    """The blob of a plan. It depends on the canonical IR alone, and only the compiler reads what is in its fields."""

    # A kernel's digest is the SHA-256 of its item here.
    kernels: tuple[bytes, ...]
    host: bytes


class PlannedKernel(Message):
    """One distinct kernel of a model, and where in the model it came from."""

    digest: str
    # This is its symbol in the device image.
    name: str
    # The host program launches it in this many places.
    launches: int
    # These are the names of the source's ops that it computes.
    ops: tuple[str, ...]
    # Each is a line or a range of lines in the source, such as "12-15", or else a place that a `loc(…)` names, such as
    # "model.py:33".
    lines: tuple[str, ...]
    # This is the line and the column of its main op, if that is in the source itself.
    position: tuple[int, int] | None = None

    def blamed(self, failure: Failure) -> Failure:
        """Return the failure of this kernel's compilation as one of its model, with the kernel's place in it."""
        ops, lines = (", ".join(each[:_MAX_NAMED_IN_MESSAGES]) for each in (self.ops, self.lines))
        origin = "".join([f", from {ops}" if ops else "", f" at {'line ' * bool(self.position)}{lines}" * bool(lines)])
        line, column = self.position or (None, None)
        message = f"{failure.message} (in the kernel {self.name}{origin})"
        return failure.model_copy(update={"message": message, "line": line, "column": column})


def planned_kernels(metadata: Mapping[str, Any]) -> list[PlannedKernel]:
    """Return the kernels that a plan's metadata lists, in the order of `Plan.kernels`."""
    return [PlannedKernel.model_validate(each) for each in metadata["kernels"]]


def plan_parts(source: str, shard_parts: Mapping[str, str]) -> dict[str, str]:
    """Return the parts of the key of a shard's plan. Its metadata has line numbers, so it goes by the exact source."""
    return piece_parts("source", source, shard_parts)


def piece_parts(
    made_of: Literal["source", "host", "kernel"], digest: str, shard_parts: Mapping[str, str]
) -> dict[str, str]:
    """Return the parts of the key of what is made of a source, of a plan's host program, or of a kernel."""
    settings = {name: shard_parts[name] for name in ("options", "target", "toolchain")}
    return {"namespace": INTERMEDIATE, made_of: digest, **settings}
