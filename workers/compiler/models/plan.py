"""Cuts the result of the stage `loops` into a `Plan`, and reads the host program back from one."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import msgpack
from pydantic import TypeAdapter

from cache.keys import digest_of
from workers.compiler.failures import PARSE_STAGE
from workers.compiler.ir.contexts import back
from workers.compiler.ir.core import Location
from workers.compiler.ir.diagnostics import Position, op_name_in, positions_in
from workers.compiler.ir.program import Program
from workers.compiler.ir.signature import Signature
from workers.compiler.kernels import descriptions
from workers.compiler.kernels.kernel import Kernel, KernelGroup, LoopNest
from workers.compiler.memory.footprint import Footprint
from workers.compiler.memory.stage import Loops
from workers.compiler.outcomes import Contents, Values, program_metadata
from workers.spec.plans import PLAN_ARTIFACT, Plan, PlannedKernel

# One op may become two kernels, as a split reduction does, and one body may serve several, as a broadcast's does.
# Cutting such a program would only cost round trips.
_MIN_BODIES = 3
# A kernel that many layers share lists only this many of its places.
_MAX_LINES = 64


@dataclasses.dataclass(frozen=True)
class PlannedLoops(Loops):
    """A model's host program and kernels, as read from its plan."""

    # These are the fields of metadata.json that the common stages decided.
    metadata: dict[str, Any] = dataclasses.field(default_factory=dict)
    # This is the canonical IR, if the targets carry it.
    ir: bytes = b""


def is_model(loops: Loops) -> bool:
    """Whether the program is cut. This depends on the program alone, since the bytes of its artifacts differ if so."""
    kernels = [kernel for kernel in loops.kernels if not isinstance(kernel, KernelGroup)]
    kernels += [each.kernel for group in loops.kernels if isinstance(group, KernelGroup) for each in group.members]
    return len({each.body if isinstance(each, LoopNest) else each for each in kernels}) >= _MIN_BODIES


def cut(values: Values, *, carries_ir: bool) -> Contents:
    """Return the artifact and the metadata of a model's plan, from the results of its common stages."""
    loops: Loops = values["loops"]
    # Only a model with a 64-bit variant, which is one that carries its IR, asks this of its kernels. Any other can
    # share its small kernels with models that have no huge tensor.
    has_huge_tensors = loops.has_huge_tensors and carries_ir
    described = [descriptions.describe(kernel, has_huge_tensors) for kernel in loops.kernels]
    host = {
        "text": loops.host.module.get_asm(assume_verified=True),
        "signature": dataclasses.asdict(loops.signature),
        "data": loops.host.data,
        "footprint": vars(loops.footprint),
        "metadata": program_metadata(values),
        "ir": values[PARSE_STAGE].canonical_form if carries_ir else b"",
    }
    plan = Plan(kernels=tuple(described), host=msgpack.packb(host))
    kernels = [each.model_dump(mode="json") for each in map(_planned, loops.kernels, described, loops.launches)]
    return {PLAN_ARTIFACT: plan.pack()}, {"kernels": kernels}


@functools.cache
def _signature_reader() -> TypeAdapter[Signature]:
    return TypeAdapter(Signature)


def load_loops(packed: bytes) -> PlannedLoops:
    plan = Plan.unpack(packed)
    host, module = msgpack.unpackb(plan.host), descriptions.load(plan.kernels)
    parsed = back.ir.Operation.parse(host["text"], context=back.context).operation
    program = Program(parsed, _signature_reader().validate_python(host["signature"]), tuple(host["data"]))
    footprint = Footprint(**host["footprint"])
    return PlannedLoops(**vars(module), host=program, footprint=footprint, metadata=host["metadata"], ir=host["ir"])


def _planned(kernel: Kernel, description: bytes, launches: Sequence[Sequence[Location]]) -> PlannedKernel:
    # Many nodes have the same location object, and printing one is slow.
    distinct = {id(location): location for origins in launches for location in origins}
    printed = {identity: str(location) for identity, location in distinct.items()}
    positions = [position for text in printed.values() for position in _places(text)]
    main_op = next(_places(printed[id(launches[0][-1])]), None) if launches[0] else None
    return PlannedKernel(
        digest=digest_of(description),
        name=descriptions.name_of(kernel, description),
        launches=len(launches),
        ops=tuple(dict.fromkeys(filter(None, map(op_name_in, printed.values())))),
        lines=tuple(_spelled(positions))[:_MAX_LINES],
        position=(main_op.line, main_op.column) if main_op and main_op.is_in_source else None,
    )


def _places(location: str) -> Iterator[Position]:
    """Yield an op's own position and, if it is in a function of the source, that of the call which led to it."""
    if positions := positions_in(location):
        yield positions[0]
        if len(positions) > 1 and positions[-1].is_in_source:
            yield positions[-1]


def _spelled(positions: Iterable[Position]) -> Iterator[str]:
    """Yield each distinct line as `PlannedKernel.lines` has it, with adjacent ones as a range."""
    ranges: list[tuple[str, int, int]] = []
    for file, line in sorted({("" if each.is_in_source else f"{each.file}:", each.line) for each in positions}):
        is_adjacent = bool(ranges) and (ranges[-1][0], ranges[-1][2]) == (file, line - 1)
        ranges.append((file, ranges.pop()[1] if is_adjacent else line, line))
    return (f"{file}{first}" + (f"-{last}" if last > first else "") for file, first, last in ranges)
