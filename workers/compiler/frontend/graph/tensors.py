"""What the lowering of an op has to work with: tensors to read, to describe lazily, and to compute."""

import contextlib
import copy
from collections.abc import Callable, Hashable, Iterator, Sequence

from workers.compiler.frontend.graph.host_calls import HostCalls
from workers.compiler.frontend.graph.host_values import HostValues, Place
from workers.compiler.frontend.graph.nodes import (
    Applied,
    Indexed,
    Node,
    Splat,
    Stored,
    depth_of,
    identity,
    is_cheap,
    leaves_of,
    weight_of,
)
from workers.compiler.frontend.graph.reading import read
from workers.compiler.frontend.graph.settings import SpecializeSettings
from workers.compiler.frontend.graph.shapes import Shapes, Sizes
from workers.compiler.frontend.graph.views import view
from workers.compiler.frontend.scalar.expressions import Scalar
from workers.compiler.frontend.scalar.maps import Maps
from workers.compiler.fusion.generic import emit_nest
from workers.compiler.fusion.grouping import Fusion
from workers.compiler.fusion.row_reductions import StoredFold
from workers.compiler.ir.contexts import front
from workers.compiler.ir.core import Op, Value
from workers.compiler.ir.diagnostics import Diagnostic
from workers.compiler.ir.elements import ELEMENTS
from workers.compiler.ir.integers import Bit, Index, Int
from workers.compiler.ir.marks import NestKind

# Past these, a tensor is computed once and not wherever it is read. They also bound a kernel's arguments.
MAX_INLINED_WEIGHT, _MAX_INLINED_DEPTH = 20, 96


