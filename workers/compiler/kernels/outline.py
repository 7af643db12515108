"""Moves a `linalg.generic` on buffers out of the host program, leaving a call that launches it."""

import functools
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from workers.compiler.ir.buffers import address_of, element_of, sizes_of
from workers.compiler.ir.contexts import back
from workers.compiler.ir.core import Op, Value, body_of, integers, is_used
from workers.compiler.ir.diagnostics import Diagnostic
from workers.compiler.ir.elements import Element
from workers.compiler.ir.generic_bodies import body_key, call_in, inline_body
from workers.compiler.ir.program import Program
from workers.compiler.ir.signature import functions_in
from workers.compiler.kernels.bodies import Bodies, Body
from workers.compiler.kernels.kernel import MAX_ARGUMENTS, Access, GivenKernel, Kernel, Parameter, Size
from workers.compiler.schedules.vectorize.loops import Num
from workers.compiler.schedules.vectorize.nest import threads_of

# A number, or a host value of type `index`.
HostSize = int | Value
_Parameters = dict[Value, Literal["buffer", "size", "scalar"]]


@dataclass(frozen=True)
class _Operand:
    buffer: Value
    element: Element
    layout: Literal["contiguous", "uniform", "either", "strided"]
    steps: Sequence[HostSize] = ()
    # It has every loop in order and run-time strides: a broadcast that may turn out to be none.
    may_be_flat: bool = False


class Outliner:
    def __init__(self, program: Program) -> None:
        self._program = program
        self.bodies = Bodies(program.signature.stem)
        # From each kernel, without its name, to itself. So equal ones are compiled once.
        self.kernels: dict[Kernel, Kernel] = {}
        self._functions = functions_in(program.module)
        # For each way of calling a shared body: what it became, and which operands are its scalars and its tables.
        self._first_calls: dict[Hashable, tuple[Body, list[int], list[list[int]]]] = {}

    def outline(self, generic: Op) -> None:
        input_count = generic.attributes["operandSegmentSizes"][0]
        body, read = self._body_of(generic)
        maps = [attribute.value for attribute in generic.attributes["indexing_maps"]]
        with back.at(generic):
            outputs = [
                _Operand(buffer, element_of(buffer), "contiguous") for buffer in list(generic.operands)[input_count:]
            ]
            extents = sizes_of(outputs[0].buffer)
            inputs = [_describe(generic.operands[position], maps[position], extents) for position in read]
            launch = functools.partial(self._launch, body, extents, outputs)
            strided = [operand for operand in inputs if operand.layout == "strided"]
            if strided and not body.counters and all(operand.may_be_flat for operand in strided):
                is_flat, flattened = _flatten(inputs, extents)
                back.branch(is_flat, lambda: launch(flattened), lambda: launch(inputs))
            else:
                launch(inputs)
        generic.erase()

    def _body_of(self, generic: Op) -> tuple[Body, list[int]]:
        """Also the positions of the inputs that it reads."""
        given, way = list(call_in(generic).operands), body_key(generic)
        if way not in self._first_calls:
            inline_body(generic, self._functions)
            arguments = list(body_of(generic).arguments)
            read = [position for position, argument in enumerate(arguments) if is_used(argument)]
            body = self.bodies.define(generic, [arguments[position] for position in read])
            places = [[given.index(value) for value in values] for values in (body.scalars, body.tables)]
            self._first_calls[way] = body, read, places
        body, read, places = self._first_calls[way]
        scalars, tables = ([given[place] for place in each] for each in places)
        return replace(body, scalars=scalars, tables=tables), read

    def _launch(
        self, body: Body, extents: Sequence[HostSize], outputs: Sequence[_Operand], inputs: Sequence[_Operand]
    ) -> None:
        parameters: _Parameters = {}
        pass_as = functools.partial(_pass, parameters)

        def size(value: HostSize) -> Size:
            return value if isinstance(value, int) else pass_as("size", value)

        def access(operand: _Operand) -> Access:
            buffer = pass_as("buffer", operand.buffer)
            return Access(operand.element, buffer, operand.layout, tuple(map(size, operand.steps)))

        count = _product(extents)
        is_map = body.form == "map"
        first = pass_as(
            "size", _as_value(count) if is_map else threads_of(body.form, body.team, list(map(Num, extents))).value
        )
        has_loops = body.counters or not is_map or any(operand.layout == "strided" for operand in inputs)
        kernel = Kernel(
            name="",
            body=body.name,
            cost=body.cost,
            count=count if isinstance(count, int) else first if is_map else size(count),
            extents=tuple(map(size, extents)) if has_loops else (),
            inputs=tuple(map(access, inputs)),
            outputs=tuple(map(access, outputs)),
            counters=body.counters,
            scalars=tuple(pass_as("scalar", value) for value in body.scalars),
            tables=tuple(pass_as("buffer", table) for table in body.tables),
            form=body.form,
            team=body.team,
            parameters=tuple(parameters.values()),
        )
        self._call(kernel, parameters)

    def outline_given(self, launch: Op) -> None:
        parameters: _Parameters = {}

        def passed(value: Value) -> tuple[Parameter, ...]:
            if not isinstance(value.type, back.ir.MemRefType):
                return (_pass(parameters, "scalar", value),)
            sizes = [_pass(parameters, "scalar", _as_value(size)) for size in sizes_of(value)]
            return _pass(parameters, "buffer", value), *sizes

        with back.at(launch):
            (count,), *others = map(passed, launch.operands)
            arguments = tuple(others[3 + at] for at in integers(launch.attributes["arguments"]))
            given = GivenKernel(
                launch.attributes["kernel"].value, tuple(integers(launch.attributes["block"])), arguments
            )
            grid = tuple(size for (size,) in others[:3])
            self._call(
                Kernel("", "", 0, tuple(parameters.values()), count, grid, (), (), (), (), given=given), parameters
            )
        launch.erase()

    def _call(self, kernel: Kernel, parameters: _Parameters) -> None:
        if len(parameters) > MAX_ARGUMENTS:
            message = f"one op needs {len(parameters)} kernel arguments, and the limit is {MAX_ARGUMENTS}"
            raise Diagnostic(message, "Give it fewer operands, or static shapes.")
        words = [
            back.resize(address_of(value) if kind == "buffer" else value, "i64") for value, kind in parameters.items()
        ]
        if kernel not in self.kernels:
            self.kernels[kernel] = replace(kernel, name=f"{self._program.signature.stem}_kernel_{len(self.kernels)}")
            with back.at(body_of(self._program.module)):
                back.declare(self.kernels[kernel].name, ["i64"] * len(words))
        back.call(self.kernels[kernel].name, words)


