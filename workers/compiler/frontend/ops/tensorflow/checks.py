"""Checks the operands of TensorFlow's ops. MLIR has no verifier for them here, so malformed ones get this far."""

from collections.abc import Sequence

from workers.compiler.frontend.graph.nodes import Node
from workers.compiler.frontend.graph.shapes import known_numbers
from workers.compiler.frontend.ops.op import Lowering, TensorOp
from workers.compiler.ir.elements import ELEMENTS
from workers.compiler.ir.integers import Int


def checked(lowering: Lowering, signature: str, kinds: str = "biufc") -> Lowering:
    """Wrap a lowering with a check of the op's operand count and element types.

    `signature` has a letter for each operand and, after a colon, one for the result. `I` is any integer type. Every `T`
    is one and the same type, whose `Element.kind` is among `kinds`. `T*` stands for one or more operands of that type.
    """
    operands, _, result = signature.partition(":")

    def lower(op: TensorOp) -> Sequence[Node]:
        # `T*` takes the operands that the other letters leave.
        variadic_count = max(len(op.operands) - len(operands.replace("T*", "")), 1)
        letters = operands.replace("T*", "T" * variadic_count)
        if (len(op.operands), len(op.results)) != (len(letters), 1):
            problem = f"has {len(op.operands)} operands and {len(op.results)} results"
            raise op.error(problem, f"Give it {len(letters)} and one.")
        typed = list(zip(letters + result, (*op.elements, op.results[0].element), strict=True))
        types_for_t = list(dict.fromkeys(element for letter, element in typed if letter == "T"))
        if len(types_for_t) > 1:
            raise op.error(f"mixes {' and '.join(types_for_t)}", "Cast the operands to one type with `tf.Cast`.")
        for letter, element in typed:
            if ELEMENTS[element].kind not in (kinds if letter == "T" else "iu"):
                raise op.error(f"does not take {element} there", "Cast it with `tf.Cast`.")
        return lowering(op)

    return lower


def constant_operand(op: TensorOp, position: int, what: str) -> list[int]:
    """Return the numbers in an operand that must be known at compile time. `what` names it in the error."""
    node = op.operands[position]
    numbers = op.graph.host_integers(node) if op.graph.host_values.is_on_host(node) else None
    if numbers is None or not all(number.is_known for number in numbers):
        raise op.error(f"needs its {what} at compile time", "Give a `tf.Const`.")
    return known_numbers(numbers)


def shape_operand(op: TensorOp, position: int) -> list[Int]:
    """Return the sizes in an operand, checked not to be negative. They may be known only at run time."""
    sizes = op.graph.host_integers(op.operands[position])
    op.graph.check(f"{op.name}: the shape %s has a negative size", [size >= 0 for size in sizes], sizes)
    return sizes


def axis_operand(op: TensorOp, position: int, rank: int) -> int:
    """Return the dimension that a constant operand names."""
    axes = constant_operand(op, position, "axis")
    expect(op, len(axes) == 1, "takes one axis")
    return dimension_of(op, axes[0], rank)


def dimension_of(op: TensorOp, axis: object, rank: int) -> int:
    """Check an axis, which may count back from the end, and return its dimension."""
    if not isinstance(axis, int) or not -rank <= axis < rank:
        problem = f"has the axis {axis}, and a rank of {rank} to choose from"
        raise op.error(problem, "Count axes from 0, or back from -1.")
    return axis % rank


def expect(op: TensorOp, holds: bool, rule: str) -> None:
    """Refuse the op unless a rule about its ranks holds. `rule` continues a sentence that starts with the op's name."""
    if not holds:
        ranks = ", ".join(str(len(op.graph.sizes(node))) for node in op.operands)
        raise op.error(f"{rule}. Its operands have the ranks {ranks}", "Correct its operands or attributes.")
