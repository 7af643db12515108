"""The jit stage: what a call must tell of each argument before the program can be compiled."""

from dataclasses import dataclass
from typing import Any

from workers.compiler.frontend.ops.op import PREFIX
from workers.compiler.frontend.tiers import POLICIES, SQUEEZE_OF_EVERY_UNIT_SIZE, Need
from workers.compiler.ir.core import Op, TensorType, Value, body_of, integers, walk
from workers.compiler.ir.elements import ELEMENTS
from workers.compiler.ir.program import Program

JIT_FORMAT = 1


@dataclass(frozen=True)
class Needs:
    of_arguments: tuple[Need, ...]

    def describe(self) -> dict[str, Any]:
        return {"format": JIT_FORMAT, "needs": [need.name.lower() for need in self.of_arguments]}

    def __str__(self) -> str:
        return "".join(f"argument {number}: {name}\n" for number, name in enumerate(self.describe()["needs"]))


def find_needs(program: Program) -> Needs:
    """Follows each op's needs backwards, until a type tells them or they reach an argument."""
    needs: dict[Value, Need] = {}
    for op in reversed(list(walk(program.function))):
        of_results = max((needs.get(result, Need.NOTHING) for result in op.results), default=Need.NOTHING)
        for operand, need in zip(op.operands, _of_operands(op, of_results), strict=True):
            needs[operand] = max(_untold(need, TensorType.of(operand.type)), needs.get(operand, Need.NOTHING))
    return Needs(tuple(needs.get(argument, Need.NOTHING) for argument in body_of(program.function).arguments))


def _of_operands(op: Op, of_results: Need) -> list[Need]:
    name, count = op.name.removeprefix(PREFIX), len(op.operands)
    policy = POLICIES.get(name)
    if name == "tf.Squeeze" and not ("squeeze_dims" in op.attributes and integers(op.attributes["squeeze_dims"])):
        policy = SQUEEZE_OF_EVERY_UNIT_SIZE
    if fitted := policy and policy.for_count(count):
        return fitted.needs(of_results)
    return [min(of_results, Need.SHAPE) if name == "size" else of_results] * count


def _untold(need: Need, type_: TensorType) -> Need:
    """What is left of a need once the type has been read. Only integer scalars and vectors have values to tell."""
    if need is Need.VALUE and ELEMENTS[type_.element].kind in "biu" and len(type_.sizes or ()) <= 1:
        return need
    if type_.sizes is None or (need >= Need.SHAPE and None in type_.sizes):
        return min(need, Need.SHAPE)
    return Need.NOTHING