class Tensors:
    def __init__(self, module: Op, host: HostCalls, settings: SpecializeSettings) -> None:
        self.settings = settings
        self.host = host
        self.shapes = Shapes(host)
        self.fusion = Fusion(self.shapes, settings.max_rank)
        self.host_values = HostValues(self.shapes, self.fusion)
        # The results of ops that have been seen before.
        self.seen: dict[Hashable, list[Node]] = {}
        self.row_folds: list[StoredFold] = []
        self._maps = Maps(module)

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        """For a branch or a loop's body in the host program: what is computed or checked there is unknown after it."""
        parts = (self, self.shapes, self.fusion, self.host_values)
        saved = [
            {name: copy.copy(each) for name, each in vars(part).items() if isinstance(each, dict | set)}
            for part in parts
        ]
        yield
        for part, facts in zip(parts, saved, strict=True):
            vars(part).update(facts)

    def sizes(self, node: Node) -> list[Int]:
        if not isinstance(node.shape, tuple):
            hint = "Give the operand a ranked type; its sizes may stay dynamic."
            raise Diagnostic("this op needs to know the rank of its operand", hint, front.location)
        return list(map(Int, self.shapes.sizes(node.shape)))

    def shape(self, sizes: Index) -> Sizes:
        return self.shapes.sizes(tuple(size.size for size in sizes))

    def same(self, one: Int, other: Int) -> Int:
        """Requires two sizes to be equal. `check` settles it."""
        return Int(self.shapes.equal(one.size, other.size))

    def check(self, message: str, conditions: Sequence[Bit], *shapes: Index) -> None:
        """Now if it can be told, or else in the host program. `%s` stands for each shape, as it was before `same`."""
        for condition in conditions:
            self.shapes.require(condition.truth)
        self.shapes.settle(message, *(tuple(size.size for size in sizes) for sizes in shapes))

    def integers(self, vector: Node) -> list[Int]:
        """On the host."""
        return list(map(Int, self.host_values.sizes(vector)))

    def read(self, node: Node, index: Index = ()) -> Value:
        return read([node], index, self.shapes)[0]

    def read_all(self, nodes: Sequence[Node], index: Index) -> list[Value]:
        return read(nodes, index, self.shapes)

    def read_index(self, node: Node, element: str, index: Index = ()) -> Int:
        """An integer of any type. One that is too large for an index stays large."""
        value, is_unsigned = self.read(node, index), ELEMENTS[element].kind in "bu"
        if element == "ui64":
            value = front.value("arith.minui", [value, front.constant(2**62)])
        return Int(
            value if element == "index" else front.value(f"arith.index_cast{'ui' * is_unsigned}", [value], "index")
        )

    def store(self, node: Node) -> Stored:
        return self.fusion.store([node])[0]

    def inlined(self, node: Node, weight: int = MAX_INLINED_WEIGHT) -> Node:
        """For a tensor whose elements another kernel is to compute as it reads them, about once each."""
        node = self.fusion.latest(node)
        is_heavy = sum(weight_of(leaf) for leaf, _ in leaves_of(node)) > weight or depth_of(node) > _MAX_INLINED_DEPTH
        return self.store(node) if is_heavy else node

    def reread(self, node: Node) -> Node:
        """For one whose elements are read many times. Only a conversion or a rearrangement is left to the reader."""
        node = self.fusion.latest(node)
        return node if is_cheap(node) else self.store(node)

    def indexed(
        self,
        element: str,
        sizes: Index,
        sources: Sequence[Node],
        at: Callable[[Index], Value],
        origin_of: Callable[[Place], tuple[Node, Place]] | None = None,
    ) -> Node:
        """A tensor whose elements `at` gives, by reading `sources`, which must be fit to be inlined."""
        return Indexed(element, self.shape(sizes), at, sources, origin_of)

    def moved(self, node: Node, sizes: Index, index_in: Callable[[Index], Index], *, is_static: bool = False) -> Node:
        """Each element is one of `node`'s. If `index_in` is static, the host can follow it too."""
        node = self.inlined(node)

        def origin_of(place: Place) -> tuple[Node, Place]:
            return node, tuple(each.size for each in index_in(list(map(Int, place))))

        return self.indexed(
            node.element,
            sizes,
            [node],
            lambda index: self.read(node, index_in(index)),
            origin_of if is_static else None,
        )

    def rearranged(self, node: Node, sizes: Index, dims: Sequence[int]) -> Node:
        """A broadcast or a transpose: `dims` has the result's dimension for each of the node's, or -1."""
        shape = self.shape(sizes)
        return self.fusion.apply(lambda fused: Applied(node.element, shape, None, fused), [(node, tuple(dims))])

    def broadcast(self, node: Node, sizes: Index, dims: Sequence[int] | None = None) -> Node:
        """By default, by NumPy's rule."""
        own = self.sizes(node)
        dims = range(len(sizes) - len(own), len(sizes)) if dims is None else dims
        for size, dimension in zip(own, dims, strict=True):
            if dimension >= 0:
                self.shapes.fits(size.size, sizes[dimension].size)
        self.check("the shape %s does not broadcast to %s", [Bit(len(own) <= len(sizes))], own, sizes)
        return self.rearranged(node, sizes, dims)

    def reshaped(self, node: Node, sizes: Index) -> Node:
        before, after = self.shapes.normal(node.shape), self.shape(sizes)
        wide = [dimension for dimension, size in enumerate(after) if size != 1]
        if isinstance(before, tuple) and [size for size in before if size != 1] == [
            after[dimension] for dimension in wide
        ]:
            remaining = iter(wide)
            return self.rearranged(node, sizes, [-1 if size == 1 else next(remaining) for size in before])
        self.shapes.equal(self.shapes.count(before), self.shapes.count(after))
        self.shapes.settle("the shape %s cannot be reshaped to %s", before, after)
        if isinstance(node, Splat):
            return self.rearranged(Splat(node.element, (), node.number), sizes, [])
        return self.viewed(node, sizes)

    def viewed(self, node: Node, sizes: Index) -> Node:
        """Its buffer, under other sizes that are known to have as many elements."""
        return Stored(node.element, self.shape(sizes), view(self.store(node).buffer, self.shape(sizes)))

    def compute(
        self,
        elements: Sequence[str],
        sizes: Index,
        at: Callable[[Index], Sequence[Value]],
        kind: NestKind = NestKind.MAP,
    ) -> list[Node]:
        """Emit one kernel now. `kind` tells the schedules what they may assume of its body."""
        shape = self.shape(sizes)
        buffers = emit_nest(elements, shape, [], lambda _, counter: at(list(map(counter, range(len(shape))))), kind)
        return [Stored(element, shape, buffer) for element, buffer in zip(elements, buffers, strict=True)]

    def scalar(self, name: str, rule: Callable[..., Scalar], elements: Sequence[str], *values: Value) -> Value:
        """What a rule makes of these values. `elements` are their types in the source, and `name` tells rules apart."""
        body = self._maps.scalar_function(f"scalar.{name}", rule, elements)
        return front.call(body.name, [values[read] for read in body.reads], [body.result]).results[0]

    def convert(self, value: Value, element: str, to: str) -> Value:
        return value if element == to else self.scalar(f"to {to}", lambda x: x.convert(to), [element], value)

    def number(self, number: int, element: str) -> Value:
        return self.scalar(f"number {number}", lambda x: x.like(number), [element])

    def mapped(self, name: str, rule: Callable[..., Scalar], elements: Sequence[str], *nodes: Node) -> Node:
        """`scalar`, for whole tensors of the first one's shape, or of rank 0."""
        body, shape = self._maps.scalar_function(f"scalar.{name}", rule, elements), nodes[0].shape
        inputs = [(nodes[read], tuple(range(len(self.sizes(nodes[read]))))) for read in body.reads]
        converts = name.startswith("to ")
        return self.fusion.apply(
            lambda fused: Applied(body.result, shape, body.name, fused, converts=converts), list(inputs)
        )

    def converted(self, node: Node, element: str, to: str) -> Node:
        return node if element == to else self.mapped(f"to {to}", lambda x: x.convert(to), [element], node)

    def narrowed(self, node: Node, element: str) -> Node:
        """Indices as signless integers."""
        body, shape = self._maps.resizing(element), node.shape
        return self.fusion.apply(
            lambda fused: Applied(element, shape, body.name, fused, True), [(node, identity(shape))]
        )
