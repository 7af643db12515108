"""The nodes of the graph. Each stands for a tensor, and says how to get any one of its elements.

For `tanh(x) + y[::-1]`, where `x` and `y` are arguments, the graph is

    Elementwise(add) --+-- Elementwise(tanh) -- Stored(x)
                       +-- Indexed(reverse) --- Stored(y)

Nodes are compared by identity. A *leaf* is a node at which a tree of `Elementwise` nodes ends.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from workers.compiler.frontend.graph.shapes import Shape, Size, is_static
from workers.compiler.ir.contexts import front
from workers.compiler.ir.core import Location, Value
from workers.compiler.ir.integers import Index

# In `Dims`, this marks a dimension of which only index 0 is read.
NO_DIMENSION = -1
# For each dimension of an operand, the dimension of its user that it runs along, or `NO_DIMENSION`.
# An unranked user has None instead, which lines the shapes up by NumPy's rule at run time.
Dims: TypeAlias = tuple[int, ...] | None
# A node, and how its dimensions map to those of whatever reads it. One node may be used in several arrangements.
Use: TypeAlias = tuple["Node", Dims]
# The coordinates of an element, where all of them are known at compile time.
StaticIndex: TypeAlias = tuple[int, ...]

# An `Indexed` node's index arithmetic counts as a chain of this many ops.
_INDEXING_DEPTH = 8
# A deeper chain is not cheap to reread, even if it only moves elements. This allows three `Indexed` nodes in a row.
_MAX_CHEAP_DEPTH = 24
# This allows a slice, a few broadcasts and conversions, a zero point and a scale.
_MAX_DEQUANTIZING_DEPTH = 16
# This allows a bias, a reshape, a slice and a few conversions.
_MAX_PARTS_DEPTH = 32


@dataclass(eq=False)
class Node:
    # The element type is signless. A lowering that needs the sign takes it from the source op.
    element: str
    shape: Shape
    # This is the location of the op that is being lowered when the node is made.
    origin: Location = field(default_factory=lambda: front.location, kw_only=True)


@dataclass(eq=False)
class Stored(Node):
    """A tensor in a contiguous, row-major buffer. If the shape is unranked, the buffer may have any rank."""

    buffer: Value
    # A short constant vector keeps its numbers here, so that it can serve as a shape at compile time.
    numbers: tuple[int, ...] | None = None


@dataclass(eq=False)
class Splat(Node):
    """A constant whose elements all equal `number`, which is spelled as in MLIR."""

    number: str


@dataclass(eq=False)
class HostSize(Node):
    """An integer scalar that the host program holds, such as a dimension's size. Kernels get it as an argument."""

    size: Size


@dataclass(eq=False)
class Iota(Node):
    """A tensor in which each element is its own coordinate along one dimension."""

    dimension: int


@dataclass(eq=False)
class RegionArgument(Node):
    """A scalar that exists only inside a kernel: an argument of a region, such as the comparator of a sort."""

    value: Value


@dataclass(eq=False)
class Indexed(Node):
    """A tensor whose elements a callback emits, reading `sources` at any index. Slices, pads and gathers are such."""

    element_at: Callable[[Index], Value]
    sources: Sequence[Node]
    # If every element is a copy of a source's, this tells which. With it, the host can evaluate a slice of a shape.
    origin_of: Callable[[StaticIndex], tuple[Node, StaticIndex]] | None = None
    # True if it is a window of its first source, in which each coordinate has a start and a step, as in a slice.
    is_affine: bool = False
    depth: int = field(init=False)
    weight: int = field(init=False)

    def __post_init__(self) -> None:
        self.depth = _INDEXING_DEPTH + max(map(depth_of, self.sources), default=0)
        self.weight = sum(map(total_weight_of, self.sources)) + buffer_weight_of(self)


@dataclass(eq=False, kw_only=True)
class Repeated(Indexed):
    """Its one source, with each element `count` times in a row along a dimension, as a group's heads see their keys."""

    dimension: int
    count: int


@dataclass(eq=False)
class PartialSums(Indexed):
    """A matmul whose K was split. Each element adds up its few parts, which lie in the one source."""


@dataclass(eq=False)
class Elementwise(Node):
    """A scalar function applied to its inputs. With no function, it is a broadcast or a transpose of its one input."""

    # The name of a function in the module.
    body: str | None
    inputs: list[Use]
    # True for a conversion between types that programs hold sizes in. The host passes a size through it unchanged.
    keeps_sizes: bool = False
    # True for any conversion of the element type.
    converts: bool = False
    # True for one addition, subtraction, multiplication or division.
    is_arithmetic: bool = False
    # True for a sine, a cosine or a tangent, whose code is long because it must reduce any argument exactly.
    is_trigonometric: bool = False
    # Computes the function at compile time, for small integers.
    constant_fold: Callable[..., int] | None = None
    depth: int = field(init=False)
    leaves: frozenset[Use] = field(init=False)
    # Whether it or any `Elementwise` node behind it is trigonometric.
    has_trigonometry: bool = field(init=False)

    def __post_init__(self) -> None:
        self.depth = 1 + max((depth_of(node) for node, _ in self.inputs), default=0)
        self.has_trigonometry = self.is_trigonometric or any(has_trigonometry(node) for node, _ in self.inputs)
        self.leaves = frozenset(
            (leaf, compose(inner, dims)) for node, dims in self.inputs for leaf, inner in leaves_of(node)
        )


