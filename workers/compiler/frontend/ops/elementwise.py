"""Lowers elementwise ops. They arrive as `farm.map`, whose attributes `scalar/maps.py` lists.

The exception is `stablehlo.map`, which keeps its region, and does not fuse into its readers.
"""

import functools
import operator
from collections.abc import Callable, Sequence

from workers.compiler.frontend.graph.builder import GraphBuilder
from workers.compiler.frontend.graph.host_calls import SCRATCH_WORDS
from workers.compiler.frontend.graph.nodes import NO_DIMENSION, Dims, Elementwise, Node, Splat
from workers.compiler.frontend.graph.shapes import Shapes, Size, Sizes, Unranked
from workers.compiler.frontend.ops.op import TensorOp, signless
from workers.compiler.ir.core import integers

_CONVERSIONS = ("convert", "index_cast", "index_castui", "Cast", "Identity", "StopGradient")
# The types in which programs hold sizes.
_SIZE_TYPES = {"i32", "i64", "index"}
# These are enough to fold the axes and shapes that programs compute from constants.
_CONSTANT_FOLDS: dict[str, Callable[..., int]] = {
    **dict.fromkeys(("add", "addi", "Add", "AddV2"), operator.add),
    **dict.fromkeys(("subtract", "subi", "Sub"), operator.sub),
    **dict.fromkeys(("multiply", "muli", "Mul"), operator.mul),
    **dict.fromkeys(("negate", "Neg"), operator.neg),
    **dict.fromkeys(("maximum", "Maximum"), max),
    **dict.fromkeys(("minimum", "Minimum"), min),
}


def farm_map(op: TensorOp) -> list[Node]:
    """Check that the operands match or broadcast, and make an `Elementwise` node, which fuses into its readers."""
    graph, attributes, operands, (result,) = op.graph, op.op.attributes, op.operands, op.results
    origin, must_be_equal = attributes["origin"].value, attributes["shapes"].value == "equal"
    problem = "do not match" if must_be_equal else "do not broadcast"
    shapes = [graph.shapes.canonical(operand.shape) for operand in operands]
    ranked = [shape for shape in shapes if isinstance(shape, tuple)]
    dims: Sequence[Dims]
    if len(ranked) < len(shapes):
        message = f"{origin}: the shapes %s and %s {problem}"
        broadcast_pair = functools.partial(graph.shapes.broadcast_unranked, message=message, exact=must_be_equal)
        shape = functools.reduce(broadcast_pair, shapes)
        operands = [_for_unranked_user(graph, operand) for operand in operands]
        dims = [() if operand.shape == () else None for operand in operands]
    else:
        dims = placement = _placement(op, ranked, must_be_equal)
        shape = _ranked_result(graph.shapes, ranked, placement, must_be_equal)
        # A message at run time has room for only so many values.
        shown = ranked[:SCRATCH_WORDS]
        graph.shapes.check(f"{origin}: the shapes {', '.join(['%s'] * (len(shown) - 1))} and %s {problem}", *shown)

    name = origin.partition(".")[2]
    is_on_sizes = {result.element, *op.elements} <= _SIZE_TYPES
    node = Elementwise(
        signless(result),
        shape,
        attributes["body"].value,
        [(operands[operand], dims[operand]) for operand in integers(attributes["reads"])],
        keeps_sizes=is_on_sizes and name in _CONVERSIONS,
        converts=name in _CONVERSIONS,
        is_arithmetic=name in ("add", "subtract", "multiply", "divide"),
        is_trigonometric=name in ("sine", "cosine", "tan"),
        constant_fold=_CONSTANT_FOLDS.get(name) if is_on_sizes else None,
    )
    return [graph.fuser.bounded(node)]


def _for_unranked_user(graph: GraphBuilder, node: Node) -> Node:
    """Materialize a ranked operand, since only a buffer can be lined up with a rank that is not known yet."""
    stays_lazy = isinstance(node, Splat) or isinstance(node.shape, Unranked) or node.shape == ()
    return node if stays_lazy else graph.materialize(node)


def _placement(op: TensorOp, shapes: Sequence[Sizes], must_be_equal: bool) -> list[tuple[int, ...]]:
    """Return each operand's `Dims`. Unless the op gives them, the last dimensions line up."""
    if op.has("dims"):
        return [tuple(integers(each)) for each in op.op.attributes["dims"]]
    rank = max(map(len, shapes), default=0)
    op.graph.shapes.require(not must_be_equal or all(len(shape) in (0, rank) for shape in shapes))
    return [tuple(range(rank - len(shape), rank)) for shape in shapes]


def _ranked_result(
    shapes: Shapes, operands: Sequence[Sizes], placement: Sequence[tuple[int, ...]], must_be_equal: bool
) -> Sizes:
    """Require the sizes that meet in each dimension to be equal or to broadcast, and return the result's."""
    meeting: dict[int, list[Size]] = {}
    for sizes, dims in zip(operands, placement, strict=True):
        for size, dimension in zip(sizes, dims, strict=True):
            meeting.setdefault(dimension, []).append(size)
    # A dimension that is placed at `NO_DIMENSION` has size 1, and runs along none of the result's.
    meeting.pop(NO_DIMENSION, None)
    combine = shapes.require_equal if must_be_equal else shapes.broadcast
    return tuple(functools.reduce(combine, meeting[dimension]) for dimension in range(len(meeting)))


def hlo_map(op: TensorOp) -> list[Node]:
    """Lower `stablehlo.map` to one kernel, with the op's region inlined as its body."""
    graph = op.graph
    nodes, function = [graph.fusible(each, max_weight=4) for each in op.operands], op.scalar_function()
    sizes = op.common_sizes(nodes)
    return graph.compute([signless(op.results[0])], sizes, lambda index: function(*graph.read_all(nodes, index)))
