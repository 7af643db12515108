"""No verifier knows TensorFlow's ops, so their operands are checked here."""

from collections.abc import Sequence

from workers.compiler.frontend.graph.nodes import Node
from workers.compiler.frontend.ops.op import Lowering, TensorOp
from workers.compiler.ir.elements import ELEMENTS


def checked(lowering: Lowering, signature: str, kinds: str = "biufc") -> Lowering:
    """`signature` has a letter for each operand and, after a colon, for the result.

    T is the op's own type, of one of these kinds. I is any integer type. T* stands for one or more.
    """
    operands, _, result = signature.partition(":")

    def lower(op: TensorOp) -> Sequence[Node]:
        letters = operands.replace("T*", "T" * max(len(op.operands) - len(operands) + 2, 1))
        if (len(op.operands), len(op.results)) != (len(letters), 1):
            problem = f"has {len(op.operands)} operands and {len(op.results)} results"
            raise op.error(problem, f"Give it {len(letters)} and one.")
        typed = list(zip(letters + result, (*op.elements, op.results[0].element), strict=True))
        own = list(dict.fromkeys(element for letter, element in typed if letter == "T"))
        if len(own) > 1:
            raise op.error(f"mixes {' and '.join(own)}", "Cast the operands to one type with `tf.Cast`.")
        for letter, element in typed:
            if ELEMENTS[element].kind not in (kinds if letter == "T" else "iu"):
                raise op.error(f"does not take {element} there", "Cast it with `tf.Cast`.")
        return lowering(op)

    return lower


def constants(op: TensorOp, position: int, what: str) -> list[int]:
    node = op.operands[position]
    numbers = op.t.integers(node) if op.t.host_values.is_on_host(node) else None
    if numbers is None or not all(number.is_known for number in numbers):
        raise op.error(f"needs its {what} at compile time", "Give a `tf.Const`.")
    return [number.size for number in numbers]


def axis_within(op: TensorOp, axis: int, rank: int) -> int:
    if not isinstance(axis, int) or not -rank <= axis < rank:
        raise op.error(
            f"has the axis {axis}, and a rank of {rank} to choose from", "Count axes from 0, or back from -1."
        )
    return axis % rank


def one_axis(op: TensorOp, position: int, rank: int) -> int:
    axes = constants(op, position, "axis")
    expect(op, len(axes) == 1, "takes one axis")
    return axis_within(op, axes[0], rank)


def expect(op: TensorOp, holds: bool, rule: str) -> None:
    if not holds:
        ranks = ", ".join(str(len(op.t.sizes(node))) for node in op.operands)
        raise op.error(f"{rule}. Its operands have the ranks {ranks}", "Correct its operands or attributes.")
