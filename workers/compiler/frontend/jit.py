"""The jit stage: finds what must be known of each argument before a legalized program can be compiled.

The result goes into the artifact's metadata. At each call, the runtime reads that much of the arguments and compiles
the program for it. For `"tf.Transpose"(%x, %permutation)` with an unranked `%x`, the stage gives:

    argument 0: rank
    argument 1: value

Needs start only at the TensorFlow ops of `tiers.py` that are not elementwise, since a `farm.map` takes any rank. An op
whose legalization needs a rank, such as a channels-first `BiasAdd`, must have it in the source even in a JIT kernel.
"""

from dataclasses import dataclass
from typing import Any

from workers.compiler.frontend.ops.op import PREFIX
from workers.compiler.frontend.tiers import POLICIES, SQUEEZE_OF_EVERY_UNIT_SIZE, Need
from workers.compiler.ir.core import Op, TensorType, Value, body_of, integers, walk
from workers.compiler.ir.elements import ELEMENTS
from workers.compiler.ir.program import Program

# This is the version of the `jit` object in an artifact's metadata.
JIT_FORMAT = 1


@dataclass(frozen=True)
class Needs:
    """The stage's result: one need for each argument of the program."""

    of_arguments: tuple[Need, ...]

    def describe(self) -> dict[str, Any]:
        """The `jit` object of the artifact's metadata."""
        return {"format": JIT_FORMAT, "needs": [need.name.lower() for need in self.of_arguments]}

    def __str__(self) -> str:
        return "".join(f"argument {number}: {name}\n" for number, name in enumerate(self.describe()["needs"]))


def find_needs(program: Program) -> Needs:
    """Propagate each op's needs backwards, until a static type meets them or they reach an argument.

    A need is followed from results to operands only, and so not through a region's arguments or its yield.
    """
    needs: dict[Value, Need] = {}
    for op in reversed(list(walk(program.function))):
        of_results = max((needs.get(result, Need.NOTHING) for result in op.results), default=Need.NOTHING)
        for operand, need in zip(op.operands, _operand_needs(op, of_results), strict=True):
            needs[operand] = max(_not_met_by_type(need, TensorType.of(operand.type)), needs.get(operand, Need.NOTHING))
    return Needs(tuple(needs.get(argument, Need.NOTHING) for argument in body_of(program.function).arguments))


def _operand_needs(op: Op, of_results: Need) -> list[Need]:
    """What must be known of each operand, given what must be known of the op's results."""
    name, count = op.name.removeprefix(PREFIX), len(op.operands)
    policy = POLICIES.get(name)
    if name == "tf.Squeeze" and not ("squeeze_dims" in op.attributes and integers(op.attributes["squeeze_dims"])):
        policy = SQUEEZE_OF_EVERY_UNIT_SIZE
    if fitted := policy and policy.for_count(count):
        return fitted.needs(of_results)
    # Any other op passes the need on, but the value of a `farm.size` depends only on its operand's shape.
    return [min(of_results, Need.SHAPE) if name == "size" else of_results] * count


def _not_met_by_type(need: Need, type_: TensorType) -> Need:
    """The part of a need that the static type leaves open.

    Only the values of integer or boolean scalars and vectors can be compiled in. For others, only the shape can.
    """
    # An unranked tensor passes for a vector here, since it may turn out to be one.
    if need is Need.VALUE and ELEMENTS[type_.element].kind in "biu" and len(type_.sizes or ()) <= 1:
        return need
    if type_.sizes is None or (need >= Need.SHAPE and None in type_.sizes):
        return min(need, Need.SHAPE)
    return Need.NOTHING
