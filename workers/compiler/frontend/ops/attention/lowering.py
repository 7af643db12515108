"""Emits the kernel for the ops of one attention. `ir/attention_marks.py` shows its body.

The kernel has a loop for each dimension of its result, in the order that the result's reader transposes it to, so that
joining the heads moves nothing. Where several heads share their K and V, the loop over the heads is split in two, and a
schedule takes the heads of a group as more rows.
"""

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from workers.compiler.frontend.graph.builder import GraphBuilder
from workers.compiler.frontend.graph.flow import Values
from workers.compiler.frontend.graph.layouts import natural_order
from workers.compiler.frontend.graph.nodes import NO_DIMENSION, Iota, Node, Repeated, leaves_of, weight_of
from workers.compiler.frontend.graph.origins import note_origin
from workers.compiler.frontend.ops.attention.pattern import COLUMN, FEATURE, AttentionOps
from workers.compiler.frontend.ops.attention.splitting import KeyParts, key_parts, merged
from workers.compiler.frontend.ops.attention.tracing import (
    MOVES,
    Labelled,
    Merged,
    Part,
    coordinate_of,
    is_elementwise,
    moved,
    name_of,
    unmerged,
)
from workers.compiler.frontend.ops.linear_algebra.matmul import rereadable
from workers.compiler.frontend.ops.linear_algebra.operand_types import operand_types, rounding_allowed_by
from workers.compiler.frontend.scalar.expressions import Scalar
from workers.compiler.ir.attention_marks import LOOPS, PRODUCT, SHIFTED, WEIGHTED, AttentionForm, Masking
from workers.compiler.ir.contexts import front
from workers.compiler.ir.core import TensorType, Value, integers, producer_of
from workers.compiler.ir.elements import ELEMENTS
from workers.compiler.ir.integers import Index, Int, product
from workers.compiler.ir.marks import MAX_ARGUMENTS, NestKind

# With fewer keys, features or columns than this, most lanes would be idle, and plain reductions are faster.
_MIN_SIZE = 4
# A GPU would compute the scores of a larger head several times over, since its registers hold only this many columns.
_MAX_GPU_HEAD = 256
# These ops are monotonic in the operands at these positions, and give NaN for a NaN there.
_MONOTONIC = {"add": (0, 1), "subtract": (0, 1), "multiply": (0, 1), "divide": (0,), "negate": (0,), "convert": (0,)}

# This labels the loop over the parts of the keys.
_PART = "part"

Coordinates = Mapping[Hashable | None, Int]


@dataclass(frozen=True)
class _Loop:
    """One of the kernel's loops, which advances the coordinate of a label by `step`."""

    label: Hashable
    extent: Int
    step: int = 1
    is_row: bool = False


def lower_attention(graph: GraphBuilder, match: AttentionOps, nodes: Mapping[Value, Node]) -> Node | None:
    """Emit the kernel and return the second dot's result, or return None if the ops should be lowered one by one."""
    return _Lowering(graph, match, nodes).lower()


