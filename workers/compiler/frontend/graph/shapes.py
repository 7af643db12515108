"""Shapes as the host program knows them, and the checks that they must pass.

Shapes are tracked symbolically, so each fact is checked once and kernels know which sizes are equal.
"""

import functools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from workers.compiler.frontend.graph.host_calls import HostCalls
from workers.compiler.ir.contexts import front
from workers.compiler.ir.core import TensorType, Value
from workers.compiler.ir.diagnostics import Diagnostic
from workers.compiler.ir.host_interface import MAX_RANK

# A number, or a host value of type `index`.
Size: TypeAlias = int | Value
Sizes: TypeAlias = tuple[Size, ...]


@dataclass(frozen=True, eq=False)
class Unranked:
    # The shapes that this one is the broadcast of. Equal sets are equal shapes.
    sources: frozenset[Hashable]
    # Points to the rank, followed by the sizes.
    record: Value

    @staticmethod
    def at(record: Value) -> "Unranked":
        """One that is not known to equal any other."""
        return Unranked(frozenset({record}), record)


Shape: TypeAlias = Sizes | Unranked


def is_static(shape: Shape) -> bool:
    return isinstance(shape, tuple) and all(isinstance(size, int) for size in shape)


def type_of(sizes: Sequence[Size], element: str) -> TensorType:
    return TensorType(element, tuple(size if isinstance(size, int) else None for size in sizes))


def as_value(size: Size) -> Value:
    return front.constant(size, "index") if isinstance(size, int) else size


def product(sizes: Sequence[Size]) -> Size:
    def multiply(left: Size, right: Size) -> Size:
        if isinstance(left, int) and isinstance(right, int):
            return left * right
        return front.value("arith.muli", [as_value(left), as_value(right)])

    return functools.reduce(multiply, sizes) if sizes else 1


