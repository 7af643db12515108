"""Shape arithmetic. It is evaluated in the host program, on demand, and never becomes a launch."""

from typing import TypeAlias

from workers.compiler.contexts import front
from workers.compiler.diagnostics import Diagnostic
from workers.compiler.elements import ELEMENTS
from workers.compiler.ir import Value
from workers.compiler.specialize.graph import Applied, Counter, HostSize, Node, Packed, Splat, Stored
from workers.compiler.specialize.shapes import Size, Sizes

Index: TypeAlias = tuple[int, ...]


def indices_of(node: Node) -> list[Index]:
    """Every index of a scalar or a vector of known length."""
    if node.shape == ():
        return [()]
    if isinstance(node.shape, tuple) and len(node.shape) == 1 and isinstance(node.shape[0], int):
        return [(position,) for position in range(node.shape[0])]
    raise _needs_device_data()


def _needs_device_data() -> Diagnostic:
    hint = "Compute shapes and assertions from integer constants and the sizes of tensors."
    return Diagnostic("this op's shape depends on the contents of a tensor", hint, front.location)


class HostValues:
    def __init__(self) -> None:
        self._known: dict[tuple[Node, Index], Size] = {}

    def sizes(self, vector: Node) -> Sizes:
        return tuple(self.size(vector, index) for index in indices_of(vector))

    def size(self, node: Node, index: Index) -> Size:
        """An element as a number or an `index`. A size that was only passed along comes back as itself."""
        if (node, index) not in self._known:
            self._known[node, index] = self._evaluate(node, index)
        return self._known[node, index]

    def _evaluate(self, node: Node, index: Index) -> Size:
        if ELEMENTS[node.element].kind not in "bi":
            raise _needs_device_data()
        match node:
            case HostSize(size=size):
                return size
            case Splat(number=number):
                return int({"true": "1", "false": "0"}.get(number, number))
            case Stored(numbers=tuple(numbers)):
                return numbers[index[0]]
            case Counter(dimension=dimension):
                return index[dimension]
            case Packed(items=items):
                return self.size(*items[index[0]])
            case Applied():
                return self._apply(node, index)
        raise _needs_device_data()

    def _apply(self, node: Applied, index: Index) -> Size:
        sizes = []
        for operand, dims in node.inputs:
            if dims is None or not isinstance(operand.shape, tuple):
                raise _needs_device_data()
            along = zip(dims, operand.shape, strict=True)
            sizes.append(self.size(operand, tuple(0 if dim < 0 or size == 1 else index[dim] for dim, size in along)))
        if node.body is None or node.keeps_sizes:
            return sizes[0]
        arguments = [as_element(size, operand.element) for size, (operand, _) in zip(sizes, node.inputs, strict=True)]
        result = front.call(node.body, arguments, [node.element]).results[0]
        if node.element == "index":
            return result
        return front.value("arith.index_castui" if node.element == "i1" else "arith.index_cast", [result], "index")


def as_element(size: Size, element: str) -> Value:
    return front.constant(size, element) if isinstance(size, int) else front.resize(size, element)
