"""Parses text with two old forms of MHLO that TensorFlow's kernel templates use and today's parser refuses:

    chlo.minimum_broadcast_shapes %a, %b    the op has since moved to `mhlo`
    mhlo.add %x, %y : tensor<*xf32>         elementwise ops now need a rank

The parser's verifier cannot be switched off. So the text is rewritten into a form that it accepts, and the types are
put back afterwards. Each rewrite has the length of the original, so that every op keeps its line and column.
"""

import re
from collections.abc import Callable

from workers.compiler.frontend.scalar.hlo_ops import SCALAR_OPS
from workers.compiler.ir.contexts import front
from workers.compiler.ir.core import Op, TensorType, Type, walk

_MOVED_OP = "chlo.minimum_broadcast_shapes"
_STRING_OR_COMMENT = r'"(?:[^"\\\n]|\\.)*"|//.*'
_RESOURCE_USE = r'dense_resource<(?:[\w$.]+|"(?:[^"\\\n]|\\.)*")'
# Like the elementwise ops, these mean the same at any rank, so verifying them at rank 1 is enough.
_ANY_RANK = ("func.", "tf.", "chlo.constant_like")


def parse_with_legacy_mhlo(text: str) -> Op:
    """Parse any MLIR text. If that fails, raise the parser's own `MLIRError`."""
    if _MOVED_OP in text:
        text = _substitute(text, f'"?{re.escape(_MOVED_OP)}"?', lambda name: name.replace("chlo", "mhlo"))
    # MLIR renames a resource that it has seen before, even in a parse that failed, and a weight is found by its name.
    # So where there may be a second attempt, the first is made without those names.
    may_be_unranked = "dense_resource" in text and "mhlo." in text and "tensor<*" in text
    try:
        if may_be_unranked:
            _parse(_substitute(text, _RESOURCE_USE, _anonymous))
        return _parse(text)
    except front.ir.MLIRError as error:
        reason = error.error_diagnostics[0].message if error.error_diagnostics else ""
        if reason.startswith("'mhlo.") and "tensor<*" in reason and (module := _parse_unranked(text)):
            return module
        raise


def _anonymous(use: str) -> str:
    return "dense_resource<_".ljust(len(use))


def _parse(text: str) -> Op:
    return front.copy_of(front.ir.Module.parse(text, front.context).operation)


def _substitute(text: str, pattern: str, rewrite: Callable[[str], str]) -> str:
    """Rewrite each match of the pattern that does not start inside a string or a comment.

    A match may start at a string's opening quote, as the name of an op in the generic form does.
    """
    return re.sub(f"({pattern})|{_STRING_OR_COMMENT}", lambda match: rewrite(match[1]) if match[1] else match[0], text)


def _parse_unranked(text: str) -> Op | None:
    """Parse `tensor<*xT>` as `tensor<9xT>`, or with another length that the text does not use, and then restore it.

    Return None if the text still does not parse, or if an op whose meaning depends on the rank has an unranked value.
    """
    # The length must be one digit, so that it takes the place of the `*` exactly.
    length = next((each for each in range(9, 1, -1) if not re.search(rf"<\s*0*{each}\s*x", text)), None)
    if length is None:
        return None
    try:
        module = _parse(_substitute(text, r"tensor<\*", lambda _: f"tensor<{length}"))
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
