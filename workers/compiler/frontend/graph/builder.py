"""`GraphBuilder`: what the lowering of an op uses to check shapes, read elements and make its results.

A lowering makes a result in one of two ways. It describes the result lazily (`indexed`, `reindexed`, `rearranged`,
`mapped`), which fuses into whichever kernel reads it. Or it emits a kernel at once (`compute`, or `reduce` in
`reduction.py`). This reverses a vector:

    (length,) = graph.sizes(node)
    return graph.reindexed(node, [length], lambda index: [length - 1 - index[0]])

A callback that takes an index runs later, while the body of a kernel is being emitted, and may run several times. It
may only read elements and do scalar arithmetic. So a lowering first passes each operand that the callback will read
through `fusible` or `rereadable`, which may emit kernels.

The lazy methods may emit kernels too, for an operand that has grown too large to fuse.
"""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import TypeAlias

from workers.compiler.frontend.graph.buffers import view
from workers.compiler.frontend.graph.flow import Values
from workers.compiler.frontend.graph.fuser import Fuser
from workers.compiler.frontend.graph.host_values import HostValues
from workers.compiler.frontend.graph.loop_nest import emit_nest
from workers.compiler.frontend.graph.nodes import (
    NO_DIMENSION,
    Elementwise,
    Indexed,
    Node,
    Repeated,
    Splat,
    StaticIndex,
    Stored,
    Use,
    adds_parts,
    depth_of,
    identity,
    is_cheap,
    is_dequantized,
    leaves_of,
    total_weight_of,
)
from workers.compiler.frontend.graph.origins import note_origin
from workers.compiler.frontend.graph.reading import read_elements
from workers.compiler.frontend.graph.settings import SpecializeSettings
from workers.compiler.frontend.graph.shapes import Shapes, Sizes, is_static, known_numbers
from workers.compiler.frontend.scalar.expressions import Scalar
from workers.compiler.frontend.scalar.maps import Maps
from workers.compiler.ir.contexts import front
from workers.compiler.ir.core import Op, Value
from workers.compiler.ir.diagnostics import Diagnostic
from workers.compiler.ir.elements import ELEMENTS
from workers.compiler.ir.integers import Bit, Index, Int, regrouped, replaced
from workers.compiler.ir.marks import NestKind

# Past these limits, a tensor is computed once into a buffer, and not inside each kernel that reads it. They also bound
# a kernel's arguments. `nodes.py` defines weight and depth.
MAX_FUSED_WEIGHT, _MAX_FUSED_DEPTH = 20, 96
# A function on single elements, written with the operators of `Scalar`.
ScalarRule: TypeAlias = Callable[..., Scalar]


