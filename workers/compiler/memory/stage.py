"""The loops stage: each buffer gets an owner, and each loop nest becomes a kernel that the host program calls.

A program of `linalg.generic` ops on memrefs goes in. `Loops` comes out: the host program, which now has a call in
place of each loop nest, and the kernels that it launches. The stage reads nothing of the target, so targets that have
shared the stages before it share this one too.
"""

import dataclasses
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from workers.compiler.ir.contexts import back
from workers.compiler.ir.core import Block, Location, Op, body_of, host_ops, replace
from workers.compiler.ir.marks import CONSTANTS, FORALL, LAUNCH, SHARED_MEMORY
from workers.compiler.ir.program import Program
from workers.compiler.ir.signature import Signature
from workers.compiler.kernels.kernel import MAX_ELEMENTS_32_BIT, KernelModule
from workers.compiler.kernels.outline import Outliner
from workers.compiler.memory.checks import drop_repeated_checks
from workers.compiler.memory.control_flow import assign_destinations
from workers.compiler.memory.donation import donate
from workers.compiler.memory.footprint import Footprint, footprint_of
from workers.compiler.memory.hoisting import hoist_invariants, hoist_temporaries
from workers.compiler.memory.in_place import forward_buffers, forward_copies
from workers.compiler.memory.ownership import copy_of, free_buffers, reuse_buffers
from workers.compiler.memory.results import place_results
from workers.compiler.memory.shared_launches import share_launches


@dataclass(frozen=True)
class Loops(KernelModule):
    """A program's kernels, and the host program that launches them."""

    host: Program
    footprint: Footprint
    # For each kernel, this has an item for each place that launches it: the locations of the ops that it computes.
    launches: Sequence[Sequence[Sequence[Location]]] = ()

    @property
    def signature(self) -> Signature:
        return self.host.signature

    def __str__(self) -> str:
        return "".join([*(f"// {kernel}\n" for kernel in self.kernels), str(self.host), "// -----\n", str(self.bodies)])


def to_loops(linalg: Program) -> Loops:
    program = dataclasses.replace(linalg, module=back.copy_of(linalg.module))
    # Bufferization turns the small constants, which are still tensors, into `memref.get_global` ops.
    if host_ops(body_of(program.function), "bufferization.to_buffer"):
        back.run(program.module, "one-shot-bufferize{allow-unknown-ops}")
    block = body_of(program.function)
    hoist_invariants(block)
    is_for_gpu = SHARED_MEMORY not in program.function.attributes
    if is_for_gpu:
        _upload_constants(block)
    # These come first, because canonicalization can turn a branch into a select, which hides who owns the buffer.
    free_buffers(block)
    forward_copies(block)
    assign_destinations(block)
    back.run(program.module, "inline{default-pipeline=}", "canonicalize", "cse")
    drop_repeated_checks(block)
    # Donation comes before any buffer is reused, while each still holds only one tensor and its updates.
    donated = donate(program.function, program.signature.donations)
    if is_for_gpu:
        share_launches(program)
    forward_buffers(block)
    hoist_temporaries(block)
    reuse_buffers(block)
    place_results(program.function, donated)
    outliner = Outliner(program)
    launches: dict[Hashable, list[Op]] = {}
    for generic in host_ops(body_of(program.function), "linalg.generic"):
        is_shared = LAUNCH in generic.attributes
        launches.setdefault(generic.attributes[LAUNCH] if is_shared else generic, []).append(generic)
    for generics in launches.values():
        outliner.outline(generics)
    for launch in host_ops(body_of(program.function), FORALL):
        outliner.outline_forall(launch)
    for launch in host_ops(body_of(program.function), "farm.launch"):
        outliner.outline_launch(launch)
    kernels, footprint = tuple(outliner.kernels.values()), footprint_of(program.function)
    has_huge_tensors = footprint.largest_static > MAX_ELEMENTS_32_BIT
    origins = [outliner.launches[kernel.name] for kernel in kernels]
    return Loops(outliner.bodies.module, kernels, has_huge_tensors, program, footprint, origins)


def _upload_constants(block: Block) -> None:
    """Copy each constant into a buffer of its own, since a GPU cannot read the host's library. Weights need none."""
    for name in CONSTANTS:
        for constant in host_ops(block, name):
            with back.at(constant):
                uploaded = copy_of(back.clone(constant).results[0])
            replace(constant, [uploaded])