def identity(shape: Shape) -> Dims:
    """Return the `Dims` of an operand that has its user's shape."""
    return tuple(range(len(shape))) if isinstance(shape, tuple) else None


@functools.lru_cache(maxsize=4096)
def compose(inner: Dims, outer: Dims) -> Dims:
    """Return how A maps to C, given that `inner` maps A to B and `outer` maps B to C."""
    if inner is None or outer is None:
        # A scalar's empty `Dims` suit any user. Anything else is lined up at run time.
        return None if inner else inner
    return tuple(NO_DIMENSION if dimension == NO_DIMENSION else outer[dimension] for dimension in inner)


def leaves_of(node: Node) -> frozenset[Use]:
    """Return the leaves that a kernel must read to compute this node. A splat is a literal, so it does not count."""
    if isinstance(node, Elementwise):
        return node.leaves
    return frozenset() if isinstance(node, Splat) else frozenset({(node, identity(node.shape))})


def depth_of(node: Node) -> int:
    """Estimate the longest chain of ops that computes one element."""
    return node.depth if isinstance(node, Elementwise | Indexed) else 0


def has_trigonometry(node: Node) -> bool:
    return isinstance(node, Elementwise) and node.has_trigonometry


def adds_parts(node: Node) -> bool:
    """Return whether a node is a short way from `PartialSums`. Storing it would take a launch for little else.

    A norm of them does not count, since its kernel is needed anyway. Its totals are a subclass of `Stored`.
    """
    leaves = [leaf for leaf, _ in leaves_of(node)]
    if depth_of(node) > _MAX_PARTS_DEPTH or any(
        isinstance(leaf, Stored) and type(leaf) is not Stored for leaf in leaves
    ):
        return False
    sources = [source for leaf in leaves if isinstance(leaf, Indexed) for source in leaf.sources]
    return any(isinstance(leaf, PartialSums) for leaf in leaves) or any(map(adds_parts, sources))


def weight_of(leaf: Node) -> int:
    """Estimate how many loads and kernel arguments it takes to read a leaf at an arbitrary index."""
    return leaf.weight if isinstance(leaf, Indexed) else buffer_weight_of(leaf)


def total_weight_of(node: Node) -> int:
    """Add up the weights of a node's leaves."""
    return sum(weight_of(leaf) for leaf, _ in leaves_of(node))


def buffer_weight_of(node: Node) -> int:
    """Return the weight that a node has once it is materialized: one for its buffer and one for each dynamic size."""
    return 1 + (sum(not isinstance(size, int) for size in node.shape) if isinstance(node.shape, tuple) else 0)


def is_cheap(node: Node) -> bool:
    """Return whether the node only moves or converts one tensor's elements, so that rereading it costs one load.

    An `Indexed` node's callback is opaque, so one with a single source is taken to only move that source's elements.
    """
    if depth_of(node) > _MAX_CHEAP_DEPTH or isinstance(node, PartialSums):
        return False
    if isinstance(node, Elementwise):
        only_moves = node.body is None or node.converts
        return (only_moves and all(is_cheap(operand) for operand, _ in node.inputs)) or is_dequantized(node)
    if isinstance(node, Indexed):
        return (node.is_affine or len(node.sources) == 1) and is_cheap(node.sources[0])
    return True


def is_dequantized(node: Node) -> bool:
    """Return whether the node scales and shifts one tensor of bytes, by numbers that many of its elements share.

    Reading the bytes again is then cheaper than reading a buffer of the wider results.
    """

    def only_scales(node: Node) -> bool:
        if not isinstance(node, Elementwise):
            return is_cheap(node)
        is_simple = node.body is None or node.converts or node.is_arithmetic
        return is_simple and all(only_scales(operand) for operand, _ in node.inputs)

    def spanned(shape: Shape) -> int:
        return sum(size != 1 for size in shape) if isinstance(shape, tuple) else 0

    if not isinstance(node, Elementwise) or node.element == "i8" or node.depth > _MAX_DEQUANTIZING_DEPTH:
        return False
    whole = [leaf.element for leaf, _ in node.leaves if spanned(leaf.shape) == spanned(node.shape)]
    return spanned(node.shape) > 0 and whole == ["i8"] and only_scales(node)


def is_static_throughout(node: Node) -> bool:
    """Return whether the node and everything that it reads have static shapes."""
    sources = [source for leaf, _ in leaves_of(node) if isinstance(leaf, Indexed) for source in leaf.sources]
    shapes = [node.shape, *(leaf.shape for leaf, _ in leaves_of(node))]
    return all(map(is_static, shapes)) and all(map(is_static_throughout, sources))