class GraphBuilder:
    """The state of one program while it is lowered.

    Nodes have signless element types. Every parameter named `element` or `elements` takes the source's type, with its
    sign, except in the methods that only label a new node: `indexed`, `compute` and `index_cast`.
    """

    def __init__(self, module: Op, shapes: Shapes, fuser: Fuser, settings: SpecializeSettings) -> None:
        self.module = module
        self.settings = settings
        self.shapes = shapes
        self.host = shapes.host
        self.fuser = fuser
        self.host_values = HostValues(shapes, fuser)
        # The results of the ops lowered so far, by a key that equal ops share. It is here so that `scope` covers it.
        self.lowered: dict[Hashable, list[Node]] = {}
        self._maps = Maps(module)

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        """Enter a branch or a loop of the host program. What is computed or checked inside is forgotten after it."""
        with _restoring_tables(self, self.shapes, self.host_values), self.fuser.scope():
            yield

    # Shapes, which the host program computes and checks.

    def sizes(self, node: Node) -> list[Int]:
        """Return a node's sizes. An unranked node is an error in the user's program."""
        if not isinstance(node.shape, tuple):
            hint = "Give the operand a ranked type; its sizes may stay dynamic."
            raise Diagnostic("this op needs to know the rank of its operand", hint, front.location)
        return list(map(Int, self.shapes.canonical(node.shape)))

    def shape(self, sizes: Index) -> Sizes:
        """Return sizes in the form that a node holds."""
        return self.shapes.canonical(tuple(size.size for size in sizes))

    def require_equal(self, one: Int, other: Int) -> Int:
        """Require two sizes to be equal, and return the one that now stands for both. A `check` must follow."""
        return Int(self.shapes.require_equal(one.size, other.size))

    def check(self, message: str, conditions: Sequence[Bit], *shapes: Index) -> None:
        """Check `conditions` and the pending requirements: now if they are static, and otherwise at run time.

        Each `%s` in the message stands for one of `shapes`. Pass the sizes as they were before `require_equal`.
        """
        for condition in conditions:
            self.shapes.require(condition.truth)
        self.shapes.check(message, *(tuple(size.size for size in sizes) for sizes in shapes))

    def check_not_negative(self, sizes: Index) -> None:
        """Check a shape that the program has computed."""
        self.check("the shape %s has a negative size", [size >= 0 for size in sizes], sizes)

    def host_integers(self, vector: Node) -> list[Int]:
        """Return the elements of a scalar or a short vector as host values, read back from the device if need be."""
        return list(map(Int, self.host_values.elements(vector)))

    # Operands, before a kernel reads them.

    def materialize(self, node: Node) -> Stored:
        """Compute a node into a buffer now, unless it already has one."""
        return self.fuser.materialize([node])[0]

    def fusible(self, node: Node, max_weight: int = MAX_FUSED_WEIGHT) -> Node:
        """Prepare a node whose elements will be read about once each. It stays lazy unless it is too large."""
        node = self.fuser.latest(node)
        is_too_large = total_weight_of(node) > max_weight or depth_of(node) > _MAX_FUSED_DEPTH
        return self.materialize(node) if is_too_large else node

    def rereadable(self, node: Node) -> Node:
        """Prepare a node whose elements will be read many times. It stays lazy only if it does no arithmetic."""
        node = self.fuser.latest(node)
        return node if is_cheap(node) else self.materialize(node)

    # Single elements, inside a kernel.

    def read(self, node: Node, index: Index = ()) -> Value:
        """Emit one element of a node. The index must be in bounds."""
        return read_elements([node], index, self.shapes)[0]

    def read_all(self, nodes: Sequence[Node], index: Index) -> list[Value]:
        """Emit the same element of several nodes of one shape, computing what they share only once."""
        return read_elements(nodes, index, self.shapes)

    def read_index(self, node: Node, element: str, index: Index = ()) -> Int:
        """Read an integer of any type as an `index`. A huge unsigned one stays out of bounds, and does not wrap."""
        value, is_unsigned = self.read(node, index), ELEMENTS[element].kind in "bu"
        if element == "index":
            return Int(value)
        if element == "ui64":
            # An `index` is signed. This cap is past the end of any tensor, and leaves room to add an offset.
            value = front.value("arith.minui", [value, front.constant(2**62)])
        return Int(front.value("arith.index_castui" if is_unsigned else "arith.index_cast", [value], "index"))

    def scalar(self, name: str, rule: ScalarRule, elements: Sequence[str], *values: Value) -> Value:
        """Apply a rule to values of the types `elements`. Trailing values that it does not read may be left out.

        The rule becomes a function that is cached by `name` and `elements`, so different rules need different names.
        """
        body = self._maps.scalar_function(f"scalar.{name}", rule, elements)
        return front.call(body.name, [values[operand] for operand in body.reads], [body.result]).results[0]

    def convert(self, value: Value, element: str, to: str) -> Value:
        return value if element == to else self.scalar(f"to {to}", lambda x: x.convert(to), [element], value)

    def constant(self, number: int, element: str) -> Value:
        """Emit a scalar constant. Its rule reads only the type of its operand, so it is passed no value."""
        return self.scalar(f"number {number}", lambda x: x.like(number), [element])

    # Whole tensors.

    def indexed(
        self,
        element: str,
        sizes: Index,
        sources: Sequence[Node],
        element_at: Callable[[Index], Value],
        origin_of: Callable[[StaticIndex], tuple[Node, StaticIndex]] | None = None,
    ) -> Node:
        """Describe a tensor by a callback that emits one element. `sources` must list every node that it reads."""
        return Indexed(element, self.shape(sizes), element_at, sources, origin_of)

    def reindexed(
        self,
        node: Node,
        sizes: Index,
        source_index: Callable[[Index], Index],
        *,
        is_static: bool = False,
        is_affine: bool = False,
    ) -> Node:
        """Describe a tensor whose element at `index` is that of `node` at `source_index(index)`.

        `is_static` promises that known indices map to known indices, so that the host can evaluate the result too.
        `Indexed` explains `is_affine`.
        """
        source = self.fusible(node)

        def element_at(index: Index) -> Value:
            return self.read(source, source_index(index))

        def origin_of(index: StaticIndex) -> tuple[Node, StaticIndex]:
            return source, tuple(known_numbers(source_index(list(map(Int, index)))))

        shape = self.shape(sizes)
        return Indexed(source.element, shape, element_at, [source], origin_of if is_static else None, is_affine)

    def rearranged(self, node: Node, sizes: Index, dims: Sequence[int]) -> Node:
        """Describe a broadcast or a transpose, unchecked. `dims` is as `nodes.Dims` defines it."""
        return self.fuser.bounded(Elementwise(node.element, self.shape(sizes), None, [(node, tuple(dims))]))

    def broadcast(self, node: Node, sizes: Index, dims: Sequence[int] | None = None) -> Node:
        """Check and describe a broadcast. Without `dims`, the last dimensions line up, as in NumPy."""
        node_sizes = self.sizes(node)
        dims = range(len(sizes) - len(node_sizes), len(sizes)) if dims is None else dims
        # A negative dimension runs along none of the result's, so there is no size to compare it with.
        for size, dimension in zip(node_sizes, dims, strict=True):
            if dimension >= 0:
                self.shapes.require_broadcastable(size.size, sizes[dimension].size)
        self.check("the shape %s does not broadcast to %s", [Bit(len(node_sizes) <= len(sizes))], node_sizes, sizes)
        return self.rearranged(node, sizes, dims)

    def reshaped(self, node: Node, sizes: Index) -> Node:
        """Check and describe a reshape. It stays lazy if it only adds or drops sizes of 1.

        So does that of a splat, of dequantized bytes or of a split matmul's sums, and one that repeats. Any other views
        the node's buffer.
        """
        before, after = self.shapes.canonical(node.shape), self.shape(sizes)
        non_unit_sizes = {dimension: size for dimension, size in enumerate(after) if size != 1}
        if isinstance(before, tuple) and [size for size in before if size != 1] == list(non_unit_sizes.values()):
            dimensions = iter(non_unit_sizes)
            return self.rearranged(node, sizes, [NO_DIMENSION if size == 1 else next(dimensions) for size in before])
        self.shapes.check_reshape(before, after)
        if isinstance(node, Splat):
            return self.rearranged(Splat(node.element, (), node.number), sizes, [])
        stays_lazy = is_dequantized(latest := self.fuser.latest(node)) or adds_parts(latest)
        if is_static(before) and is_static(after) and 0 not in after and stays_lazy:
            return self.reindexed(node, sizes, lambda index: regrouped(index, after, before))
        return self._repeated(node, after) or self.viewed(node, sizes)

    def _repeated(self, node: Node, after: Sizes) -> Node | None:
        """Describe a reshape that merges a broadcast dimension into the one before it, unless that gives the last."""
        before = self.shapes.canonical(node.shape)
        if not isinstance(before, tuple) or not isinstance(node, Elementwise) or len(before) != len(after) + 1:
            return None
        dim = next((dim for dim, size in enumerate(after) if size != before[dim]), len(after))
        if dim >= len(after) - 1 or before[dim + 2 :] != after[dim + 1 :] or not is_static(before[dim : dim + 2]):
            return None
        count = known_numbers([Int(before[dim + 1])])[0]
        if count < 2 or any(
            along == dim + 1 and not size.is_exactly(1)
            for leaf, dims in leaves_of(node)
            for along, size in zip(dims or (), self.sizes(leaf), strict=True)
        ):
            return None
        kept = list(map(Int, (*before[: dim + 1], *before[dim + 2 :])))
        source = self.rereadable(
            self.rearranged(node, kept, [*range(dim + 1), NO_DIMENSION, *range(dim + 1, len(kept))])
        )

        def element_at(index: Index) -> Value:
            return self.read(source, replaced(index, dim, index[dim] // count))

        return Repeated(node.element, after, element_at, [source], dimension=dim, count=count)

    def viewed(self, node: Node, sizes: Index) -> Node:
        """Materialize a node, and view its buffer under other sizes that are known to have as many elements."""
        return Stored(node.element, self.shape(sizes), view(self.materialize(node).buffer, self.shape(sizes)))

    def mapped(
        self, name: str, rule: ScalarRule, elements: Sequence[str], *nodes: Node, converts: bool = False
    ) -> Node:
        """Describe a rule applied to every element, cached as in `scalar`.

        Each node must have the first one's shape, or rank 0, which is not checked. `converts` marks the rule as a mere
        change of type, which `rereadable` leaves lazy.
        """
        body = self._maps.scalar_function(f"scalar.{name}", rule, elements)
        inputs: list[Use] = [(nodes[operand], tuple(range(len(self.sizes(nodes[operand]))))) for operand in body.reads]
        return self.fuser.bounded(Elementwise(body.result, nodes[0].shape, body.name, inputs, converts=converts))

    def converted(self, node: Node, element: str, to: str) -> Node:
        if element == to:
            return node
        return self.mapped(f"to {to}", lambda x: x.convert(to), [element], node, converts=True)

    def index_cast(self, node: Node, element: str) -> Node:
        """Convert a tensor of `index` to a signless integer type."""
        body, inputs = self._maps.resizing(element), [(node, identity(node.shape))]
        return self.fuser.bounded(Elementwise(element, node.shape, body.name, inputs, keeps_sizes=True))

    def compute(
        self,
        elements: Sequence[str],
        sizes: Index,
        elements_at: Callable[[Index], Values],
        kind: NestKind = NestKind.MAP,
    ) -> list[Node]:
        """Emit one kernel now, with a result for each of `elements`. `kind` tells the schedules what its body is."""
        shape = self.shape(sizes)

        def body(_: Values, counter: Callable[[int], Int]) -> Values:
            return elements_at([counter(loop) for loop in range(len(shape))])

        buffers = emit_nest(elements, shape, [], body, kind)
        note_origin(front.location)
        return [Stored(element, shape, buffer) for element, buffer in zip(elements, buffers, strict=True)]


@contextlib.contextmanager
def _restoring_tables(*owners: object) -> Iterator[None]:
    """Undo, on exit, every change to the attributes of these objects that are dicts or sets."""
    saved = [
        {name: table.copy() for name, table in vars(owner).items() if isinstance(table, dict | set)} for owner in owners
    ]
    yield
    for owner, tables in zip(owners, saved, strict=True):
        vars(owner).update(tables)