class _Lowering:
    def __init__(self, graph: GraphBuilder, match: AttentionOps, nodes: Mapping[Value, Node]) -> None:
        self._graph, self._match, self._all_nodes = graph, match, nodes
        self._sizes: dict[Hashable | None, Int] = {None: Int(1)}
        for label in (label for move in match.moves for label in move.labels):
            if isinstance(label, Merged | Part):
                self._sizes[label] = Int(
                    label.sizes[label.position] if isinstance(label, Part) else math.prod(label.sizes)
                )
        self._scores = {each.value for each in match.scores}
        # These are the masks, biases and scales: what the score reads besides the product.
        self._others = [
            Labelled(operand, score.labels if TensorType.of(operand.type).sizes else ())
            for score in match.scores
            if is_elementwise(op := producer_of(score.value))
            for operand in op.operands
            if operand not in self._scores
        ]
        self._nodes: dict[Labelled, Node] = {}

    def lower(self) -> Node | None:
        graph, match, nodes = self._graph, self._match, self._all_nodes
        self._require_sizes([match.q, match.k])
        if not all(map(self._keeps_sizes, match.moves)):
            return None
        self._require_sizes([match.v, *self._others])
        known = [self._sizes[label].known for label in (match.key, FEATURE, COLUMN)]
        if any(size is not None and size < _MIN_SIZE for size in known):
            return None
        is_gpu = not graph.settings.has_few_threads
        if is_gpu and any(size is not None and size > _MAX_GPU_HEAD for size in known[1:]):
            return None
        self._nodes = {each: rereadable(graph, nodes[each.value]) for each in (match.k, match.v)}
        self._nodes |= {each: graph.fuser.latest(nodes[each.value]) for each in self._others}
        self._nodes.setdefault(match.q, graph.fusible(nodes[match.q.value]))
        order = self._wanted_order()
        loops = [loop for label in order for loop in self._loops_for(label)]
        leaves = {leaf for node in self._nodes.values() for leaf, _ in leaves_of(node)}
        # Besides its leaves and its extents, the kernel takes a count, its result, and the lengths of its two sums.
        spare_arguments = MAX_ARGUMENTS - (sum(map(weight_of, leaves)) + len(loops) + 4)
        if spare_arguments < 0:
            return None
        # Parts take two more results, and their own number and length.
        total = self._kernels(loops, may_split=is_gpu and spare_arguments >= 4)
        if len(loops) > len(order):
            total = graph.viewed(total, [self._sizes[label] for label in order])
        labels = match.result.labels
        total = graph.rearranged(total, [self._sizes[label] for label in labels], list(map(labels.index, order)))
        return graph.converted(total, "f32", match.result.element)

    def _kernels(self, loops: Sequence[_Loop], *, may_split: bool) -> Node:
        graph, extents = self._graph, [loop.extent for loop in loops]
        batches, rows = (product(loop.extent for loop in loops[:-1] if loop.is_row == each) for each in (False, True))
        parts = key_parts(batches, rows, self._sizes[self._match.key]) if may_split else None
        if parts is None:
            return graph.compute(
                ["f32"], extents, lambda index: self._quotient(*self._sums(loops, index)[:2]), NestKind.ATTENTION
            )[0]
        all_loops = [_Loop(_PART, parts.count), *loops]
        stored = graph.compute(
            ["f32"] * 3, [parts.count, *extents], lambda index: self._sums(all_loops, index, parts), NestKind.ATTENTION
        )

        def merge(index: Index) -> Value:
            return self._quotient(*merged(graph, parts, stored, index, lambda x: self._exponentials(x)[1]))[0]

        return graph.indexed("f32", extents, stored, merge)

    def _require_sizes(self, operands: Sequence[Labelled]) -> None:
        graph = self._graph
        for operand in operands:
            shape = graph.sizes(self._all_nodes[operand.value])
            wanted = [self._sizes.get(label, size) for label, size in zip(operand.labels, shape, strict=True)]
            self._sizes.update(zip(operand.labels, map(graph.require_equal, wanted, shape), strict=True))
            graph.check("attention: the shapes %s and %s do not match", [], shape, wanted)
        self._sizes = dict(zip(self._sizes, map(Int, graph.shape(list(self._sizes.values()))), strict=True))

    def _keeps_sizes(self, move: Labelled) -> bool:
        """Return whether a move's result is known to have the sizes of its labels."""
        graph, (_, *shape) = self._graph, producer_of(move.value).operands
        wanted = graph.shape([self._sizes[label] for label in move.labels])
        if shape:
            return graph.shape(graph.host_integers(self._all_nodes[shape[0]])) == wanted
        declared = TensorType.of(move.value.type).sizes or ()
        return all(size is None or size == other for size, other in zip(declared, wanted, strict=True))

    def _wanted_order(self) -> list[Hashable]:
        """Follow the result through maps and moves, and return its labels in the order that they end up in."""
        value, labels = self._match.result.value, self._match.result.labels
        while len(users := {use.owner.operation for use in value.uses}) == 1:
            (op,) = users
            if not is_elementwise(op):
                following = moved(op, labels) if name_of(op) in MOVES and op.operands[0] == value else None
                if following is None or any(isinstance(label, Part) for label in following):
                    break
                labels = following
            elif TensorType.of(op.results[0].type).sizes is None:
                break
            value = op.results[0]
        return [*(label for label in unmerged(labels) if label not in (None, COLUMN)), COLUMN]

    def _repeats(self, operand: Labelled, label: Hashable) -> Iterator[int]:
        """For each leaf that changes along a label, yield how many adjacent coordinates share one of its elements."""
        for leaf, dims in leaves_of(self._nodes[operand]):
            for own, (dim, size) in enumerate(zip(dims or (), self._graph.sizes(leaf), strict=True)):
                is_constant = size.is_exactly(1) or (isinstance(leaf, Iota) and own != leaf.dimension)
                if dim != NO_DIMENSION and operand.labels[dim] == label and not is_constant:
                    yield leaf.count if isinstance(leaf, Repeated) and own == leaf.dimension else 1

    def _loops_for(self, label: Hashable) -> list[_Loop]:
        size = self._sizes[label]
        group = math.gcd(*self._repeats(self._match.k, label), *self._repeats(self._match.v, label))
        if label == COLUMN or group <= 1:
            return [_Loop(label, size, is_row=label != COLUMN and group == 0)]
        return [_Loop(label, size // group, step=group), _Loop(label, Int(group), is_row=True)]

    def _masking(self) -> Masking:
        """Find out how the tensors that depend on the key enter the score."""
        masks = {each.value for each in self._others if any(self._repeats(each, self._match.key))}
        is_monotonic, is_added, is_selected = True, False, False
        for op in (op for each in self._match.scores if is_elementwise(op := producer_of(each.value))):
            name, has_mask = name_of(op), not masks.isdisjoint(op.operands)
            first, *more = (position for position, operand in enumerate(op.operands) if operand in self._scores)
            if ELEMENTS[TensorType.of(op.results[0].type).element].kind != "f":
                return Masking.NONE
            if name == "select":
                is_selected |= has_mask
            elif name == "tanh" or first in _MONOTONIC.get(name, ()):
                is_added |= has_mask and name in ("add", "subtract")
                # A tanh would hide an infinite factor, which gives NaN between the bounds and not at them.
                is_monotonic &= name != "tanh" and not more
            else:
                return Masking.NONE
        return Masking.ADDED if is_added and is_monotonic else Masking.SELECTED if is_selected else Masking.NONE

    def _is_along_keys(self, operand: Labelled) -> bool:
        labels = [operand.labels[dim] for dim in natural_order(self._graph, self._nodes[operand])]
        return [label for label in labels if label in (self._match.key, FEATURE, COLUMN)][-1] == self._match.key

    def _operand_types(self) -> tuple[str, ...]:
        match = self._match
        first, second = (
            operand_types([each.element for each in operands], "f32", rounding_allowed_by(dot))
            for dot, operands in ((match.ops[0], (match.q, match.k)), (match.ops[-1], (match.probabilities, match.v)))
        )
        return tuple(each for each in first if each in second)

    def _sums(self, loops: Sequence[_Loop], index: Index, parts: KeyParts | None = None) -> Values:
        """Emit the body up to the total, the sum and the maximum. With `parts`, the first loop counts those."""
        graph, match = self._graph, self._match
        first_key, keys = (index[0] * parts.length, parts.length_of(index[0])) if parts else (0, self._sizes[match.key])
        form = AttentionForm(
            row_loops=tuple(number for number, loop in enumerate(loops) if loop.is_row),
            masking=self._masking(),
            is_k_along_keys=self._is_along_keys(match.k),
            is_v_along_keys=self._is_along_keys(match.v),
            has_bf16_product=match.q.element == match.k.element == "bf16",
            has_bf16_weights=match.probabilities.element == match.v.element == "bf16",
            operand_types=self._operand_types(),
        )
        lengths = [keys.value, self._sizes[FEATURE].value, self._sizes[match.key].value]
        key, feature = front.op(LOOPS, lengths, ["index"] * 2, form=front.string(form.text())).results

        def coordinates(*, with_rows: bool) -> Coordinates:
            at: dict[Hashable | None, Int] = {None: Int(0), match.key: Int(key) + first_key, FEATURE: Int(feature)}
            for loop, counter in zip(loops, index, strict=True):
                at[loop.label] = at.get(loop.label, Int(0)) + (counter * loop.step if with_rows >= loop.is_row else 0)
            return at

        def widened(operand: Labelled, at: Coordinates) -> Value:
            return graph.convert(self._read(operand, at), operand.element, "f32")

        at, at_first_row = coordinates(with_rows=True), coordinates(with_rows=False)
        dot = front.value(PRODUCT, [widened(match.q, at), widened(match.k, at_first_row)], "f32")
        shifted = front.value(SHIFTED, [self._score(dot, at)], "f32")
        operands = [*self._exponentials(shifted), widened(match.v, at_first_row)]
        for op in match.ops:
            note_origin(op.location)
        return list(front.op(WEIGHTED, operands, ["f32"] * 3).results)

    def _exponentials(self, shifted: Value) -> Values:
        """Emit the power and the weight."""
        weight = power = self._graph.scalar("exponential", lambda x: x.apply("exponential"), ["f32"], shifted)
        if self._match.zeroes_nans:
            weight = self._graph.scalar("zero for NaN", lambda x: x.differs(x).select(x.like(0), x), ["f32"], power)
        return [power, weight]

    def _quotient(self, total: Value, sum_: Value) -> Values:
        graph, match, keys = self._graph, self._match, self._sizes[self._match.key]
        rule = _reciprocal_or_zero if match.zeroes_nans else _reciprocal
        # With no keys, the result is an empty sum.
        factor = (keys > 0).pick(graph.scalar(rule.__name__, rule, ["f32"], sum_), graph.constant(0, "f32"))
        return [graph.scalar("multiply", lambda x, y: x * y, ["f32"] * 2, total, factor)]

    def _read(self, operand: Labelled, at: Coordinates) -> Value:
        return self._graph.read(self._nodes[operand], [coordinate_of(label, at) for label in operand.labels])

    def _score(self, dot: Value, at: Coordinates) -> Value:
        """Emit the program's own ops from the product to the score, in its own types."""
        graph, (first, *steps) = self._graph, self._match.scores
        values = {first.value: graph.convert(dot, "f32", first.element)}
        for step in steps:
            op = producer_of(step.value)
            if not is_elementwise(op):
                values[step.value] = values[op.operands[0]]
                continue
            operands = [
                values[each]
                if each in values
                else self._read(Labelled(each, step.labels if TensorType.of(each.type).sizes else ()), at)
                for each in (op.operands[position] for position in integers(op.attributes["reads"]))
            ]
            call = front.call(op.attributes["body"].value, operands, [ELEMENTS[step.element].signless])
            values[step.value] = call.results[0]
        return graph.convert(values[self._match.scores[-1].value], self._match.scores[-1].element, "f32")


def _reciprocal(x: Scalar) -> Scalar:
    return x.like(1) / x


def _reciprocal_or_zero(x: Scalar) -> Scalar:
    """The sum of a row whose probabilities are NaNs is 0 or NaN."""
    return (x > 0).select(_reciprocal(x), 0)
