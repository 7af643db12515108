"""Walks a function of the source, and emits the lowering of each op at the insertion point. Calls are inlined."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from workers.compiler.frontend.legalize.dialects.table import lowering_of, takes_buffers
from workers.compiler.frontend.legalize.source_op import SourceOp, is_buffer
from workers.compiler.frontend.legalize.tuples import Legalized
from workers.compiler.frontend.scalar.maps import Maps
from workers.compiler.ir.contexts import front
from workers.compiler.ir.core import Block, Location, Op, Value, body_of, ops_in
from workers.compiler.ir.diagnostics import Diagnostic

# This maps each op that calls a function to the attribute that names the function.
CALLS = {"func.call": "callee", "stablehlo.composite": "decomposition", "mhlo.composite": "decomposition"}


@dataclass(frozen=True)
class Inliner:
    functions: Mapping[str, Op]
    maps: Maps
    # These are the functions that are being inlined, outermost first.
    callers: tuple[Op, ...] = ()
    # This is the location of the call in the entry function that led here.
    call_site: Location | None = None

    def inline(self, function: Op, arguments: Sequence[Legalized]) -> list[Legalized]:
        """Emit the function's body. Return its results, and then the final contents of each argument that it wrote."""
        if function in self.callers:
            raise Diagnostic("this function calls itself", "Recursion is not supported: unroll it.", function.location)
        body = body_of(function)
        if (terminator := ops_in(body)[-1]).name != "func.return":
            raise Diagnostic("the function does not end in `return`", "Add one.", terminator.location)
        inner = replace(self, callers=(*self.callers, function))
        values: dict[Value, Legalized] = {}

        def inline_block(block: Block, block_arguments: Sequence[Legalized]) -> list[Legalized]:
            # A custom call hands over the body of another function in place of a region.
            if block.owner.operation.name == "func.func" and block != body:
                return inner.inline(block.owner.operation, block_arguments)
            *ops, end = ops_in(block)
            values.update(zip(block.arguments, block_arguments, strict=True))
            for op in ops:
                source = SourceOp(op, self.maps, values, inline_block, self.functions)
                with front.located(self._location_of(op)):
                    results = inner._call(source) if op.name in CALLS else _lower(source, is_nested=block != body)
                values.update(zip(op.results, results, strict=True))
            return [values[operand] for operand in end.operands]

        returned = inline_block(body, arguments)
        # Only a write to a memref replaces a parameter's entry in `values`.
        pairs = zip(body.arguments, arguments, strict=True)
        return returned + [values[parameter] for parameter, passed in pairs if values[parameter] is not passed]

    def _call(self, source: SourceOp) -> list[Legalized]:
        if _uses_buffers(source.op):
            raise source.error("passes buffers", "Inline the function, or write it on tensors.")
        callee = self.functions[source.op.attributes[CALLS[source.name]].value]
        return replace(self, call_site=self.call_site or source.op.location).inline(callee, source.operands)

    def _location_of(self, op: Op) -> Location:
        """Return the location for all that is made of an op: its name, its own place, and that of the call to it."""
        locations, place = front.ir.Location, op.location
        if self.call_site is not None:
            place = locations.callsite(place, [self.call_site], front.context)
        named: Location = locations.name(op.name, place, front.context)
        return named


def _lower(source: SourceOp, *, is_nested: bool) -> Sequence[Legalized]:
    # A memref is tracked as the last tensor written to it. An op that aliased it, or a write inside a region, would
    # go unnoticed, so only known ops at the top level of a function may use one.
    if (is_nested or not takes_buffers(source.name)) and _uses_buffers(source.op):
        raise source.error("cannot take buffers here", "Write it on tensors.")
    lowering = lowering_of(source.name)
    assert lowering, "`refuse_unsupported` has checked every op"
    return lowering(source)


def _uses_buffers(op: Op) -> bool:
    return any(map(is_buffer, (*op.operands, *op.results)))
