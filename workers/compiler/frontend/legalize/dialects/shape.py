"""Legalizes the ops with which a program computes shapes and branches on them.

Those are the `shape` dialect, `scf.if`, `cf.assert`, and the casts and reshapes that take a shape as a value. A
`!shape.shape` becomes a `tensor<?xindex>`, and a `!shape.size` a `tensor<index>`:

    %s = shape.shape_of %x : tensor<?xf32> -> tensor<1xindex>

becomes

    %0 = "farm.size"(%x) {dimension = 0 : i64} : (tensor<?xf32>) -> tensor<index>
    %s = "farm.pack"(%0) : (tensor<index>) -> tensor<1xindex>

Ops that need more than that are deferred to `ops/`. A constraint is checked at the place where it is stated, so its
`!shape.witness` is not needed and becomes None.
"""

from collections.abc import Sequence
from typing import Any

from workers.compiler.frontend.legalize import farm_ops
from workers.compiler.frontend.legalize.deferred_ops import defer
from workers.compiler.frontend.legalize.dialects.shape_dispatch import is_redundant_branch
from workers.compiler.frontend.legalize.source_op import Lowering, SourceOp
from workers.compiler.frontend.legalize.tuples import Legalized
from workers.compiler.frontend.ops.op import PREFIX
from workers.compiler.frontend.ops.table import SHAPE_DIALECT
from workers.compiler.ir.contexts import front
from workers.compiler.ir.core import TensorType, Value, body_of, parent_of
from workers.compiler.ir.signature import checked_type

_INDEX, _ANY_SHAPE = TensorType("index"), TensorType("index", (None,))
_SHAPE_DIALECT_TYPES = {"!shape.shape": _ANY_SHAPE, "!shape.size": _INDEX}


def _result_types(source: SourceOp) -> list[TensorType]:
    """The legalized types of the op's results, without its witnesses."""
    return [
        _SHAPE_DIALECT_TYPES.get(str(result.type)) or checked_type(result.type, source.op.location)
        for result in source.op.results
        if str(result.type) != "!shape.witness"
    ]


def _emit(name: str, operands: Sequence[Value], types: Sequence[TensorType], **attributes: Any) -> list[Value]:
    """Emit a deferred op, which `ops/` lowers under this name."""
    return list(front.op(PREFIX + name, operands, list(map(str, types)), **attributes).results)


def _defer_arithmetic(source: SourceOp) -> Sequence[Legalized]:
    # A constraint's copy has no results, and None stands for its witness.
    return _emit(source.name, source.operands, _result_types(source)) or [None]


def _minimum_shapes(source: SourceOp) -> list[Value]:
    """Defer `minimum_broadcast_shapes`. Its error names the function, since a template broadcasts with this op."""
    function = source.op
    while function.name != "func.func":
        function = parent_of(function)
    # The name becomes part of a format string.
    origin = front.string(function.attributes["sym_name"].value.replace("%", "%%"))
    return _emit(source.name, source.operands, _result_types(source), origin=origin)


def _is_ranked(value: Value) -> bool:
    return TensorType.of(value.type).sizes is not None


def has_unknown_length(value: Value) -> bool:
    """Whether the value is a shape whose length is known only at run time, as an unranked tensor's is."""
    return TensorType.of(value.type) == _ANY_SHAPE


def _shape_of(tensor: Value, type_: TensorType = _ANY_SHAPE) -> Value:
    return farm_ops.shape_of(tensor) if _is_ranked(tensor) else _emit("shape.shape_of", [tensor], [type_])[0]


def _constant_shape(source: SourceOp) -> list[Value]:
    return [farm_ops.pack([farm_ops.splat(size, _INDEX) for size in source.integers("shape")])]


def _cast(source: SourceOp) -> list[Value]:
    """Give the first operand the result's type. Only `shape.any` has other operands, and it may return any of them."""
    (operand, *_), (type_,) = source.operands, _result_types(source)
    if has_unknown_length(operand) and type_.sizes:
        return _emit("shape.to_extent_tensor", [operand], [type_])
    return [front.value("farm.cast", [operand], str(type_))]


def _any(source: SourceOp) -> list[Value]:
    if not source.operands:
        raise source.error("has no operands", "Give it a shape.")
    return _cast(source)


def _reshape(source: SourceOp) -> list[Value]:
    """Emit a `farm.reshape`, or defer the op if the result or the vector of its sizes leaves the rank open."""
    sizes_of_shape = TensorType.of(source.operands[1].type).sizes
    if source.result.sizes is None or sizes_of_shape == (None,):
        return _emit("tensor.reshape", source.operands, [source.result])
    return [front.value("farm.reshape", source.operands, str(source.result))]


def dimension(tensor: Value, index: Value) -> list[Value]:
    """Emit the size of one dimension of a tensor that may be unranked."""
    return extent(_shape_of(tensor), index)


def extent(vector: Value, index: Value) -> list[Value]:
    """Emit one size from a shape, at an index that may be known only at run time."""
    return _emit("shape.get_extent", [vector, index], [_INDEX])


def _assert(source: SourceOp) -> Sequence[Legalized]:
    front.op("farm.assert", source.operands, message=source.attribute("msg"))
    return [None] * len(source.op.results)


def _constant_witness(source: SourceOp) -> Sequence[Legalized]:
    if not source.attribute("passing").value:
        never = farm_ops.splat("false", TensorType("i1"))
        front.op("farm.assert", [never], message=front.string("a shape constraint failed"))
    return [None]


def _if(source: SourceOp) -> Sequence[Legalized]:
    """Defer an `scf.if`, or keep only its `else` if the `then` is proved to be a fast path of that."""
    if is_redundant_branch(source.op):
        return source.inline(source.op.regions[1].blocks[0], [])
    return defer(source)


LOWERINGS: dict[str, Lowering] = {
    **dict.fromkeys(SHAPE_DIALECT, _defer_arithmetic),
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
    "shape.shape_of": lambda source: [_shape_of(source.operands[0], *_result_types(source))],
    "tensor.rank": lambda source: _emit("shape.rank", [_shape_of(source.operands[0])], [_INDEX]),
}
