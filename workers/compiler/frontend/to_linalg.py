"""The linalg stage: lowers the scalar functions from StableHLO to arith and math, and moves to upstream MLIR.

The specialized program goes in, in jaxlib's MLIR. The same program comes out in upstream MLIR, which has no StableHLO
but has the passes that the later stages need. Integers become signless, and complex arithmetic is expanded into
arithmetic on the two parts. The entry function keeps its `farm` ops, but its loop bodies move into shared functions
(see `ir/generic_bodies.py`), and its large constants into `Program.data`.

    func.func private @stablehlo_maximum_0(%arg0: i32, %arg1: i32) -> i32 {
      ...casts of the arguments to tensor<ui32>...
      %2 = stablehlo.maximum %0, %1 : tensor<ui32>

becomes

    func.func private @stablehlo_maximum_0(%arg0: i32, %arg1: i32) -> i32 {
      %0 = arith.maxui %arg0, %arg1 : i32
"""

from workers.compiler.ir.contexts import back, front
from workers.compiler.ir.core import Attribute, Op, TensorType, body_of, host_ops, integer_array, ops_in, replace, walk
from workers.compiler.ir.diagnostics import Diagnostic
from workers.compiler.ir.generic_bodies import is_shared, share_bodies
from workers.compiler.ir.program import ENTRY, Program
from workers.compiler.ir.signature import functions_in

# If one of these is left after StableHLO's pass, the op is not supported on its element type.
_NOT_LOWERED = ("stablehlo.", "chlo.", "math.ipowi", "complex.powi")
# A linalg source may hold ops that no backend takes. This maps the start of their names to a pass that expands them.
_EXPANSIONS = {
    **dict.fromkeys(("arith.ceildiv", "arith.floordiv"), "arith-expand"),
    **dict.fromkeys(("math.clampf", "math.fpowi"), "math-expand-ops{ops=clampf,fpowi}"),
}


def to_linalg(specialized: Program) -> Program:
    module = front.copy_of(specialized.module)
    share_bodies(module, functions_in(module)[ENTRY])
    for function in _scalar_functions(module):
        _wrap_in_generic(function)
    front.run(module, "stablehlo-legalize-to-linalg")
    for function in _scalar_functions(module):
        _unwrap_generic(function)

    data = _extract_data(module)
    text = module.get_asm(assume_verified=True)
    lowered = back.ir.Operation.parse(text, context=back.context).operation
    # Searching the text is cheaper than a walk, and a false match only runs a pass that finds nothing.
    expansions = dict.fromkeys(expansion for prefix, expansion in _EXPANSIONS.items() if prefix in text)
    # Math functions on 16-bit floats are computed in f32, since no device library has accurate 16-bit ones.
    promotion = "math-extend-to-supported-types{target-type=f32}"
    # The passes run on one function at a time, because the last of them aborts on the entry's `farm` ops.
    for function in _scalar_functions(lowered):
        # Canonicalization folds away the rank-0 tensors.
        back.run(function, "canonicalize", "cse", *expansions, "convert-complex-to-standard", promotion)
    return Program(lowered, specialized.signature, data, specialized.origins)


def _extract_data(module: Op) -> tuple[bytes, ...]:
    """Move the contents of `farm.data` ops out of the module, and leave each op with an index into the result."""
    # Equal contents are one attribute, and so get one index.
    indices: dict[Attribute, int] = {}
    for op in host_ops(body_of(functions_in(module)[ENTRY]), "farm.data"):
        op.attributes["bytes"] = front.attribute(indices.setdefault(op.attributes["bytes"], len(indices)))
    return tuple(attribute.value_bytes for attribute in indices)


def _scalar_functions(module: Op) -> list[Op]:
    """The bodies of elementwise ops: every function but the entry and the loop bodies that `share_bodies` made."""
    return [function for name, function in functions_in(module).items() if name != ENTRY and not is_shared(function)]


def _wrap_in_generic(function: Op) -> None:
    """Move the function's ops into the body of a `linalg.generic` of rank 0.

    StableHLO's pass lowers an op to scalar arithmetic only inside a linalg op. Elsewhere it makes a loop nest of each.
    """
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


def _unwrap_generic(function: Op) -> None:
    """Undo `_wrap_in_generic`, and report any op that StableHLO's pass could not lower."""
    *_, empty, generic, extract, _terminator = ops_in(body_of(function))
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
