"""A stable merge sort. Each pass merges runs in pairs, with two kernels.

The first has a thread for each tile of the result. It halves the merged run until only its tile is left: bisection
tells how many of the lower half come from the left run, within the bounds that earlier halvings set. It then merges the
tile, and notes in a mask which elements come from the right run. The second kernel moves each element by those notes.

All threads of a span split it alike, so each element is taken exactly once even if the comparison is no order, as `LT`
is not with NaNs.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from workers.compiler.frontend.graph import host_flow
from workers.compiler.frontend.graph.flow import Values, first_where, fold, repeat
from workers.compiler.frontend.graph.nodes import Counter, Node
from workers.compiler.frontend.graph.tensors import Tensors
from workers.compiler.frontend.ops.movement import one_shape, sliced
from workers.compiler.frontend.ops.op import Lowering, TensorOp
from workers.compiler.ir.contexts import front
from workers.compiler.ir.core import Value
from workers.compiler.ir.elements import ELEMENTS
from workers.compiler.ir.integers import Bit, Index, Int, product, replaced

Precedes = Callable[[Values, Values], Bit]
# A longer tile takes less searching for each element, but leaves fewer threads. Its mask is an i32.
_TILES = (16, 8, 4, 2)


class _Span(NamedTuple):
    """A stretch of a pass's result, and the stretch of the left run that goes into it."""

    start: Int
    stop: Int
    left_start: Int
    left_stop: Int


class _Pair:
    """The two runs of `width` elements, a power of two, whose merged result holds `place`."""

    def __init__(self, place: Int, width: Int, length: Int, tile: int) -> None:
        self._place, self._tile = place, tile
        self.start = Int(front.value("arith.andi", [place.value, (0 - width * 2).value]))
        self._middle, self._stop = (self.start + width).at_most(length), (self.start + width * 2).at_most(length)

    def right_of(self, place: Int, left: Int) -> Int:
        """How far the right run has been used once the result has reached `place`, and the left run `left`."""
        return self._middle + place - left

    def own_span(self, precedes: Callable[[Int, Int], Bit]) -> _Span:
        """The part of the tile around `place` that lies in this pair. `precedes` compares two places."""

        def halve(bounds: Values) -> Values:
            start, stop, left_start, left_stop = map(Int, bounds)
            middle = start + (stop - start).divided_up(self._tile) // 2 * self._tile
            left = first_where(
                left_start.at_least(left_stop - (stop - middle)),
                left_stop.at_most(left_start + (middle - start)),
                lambda left: precedes(self.right_of(middle, left) - 1, left),
            )
            lower, upper = (start, middle, left_start, left), (middle, stop, left, left_stop)
            return [each.value for each in map((self._place < middle).select, lower, upper)]

        whole = [each.value for each in (self.start, self._stop, self.start, self._middle)]
        return _Span(*map(Int, repeat(whole, lambda bounds: Int(bounds[1]) - Int(bounds[0]) > self._tile, halve)))

    def merged(self, span: _Span, precedes: Callable[[Int, Int], Bit], mask: Value) -> Value:
        """Add to the mask a bit for each place in the span that takes from the right run."""
        right_stop, last = self.right_of(span.stop, span.left_stop), self._stop - 1

        def take(place: Int, so_far: Values) -> Values:
            left, mask = Int(so_far[0]), so_far[1]
            right = self.right_of(place, left)
            is_before = precedes(right.at_most(last), left.at_most(last))
            is_right = (right < right_stop) & ((left >= span.left_stop) | is_before)
            bit = front.value("arith.shli", [front.resize(is_right.value, "i32"), self._bit_of(place)])
            return [is_right.select(left, left + 1).value, front.value("arith.ori", [mask, bit])]

        return fold(span.start, span.stop, 1, [span.left_start.value, mask], take)[1]

    def source(self, taken: Int, mask: Value) -> Int:
        """Where the element at `place` comes from. The left run had given `taken` elements before its tile."""
        start, one = self.start.at_least(self._place - self._place % self._tile), front.constant(1, "i32")

        def rights_from(place: Int) -> Int:
            bits = front.value("arith.shrui", [mask, self._bit_of(place)])
            return Int(front.resize(front.value("math.ctpop", [bits]), "index"))

        left = self.start + taken + (self._place - start) - (rights_from(start) - rights_from(self._place))
        bit = front.value("arith.andi", [front.value("arith.shrui", [mask, self._bit_of(self._place)]), one])
        return Bit(front.compare("ne", bit, 0)).select(self.right_of(self._place, left), left)

    def _bit_of(self, place: Int) -> Value:
        return front.resize((place % self._tile).value, "i32")


