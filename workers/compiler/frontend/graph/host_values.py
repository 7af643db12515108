"""Integers that the host program needs: sizes and conditions.

They are worked out on the host where they follow from constants and sizes, and otherwise read back from the device.
"""

from typing import TypeAlias

from workers.compiler.frontend.graph.nodes import Applied, Counter, HostSize, Indexed, Node, Splat, Stored, as_element
from workers.compiler.frontend.graph.shapes import Shapes, Size, Sizes
from workers.compiler.fusion.grouping import Fusion
from workers.compiler.ir.contexts import front
from workers.compiler.ir.diagnostics import Diagnostic
from workers.compiler.ir.elements import ELEMENTS
from workers.compiler.ir.integers import Bit, Int, flatten

Place: TypeAlias = tuple[int, ...]
# Deeper arithmetic is left to a kernel, and Python's stack is spared.
_MAX_DEPTH = 128


def places_of(node: Node, shapes: Shapes) -> list[Place]:
    """Every index of a scalar or a vector of known length."""
    shape = shapes.normal(node.shape)
    if shape == ():
        return [()]
    if isinstance(shape, tuple) and len(shape) == 1 and isinstance(shape[0], int):
        return [(position,) for position in range(shape[0])]
    hint = "Give that operand a type such as tensor<2xi32>."
    raise Diagnostic("this op needs a scalar, or a vector whose length is known, for its sizes", hint, front.location)


class HostValues:
    def __init__(self, shapes: Shapes, fusion: Fusion) -> None:
        self._shapes = shapes
        self._fusion = fusion
        self._known: dict[tuple[Node, Place], Size] = {}
        self._is_on_host: dict[Node, bool] = {}
        self._lengths: set[Size] = set()

    def length(self, size: Int) -> Size:
        """Notes that this is a tensor's size, which is not negative, and fits whatever type the program gives it."""
        self._lengths.add(size.size)
        return size.size

    def is_negative(self, number: Int) -> Bit:
        return Bit(False) if number.size in self._lengths else number < 0

    def sizes(self, vector: Node) -> Sizes:
        return tuple(self.size(vector, place) for place in places_of(vector, self._shapes))

    def size(self, node: Node, place: Place = ()) -> Size:
        """An element as a number or an `index`. A size that was only passed along comes back as itself."""
        if ELEMENTS[node.element].kind not in "bi":
            raise Diagnostic(f"this op needs integers, not {node.element}", "Convert them first.", front.location)
        if (node, place) not in self._known:
            self._known[node, place] = (self._evaluate if self.is_on_host(node) else self._read_back)(node, place)
        return self._known[node, place]

    def is_on_host(self, node: Node) -> bool:
        if node not in self._is_on_host:
            self._is_on_host[node] = ELEMENTS[node.element].kind in "bi" and self._follows_from_host(node)
        return self._is_on_host[node]

    def _follows_from_host(self, node: Node) -> bool:
        match node:
            case Applied():
                inputs = (dims is not None and self.is_on_host(operand) for operand, dims in node.inputs)
                return node.depth <= _MAX_DEPTH and all(inputs)
            case Indexed():
                return node.depth <= _MAX_DEPTH and bool(node.origin_of) and all(map(self.is_on_host, node.sources))
            case Stored():
                return node.numbers is not None
        return isinstance(node, HostSize | Splat | Counter)

    def _evaluate(self, node: Node, place: Place) -> Size:
        match node:
            case HostSize(size=size):
                return size
            case Splat(number=number):
                # An index is signed, so the largest unsigned numbers wrap.
                return (int({"true": "1", "false": "0"}.get(number, number)) + 2**63) % 2**64 - 2**63
            case Stored(numbers=tuple(numbers)):
                return numbers[place[0]]
            case Counter(dimension=dimension):
                return place[dimension]
            case Indexed(origin_of=origin_of) if origin_of:
                return self.size(*origin_of(place))
        assert isinstance(node, Applied)
        return self._apply(node, place)

    def _apply(self, node: Applied, place: Place) -> Size:
        sizes = []
        for operand, dims in node.inputs:
            shape = self._shapes.normal(operand.shape)
            assert dims is not None and isinstance(shape, tuple)
            along = zip(dims, shape, strict=True)
            sizes.append(self.size(operand, tuple(0 if dim < 0 or size == 1 else place[dim] for dim, size in along)))
        are_small = all(isinstance(size, int) and abs(size) < 2**15 for size in sizes)
        if node.body is None or (node.keeps_sizes and (are_small or sizes[0] in self._lengths)):
            return sizes[0]
        if node.fold and are_small:
            return node.fold(*sizes)
        arguments = [as_element(size, operand.element) for size, (operand, _) in zip(sizes, node.inputs, strict=True)]
        return _as_index(front.call(node.body, arguments, [node.element]).results[0])

    def _read_back(self, node: Node, place: Place) -> Size:
        assert isinstance(node.shape, tuple)
        position = flatten(list(map(Int, place)), list(map(Int, node.shape)))
        word = front.value("farm.read", [self._fusion.store([node])[0].buffer, position.value], "i64")
        return _as_index(front.compare("ne", word, 0) if node.element == "i1" else front.resize(word, node.element))


def _as_index(value: Size) -> Size:
    type_ = str(getattr(value, "type", "index"))
    return value if type_ == "index" else front.value(f"arith.index_cast{'ui' * (type_ == 'i1')}", [value], "index")
