"""The linalg stage: scalar bodies become arith and math, and the program crosses to upstream MLIR."""

from typing import Any

from workers.compiler.ir.contexts import back, front
from workers.compiler.ir.core import Op, TensorType, body_of, host_ops, integer_array, ops_in, replace, walk
from workers.compiler.ir.diagnostics import Diagnostic
from workers.compiler.ir.generic_bodies import is_shared, share_bodies
from workers.compiler.ir.program import ENTRY, Program
from workers.compiler.ir.signature import functions_in

_NOT_LOWERED = ("stablehlo.", "chlo.", "math.ipowi", "complex.powi")
# Ops of hand-written linalg that no back end takes as they are.
_EXPANSIONS = {
    **dict.fromkeys(("arith.ceildiv", "arith.floordiv"), "arith-expand"),
    **dict.fromkeys(("math.clampf", "math.fpowi"), "math-expand-ops{ops=clampf,fpowi}"),
}


def to_linalg(specialized: Program) -> Program:
    module = front.copy_of(specialized.module)
    share_bodies(module, functions_in(module)[ENTRY])
    for function in _bodies(module):
        _wrap(function)
    front.run(module, "stablehlo-legalize-to-linalg")
    for function in _bodies(module):
        _unwrap(function)

    data = _take_data(module)
    text = module.get_asm(assume_verified=True)
    lowered = back.ir.Operation.parse(text, context=back.context).operation
    expansions = dict.fromkeys(expansion for op, expansion in _EXPANSIONS.items() if op in text)
    # No device library has 16-bit functions that are exact enough. That pass aborts on the entry's `farm` ops.
    widening = "math-extend-to-supported-types{target-type=f32}"
    for function in _bodies(lowered):
        # Canonicalization folds away the rank-0 tensors.
        back.run(function, "canonicalize", "cse", *expansions, "convert-complex-to-standard", widening)
    return Program(lowered, specialized.signature, data)


def _take_data(module: Op) -> tuple[bytes, ...]:
    """Large constants go round the rest of the compiler. Each op is left with the number of its bytes."""
    numbers: dict[Any, int] = {}
    for op in host_ops(body_of(functions_in(module)[ENTRY]), "farm.data"):
        op.attributes["bytes"] = front.attribute(numbers.setdefault(op.attributes["bytes"], len(numbers)))
    return tuple(attribute.value_bytes for attribute in numbers)


def _bodies(module: Op) -> list[Op]:
    return [function for name, function in functions_in(module).items() if name != ENTRY and not is_shared(function)]


def _wrap(function: Op) -> None:
    """StableHLO's pass gives scalar ops, not a loop for each, only inside a linalg op. So lend it one."""
    *ops, terminator = ops_in(body_of(function))
    result = terminator.operands[0]
    with front.at(terminator):
        empty = front.value("tensor.empty", [], f"tensor<{result.type}>")
        generic = front.op(
            "linalg.generic",
            [empty],
            [empty.type],
            regions=1,
            indexing_maps="[affine_map<() -> ()>]",
            iterator_types="[]",
            operandSegmentSizes=integer_array([0, 1], "i32"),
        )
        terminator.operands[0] = front.value("tensor.extract", generic.results, result.type)
    with front.at(front.block(generic.regions[0], [result.type])):
        end = front.op("linalg.yield", [result])
    for op in ops:
        op.move_before(end)


def _unwrap(function: Op) -> None:
    *_, empty, generic, extract, _ = ops_in(body_of(function))
    for op in walk(generic):
        if op.name.startswith(_NOT_LOWERED):
            types = ", ".join(TensorType.of(operand.type).element for operand in op.operands)
            raise Diagnostic(f"'{op.name}' is not supported on {types}", "Convert to another type first.", op.location)
    *ops, end = ops_in(body_of(generic))
    for op in ops:
        op.move_before(empty)
    replace(extract, list(end.operands))
    generic.erase()
    empty.erase()
