"""linalg ops that are not elementwise: reductions, matrix products, convolutions and pools.

Each becomes a `farm.linalg.nest`. Its first region takes an element of each operand and each loop's counter. If the op
is a plain fold, that gives a term, and a second region combines two. Otherwise it gives the outputs' next values.
"""

import json
import re
from collections.abc import Callable, Sequence

from workers.compiler.frontend.legalize import farm_ops
from workers.compiler.frontend.legalize.source_op import SourceOp
from workers.compiler.ir.contexts import front
from workers.compiler.ir.core import Op, TensorType, Value, body_of, captured_by, defining_op, ops_in, walk
from workers.compiler.ir.signature import checked_type

_FOLDS = "addf addi andi maximumf maxnumf maxsi maxui minimumf minnumf minsi minui mulf muli ori xori".split()  # noqa: SIM905
_ASSOCIATIVE = {"complex.add", "complex.mul", *(f"arith.{name}" for name in _FOLDS)}


def indexing_maps(source: SourceOp) -> tuple[int, list[list[str]]] | None:
    """The number of loops, and each operand's subscripts, for an op that states them."""
    if source.name == "linalg.reduce":
        loops, count = [f"d{loop}" for loop in range(farm_ops.rank_of(source.operands[0]))], len(source.outputs)
        kept = [loop for at, loop in enumerate(loops) if at not in source.integers("dimensions")]
        return len(loops), [loops] * count + [kept] * count
    # A named op has noted its maps by the time that it is verified.
    stated = source.attribute("indexing_maps") or source.attribute("linalg.memoized_indexing_maps")
    if stated is None:
        return None
    return stated[0].value.n_dims, [list(map(str, each.value.results)) for each in stated]


def _linear(source: SourceOp, subscript: str, loops: int) -> list[int]:
    """A factor for each loop, and then a constant."""
    factors = [0] * (loops + 1)
    for term in subscript.replace(" - ", " + -").split(" + "):
        if not (match := re.fullmatch(r"(-?)(?:d(\d+)(?: \* (-?\d+))?|(\d+))", term)):
            raise source.error(f"indexes by `{subscript}`", "Index by sums of loops, each times a constant.")
        factors[int(match[2] or loops)] += int(match[1] + "1") * int(match[3] or match[4] or 1)
    return factors


def loop_nest(source: SourceOp, loops: int, subscripts: Sequence[Sequence[str]]) -> list[Value]:
    op, block = source.op, body_of(source.op)
    types = [checked_type(result.type, op.location) for result in source.outputs]
    counters = [inner for inner in walk(op) if inner.name == "linalg.index"]
    if any(inner.parent != op for inner in counters) or any(inner.name == "tensor.extract" for inner in walk(op)):
        raise source.error("reads a tensor, or an index inside a nested region", "Pass the tensor as an operand.")
    captured, given, fold = captured_by(op), list(ops_in(block)[-1].operands), _fold_of(op)
    terms = [each for each in fold.operands if each != block.arguments[-1]] if fold else given
    factors = json.dumps([[_linear(source, each, loops) for each in operand] for operand in subscripts])
    nest = front.op(
        "farm.linalg.nest",
        source.operands,
        list(map(str, types)),
        regions=2 if fold else 1,
        factors=front.string(factors),
    )

    def scalars(region: int, elements: Sequence[str], build: Callable[[Sequence[Value]], Sequence[Value]]) -> None:
        inner = front.block(nest.regions[region], [f"tensor<{element}>" for element in elements])
        with front.at(inner):
            front.op("farm.yield", build(list(inner.arguments)))

    def lowered(wanted: Value, operands: Sequence[Value]) -> Value:
        def build(*values: Value) -> Value:
            mapping = dict(
                zip((*block.arguments, *(each.results[0] for each in counters), *captured), values, strict=True)
            )
            front.clone_block(block, mapping)
            return mapping[wanted]

        taken = [*operands[: -loops or None], *(operands[each.attributes["dim"].value - loops] for each in counters)]
        outside = [source.values[value] for value in captured]
        return source.maps.of_values(source.name, (op, wanted), build, [*taken, *outside], TensorType.of(wanted.type))

    elements = [TensorType.of(operand.type).element for operand in source.operands]
    scalars(0, [*elements, *["index"] * loops], lambda operands: [lowered(each, operands) for each in terms])
    if fold:
        scalar = TensorType(elements[-1])

        def combined(pair: Sequence[Value]) -> list[Value]:
            return [source.maps.of_values(fold.name, "fold", lambda *both: front.value(fold.name, both), pair, scalar)]

        scalars(1, [scalar.element] * 2, combined)
    return list(nest.results)


def _fold_of(op: Op) -> Op | None:
    """The associative op by which the one output, and nothing else, meets a term."""
    block = body_of(op)
    last, output = defining_op(ops_in(block)[-1].operands[0]), block.arguments[-1]
    is_plain = len(ops_in(block)[-1].operands) == 1 and last is not None and last.name in _ASSOCIATIVE
    return last if is_plain and [use.owner.operation for use in output.uses] == [last] else None
