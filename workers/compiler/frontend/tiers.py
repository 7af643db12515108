"""The tiers, and what each op must know of its operands when it is compiled."""

import dataclasses
from dataclasses import dataclass
from enum import IntEnum
from typing import get_args

from workers.compiler.frontend.scalar.tensorflow_rules import RULES
from workers.spec.messages import Tier


class Need(IntEnum):
    """Each includes those before it."""

    NOTHING = 0
    RANK = 1
    SHAPE = 2
    VALUE = 3


@dataclass(frozen=True)
class Operand:
    need: Need
    # Its contents decide the result's sizes.
    gives_sizes: bool = False
    # Its contents do not reach the result.
    only_lends_shape: bool = False

    def need_given(self, of_result: Need) -> Need:
        """One step backwards: what must be known of this operand, if that much must be known of the result."""
        if of_result is Need.SHAPE and self.gives_sizes:
            return Need.VALUE
        if self.only_lends_shape:
            of_result = min(of_result, Need.SHAPE)
        return max(self.need, of_result)


ANY = Operand(Need.NOTHING)
RANKED = Operand(Need.RANK)
STATIC = Operand(Need.SHAPE)
# A shape, a bound or a count: its length must be known, and its contents may come at run time.
SIZES = Operand(Need.SHAPE, gives_sizes=True)
CONSTANT = Operand(Need.VALUE)


@dataclass(frozen=True)
class Policy:
    # The first tier that has the op.
    tier: Tier
    operands: tuple[Operand, ...]
    # The first operand stands for one or more.
    is_variadic: bool = False
    # The result is the operand's shape.
    measures: bool = False

    def for_count(self, count: int) -> "Policy | None":
        """With one entry for each operand, or None if the op cannot have so many."""
        extra = count - len(self.operands)
        if extra < 0 or (extra and not self.is_variadic):
            return None
        return dataclasses.replace(self, operands=self.operands[:1] * extra + self.operands)

    def needs(self, of_result: Need = Need.NOTHING) -> list[Need]:
        if self.measures:
            return [Need.SHAPE if of_result is Need.VALUE else Need.RANK]
        return [operand.need_given(of_result) for operand in self.operands]


def _each(names: str, tier: Tier, *operands: Operand, is_variadic: bool = False) -> dict[str, Policy]:
    return dict.fromkeys(names.split(), Policy(tier, operands, is_variadic))


_BY_NAME = {
    **{name: Policy("tier0", (ANY,) * rule.arity) for name, rule in RULES.items()},
    **_each("OnesLike ZerosLike", "tier0", Operand(Need.NOTHING, only_lends_shape=True)),
    **_each("Transpose", "tier1", RANKED, CONSTANT),
    **_each("ExpandDims", "tier1metadata", RANKED, CONSTANT),
    **_each("Reshape", "tier1metadata", RANKED, SIZES),
    **_each("Squeeze", "tier1metadata", RANKED),
    "Shape": Policy("tier1metadata", (RANKED,), measures=True),
    **_each("All Any Max Mean Min Prod Sum", "tier1reductions", RANKED, CONSTANT),
    **_each("BatchMatMulV2 Gather GatherNd MatMul", "all", RANKED, RANKED),
    **_each("BroadcastTo", "all", RANKED, SIZES),
    **_each("ConcatV2", "all", RANKED, CONSTANT, is_variadic=True),
    **_each("Fill", "all", SIZES, RANKED),
    **_each("GatherV2", "all", RANKED, RANKED, CONSTANT),
    **_each("LogSoftmax Softmax", "all", RANKED),
    **_each("OneHot", "all", RANKED, SIZES, RANKED, RANKED),
    **_each("Pack _FusedMatMul", "all", RANKED, is_variadic=True),
    **_each("Range", "all", SIZES, SIZES, SIZES),
    **_each("ScatterNd", "all", RANKED, RANKED, SIZES),
    **_each("Slice", "all", RANKED, SIZES, SIZES),
    **_each("StridedSlice", "all", RANKED, SIZES, SIZES, CONSTANT),
    **_each("TensorScatterAdd TensorScatterMax TensorScatterMin", "all", RANKED, RANKED, RANKED),
    **_each("TensorScatterSub TensorScatterUpdate", "all", RANKED, RANKED, RANKED),
}
POLICIES = {f"tf.{name}": policy for name, policy in _BY_NAME.items()}

# Two ops need more with certain attributes.
SQUEEZE_OF_EVERY_UNIT_SIZE = Policy("tier1metadata", (STATIC,))
BIAS_ADD_WITH_CHANNELS_FIRST = Policy("tier0", (RANKED, RANKED))

# Each tier, and those whose ops it has.
INCLUDED: dict[Tier, tuple[Tier, ...]] = {
    "tier0": ("tier0",),
    "tier1": ("tier0", "tier1"),
    "tier1metadata": ("tier0", "tier1", "tier1metadata"),
    "tier1reductions": ("tier0", "tier1", "tier1reductions"),
    "all": get_args(Tier),
}

_OTHER_PURE_OPS = """
    AddN ArgMax ArgMin AvgPool BatchMatMul BatchMatMulV3 BatchToSpaceND Bincount Bitcast Bucketize Cholesky Const Conv2D
    Conv3D Cumprod Cumsum DepthToSpace DepthwiseConv2dNative DynamicPartition DynamicStitch Einsum FusedBatchNormV3
    IdentityN MatrixBandPart MatrixInverse MaxPool MirrorPad Pad PadV2 Rank ResizeBilinear ResizeNearestNeighbor
    ReverseV2 Roll SegmentSum ShapeN Size SpaceToBatchND SpaceToDepth Split SplitV Tile TopKV2 Unique Unpack
    UnsortedSegmentSum Where
"""
# Any op that is not listed may have side effects.
PURE_OPS = frozenset({*POLICIES, *(f"tf.{name}" for name in _OTHER_PURE_OPS.split())})
