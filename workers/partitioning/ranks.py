"""Infers the ranks that a graph's types leave open but its ops determine.

Many ops need their operands' ranks, so this lets a cluster take an argument whose declared type is `tensor<*xf32>`.
"""

from collections.abc import Sequence

from workers.compiler.frontend.tiers import POLICIES
from workers.compiler.ir.core import TensorType
from workers.compiler.ir.host_interface import MAX_RANK
from workers.partitioning.graph import Node

# The results of these ops have the rank of the first operand, or one more than that.
_LIKE_FIRST_OPERAND = ("ConcatV2", "LogSoftmax", "Slice", "Softmax", "Transpose")
_ONE_MORE = ("ExpandDims", "OneHot", "Pack")
# This maps an op to the rank of its result.
_FIXED = {"MatMul": 2, "_FusedMatMul": 2, "Range": 1, "Shape": 1}
# This maps an op to the position of the operand that holds its result's shape, and whose length is thus the rank.
_SHAPE_OPERAND = {"BroadcastTo": 1, "Fill": 0, "Reshape": 1, "ScatterNd": 2}


def infer_ranks(nodes: Sequence[Node]) -> None:
    """Give each unranked result a ranked `Tensor.type` where possible. The IR itself is not changed."""
    for node in nodes:
        policy = POLICIES.get(node.name)
        if policy and node.is_pure and len(node.results) == 1 and policy.for_count(len(node.operands)):
            (result,) = node.results
            if result.type and result.type.sizes is None and (rank := _rank_of(node)) is not None:
                result.type = TensorType(result.type.element, (None,) * rank)


def _rank_of(node: Node) -> int | None:
    name, tier = node.name.removeprefix("tf."), POLICIES[node.name].tier
    shapes = [tensor.type.sizes if tensor.type else None for tensor in node.operands]
    if name in _FIXED:
        return _FIXED[name]
    if name in _SHAPE_OPERAND:
        return _length(shapes[_SHAPE_OPERAND[name]])
    if shapes[0] is None:
        return None
    rank = len(shapes[0])
    # The ops of tier0 are elementwise, so their operands broadcast to the highest rank.
    if tier == "tier0" or name == "BatchMatMulV2":
        return None if None in shapes else max(len(shape or ()) for shape in shapes)
    if name in _LIKE_FIRST_OPERAND or name.startswith("TensorScatter"):
        return rank
    if name in _ONE_MORE:
        return rank + 1
    if tier == "tier1reductions":
        if str(node.attribute("keep_dims")) == "true":
            return rank
        # The second operand is one axis, or a vector of them.
        reduced = 1 if shapes[1] == () else _length(shapes[1])
        return rank - reduced if reduced is not None and reduced <= rank else None
    return None


def _length(shape: tuple[int | None, ...] | None) -> int | None:
    """Return the length of a vector from its shape, if that is static and no more than the greatest rank."""
    return shape[0] if shape and len(shape) == 1 and (shape[0] or 0) <= MAX_RANK else None
