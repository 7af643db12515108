"""Gets the elements of small integer tensors into the host program, for use as sizes, bounds and conditions.

Where a tensor follows from constants and sizes alone, its elements are folded now or computed by host code. Any other
is computed on the device and read back with `farm.read`, which makes the host wait for the device.
"""

from workers.compiler.frontend.graph.fuser import Fuser
from workers.compiler.frontend.graph.nodes import (
    NO_DIMENSION,
    Elementwise,
    HostSize,
    Indexed,
    Iota,
    Node,
    Splat,
    StaticIndex,
    Stored,
)
from workers.compiler.frontend.graph.shapes import Shapes, Size, Sizes
from workers.compiler.ir.contexts import front
from workers.compiler.ir.core import Value
from workers.compiler.ir.diagnostics import Diagnostic
from workers.compiler.ir.elements import ELEMENTS
from workers.compiler.ir.integers import Bit, Int, flatten

# Deeper arithmetic is left to a kernel, since evaluating it here would recurse too far.
_MAX_DEPTH = 128
# Sums and products of two numbers below this cannot overflow an i32, so Python's arithmetic agrees with the device's.
_MAX_FOLDED_MAGNITUDE = 2**15


def indices_of(node: Node, shapes: Shapes) -> list[StaticIndex]:
    """List every index of a scalar, or of a vector of known length. Any other shape is the user's error."""
    shape = shapes.canonical(node.shape)
    if shape == ():
        return [()]
    if isinstance(shape, tuple) and len(shape) == 1 and isinstance(shape[0], int):
        return [(position,) for position in range(shape[0])]
    hint = "Give that operand a type such as tensor<2xi32>."
    raise Diagnostic("this op needs a scalar, or a vector whose length is known, for its sizes", hint, front.location)


class HostValues:
    """Gives the host elements of tensors, and reuses each until the end of the branch or loop that computed it."""

    def __init__(self, shapes: Shapes, fuser: Fuser) -> None:
        self._shapes = shapes
        self._fuser = fuser
        self._elements: dict[tuple[Node, StaticIndex], Size] = {}
        self._is_on_host: dict[Node, bool] = {}
        self._tensor_sizes: set[Size] = set()

    def note_tensor_size(self, size: Int) -> Size:
        """Note that a value is a tensor's size, and return it. It is not negative, and survives integer conversions."""
        self._tensor_sizes.add(size.size)
        return size.size

    def is_negative(self, number: Int) -> Bit:
        """Test `number < 0`. For a tensor's size, that is known to be false."""
        return Bit(False) if number.size in self._tensor_sizes else number < 0

    def elements(self, vector: Node) -> Sizes:
        """Return every element of a scalar or a vector."""
        return tuple(self.element(vector, index) for index in indices_of(vector, self._shapes))

    def element(self, node: Node, index: StaticIndex = ()) -> Size:
        """Return one element, as a number or an `index` value.

        A size that the program only passed along comes back as the same value, so its equalities are still known.
        """
        if ELEMENTS[node.element].kind not in "bi":
            raise Diagnostic(f"this op needs integers, not {node.element}", "Convert them first.", front.location)
        if (node, index) not in self._elements:
            fetch = self._evaluate if self.is_on_host(node) else self._read_back
            self._elements[node, index] = fetch(node, index)
        return self._elements[node, index]

    def is_on_host(self, node: Node) -> bool:
        """Return whether the host can compute the node's elements without the device."""
        if node not in self._is_on_host:
            self._is_on_host[node] = ELEMENTS[node.element].kind in "bi" and self._follows_from_host(node)
        return self._is_on_host[node]

    def _follows_from_host(self, node: Node) -> bool:
        match node:
            case Elementwise():
                # An unranked node has None for `dims`, and no static index reaches its inputs.
                are_on_host = (dims is not None and self.is_on_host(operand) for operand, dims in node.inputs)
                return node.depth <= _MAX_DEPTH and all(are_on_host)
            case Indexed():
                return node.depth <= _MAX_DEPTH and bool(node.origin_of) and all(map(self.is_on_host, node.sources))
            case Stored():
                return node.numbers is not None
        return isinstance(node, HostSize | Splat | Iota)

    def _evaluate(self, node: Node, index: StaticIndex) -> Size:
        match node:
            case HostSize(size=size):
                return size
            case Splat(number=number):
                integer = int({"true": "1", "false": "0"}.get(number, number))
                # An `index` is signed, so the largest unsigned numbers wrap.
                return (integer + 2**63) % 2**64 - 2**63
            case Stored(numbers=tuple(numbers)):
                return numbers[index[0]]
            case Iota(dimension=dimension):
                return index[dimension]
            case Indexed(origin_of=origin_of) if origin_of:
                return self.element(*origin_of(index))
        assert isinstance(node, Elementwise)
        return self._apply(node, index)

    def _apply(self, node: Elementwise, index: StaticIndex) -> Size:
        """Pass an input through or fold the node where that is exact, and otherwise call its function on the host."""
        inputs = []
        for operand, dims in node.inputs:
            shape = self._shapes.canonical(operand.shape)
            assert dims is not None and isinstance(shape, tuple)
            inner = tuple(
                0 if dim == NO_DIMENSION or size == 1 else index[dim] for dim, size in zip(dims, shape, strict=True)
            )
            inputs.append(self.element(operand, inner))
        are_small = all(isinstance(number, int) and abs(number) < _MAX_FOLDED_MAGNITUDE for number in inputs)
        if node.body is None or (node.keeps_sizes and (are_small or inputs[0] in self._tensor_sizes)):
            return inputs[0]
        if node.constant_fold and are_small:
            return node.constant_fold(*inputs)
        typed = [Int(number).typed(operand.element) for number, (operand, _) in zip(inputs, node.inputs, strict=True)]
        return _as_index(front.call(node.body, typed, [node.element]).results[0])

    def _read_back(self, node: Node, index: StaticIndex) -> Size:
        assert isinstance(node.shape, tuple)
        position = flatten(list(map(Int, index)), list(map(Int, node.shape)))
        word = front.value("farm.read", [self._fuser.materialize([node])[0].buffer, position.value], "i64")
        # A boolean is stored as a byte, and any byte but 0 is true.
        return _as_index(front.compare("ne", word, 0) if node.element == "i1" else front.resize(word, node.element))


def _as_index(value: Value) -> Value:
    type_ = str(value.type)
    if type_ == "index":
        return value
    return front.value("arith.index_castui" if type_ == "i1" else "arith.index_cast", [value], "index")
