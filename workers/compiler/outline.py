"""Moves a `linalg.generic` on buffers out of the host program, leaving a call that launches it."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from workers.compiler.buffers import address_of, element_of, sizes_of
from workers.compiler.contexts import back
from workers.compiler.diagnostics import Diagnostic
from workers.compiler.elements import ELEMENTS, Element
from workers.compiler.ir import (
    Op,
    Value,
    body_of,
    captured_by,
    defining_op,
    is_used,
    walk,
)
from workers.compiler.kernel import MAX_ARGUMENTS, Access, Kernel, Parameter, Size
from workers.compiler.legalize.stage import Program

# A number, or a host value of type `index`.
HostSize = int | Value

# Instructions that an op turns into, roughly. Trigonometry carries a slow path for huge arguments.
_COSTS = {
    **dict.fromkeys(("math.sin", "math.cos", "math.tan", "math.powf", "arith.remf", "scf.while"), 150),
    **dict.fromkeys(("arith.divsi", "arith.divui", "arith.remsi", "arith.remui"), 30),
    **dict.fromkeys(("arith.divf", "math.sqrt"), 12),
    **dict.fromkeys(("math.absf", "math.copysign", "math.ceil", "math.floor", "math.roundeven", "math.rsqrt"), 1),
    "arith.constant": 0,
}
_LIBRARY_CALL_COST = 25


@dataclass(frozen=True)
class _Operand:
    buffer: Value
    element: Element
    layout: Literal["contiguous", "uniform", "either", "strided"]
    steps: Sequence[HostSize] = ()
    # It has every loop in order and run-time strides: a broadcast that may turn out to be none.
    may_be_flat: bool = False


@dataclass(frozen=True)
class _Body:
    name: str
    cost: int
    counters: tuple[int, ...]
    scalars: Sequence[Value]


class Outliner:
    def __init__(self, program: Program) -> None:
        self._program = program
        self.bodies = back.module()
        self.kernels: list[Kernel] = []

    def outline(self, generic: Op) -> None:
        input_count = generic.attributes["operandSegmentSizes"][0]
        arguments = list(body_of(generic).arguments)[:input_count]
        read = [position for position, argument in enumerate(arguments) if is_used(argument)]
        body = self._define_body(generic, [arguments[position] for position in read])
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

    def _define_body(self, generic: Op, inputs: Sequence[Value]) -> _Body:
        name = f"{self._program.signature.stem}_element_{len(self.kernels)}"
        ops = list(walk(generic))
        assert not any(op.name.startswith("memref.") for op in ops), "a kernel's body must not touch memory"
        counters = [op for op in ops if op.name == "linalg.index"]
        captured = captured_by(generic)
        constants = [value for value in captured if (op := defining_op(value)) and op.name.endswith(".constant")]
        scalars = [value for value in captured if value not in constants]
        words = [*(counter.results[0] for counter in counters), *scalars]
        elements = [ELEMENTS[str(value.type)] for value in inputs]
        stored = [element.stored_as for element in elements for _ in range(element.lanes)]

        with back.at(body_of(self.bodies)):
            function = back.function(name, [*stored, *["i64"] * len(words)])
        parameters = iter(body_of(function).arguments)
        with back.at(body_of(function)):
            values = {value: back.clone(defining_op(value)).results[0] for value in constants}
            for value, element in zip(inputs, elements, strict=True):
                values[value] = _from_lanes([next(parameters) for _ in range(element.lanes)], element)
            values.update((word, back.resize(next(parameters), word.type)) for word in words)
            lanes = [lane for result in back.clone_block(body_of(generic), values) for lane in _to_lanes(result)]
        back.finish(function, lanes)
        cost = sum(_COSTS.get(op.name, _LIBRARY_CALL_COST if op.name.startswith("math.") else 1) for op in ops)
        return _Body(name, cost, tuple(counter.attributes["dim"].value for counter in counters), scalars)

    def _launch(
        self, body: _Body, extents: Sequence[HostSize], outputs: Sequence[_Operand], inputs: Sequence[_Operand]
    ) -> None:
        parameters: dict[Value, Literal["buffer", "size", "scalar"]] = {}

        def pass_as(kind: Literal["buffer", "size", "scalar"], value: Value) -> Parameter:
            parameters.setdefault(value, kind)
            return Parameter(list(parameters).index(value))

        def size(value: HostSize) -> Size:
            return value if isinstance(value, int) else pass_as("size", value)

        def access(operand: _Operand) -> Access:
            buffer = pass_as("buffer", operand.buffer)
            return Access(operand.element, buffer, operand.layout, tuple(map(size, operand.steps)))

        count = _product(extents)
        first = pass_as("size", _as_value(count))
        has_loops = body.counters or any(operand.layout == "strided" for operand in inputs)
        kernel = Kernel(
            name=f"{self._program.signature.stem}_kernel_{len(self.kernels)}",
            body=body.name,
            cost=body.cost,
            count=count if isinstance(count, int) else first,
            extents=tuple(map(size, extents)) if has_loops else (),
            inputs=tuple(map(access, inputs)),
            outputs=tuple(map(access, outputs)),
            counters=body.counters,
            scalars=tuple(pass_as("scalar", value) for value in body.scalars),
            parameters=tuple(parameters.values()),
        )
        if len(parameters) > MAX_ARGUMENTS:
            message = f"one op needs {len(parameters)} kernel arguments, and the limit is {MAX_ARGUMENTS}"
            raise Diagnostic(message, "Give it fewer operands, or static shapes.")
        words = [
            back.resize(address_of(value) if kind == "buffer" else value, "i64") for value, kind in parameters.items()
        ]
        back.call(kernel.name, words)
        with back.at(body_of(self._program.module)):
            back.declare(kernel.name, ["i64"] * len(words))
        self.kernels.append(kernel)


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


def _from_lanes(lanes: Sequence[Value], element: Element) -> Value:
    if element.kind == "c":
        return back.value("complex.create", lanes, element.name)
    return back.compare("ne", lanes[0], 0) if element.kind == "b" else back.resize(lanes[0], element.name)


def _to_lanes(value: Value) -> list[Value]:
    element = ELEMENTS[str(value.type)]
    if element.kind == "c":
        return [back.value(f"complex.{part}", [value], element.stored_as) for part in ("re", "im")]
    return [back.resize(value, element.stored_as)]
