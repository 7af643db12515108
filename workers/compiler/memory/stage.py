"""The loops stage: each buffer gets an owner, and each loop nest becomes a kernel that the host program calls."""

import functools
from dataclasses import dataclass, replace

from workers.compiler.ir import core as ir
from workers.compiler.ir.contexts import back
from workers.compiler.ir.core import Op, body_of, host_ops
from workers.compiler.ir.program import Program
from workers.compiler.ir.signature import Signature
from workers.compiler.kernels.kernel import Kernel
from workers.compiler.kernels.outline import Outliner
from workers.compiler.memory.donation import donate
from workers.compiler.memory.footprint import Footprint, footprint_of
from workers.compiler.memory.in_place import forward_buffers
from workers.compiler.memory.ownership import copy_of, free_buffers, reuse_buffers
from workers.compiler.memory.results import place_results


@dataclass(frozen=True)
class Loops:
    host: Program
    # A module with the scalar function of each kernel.
    bodies: Op
    kernels: tuple[Kernel, ...]

    @property
    def signature(self) -> Signature:
        return self.host.signature

    @functools.cached_property
    def footprint(self) -> Footprint:
        return footprint_of(self.host.function)

    def __str__(self) -> str:
        return "".join([*(f"// {kernel}\n" for kernel in self.kernels), str(self.host), "// -----\n", str(self.bodies)])


def to_loops(linalg: Program) -> Loops:
    program = replace(linalg, module=back.copy_of(linalg.module))
    _upload_constants(program)
    # First: canonicalization turns a branch into a select, after which nobody could tell whose the buffer is.
    free_buffers(body_of(program.function))
    back.run(program.module, "inline{default-pipeline=}", "canonicalize", "cse")
    # Before buffers are shared, while each still has one writer.
    donated = donate(program.function, program.signature.donations)
    forward_buffers(body_of(program.function))
    reuse_buffers(body_of(program.function))
    place_results(program.function, donated)
    outliner = Outliner(program)
    for generic in host_ops(body_of(program.function), "linalg.generic"):
        outliner.outline(generic)
    for launch in host_ops(body_of(program.function), "farm.launch"):
        outliner.outline_given(launch)
    return Loops(program, outliner.bodies.module, tuple(outliner.kernels.values()))


def _upload_constants(program: Program) -> None:
    """A constant lives in the host's library, where a device cannot read it."""
    if host_ops(body_of(program.function), "bufferization.to_buffer"):
        back.run(program.module, "one-shot-bufferize{allow-unknown-ops}")
    for name in ("memref.get_global", "farm.data"):
        for constant in host_ops(body_of(program.function), name):
            with back.at(constant):
                uploaded = copy_of(back.clone(constant).results[0])
            ir.replace(constant, [uploaded])
