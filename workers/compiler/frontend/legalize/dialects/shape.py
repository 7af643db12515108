"""Ops with which a program works on shapes and branches on them: the `shape` dialect, `scf.if` and `cf.assert`.

`!shape.shape` becomes a vector of indices and `!shape.size` an index. A constraint is checked where it stands, so
its witness stands for nothing.
"""

from collections.abc import Sequence
from typing import Any

from workers.compiler.frontend.legalize import farm_ops
from workers.compiler.frontend.legalize.deferred_ops import carried_over
from workers.compiler.frontend.legalize.dialects.shape_dispatch import is_needless
from workers.compiler.frontend.legalize.source_op import Lowering, SourceOp
from workers.compiler.frontend.ops import shape_arithmetic
from workers.compiler.frontend.ops.op import PREFIX
from workers.compiler.ir.contexts import front
from workers.compiler.ir.core import TensorType, Value, body_of
from workers.compiler.ir.signature import checked_type

_INDEX, _ANY_SHAPE = TensorType("index"), TensorType("index", (None,))
_OWN_TYPES = {"!shape.shape": _ANY_SHAPE, "!shape.size": _INDEX}


def _types(source: SourceOp) -> list[TensorType]:
    return [
        _OWN_TYPES.get(str(result.type)) or checked_type(result.type, source.op.location)
        for result in source.op.results
        if str(result.type) != "!shape.witness"
    ]


def _emit(name: str, operands: Sequence[Value], types: Sequence[TensorType], **attributes: Any) -> list[Value]:
    return list(front.op(PREFIX + name, operands, list(map(str, types)), **attributes).results)


def _on_host(source: SourceOp) -> list[Any]:
    return _emit(source.name, source.operands, _types(source)) or [None]


def _minimum_shapes(source: SourceOp) -> list[Value]:
    """It is how a whole kernel broadcasts, so a mismatch is reported in the function's name."""
    function = source.op
    while function.name != "func.func":
        function = function.parent.operation
    origin = front.string(function.attributes["sym_name"].value.replace("%", "%%"))
    return _emit(source.name, source.operands, _types(source), origin=origin)


def _is_ranked(value: Value) -> bool:
    return TensorType.of(value.type).sizes is not None


def is_open(value: Value) -> bool:
    return TensorType.of(value.type) == _ANY_SHAPE


def _shape_of(tensor: Value, type_: TensorType = _ANY_SHAPE) -> Value:
    return farm_ops.shape_of(tensor) if _is_ranked(tensor) else _emit("shape.shape_of", [tensor], [type_])[0]


def _constant_shape(source: SourceOp) -> list[Value]:
    return [farm_ops.pack([farm_ops.splat(size, _INDEX) for size in source.integers("shape")])]


def _cast(source: SourceOp) -> list[Value]:
    (operand, *_), (type_,) = source.operands, _types(source)
    if is_open(operand) and type_.sizes:
        return _emit("shape.to_extent_tensor", [operand], [type_])
    return [front.value("farm.cast", [operand], str(type_))]


def _any(source: SourceOp) -> list[Value]:
    if not source.operands:
        raise source.error("has no operands", "Give it a shape.")
    return _cast(source)


def _reshape(source: SourceOp) -> list[Value]:
    lengths = TensorType.of(source.operands[1].type).sizes
    if source.result.sizes is None or lengths == (None,):
        return _emit("tensor.reshape", source.operands, [source.result])
    return [front.value("farm.reshape", source.operands, str(source.result))]


def dimension(tensor: Value, index: Value) -> list[Value]:
    return element(_shape_of(tensor), index)


def element(vector: Value, index: Value) -> list[Value]:
    return _emit("shape.get_extent", [vector, index], [_INDEX])


def _assert(source: SourceOp) -> list[Any]:
    front.op("farm.assert", source.operands, message=source.attribute("msg"))
    return [None] * len(source.op.results)


def _constant_witness(source: SourceOp) -> list[Any]:
    if not source.attribute("passing").value:
        never = farm_ops.splat("false", TensorType("i1"))
        front.op("farm.assert", [never], message=front.string("a shape constraint failed"))
    return [None]


def _if(source: SourceOp) -> list[Any]:
    if is_needless(source.op):
        return source.inline(source.op.regions[1].blocks[0], [])
    return carried_over(source)


LOWERINGS: dict[str, Lowering] = {
    **dict.fromkeys((name for name in shape_arithmetic.LOWERINGS if name.startswith("shape.")), _on_host),
    **dict.fromkeys(("mhlo.dynamic_reshape", "stablehlo.dynamic_reshape", "tensor.reshape"), _reshape),
    **dict.fromkeys(("shape.from_extent_tensor", "shape.to_extent_tensor", "tensor.cast"), _cast),
    **dict.fromkeys(("shape.index_to_size", "shape.size_to_index"), lambda source: source.operands),
    **dict.fromkeys(("cf.assert", "shape.cstr_require"), _assert),
    "mhlo.minimum_broadcast_shapes": _minimum_shapes,
    "scf.if": _if,
    "shape.any": _any,
    "shape.assuming": lambda source: source.inline(body_of(source.op), []),
    "shape.assuming_all": lambda source: [None],
    "shape.const_shape": _constant_shape,
    "shape.const_size": lambda source: [farm_ops.splat(source.attribute("value").value, _INDEX)],
    "shape.const_witness": _constant_witness,
    "shape.dim": lambda source: dimension(*source.operands),
    "shape.shape_of": lambda source: [_shape_of(source.operands[0], *_types(source))],
    "tensor.rank": lambda source: _emit("shape.rank", [_shape_of(source.operands[0])], [_INDEX]),
}
