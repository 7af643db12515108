"""Reads what MHLO once allowed and TensorFlow's kernel templates used, but today's parser refuses.

That is `minimum_broadcast_shapes` under CHLO's name, and elementwise ops on unranked tensors. The parser cannot be
told to skip its verifier, so it is shown another spelling of the same length, which keeps each op's line and column.
"""

import re
from collections.abc import Callable

from workers.compiler.frontend.scalar.hlo_ops import SCALAR_OPS
from workers.compiler.ir.contexts import front
from workers.compiler.ir.core import Op, TensorType, Type, walk

_MOVED = "chlo.minimum_broadcast_shapes"
_STRING_OR_COMMENT = r'"(?:[^"\\\n]|\\.)*"|//.*'
# Beside the elementwise ops: those that mean the same, whatever the rank that they were verified for.
_ANY_RANK = ("func.", "tf.", "chlo.constant_like")


def parse_text(text: str) -> Op:
    """Raises the parser's own error."""
    if _MOVED in text:
        text = _respelled(text, f'"?{re.escape(_MOVED)}"?', lambda name: name.replace("chlo", "mhlo"))
    try:
        return _parsed(text)
    except front.ir.MLIRError as error:
        reason = error.error_diagnostics[0].message if error.error_diagnostics else ""
        if reason.startswith("'mhlo.") and "tensor<*" in reason and (module := _with_unranked_operands(text)):
            return module
        raise


def _parsed(text: str) -> Op:
    return front.copy_of(front.ir.Module.parse(text, front.context).operation)


def _respelled(text: str, pattern: str, respell: Callable[[str], str]) -> str:
    return re.sub(f"({pattern})|{_STRING_OR_COMMENT}", lambda match: respell(match[1]) if match[1] else match[0], text)


def _with_unranked_operands(text: str) -> Op | None:
    """Vectors of a length that the text does not use stand in for unranked tensors while it is parsed."""
    length = next((each for each in range(9, 1, -1) if not re.search(rf"<\s*0*{each}\s*x", text)), None)
    if length is None:
        return None
    try:
        module = _parsed(_respelled(text, r"tensor<\*", lambda _: f"tensor<{length}"))
    except front.ir.MLIRError:
        return None

    def restored(type_: Type) -> Type:
        tensor = TensorType.of(type_)
        return front.type(str(TensorType(tensor.element, None))) if tensor.sizes == (length,) else type_

    for op in walk(module):
        arguments = [each for region in op.regions for block in region.blocks for each in block.arguments]
        for value in (*op.results, *arguments):
            value.set_type(restored(value.type))
        if op.name == "func.func":
            declared = op.attributes["function_type"].value
            sides = ([*map(restored, side)] for side in (declared.inputs, declared.results))
            op.attributes["function_type"] = front.function_type(*sides)
        is_unranked = any(TensorType.of(value.type).sizes is None for value in (*op.operands, *op.results))
        if is_unranked and op.name not in SCALAR_OPS and not op.name.startswith(_ANY_RANK):
            return None
    return module
