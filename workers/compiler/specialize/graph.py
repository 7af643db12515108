"""Tensors that have not been computed yet. Each says how to get any one of its elements."""

from dataclasses import dataclass, field
from typing import Any, TypeAlias

from workers.compiler.ir import Value
from workers.compiler.specialize.shapes import Shape, Size

# For each dimension of an operand, the dimension of its user that it runs along, or -1 where only index 0 is read.
# None, under an unranked user, lines the shapes up by NumPy's rule.
Dims: TypeAlias = tuple[int, ...] | None


@dataclass(eq=False)
class Node:
    element: str
    shape: Shape


@dataclass(eq=False)
class Stored(Node):
    """In a contiguous buffer. For an unranked shape, the tensor may have any rank."""

    tensor: Value
    # A short constant vector's numbers, for when it gives a shape.
    numbers: tuple[int, ...] | None = None


@dataclass(eq=False)
class Splat(Node):
    # As MLIR spells it.
    number: str


@dataclass(eq=False)
class HostSize(Node):
    size: Size


@dataclass(eq=False)
class Counter(Node):
    """Each element is its own index along one dimension."""

    dimension: int


@dataclass(eq=False)
class Packed(Node):
    """A vector of sizes that only the host can read."""

    items: list[tuple[Node, tuple[int, ...]]]
    location: Any


@dataclass(eq=False)
class Applied(Node):
    """A scalar function of its inputs or, without a body, its one input read in another arrangement."""

    body: str | None
    inputs: list[tuple[Node, Dims]]
    # A conversion between wide integers, which leaves a size as it is.
    keeps_sizes: bool = False
    depth: int = field(init=False)
    leaves: frozenset[tuple[Node, Dims]] = field(init=False)

    def __post_init__(self) -> None:
        self.depth = 1 + max((depth_of(node) for node, _ in self.inputs), default=0)
        self.leaves = frozenset(
            (leaf, compose(inner, dims)) for node, dims in self.inputs for leaf, inner in leaves_of(node)
        )


def identity(shape: Shape) -> Dims:
    return tuple(range(len(shape))) if isinstance(shape, tuple) else None


def compose(inner: Dims, outer: Dims) -> Dims:
    if inner is None or outer is None:
        return None if inner else inner
    return tuple(-1 if dimension < 0 else outer[dimension] for dimension in inner)


def depth_of(node: Node) -> int:
    return node.depth if isinstance(node, Applied) else 0


def leaves_of(node: Node) -> frozenset[tuple[Node, Dims]]:
    """What a kernel for this node would have to be given."""
    if isinstance(node, Applied):
        return node.leaves
    return frozenset() if isinstance(node, Splat) else frozenset({(node, identity(node.shape))})