def _tile_for(t: Tensors, count: Int) -> int:
    enough = (tile for tile in _TILES if not count.is_known or count.size >= tile * t.settings.sort_threads)
    return next(enough, _TILES[-1])


def sorted_by(t: Tensors, nodes: Sequence[Node], dimension: int, precedes: Precedes) -> list[Node]:
    sizes = t.sizes(nodes[0])
    length, tile = sizes[dimension], _tile_for(t, product(sizes))

    def merge(width: Int, state: Sequence[Node]) -> list[Node]:
        def plan_tile(index: Index) -> Values:
            def compare(*places: Int) -> Bit:
                return precedes(*(t.read_all(state, replaced(index, dimension, place)) for place in places))

            def plan_pair(place: Int, so_far: Values) -> Values:
                pair = _Pair(place, width, length, tile)
                span = pair.own_span(compare)
                return [(span.left_start - pair.start).value, pair.merged(span, compare, so_far[1])]

            # In the first passes, a tile holds several pairs.
            start, nothing = index[dimension] * tile, [Int(0).value, front.constant(0, "i32")]
            return fold(start, (start + tile).at_most(length), width * 2, nothing, plan_pair)

        plans = t.compute(["index", "i32"], replaced(sizes, dimension, length.divided_up(tile)), plan_tile)

        def move(index: Index) -> Values:
            taken, mask = t.read_all(plans, replaced(index, dimension, index[dimension] // tile))
            source = _Pair(index[dimension], width, length, tile).source(Int(taken), mask)
            return t.read_all(state, replaced(index, dimension, source))

        return t.compute([node.element for node in state], sizes, move)

    return host_flow.passes(t, nodes, (1, length, lambda width: width * 2), merge)


def _sort(op: TensorOp) -> list[Node]:
    rank, function = len(one_shape(op, op.operands)), op.function()

    def precedes(left: Values, right: Values) -> Bit:
        return Bit(function(*(value for pair in zip(left, right, strict=True) for value in pair))[0])

    return sorted_by(op.t, op.operands, op.value("dimension", -1) % rank, precedes)


def _top_k(op: TensorOp) -> list[Node]:
    t, node, element = op.t, op.operands[0], op.elements[0]
    sizes, direction = t.sizes(node), "GT" if op.value("largest", True) else "LT"
    count = t.integers(op.operands[1])[0] if op.operands[1:] else Int(op.value("k"))
    t.check(f"{op.name}: the shape %s does not have that many in a row", [count >= 0, count <= sizes[-1]], sizes)
    if ELEMENTS[element].kind == "c":
        raise op.error("cannot order complex numbers", "Take their magnitudes or real parts.")

    def precedes(left: Values, right: Values) -> Bit:
        is_float = ELEMENTS[element].kind == "f"
        return Bit(
            t.scalar(direction, lambda x, y: x.compare(direction, y, is_float), [element] * 2, left[0], right[0])
        )

    places = t.narrowed(Counter("index", t.shape(sizes), len(sizes) - 1), ELEMENTS[op.results[1].element].signless)
    ordered = sorted_by(t, [node, places], len(sizes) - 1, precedes)
    return [sliced(t, each, [Int(0)] * len(sizes), [*sizes[:-1], count]) for each in ordered]


LOWERINGS: dict[str, Lowering] = {"dynamic_top_k": _top_k, "sort": _sort, "top_k": _top_k, "topk": _top_k}
