"""Rebuilds the entry function from `farm` ops, with calls inlined and tuples flattened on the way."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from workers.compiler.frontend.legalize import deferred_ops
from workers.compiler.frontend.legalize.arguments import annotate_arguments
from workers.compiler.frontend.legalize.dialects import hlo as from_hlo
from workers.compiler.frontend.legalize.dialects import linalg as from_linalg
from workers.compiler.frontend.legalize.dialects import memref as from_buffers
from workers.compiler.frontend.legalize.dialects import shape as from_shapes
from workers.compiler.frontend.legalize.dialects import tensorflow as from_tensorflow
from workers.compiler.frontend.legalize.source_op import Lowering, SourceOp, is_buffer
from workers.compiler.frontend.legalize.tuples import leaves, regroup
from workers.compiler.frontend.legalize.unsupported import CALLS, refuse_unsupported
from workers.compiler.frontend.scalar.maps import Maps
from workers.compiler.ir.contexts import front
from workers.compiler.ir.core import Block, Op, TensorType, Value, body_of, ops_in
from workers.compiler.ir.diagnostics import Diagnostic
from workers.compiler.ir.program import ENTRY, Program
from workers.compiler.ir.signature import Signature, checked_type, find_entry, functions_in
from workers.spec.options import Options
from workers.spec.targets import Target

_LOWERINGS = {
    **deferred_ops.LOWERINGS,
    **from_tensorflow.LOWERINGS,
    **from_hlo.LOWERINGS,
    **from_linalg.LOWERINGS,
    **from_shapes.LOWERINGS,
    **from_buffers.LOWERINGS,
}


@dataclass(frozen=True)
class LegalizeSettings:
    entry: str | None
    argument_shapes: str
    argument_values: str


def legalize_settings(_: Target, options: Options) -> LegalizeSettings:
    return LegalizeSettings(options.entry, options.argument_shapes, options.argument_values)


def legalize(source: Op, settings: LegalizeSettings) -> Program:
    functions = functions_in(source)
    entry = find_entry(functions, settings.entry)
    refuse_unsupported(entry, functions, _lowering_of, list(_LOWERINGS))
    declared = entry.attributes["function_type"].value
    arguments, results = (
        tuple(checked_type(type_, entry.location) for type_ in leaves(types))
        for types in (declared.inputs, declared.results)
    )

    module = front.module()
    with front.at(body_of(module)), front.located(entry.location):
        function = front.function(ENTRY, [str(argument) for argument in arguments], public=True)
        flat = iter(body_of(function).arguments)
        with front.at(body_of(function)):
            nested = [regroup(type_, flat) for type_ in declared.inputs]
            returned = _inline(entry, nested, functions, Maps(module), callers=())
        front.finish(function, flat_results := list(leaves(returned)))
        results += tuple(TensorType.of(value.type) for value in flat_results[len(results) :])
    try:
        front.run(module, "func.func(chlo-legalize-to-stablehlo,stablehlo-complex-math-expander)")
    except front.ir.MLIRError as error:
        first = error.error_diagnostics[0]
        raise Diagnostic(first.message, "Check this op's element types.", first.location) from None
    program = Program(module, Signature(entry.attributes["sym_name"].value, arguments, results))
    return annotate_arguments(program, entry, settings.argument_shapes, settings.argument_values)


def _lowering_of(op: Op) -> Lowering | None:
    is_scalar_op = op.name.startswith(from_linalg.SCALAR_DIALECTS)
    return from_linalg.scalar_op if is_scalar_op else _LOWERINGS.get(op.name)


def _refuse_misplaced_buffers(source: SourceOp, *, is_nested: bool) -> None:
    """Any other op could give a buffer a second name, and a write in a region would be lost outside it."""
    takes_buffers = source.name.startswith("linalg.") or source.name in from_buffers.LOWERINGS
    if (is_nested or not takes_buffers) and any(map(is_buffer, (*source.op.operands, *source.op.results))):
        raise source.error("cannot take buffers here", "Write it on tensors.")


def _inline(
    function: Op, arguments: Sequence[Any], functions: dict[str, Op], maps: Maps, callers: tuple[Op, ...]
) -> list[Any]:
    if function in callers:
        raise Diagnostic("this function calls itself", "Recursion is not supported: unroll it.", function.location)
    if (terminator := ops_in(body_of(function))[-1]).name != "func.return":
        raise Diagnostic("the function does not end in `return`", "Add one.", terminator.location)
    values: dict[Value, Any] = {}

    def inline_block(block: Block, given: Sequence[Any]) -> list[Any]:
        if block.owner.operation.name == "func.func" and block != body_of(function):
            return _inline(block.owner.operation, given, functions, maps, (*callers, function))
        *ops, end = ops_in(block)
        values.update(zip(block.arguments, given, strict=True))
        for op in ops:
            source = SourceOp(op, maps, values, inline_block, functions)
            with front.located(op.location):
                if op.name in CALLS:
                    if any(map(is_buffer, (*op.operands, *op.results))):
                        raise source.error("passes buffers", "Inline the function, or write it on tensors.")
                    callee = functions[op.attributes[CALLS[op.name]].value]
                    results = _inline(callee, source.operands, functions, maps, (*callers, function))
                else:
                    lowering = _lowering_of(op)
                    assert lowering
                    _refuse_misplaced_buffers(source, is_nested=block != body_of(function))
                    results = lowering(source)
            values.update(zip(op.results, results, strict=True))
        return [values[operand] for operand in end.operands]

    returned = inline_block(body_of(function), arguments)
    # What it has written into its arguments comes after its results.
    return returned + [
        values[own]
        for own, given in zip(body_of(function).arguments, arguments, strict=True)
        if values[own] is not given
    ]
