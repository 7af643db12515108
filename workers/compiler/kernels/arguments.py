"""Gives the host values that a launch passes their parameters, for one kernel or for a group that shares the launch."""

from collections.abc import Sequence

from workers.compiler.ir.buffers import root_of
from workers.compiler.ir.contexts import back
from workers.compiler.ir.core import Value
from workers.compiler.ir.marks import MAX_ARGUMENTS
from workers.compiler.kernels.kernel import Access, KernelGroup, LoopNest, Member, Parameter, ParameterKind, Size
from workers.compiler.kernels.operands import HostSize, Operand


class Arguments:
    """The host values that one launch passes. A value that is used twice takes one parameter.

    `noalias` relies on that: a kernel that works in place must reach its buffer through a single parameter.
    """

    def __init__(self) -> None:
        self.kinds: dict[Value, ParameterKind] = {}

    def add(self, kind: ParameterKind, value: Value) -> Parameter:
        self.kinds.setdefault(value, kind)
        return Parameter(list(self.kinds).index(value))

    def size(self, size: HostSize) -> Size:
        return size if isinstance(size, int) else self.add("size", size)

    def access(self, operand: Operand) -> Access:
        buffer = self.add("buffer", operand.buffer)
        return Access(operand.element, buffer, operand.layout, tuple(map(self.size, operand.strides)))


def grouped(kernels: Sequence[tuple[LoopNest, Arguments]], *, is_chain: bool) -> tuple[KernelGroup, Arguments] | None:
    """Return the group of some kernels and its arguments, or None if it would need too many."""
    passed, counts = Arguments(), [kernel.count for kernel, _ in kernels if isinstance(kernel.count, int)]
    # The grid supplies the first two arguments.
    work, _ = (passed.add("size", back.constant(0, "index")) for _ in range(2))
    parameters: dict[tuple[ParameterKind, Value], Parameter] = {}

    def parameter_for(kind: ParameterKind, value: Value) -> Parameter:
        # No view has an offset, so all those of a buffer can share its parameter. A chain's link needs that.
        value = root_of(value) if kind == "buffer" else value
        if (kind, value) not in parameters:
            # One member may take a value as a size and another as a scalar, and those differ in their types.
            own = back.value("builtin.unrealized_conversion_cast", [value]) if value in passed.kinds else value
            parameters[kind, value] = passed.add(kind, own)
        return parameters[kind, value]

    members = []
    for kernel, arguments in kernels:
        count, *others = arguments.kinds.items()
        # A kernel never reads a static count.
        first = work if isinstance(kernel.count, int) else parameter_for("size", count[0])
        members.append(Member(kernel, (first, *(parameter_for(kind, value) for value, kind in others))))
    group = KernelGroup(
        parameters=tuple(passed.kinds.values()),
        count=max(counts) if len(counts) == len(kernels) else work,
        members=tuple(members),
        link=members[0].arguments[members[0].kernel.outputs[0].buffer.position] if is_chain else None,
    )
    return (group, passed) if len(group.parameters) <= MAX_ARGUMENTS else None
