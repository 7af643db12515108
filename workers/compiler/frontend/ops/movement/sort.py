"""Lowers `sort` and `top_k` to a stable, bottom-up merge sort. The host loops over passes of two kernels each.

The first kernel has a thread for each tile of the pass's output. It halves the merged run until only its tile is left:
a binary search along the merge path tells how many of the lower half come from the left run, within the bounds that
earlier halvings set. It then merges the tile, and notes in a mask which elements come from the right run. The second
kernel has a thread for each element, and moves it as the mask says.

All the threads of a span split it alike. So each element is taken exactly once even if the comparator is not a strict
weak order, as `LT` is not with NaNs.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from workers.compiler.frontend.graph import host_flow
from workers.compiler.frontend.graph.builder import GraphBuilder
from workers.compiler.frontend.graph.flow import Values, binary_search, for_loop, while_loop
from workers.compiler.frontend.graph.nodes import Iota, Node
from workers.compiler.frontend.ops.movement.slices import sliced
from workers.compiler.frontend.ops.op import TensorOp, signless
from workers.compiler.frontend.scalar.expressions import Scalar
from workers.compiler.ir.contexts import front
from workers.compiler.ir.core import Value
from workers.compiler.ir.elements import ELEMENTS
from workers.compiler.ir.integers import Bit, Index, Int, product, replaced

# Takes one element of each operand at two positions, and tells whether the first position sorts before the second.
Precedes: TypeAlias = Callable[[Values, Values], Bit]
# A longer tile takes less searching for each element, but leaves fewer threads. A tile's mask must fit in an i32.
_TILES = (16, 8, 4, 2)


def sort(op: TensorOp) -> list[Node]:
    rank, comparator = len(op.common_sizes(op.operands)), op.scalar_function()

    def precedes(left: Values, right: Values) -> Bit:
        # The comparator takes the left and the right element of each operand in turn.
        return Bit(comparator(*(value for pair in zip(left, right, strict=True) for value in pair))[0])

    return sorted_by(op.graph, op.operands, op.attribute("dimension", -1) % rank, precedes)


def top_k(op: TensorOp) -> list[Node]:
    """Sort each whole row together with its indices, and keep the first `k`. Floats compare in their total order."""
    graph, node, element = op.graph, op.operands[0], op.elements[0]
    sizes, direction = graph.sizes(node), "GT" if op.attribute("largest", True) else "LT"
    k = graph.host_integers(op.operands[1])[0] if op.operands[1:] else Int(op.attribute("k"))
    graph.check(f"{op.name}: the shape %s does not have that many in a row", [k >= 0, k <= sizes[-1]], sizes)
    if ELEMENTS[element].kind == "c":
        raise op.error("cannot order complex numbers", "Take their magnitudes or real parts.")

    def compare(x: Scalar, y: Scalar) -> Scalar:
        return x.compare(direction, y, total_order=ELEMENTS[element].kind == "f")

    def precedes(left: Values, right: Values) -> Bit:
        return Bit(graph.scalar(direction, compare, [element] * 2, left[0], right[0]))

    indices = graph.index_cast(Iota("index", graph.shape(sizes), len(sizes) - 1), signless(op.results[1]))
    ordered = sorted_by(graph, [node, indices], len(sizes) - 1, precedes)
    return [sliced(graph, each, [Int(0)] * len(sizes), [*sizes[:-1], k]) for each in ordered]


def sorted_by(graph: GraphBuilder, nodes: Sequence[Node], dimension: int, precedes: Precedes) -> list[Node]:
    """Emit a stable sort of several tensors of one shape, which are all permuted alike along `dimension`."""
    sizes = graph.sizes(nodes[0])
    length, tile = sizes[dimension], _tile_for(graph, product(sizes))

    def merge_pass(width: Int, state: Sequence[Node]) -> list[Node]:
        def plan_tile(index: Index) -> Values:
            """Return how many elements the left run gave before this tile, and the tile's mask."""

            def compare(*positions: Int) -> Bit:
                return precedes(*(graph.read_all(state, replaced(index, dimension, each)) for each in positions))

            def plan_pair(position: Int, plan: Values) -> Values:
                pair = _RunPair(position, width, length, tile)
                span = pair.span_of_tile(compare)
                return [(span.left_start - pair.start).value, pair.merge(span, compare, plan[1])]

            # In the first passes, a tile holds several pairs of runs.
            start, empty_plan = index[dimension] * tile, [Int(0).value, front.constant(0, "i32")]
            return for_loop(start, (start + tile).at_most(length), width * 2, empty_plan, plan_pair)

        plans = graph.compute(["index", "i32"], replaced(sizes, dimension, length.divided_up(tile)), plan_tile)

        def move(index: Index) -> Values:
            taken, mask = graph.read_all(plans, replaced(index, dimension, index[dimension] // tile))
            source = _RunPair(index[dimension], width, length, tile).source(Int(taken), mask)
            return graph.read_all(state, replaced(index, dimension, source))

        return graph.compute([node.element for node in state], sizes, move)

    return host_flow.counted_loop(graph, nodes, merge_pass, start=1, stop=length, advance=lambda width: width * 2)


def _tile_for(graph: GraphBuilder, count: Int) -> int:
    """Return the longest tile that leaves enough threads for `count` elements."""
    # A dynamic count is taken to be large.
    enough = (tile for tile in _TILES if count.known is None or count.known >= tile * graph.settings.min_sort_threads)
    return next(enough, _TILES[-1])


class _Span(NamedTuple):
    """A range of a pass's output, and the range of the left run that goes into it."""

    start: Int
    stop: Int
    left_start: Int
    left_stop: Int


class _RunPair:
    """The two adjacent sorted runs whose merge covers `position`. Each has `width` elements, a power of two."""

    def __init__(self, position: Int, width: Int, length: Int, tile: int) -> None:
        self._position, self._tile = position, tile
        # This rounds the position down to a multiple of `2 * width`.
        self.start = Int(front.value("arith.andi", [position.value, (0 - width * 2).value]))
        self._middle, self._stop = (self.start + width).at_most(length), (self.start + width * 2).at_most(length)

    def span_of_tile(self, precedes: Callable[[Int, Int], Bit]) -> _Span:
        """Find the part of this position's tile that lies in this pair. `precedes` compares two input positions."""

        def halve(bounds: Values) -> Values:
            start, stop, left_start, left_stop = map(Int, bounds)
            # The span is cut between two tiles. `left` is where the left run stands once the lower half is merged.
            middle = start + (stop - start).divided_up(self._tile) // 2 * self._tile
            left = binary_search(
                left_start.at_least(left_stop - (stop - middle)),
                left_stop.at_most(left_start + (middle - start)),
                lambda left: precedes(self._right_cursor(middle, left) - 1, left),
            )
            lower, upper = (start, middle, left_start, left), (middle, stop, left, left_stop)
            return [each.value for each in map((self._position < middle).select, lower, upper)]

        whole = [each.value for each in (self.start, self._stop, self.start, self._middle)]
        return _Span(*map(Int, while_loop(whole, lambda bounds: Int(bounds[1]) - Int(bounds[0]) > self._tile, halve)))

    def merge(self, span: _Span, precedes: Callable[[Int, Int], Bit], mask: Value) -> Value:
        """Merge a span serially, and return `mask` with a bit set for each output that comes from the right run."""
        right_stop, last = self._right_cursor(span.stop, span.left_stop), self._stop - 1

        def take(output: Int, carried: Values) -> Values:
            left, mask = Int(carried[0]), carried[1]
            right = self._right_cursor(output, left)
            # A used-up run's cursor is clamped to keep the load in bounds. A tie takes the left run, which is stable.
            is_before = precedes(right.at_most(last), left.at_most(last))
            takes_right = (right < right_stop) & ((left >= span.left_stop) | is_before)
            bit = front.value("arith.shli", [front.resize(takes_right.value, "i32"), self._bit_of(output)])
            return [takes_right.select(left, left + 1).value, front.value("arith.ori", [mask, bit])]

        return for_loop(span.start, span.stop, 1, [span.left_start.value, mask], take)[1]

    def source(self, taken: Int, mask: Value) -> Int:
        """Return the input that goes to this position, if the left run gave `taken` elements before its tile."""
        position = self._position
        start, one = self.start.at_least(position - position % self._tile), front.constant(1, "i32")

        def rights_from(output: Int) -> Int:
            """Count the tile's elements, from `output` on, that come from the right run."""
            bits = front.value("arith.shrui", [mask, self._bit_of(output)])
            return Int(front.resize(front.value("math.ctpop", [bits]), "index"))

        # The left cursor has moved once for each output from `start` to here that did not come from the right run.
        left = self.start + taken + (position - start) - (rights_from(start) - rights_from(position))
        bit = front.value("arith.andi", [front.value("arith.shrui", [mask, self._bit_of(position)]), one])
        return Bit(front.compare("ne", bit, 0)).select(self._right_cursor(position, left), left)

    def _right_cursor(self, output: Int, left: Int) -> Int:
        """Return where the merge stands in the right run, when it stands at `output` and at `left` in the left run."""
        return self._middle + output - left

    def _bit_of(self, output: Int) -> Value:
        return front.resize((output % self._tile).value, "i32")