class Shapes:
    def __init__(self, host: HostCalls) -> None:
        self.host = host
        self._equal_to: dict[Value, Size] = {}
        self._sources: dict[Value, frozenset[Value]] = {}
        self._broadcast_sizes: dict[frozenset[Value], Value] = {}
        self._broadcast_shapes: dict[frozenset[Hashable], Unranked] = {}
        self._fitting: set[tuple[Size, Size]] = set()
        self._records: dict[Sizes, Value] = {}
        self._conditions: list[Value] = []
        self._is_violated = False

    def size(self, size: Size) -> Size:
        """The one name for all the sizes that are known to equal this one."""
        while not isinstance(size, int) and size in self._equal_to:
            size = self._equal_to[size]
        return size

    def sizes(self, sizes: Sizes) -> Sizes:
        return tuple(map(self.size, sizes))

    def normal(self, shape: Shape) -> Shape:
        return shape if isinstance(shape, Unranked) else self.sizes(shape)

    def record(self, shape: Shape) -> Value:
        if isinstance(shape, Unranked):
            return shape.record
        if shape not in self._records:
            self._records[shape] = record = front.stack_words(1 + len(shape))
            for index, word in enumerate((len(shape), *shape)):
                front.store_word(record, index, self.host.word(word))
        return self._records[shape]

    def count(self, shape: Shape) -> Size:
        if is_static(shape):
            assert isinstance(shape, tuple)
            return product(shape)
        return front.resize(self.host.pure("element_count", self.record(shape)), "index")

    def equal(self, left: Size, right: Size) -> Size:
        """Require two sizes to be equal. This and the next few add to the conditions that `settle` checks."""
        left, right = self.size(left), self.size(right)
        if isinstance(right, int):
            left, right = right, left
        if isinstance(right, int):
            self._is_violated |= left != right
        elif left != right:
            self._conditions.append(front.compare("eq", right, left))
            self._equal_to[right] = left
        return left

    def fits(self, size: Size, wider: Size) -> None:
        """Require a size to be 1, or equal to `wider`."""
        size, wider = self.size(size), self.size(wider)
        if isinstance(size, int):
            if size != 1:
                self.equal(size, wider)
        elif size != wider and (size, wider) not in self._fitting:
            self._fitting.add((size, wider))
            self._conditions.append(_either(front.compare("eq", size, 1), front.compare("eq", size, wider)))

    def broadcast(self, left: Size, right: Size) -> Size:
        left, right = self.size(left), self.size(right)
        if isinstance(right, int) and left != right and (right == 1 or not isinstance(left, int)):
            left, right = right, left
        if isinstance(left, int):
            if left == 1:
                return right
            self.fits(right, left)
            return left
        sources = frozenset().union(*(self._sources.get(size, {size}) for size in (left, right)))
        if len(sources) == 1:
            return left
        if sources not in self._broadcast_sizes:
            wider = front.value("arith.select", [front.compare("eq", left, 1), right, left])
            self.fits(right, wider)
            self._broadcast_sizes[sources], self._sources[wider] = wider, sources
        return self._broadcast_sizes[sources]

    def require(self, condition: Value | bool) -> None:
        if isinstance(condition, bool):
            self._is_violated |= not condition
        else:
            self._conditions.append(condition)

    def settle(self, message: str, *shapes: Shape) -> None:
        """Check what was required: now if it is static, otherwise in the host program. `%s` stands for each shape."""
        conditions, self._conditions = self._conditions, []
        if self._is_violated:
            listed = tuple("*" if isinstance(shape, Unranked) else _spell(shape) for shape in shapes)
            raise Diagnostic(message % listed, "Make the shapes agree.", front.location)
        if conditions:
            holds = functools.reduce(lambda *both: front.value("arith.andi", both), conditions)
            self.host.check(holds, message, *map(self.record, shapes))

    def hold_to(self, shape: Shape, type_: TensorType) -> None:
        """Check a ranked shape against the type that the source gives its value."""
        self.require(isinstance(shape, tuple) and len(shape) == len(type_.sizes or ()))
        for have, want in zip(shape if isinstance(shape, tuple) else (), type_.sizes or (), strict=False):
            if want is not None:
                self.equal(have, want)
        self.settle(f"a value of shape %s does not fit its type, {type_}", shape)

    def ranked(self, shape: Unranked, sizes: Sequence[int | None], message: str) -> Sizes:
        """An unranked shape, checked against a type's sizes."""
        self.require(front.compare("eq", front.load_word(shape.record, 0), len(sizes)))
        found = [front.resize(front.load_word(shape.record, 1 + index), "index") for index in range(len(sizes))]
        known = tuple(have if want is None else self.equal(have, want) for have, want in zip(found, sizes, strict=True))
        self.settle(message, shape)
        return known

    def broadcast_unranked(self, left: Shape, right: Shape, message: str, *, exact: bool) -> Shape:
        """With `exact`, only a scalar may differ from the other shape."""
        if left == () or right == () or left is right:
            return right if left == () else left
        if exact:
            matches = self.host.pure("shapes_match", self.record(left), self.record(right))
            self.host.check(matches, message, self.record(left), self.record(right))
        parts = (shape.sources if isinstance(shape, Unranked) else {self.sizes(shape)} for shape in (left, right))
        sources = frozenset().union(*parts)
        if sources not in self._broadcast_shapes:
            record = front.stack_words(1 + MAX_RANK)
            broadcasts = self.host.pure("broadcast_shapes", self.record(left), self.record(right), record)
            self.host.check(broadcasts, message, self.record(left), self.record(right))
            self._broadcast_shapes[sources] = Unranked(sources, record)
        return self._broadcast_shapes[sources]


def _either(left: Value, right: Value) -> Value:
    return front.value("arith.ori", [left, right])


def _spell(sizes: Sizes) -> str:
    return "[" + ", ".join(str(size) if isinstance(size, int) else "?" for size in sizes) + "]"
