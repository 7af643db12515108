"""Tensors that have not been computed yet. Each says how to get any one of its elements."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from workers.compiler.frontend.graph.shapes import Shape, Size, is_static
from workers.compiler.ir.contexts import front
from workers.compiler.ir.core import Value
from workers.compiler.ir.integers import Index

# For each dimension of an operand, the dimension of its user that it runs along, or -1 where only index 0 is read.
# None, under an unranked user, lines the shapes up by NumPy's rule.
Dims: TypeAlias = tuple[int, ...] | None


@dataclass(eq=False)
class Node:
    element: str
    shape: Shape


@dataclass(eq=False)
class Stored(Node):
    """In a contiguous buffer. For an unranked shape, the buffer may have any rank."""

    buffer: Value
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
class Given(Node):
    """A scalar inside a kernel: an argument of a region."""

    value: Value


@dataclass(eq=False)
class Indexed(Node):
    """Code of its own gives each element, by reading its sources wherever it likes."""

    at: Callable[[Index], Value]
    sources: Sequence[Node]
    # For a known index, the element of a source that it is, if the host can tell.
    origin_of: Callable[[tuple[int, ...]], tuple[Node, tuple[int, ...]]] | None = None
    depth: int = field(init=False)
    weight: int = field(init=False)

    def __post_init__(self) -> None:
        self.depth = 8 + max(map(depth_of, self.sources), default=0)
        inner = sum(weight_of(leaf) for source in self.sources for leaf, _ in leaves_of(source))
        self.weight = inner + weight_of(self, as_stored=True)


@dataclass(eq=False)
class Applied(Node):
    """A scalar function of its inputs or, without a body, its one input read in another arrangement."""

    body: str | None
    inputs: list[tuple[Node, Dims]]
    # A conversion between wide integers, which leaves a size as it is.
    keeps_sizes: bool = False
    # It does no more than change its input's type.
    converts: bool = False
    # What it gives for small known integers.
    fold: Callable[..., int] | None = None
    depth: int = field(init=False)
    leaves: frozenset[tuple[Node, Dims]] = field(init=False)

    def __post_init__(self) -> None:
        self.depth = 1 + max((depth_of(node) for node, _ in self.inputs), default=0)
        self.leaves = frozenset(
            (leaf, compose(inner, dims)) for node, dims in self.inputs for leaf, inner in leaves_of(node)
        )


def identity(shape: Shape) -> Dims:
    return tuple(range(len(shape))) if isinstance(shape, tuple) else None


@functools.lru_cache(maxsize=4096)
def compose(inner: Dims, outer: Dims) -> Dims:
    if inner is None or outer is None:
        return None if inner else inner
    return tuple(-1 if dimension < 0 else outer[dimension] for dimension in inner)


def depth_of(node: Node) -> int:
    return node.depth if isinstance(node, Applied | Indexed) else 0


def weight_of(leaf: Node, *, as_stored: bool = False) -> int:
    """About how many loads and kernel arguments it takes to read it at any index."""
    if isinstance(leaf, Indexed) and not as_stored:
        return leaf.weight
    return 1 + (sum(not isinstance(size, int) for size in leaf.shape) if isinstance(leaf.shape, tuple) else 0)


def is_cheap(node: Node) -> bool:
    """It is another tensor's elements, at most in another place and type."""
    if depth_of(node) > 24:
        return False
    if isinstance(node, Applied):
        return (node.body is None or node.converts) and all(is_cheap(operand) for operand, _ in node.inputs)
    return len(node.sources) == 1 and is_cheap(node.sources[0]) if isinstance(node, Indexed) else True


def is_static_throughout(node: Node) -> bool:
    sources = [source for leaf, _ in leaves_of(node) if isinstance(leaf, Indexed) for source in leaf.sources]
    shapes = [node.shape, *(leaf.shape for leaf, _ in leaves_of(node))]
    return all(map(is_static, shapes)) and all(map(is_static_throughout, sources))


def as_element(size: Size, element: str) -> Value:
    return front.constant(size, element) if isinstance(size, int) else front.resize(size, element)


def leaves_of(node: Node) -> frozenset[tuple[Node, Dims]]:
    """What a kernel for this node would have to be given."""
    if isinstance(node, Applied):
        return node.leaves
    return frozenset() if isinstance(node, Splat) else frozenset({(node, identity(node.shape))})
