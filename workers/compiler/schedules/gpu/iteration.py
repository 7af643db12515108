"""Emits iterations of a kernel: the loads, a call of its body, and the stores."""

import functools
import math
from collections.abc import Sequence

from workers.compiler.ir.contexts import back
from workers.compiler.ir.core import Value
from workers.compiler.ir.elements import Element
from workers.compiler.kernels.kernel import ALIGNMENT, Access, Kernel, Size

# The stored values of one element.
Lanes = list[Value]


def parameter_types(kernel: Kernel, pointer: str, index_type: str) -> list[str]:
    return [{"buffer": pointer, "size": index_type, "scalar": "i64"}[kind] for kind in kernel.parameters]


class Iterations:
    def __init__(self, kernel: Kernel, parameters: Sequence[Value], index_type: str) -> None:
        self._kernel = kernel
        self._parameters = parameters
        self._index_type = index_type

    def size(self, size: Size) -> Value:
        if isinstance(size, int):
            return back.constant(size, self._index_type)
        return back.resize(self._parameters[size.position], self._index_type)

    def one(self, index: Value) -> None:
        counters = self._counters(index)
        inputs = [self._load(access, self._position(access, index, counters), 1)[0] for access in self._kernel.inputs]
        for access, lanes in zip(self._kernel.outputs, self._compute(inputs, counters), strict=True):
            self._store(access, index, [lanes])

    def several(self, first: Value, count: int) -> None:
        """`count` iterations from a multiple of `count`, with one wide access for each buffer that allows it."""
        indices = [back.value("arith.addi", [first, self.size(lane)]) for lane in range(count)]
        counters = [self._counters(index) for index in indices]
        inputs = [self._load_several(access, indices, counters) for access in self._kernel.inputs]
        results = [self._compute([each[lane] for each in inputs], counters[lane]) for lane in range(count)]
        for number, access in enumerate(self._kernel.outputs):
            self._store(access, first, [result[number] for result in results])

    def _counters(self, index: Value) -> list[Value]:
        if not self._kernel.extents:
            return []
        counters = []
        for extent in reversed(self._kernel.extents[1:]):
            # An empty loop is never launched, but its constant must not become a division by zero.
            divisor = self.size(extent or 1)
            counters.append(back.value("arith.remui", [index, divisor]))
            index = back.value("arith.divui", [index, divisor])
        return [index, *reversed(counters)]

    def _position(self, access: Access, index: Value, counters: Sequence[Value]) -> Value:
        if access.layout == "contiguous":
            return index
        moving = zip(counters if access.layout == "strided" else [index], access.steps, strict=False)
        terms = [back.value("arith.muli", [counter, self.size(step)]) for counter, step in moving if step != 0]
        return functools.reduce(lambda *pair: back.value("arith.addi", pair), terms) if terms else self.size(0)

    def _load_several(
        self, access: Access, indices: Sequence[Value], counters: Sequence[Sequence[Value]]
    ) -> list[Lanes]:
        count, element = len(indices), access.element

        def load(width: int) -> list[Lanes]:
            return self._load(access, self._position(access, indices[0], counters[0]), width) * (count // width)

        if access.layout == "either":
            is_uniform = back.compare("eq", self.size(access.steps[0]), 0)
            type_ = _vector(element, count)
            loaded = back.branch(
                is_uniform, lambda: [_join(load(1), type_)], lambda: [_join(load(count), type_)], [type_]
            )
            return _split(loaded[0], element, count)
        if width := self._width(access, count):
            return load(width)
        return [self._load(access, self._position(access, *each), 1)[0] for each in zip(indices, counters, strict=True)]

    def _width(self, access: Access, count: int) -> int | None:
        """How many neighbouring elements `count` iterations read, if they read one aligned run."""
        if access.layout != "strided":
            return count if access.layout == "contiguous" else 1
        *outer, step = access.steps
        if not all(
            isinstance(size, int) and size % count == 0 for size in (self._kernel.extents[-1], *outer * (step == 1))
        ):
            return None
        return {0: 1, 1: count}.get(step) if isinstance(step, int) else None

    def _address(self, access: Access, position: Value) -> Value:
        buffer = self._parameters[access.buffer.position]
        return back.offset(buffer, back.resize(position, "i64"), f"!llvm.array<{access.element.bytes} x i8>")

    def _load(self, access: Access, position: Value, count: int) -> list[Lanes]:
        element, address = access.element, self._address(access, position)
        loaded = back.value("llvm.load", [address], _vector(element, count), alignment=_alignment(element, count))
        return _split(loaded, element, count)

    def _store(self, access: Access, position: Value, elements: Sequence[Lanes]) -> None:
        element, count = access.element, len(elements)
        value = _join(elements, _vector(element, count))
        back.op("llvm.store", [value, self._address(access, position)], alignment=_alignment(element, count))

    def _compute(self, inputs: Sequence[Lanes], counters: Sequence[Value]) -> list[Lanes]:
        kernel = self._kernel
        arguments = [
            *(lane for lanes in inputs for lane in lanes),
            *(back.resize(counters[loop], "i64") for loop in kernel.counters),
            *(back.resize(self._parameters[scalar.position], "i64") for scalar in kernel.scalars),
            *(self._parameters[table.position] for table in kernel.tables),
        ]
        elements = [access.element for access in kernel.outputs]
        types = [element.stored_as for element in elements for _ in range(element.lanes)]
        results = iter(back.call(kernel.body, arguments, types).results)
        return [[next(results) for _ in range(element.lanes)] for element in elements]


def _alignment(element: Element, count: int) -> int:
    return math.gcd(ALIGNMENT, element.bytes * count)


def _vector(element: Element, count: int) -> str:
    lanes = element.lanes * count
    return element.stored_as if lanes == 1 else f"vector<{lanes}x{element.stored_as}>"


def _join(elements: Sequence[Lanes], type_: str) -> Value:
    lanes = [lane for element in elements for lane in element]
    return lanes[0] if len(lanes) == 1 else back.value("vector.from_elements", lanes, type_)


def _split(value: Value, element: Element, count: int) -> list[Lanes]:
    total = element.lanes * count
    lanes = [value] if total == 1 else list(back.op("vector.to_elements", [value], [element.stored_as] * total).results)
    return [lanes[start : start + element.lanes] for start in range(0, total, element.lanes)]
