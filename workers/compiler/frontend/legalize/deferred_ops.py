"""Ops that are not elementwise. They keep their attributes, and are lowered once their operands' shapes are known."""

import contextlib
import re
from collections.abc import Sequence
from typing import Any

from workers.compiler.frontend.legalize.commutative_reducers import reducer_names
from workers.compiler.frontend.legalize.source_op import Lowering, SourceOp
from workers.compiler.frontend.legalize.tuples import leaves, regroup
from workers.compiler.frontend.ops import reducers, table
from workers.compiler.frontend.ops.op import PREFIX
from workers.compiler.ir.contexts import front
from workers.compiler.ir.core import Block, Op, Type
from workers.compiler.ir.signature import checked_type


def carried_over(
    source: SourceOp, name: str | None = None, blocks: Sequence[Block] | None = None, **added: Any
) -> list[Any]:
    op = source.op

    def flat(types: Sequence[Type]) -> list[str]:
        return [str(checked_type(type_, op.location)) for type_ in leaves(types)]

    if blocks is None:
        blocks = [block for region in op.regions for block in region.blocks]
    types = [result.type for result in op.results]
    copy = front.op(
        PREFIX + (name or source.name), list(leaves(source.operands)), flat(types), regions=len(blocks), **added
    )
    for key in _attribute_names(op):
        # The bindings cannot hold a dense complex attribute. None that matters here is one.
        with contextlib.suppress(TypeError):
            copy.attributes[key] = op.attributes[key]
    for block, region in zip(blocks, copy.regions, strict=True):
        taken = [argument.type for argument in block.arguments]
        inner = front.block(region, flat(taken))
        arguments = iter(inner.arguments)
        with front.at(inner):
            front.op(
                PREFIX + "yield", list(leaves(source.inline(block, [regroup(type_, arguments) for type_ in taken])))
            )
    if copy.name.endswith((".reduce", "reduce_window")):
        copy.attributes[reducers.NAMES] = front.string(" ".join(reducer_names(blocks[0], source.functions)))
    results = iter(copy.results)
    return [regroup(type_, results) for type_ in types]


def _attribute_names(op: Op) -> list[str]:
    """An op that no dialect knows has properties, which can be asked for by name but are not listed."""
    if front.context.is_registered_operation(op.name):
        return list(op.attributes)
    words = re.findall(r"\w+", op.get_asm(use_local_scope=True, large_elements_limit=0, assume_verified=True))
    return [word for word in dict.fromkeys(words) if word in op.attributes]


LOWERINGS: dict[str, Lowering] = {
    name: carried_over
    for name in table.LOWERINGS
    if name.startswith("tf.") or front.context.is_registered_operation(name)
}
