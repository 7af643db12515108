"""Moves each loop nest out of the host program as a typed kernel, and leaves a call that launches it.

    linalg.generic ins(%x) outs(%y) {...}    ==>    call @f_kernel_0(%count, %x_address, %y_address)

Every argument of the call is an i64. The first is the count, even if that is static. A loop nest's other static sizes
and strides go into the kernel, and are not passed.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace

from workers.compiler.ir.buffers import address_of, element_of, sizes_of
from workers.compiler.ir.contexts import back
from workers.compiler.ir.core import Location, Op, Value, body_of, defining_op, integers, is_used
from workers.compiler.ir.diagnostics import Diagnostic
from workers.compiler.ir.generic_bodies import body_key, call_in, inline_body
from workers.compiler.ir.integers import Int
from workers.compiler.ir.marks import CHAINED, MAX_ARGUMENTS, NEST_KIND, ONCE, ORIGIN, SHARED_MEMORY, NestKind
from workers.compiler.ir.program import Program
from workers.compiler.ir.routine_marks import ROUTINE
from workers.compiler.ir.signature import functions_in
from workers.compiler.kernels.arguments import Arguments, grouped
from workers.compiler.kernels.body_builder import BodyBuilder, BoundBody
from workers.compiler.kernels.kernel import (
    Attention,
    ColumnReduction,
    Contraction,
    Forall,
    FusedRowReduction,
    Kernel,
    LoopNest,
    Map,
    Parameter,
    ParameterKind,
    Routine,
    RowReduction,
    Update,
    UserKernel,
)
from workers.compiler.kernels.operands import HostSize, Operand, describe_input, element_count, flat_variant

_KERNEL_TYPES: dict[NestKind, Callable[..., LoopNest]] = {
    NestKind.MAP: Map,
    NestKind.UPDATE: Update,
    NestKind.ROWS: RowReduction,
    NestKind.COLUMNS: functools.partial(ColumnReduction, is_streaming=True),
    NestKind.STRIDED: ColumnReduction,
    NestKind.ORDERED: functools.partial(ColumnReduction, commutes=False),
    NestKind.FUSED_ROWS: FusedRowReduction,
    NestKind.MATMUL: Contraction,
    NestKind.ATTENTION: Attention,
}
# A matmul with up to this many rows has few, and a right operand with this many elements is large.
_FEW_ROWS, _LARGE_MATRIX = 32, 2**18


@dataclass(frozen=True)
class _Nest:
    """A `linalg.generic`, with its sizes and strides as values of the host program."""

    kind: NestKind
    origins: Sequence[Location]
    bound: BoundBody
    extents: Sequence[HostSize]
    inputs: Sequence[Operand]
    outputs: Sequence[Operand]
    is_once: bool
    has_few_rows: bool = False

    @property
    def has_flat_variant(self) -> bool:
        strided = [operand for operand in self.inputs if operand.layout == "strided"]
        # The flat kernel has no separate loops, so it cannot serve a body that reads their counters.
        return bool(strided) and not self.bound.counters and all(operand.may_be_flat for operand in strided)


@dataclass(frozen=True)
class _OutlinedBody:
    """What the first loop nest that called a shared body made of it, for the later ones that call it alike."""

    bound: BoundBody
    # The positions of the inputs that it reads.
    inputs: list[int]
    # The positions of its scalars and of its tables among the operands of the call.
    scalars: list[int]
    tables: list[int]


class Outliner:
    """Rewrites the host program in place, and collects the kernels and their bodies."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._functions = functions_in(program.module)
        self._outlined: dict[Hashable, _OutlinedBody] = {}
        self.bodies = BodyBuilder(program.signature.stem)
        # This maps each kernel without its name to the named one, so that equal kernels are compiled once.
        self.kernels: dict[Kernel, Kernel] = {}
        # For each kernel, by its name, this has the origins of every op that it was made of.
        self.launches: dict[str, list[Sequence[Location]]] = defaultdict(list)

    def outline(self, generics: Sequence[Op]) -> None:
        """Replace adjacent `linalg.generic` ops by one launch, or by one each if they cannot share it after all.

        A run-time broadcast gets a second, flat kernel as a fast path, and a matmul may get one for a few rows.
        """
        with back.at(generics[0]):
            nests = list(map(self._nest_of, generics))
            launch = functools.partial(self._launch, is_chain=CHAINED in generics[0].attributes)
            if any(map(self._has_variant_for_few_rows, nests)):
                # Matmuls that share a launch have the same rows.
                few = [replace(nest, has_few_rows=True) for nest in nests]
                back.branch((Int(nests[0].extents[1]) <= _FEW_ROWS).value, lambda: launch(few), lambda: launch(nests))
            else:
                launch(nests)
        for generic in generics:
            generic.erase()

    def _has_variant_for_few_rows(self, nest: _Nest) -> bool:
        """Return whether a GPU's matmul multiplies a dynamic number of rows by a large matrix, as a model's layers do.

        The tiles that suit many rows would give a few rows too few blocks to keep the memory busy.
        """
        if nest.kind is not NestKind.MATMUL or SHARED_MEMORY in self._program.function.attributes:
            return False
        (batches, rows, columns), reductions = nest.extents, nest.bound.body.reductions
        if isinstance(rows, int) or not reductions or nest.bound.body.typical_rows:
            return False
        depth = reductions[0].static_length or 0
        return batches == 1 and isinstance(columns, int) and columns * depth >= _LARGE_MATRIX

    def _launch(self, nests: Sequence[_Nest], *, is_chain: bool) -> None:
        is_shareable = len(nests) > 1 and not any(nest.has_flat_variant or 0 in nest.extents for nest in nests)
        if is_shareable and (group := grouped(list(map(_bound, nests)), is_chain=is_chain)):
            self._call(*group, [location for nest in nests for location in nest.origins])
        else:
            for nest in nests:
                self._launch_alone(nest)

    def _nest_of(self, generic: Op) -> _Nest:
        input_count = generic.attributes["operandSegmentSizes"][0]
        bound, read_inputs = self._body_of(generic)
        buffers, maps = list(generic.operands), list(generic.attributes["indexing_maps"])
        outputs = [Operand(buffer, element_of(buffer), "contiguous") for buffer in buffers[input_count:]]
        extents = sizes_of(outputs[0].buffer)
        inputs = [describe_input(buffers[position], maps[position], extents) for position in read_inputs]
        origins = self._program.origins[generic.attributes[ORIGIN].value]
        kind = NestKind(generic.attributes[NEST_KIND].value)
        return _Nest(kind, origins, bound, extents, inputs, outputs, ONCE in generic.attributes)

    def _launch_alone(self, nest: _Nest) -> None:
        def launch(inputs: Sequence[Operand]) -> None:
            call = self._call(*_bound(replace(nest, inputs=inputs)), nest.origins)
            if nest.is_once:
                call.attributes[ONCE] = back.attribute("unit")

        if nest.has_flat_variant:
            is_flat, flat_inputs = flat_variant(nest.inputs, nest.extents)
            back.branch(is_flat.value, lambda: launch(flat_inputs), lambda: launch(nest.inputs))
        else:
            launch(nest.inputs)

    def outline_launch(self, launch: Op) -> None:
        """Replace a `farm.launch`, which runs a kernel that reads and writes its buffers by itself."""
        (self._outline_routine if ROUTINE in launch.attributes else self._outline_user_kernel)(launch)

    def _outline_routine(self, launch: Op) -> None:
        """Each operand gets a parameter of its own, so that one kernel serves whichever of them coincide."""
        arguments = Arguments()

        def passed(kind: ParameterKind, value: Value) -> Parameter:
            return arguments.add(kind, back.value("builtin.unrealized_conversion_cast", [value]))

        items, work, *operands = launch.operands
        buffers = [value for value in operands if isinstance(value.type, back.ir.MemRefType)]
        with back.at(launch):
            arguments.add("size", Int(element_count([items])).value)
            extents = tuple(_constant_in(size) or passed("size", size) for size in (items, work))
            kernel = Routine(
                body=self.bodies.define_routine(self._functions[launch.attributes[ROUTINE].value]),
                width=launch.attributes["width"].value or None,
                count=extents[0] if all(isinstance(size, int) for size in extents) else Parameter(0),
                extents=extents,
                inputs=(),
                counters=(0,),
                scalars=tuple(passed("scalar", value) for value in operands if value not in buffers),
                tables=tuple(passed("buffer", value) for value in buffers),
                parameters=tuple(arguments.kinds.values()),
            )
            self._call(kernel, arguments, self._program.origins[launch.attributes[ORIGIN].value])
        launch.erase()

    def _outline_user_kernel(self, launch: Op) -> None:
        """The operands are the thread count, the grid and then the user's own."""
        arguments = Arguments()

        def passed(value: Value) -> tuple[Parameter, ...]:
            if not isinstance(value.type, back.ir.MemRefType):
                return (arguments.add("scalar", value),)
            sizes = [arguments.add("scalar", Int(size).value) for size in sizes_of(value)]
            return arguments.add("buffer", value), *sizes

        with back.at(launch):
            (count,), (x,), (y,), (z,), *operands = map(passed, launch.operands)
            kernel = UserKernel(
                parameters=tuple(arguments.kinds.values()),
                count=count,
                text=launch.attributes["kernel"].value,
                grid=(x, y, z),
                block=tuple(integers(launch.attributes["block"])),
                arguments=tuple(operands[at] for at in integers(launch.attributes["arguments"])),
            )
            self._call(kernel, arguments, self._program.origins[launch.attributes[ORIGIN].value])
        launch.erase()

    def outline_forall(self, launch: Op) -> None:
        """Replace a `farm.forall`, whose operands are its steps, its extents and then what its body captured."""
        attributes, arguments = launch.attributes, Arguments()
        rank, scratch_bytes = attributes["rank"].value, tuple(integers(attributes["scratch_bytes"]))
        sizes, captured = list(launch.operands)[: 1 + rank], list(launch.operands)[1 + rank :]
        steps, *extents = (size if (known := _constant_in(size)) is None else known for size in sizes)
        tables = [value for value in captured if isinstance(value.type, back.ir.MemRefType)]
        with back.at(launch):
            count = element_count(extents)
            count_parameter = arguments.add("size", Int(count).value)
            kernel = Forall(
                body=self.bodies.define_forall(self._functions[attributes["body"].value], rank, len(scratch_bytes)),
                count=count if isinstance(count, int) else count_parameter,
                inputs=(),
                counters=tuple(range(rank)),
                # A value keeps the kind that it first gets, and a size may be too narrow for a scalar.
                scalars=tuple(arguments.add("scalar", value) for value in captured if value not in tables),
                tables=tuple(arguments.add("buffer", table) for table in tables),
                extents=tuple(map(arguments.size, extents)),
                steps=steps if isinstance(steps, int) else arguments.add("scalar", steps),
                vectors=attributes["vectors"].value,
                scratch_bytes=scratch_bytes,
                parameters=tuple(arguments.kinds.values()),
            )
            self._call(kernel, arguments, self._program.origins[attributes[ORIGIN].value])
        launch.erase()

    def _body_of(self, generic: Op) -> tuple[BoundBody, list[int]]:
        """Return the nest's body, and the positions of the inputs that it reads.

        The nest's region is one call of a shared function (see `ir/generic_bodies.py`). Only the first nest that calls
        it in a given way is inlined. Later ones reuse that body, with their own scalars and tables.
        """
        operands, key = list(call_in(generic).operands), body_key(generic)
        if key not in self._outlined:
            inline_body(generic, self._functions)
            elements = list(body_of(generic).arguments)
            read = [position for position, element in enumerate(elements) if is_used(element)]
            bound = self.bodies.define(generic, [elements[position] for position in read])
            positions = ([operands.index(value) for value in values] for values in (bound.scalars, bound.tables))
            self._outlined[key] = _OutlinedBody(bound, read, *positions)
        first = self._outlined[key]
        scalars, tables = ([operands[position] for position in each] for each in (first.scalars, first.tables))
        return replace(first.bound, scalars=scalars, tables=tables), first.inputs

    def _call(self, kernel: Kernel, arguments: Arguments, origins: Sequence[Location]) -> Op:
        if len(kernel.parameters) > MAX_ARGUMENTS:
            message = f"one op needs {len(kernel.parameters)} kernel arguments, and the limit is {MAX_ARGUMENTS}"
            raise Diagnostic(message, "Give it fewer operands, or static shapes.")
        words = [
            back.resize(address_of(value) if kind == "buffer" else value, "i64")
            for value, kind in arguments.kinds.items()
        ]
        if kernel not in self.kernels:
            self.kernels[kernel] = replace(kernel, name=self._program.signature.kernel_symbol(len(self.kernels)))
            with back.at(body_of(self._program.module)):
                back.declare(self.kernels[kernel].name, ["i64"] * len(words))
        self.launches[name := self.kernels[kernel].name].append(origins)
        return back.call(name, words)