def _pass(parameters: _Parameters, kind: Literal["buffer", "size", "scalar"], value: Value) -> Parameter:
    parameters.setdefault(value, kind)
    return Parameter(list(parameters).index(value))


def _as_value(size: HostSize) -> Value:
    return back.constant(size, "index") if isinstance(size, int) else size


def _product(sizes: Sequence[HostSize]) -> HostSize:
    static = math.prod(size for size in sizes if isinstance(size, int))
    dynamic = [size for size in sizes if not isinstance(size, int)]
    if not dynamic or static == 0:
        return static
    return functools.reduce(lambda *pair: back.value("arith.muli", pair), dynamic, _as_value(static))


def _describe(buffer: Value, indexing: Op, extents: Sequence[HostSize]) -> _Operand:
    element, type_ = element_of(buffer), buffer.type
    loops = [int(text[1:]) if text.startswith("d") else None for text in map(str, indexing.results)]
    moving = [loop for loop in loops if loop is not None and extents[loop] != 1]
    has_every_loop = moving == [loop for loop, extent in enumerate(extents) if extent != 1]
    is_view = isinstance(type_.layout, back.ir.StridedLayoutAttr)
    fixed_sizes = {size for loop, size in zip(loops, type_.shape, strict=True) if loop is None}
    if not moving:
        return _Operand(buffer, element, "uniform")
    if has_every_loop and not is_view and fixed_sizes <= {1}:
        return _Operand(buffer, element, "contiguous")

    base_type = f"memref<{type_.element_type}>"
    metadata = back.op("memref.extract_strided_metadata", [buffer], [base_type, *["index"] * (1 + 2 * type_.rank)])
    strides = zip(type_.get_strides_and_offset()[0], list(metadata.results)[2 + type_.rank :], strict=True)
    steps: list[HostSize] = [0] * len(extents)
    for loop, (static, dynamic) in zip(loops, strides, strict=True):
        if loop is not None:
            stride = static if static >= 0 else dynamic
            steps[loop] = (
                stride if steps[loop] == 0 else back.value("arith.addi", [*map(_as_value, (steps[loop], stride))])
            )
    return _Operand(buffer, element, "strided", steps, may_be_flat=has_every_loop and is_view)


def _flatten(inputs: Sequence[_Operand], extents: Sequence[HostSize]) -> tuple[Value, list[_Operand]]:
    """The fast path for equal shapes and scalars: whether it applies, and the operands as it sees them."""

    def all_of(conditions: Sequence[Value]) -> Value:
        return functools.reduce(lambda *pair: back.value("arith.andi", pair), conditions)

    def has_steps(operand: _Operand, wanted: Sequence[HostSize]) -> Value:
        equal = [back.compare("eq", _as_value(step), want) for step, want in zip(operand.steps, wanted, strict=True)]
        return all_of([back.value("arith.ori", pair) for pair in zip(equal, is_unit, strict=True)])

    is_unit = [back.compare("eq", _as_value(extent), 1) for extent in extents]
    contiguous: list[HostSize] = [1]
    for extent in reversed(extents[1:]):
        contiguous.insert(0, _product([extent, contiguous[0]]))
    conditions, flattened = [], []
    for operand in inputs:
        if operand.layout == "strided":
            is_contiguous = has_steps(operand, contiguous)
            conditions.append(back.value("arith.ori", [is_contiguous, has_steps(operand, [0] * len(extents))]))
            operand = _Operand(operand.buffer, operand.element, "either", [back.resize(is_contiguous, "index")])
        flattened.append(operand)
    return all_of(conditions), flattened
