"""Which TensorFlow ops can be compiled, in which tier, and what each must know of its operands at compile time.

A tier is a named set of ops to which the user can limit the partitioner. The partitioner reads this table to choose
clusters, and `jit.py` reads it to find what a call must provide. A new TensorFlow op in `ops/` needs a row here.
"""

import dataclasses
from dataclasses import dataclass
from enum import IntEnum
from typing import get_args

from workers.compiler.frontend.scalar.tensorflow_rules import RULES
from workers.spec.messages import Tier


class Need(IntEnum):
    """How much must be known of a tensor at compile time. Each level includes those before it."""

    NOTHING = 0
    RANK = 1
    SHAPE = 2
    VALUE = 3


@dataclass(frozen=True)
class Operand:
    """What an op requires of one operand, and how a need for the op's result passes back to it."""

    need: Need
    # The operand's values are the result's sizes, or decide them, as with the shape operand of `Reshape`.
    gives_sizes: bool = False
    # The result depends on the operand's shape and not on its values, as with `ZerosLike`.
    values_are_unused: bool = False

    def need_given(self, of_result: Need) -> Need:
        """What must be known of this operand, if `of_result` must be known of the op's result."""
        if of_result is Need.SHAPE and self.gives_sizes:
            return Need.VALUE
        if self.values_are_unused:
            of_result = min(of_result, Need.SHAPE)
        return max(self.need, of_result)


ANY = Operand(Need.NOTHING)
RANKED = Operand(Need.RANK)
STATIC = Operand(Need.SHAPE)
# This is for a shape, a bound or a count. Its length must be known. Its values may come at run time, unless a later op
# needs the result's static shape.
SIZES = Operand(Need.SHAPE, gives_sizes=True)
CONSTANT = Operand(Need.VALUE)


@dataclass(frozen=True)
class Policy:
    """One op's tier, and its requirements of its operands."""

    # This is the smallest tier that has the op.
    tier: Tier
    operands: tuple[Operand, ...]
    # The first entry of `operands` applies to one or more operands.
    is_variadic: bool = False
    # The result's value is the operand's shape.
    returns_shape: bool = False

    def for_count(self, count: int) -> "Policy | None":
        """This policy with one entry for each of `count` operands, or None if the op cannot have that many."""
        extra = count - len(self.operands)
        if extra < 0 or (extra and not self.is_variadic):
            return None
        return dataclasses.replace(self, operands=self.operands[:1] * extra + self.operands)

    def needs(self, of_result: Need = Need.NOTHING) -> list[Need]:
        """What must be known of each operand, if `of_result` must be known of the result."""
        if self.returns_shape:
            return [Need.SHAPE if of_result is Need.VALUE else Need.RANK]
        return [operand.need_given(of_result) for operand in self.operands]


def _policies(names: str, tier: Tier, *operands: Operand, is_variadic: bool = False) -> dict[str, Policy]:
    return dict.fromkeys(names.split(), Policy(tier, operands, is_variadic))


# Every elementwise op of `RULES` is in tier0. A later row replaces an earlier one of the same name.
_BY_NAME = {
    **{name: Policy("tier0", (ANY,) * rule.arity) for name, rule in RULES.items()},
    **_policies("OnesLike ZerosLike", "tier0", Operand(Need.NOTHING, values_are_unused=True)),
    **_policies("Transpose", "tier1", RANKED, CONSTANT),
    **_policies("ExpandDims", "tier1metadata", RANKED, CONSTANT),
    **_policies("Reshape", "tier1metadata", RANKED, SIZES),
    **_policies("Squeeze", "tier1metadata", RANKED),
    "Shape": Policy("tier1metadata", (RANKED,), returns_shape=True),
    **_policies("All Any Max Mean Min Prod Sum", "tier1reductions", RANKED, CONSTANT),
    **_policies("BatchMatMulV2 Gather GatherNd MatMul", "all", RANKED, RANKED),
    **_policies("BroadcastTo", "all", RANKED, SIZES),
    **_policies("ConcatV2", "all", RANKED, CONSTANT, is_variadic=True),
    **_policies("Fill", "all", SIZES, RANKED),
    **_policies("GatherV2", "all", RANKED, RANKED, CONSTANT),
    **_policies("LogSoftmax Softmax", "all", RANKED),
    **_policies("OneHot", "all", RANKED, SIZES, RANKED, RANKED),
    **_policies("Pack _FusedMatMul", "all", RANKED, is_variadic=True),
    **_policies("Range", "all", SIZES, SIZES, SIZES),
    **_policies("ScatterNd", "all", RANKED, RANKED, SIZES),
    **_policies("Slice", "all", RANKED, SIZES, SIZES),
    **_policies("StridedSlice", "all", RANKED, SIZES, SIZES, CONSTANT),
    **_policies("TensorScatterAdd TensorScatterMax TensorScatterMin", "all", RANKED, RANKED, RANKED),
    **_policies("TensorScatterSub TensorScatterUpdate", "all", RANKED, RANKED, RANKED),
}
POLICIES = {f"tf.{name}": policy for name, policy in _BY_NAME.items()}

# These replace the policies of `Squeeze` without `squeeze_dims`, and of `BiasAdd` with a `data_format` of NC….
SQUEEZE_OF_EVERY_UNIT_SIZE = Policy("tier1metadata", (STATIC,))
BIAS_ADD_WITH_CHANNELS_FIRST = Policy("tier0", (RANKED, RANKED))

# This maps each tier to the tiers whose ops it includes.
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
# These ops have no side effects, so the partitioner may move them or leave them out of a cluster as unused. Those that
# have no policy cannot be compiled. Any other op is assumed to have side effects.
PURE_OPS = frozenset({*POLICIES, *(f"tf.{name}" for name in _OTHER_PURE_OPS.split())})