def _bound(nest: _Nest) -> tuple[LoopNest, Arguments]:
    """Return a nest's kernel, and what the host program passes to it."""
    arguments, count, bound = Arguments(), element_count(nest.extents), nest.bound
    count_parameter = arguments.add("size", Int(count).value)
    needs_loops = bound.counters or nest.kind != NestKind.MAP or any(each.layout == "strided" for each in nest.inputs)
    kernel = _KERNEL_TYPES[nest.kind](
        body=bound.body,
        count=count if isinstance(count, int) else count_parameter,
        extents=tuple(map(arguments.size, nest.extents)) if needs_loops else (),
        inputs=tuple(map(arguments.access, nest.inputs)),
        outputs=tuple(map(arguments.access, nest.outputs)),
        counters=bound.counters,
        scalars=tuple(arguments.add("scalar", value) for value in bound.scalars),
        tables=tuple(arguments.add("buffer", table) for table in bound.tables),
        # This comes last, because the fields above add to it.
        parameters=tuple(arguments.kinds.values()),
        **({"has_few_rows": True} if nest.has_few_rows else {}),
    )
    return kernel, arguments


def _constant_in(size: Value) -> int | None:
    op = defining_op(size)
    return int(op.attributes["value"].value) if op is not None and op.name == "arith.constant" else None
