"""The loops stage: tensors become buffers, and each loop nest becomes a kernel that the host program calls."""

from dataclasses import dataclass

from workers.compiler.buffers import sizes_of
from workers.compiler.contexts import back
from workers.compiler.ir import Op, Value, body_of, defining_op, integer_array, ops_in, replace
from workers.compiler.kernel import Kernel
from workers.compiler.legalize.stage import Program
from workers.compiler.outline import Outliner
from workers.compiler.signature import Signature

_VIEWS = ("memref.cast", "memref.reinterpret_cast")


@dataclass(frozen=True)
class Loops:
    host: Program
    # A module with the scalar function of each kernel.
    bodies: Op
    kernels: tuple[Kernel, ...]

    @property
    def signature(self) -> Signature:
        return self.host.signature

    def __str__(self) -> str:
        return "".join([*(f"// {kernel}\n" for kernel in self.kernels), str(self.host), "// -----\n", str(self.bodies)])


def to_loops(linalg: Program) -> Loops:
    program = Program(back.copy_of(linalg.module), linalg.signature)
    back.run(
        program.module,
        "one-shot-bufferize{bufferize-function-boundaries function-boundary-type-conversion=identity-layout-map}",
        # Not sooner: on tensors, canonicalization drops a kernel that only copies, and a broadcast's view would then
        # pass for a contiguous buffer.
        "inline{default-pipeline=}",
        "canonicalize",
        "cse",
    )
    _upload_constants(program.function)
    results = _own_results(program.function)
    if len(_ops_named(program.function, "memref.alloc")) > len(results):
        back.run(program.module, "buffer-deallocation-pipeline", "func.func(optimize-allocation-liveness)")
        _reuse_buffers(program.function)

    outliner = Outliner(program)
    for generic in _ops_named(program.function, "linalg.generic"):
        outliner.outline(generic)
    return Loops(program, outliner.bodies, tuple(outliner.kernels))


def _ops_named(function: Op, name: str) -> list[Op]:
    return [op for op in ops_in(body_of(function)) if op.name == name]


def _copy_of(buffer: Value) -> Value:
    dynamic = [size for size in sizes_of(buffer) if not isinstance(size, int)]
    copy = back.value("memref.alloc", dynamic, buffer.type, operandSegmentSizes=integer_array([len(dynamic), 0], "i32"))
    back.op("memref.copy", [buffer, copy])
    return copy


def _upload_constants(function: Op) -> None:
    """A constant lives in the host's library, where a device cannot read it."""
    for constant in _ops_named(function, "memref.get_global"):
        with back.at(constant):
            uploaded = _copy_of(back.clone(constant).results[0])
        replace(constant, [uploaded])


def _own_results(function: Op) -> list[Value]:
    """The caller frees each result, so none may be an argument or another result. Gives their allocations."""
    terminator = ops_in(body_of(function))[-1]
    owned: list[Value] = []
    for position, result in enumerate(terminator.operands):
        root = result
        while (op := defining_op(root)) is not None and op.name in _VIEWS:
            root = op.operands[0]
        if op is None or root in owned:
            with back.at(terminator):
                terminator.operands[position] = root = _copy_of(result)
        owned.append(root)
    return owned


def _reuse_buffers(function: Op) -> None:
    """Where a buffer is freed and one of the same size is allocated later, keep the first."""
    freed: dict[tuple[object, ...], list[Op]] = {}
    for op in ops_in(body_of(function)):
        if op.name == "memref.dealloc":
            if (allocation := defining_op(op.operands[0])) is not None and allocation.name == "memref.alloc":
                freed.setdefault((allocation.results[0].type, *allocation.operands), []).append(op)
        elif op.name == "memref.alloc" and (twins := freed.get((op.results[0].type, *op.operands))):
            release = twins.pop()
            replace(op, [release.operands[0]])
            release.erase()
