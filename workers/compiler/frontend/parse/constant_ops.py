"""Finds the constant ops that may be weights, and takes the large ones out of a module on the client's behalf.

    %0 = stablehlo.constant dense<"0x…"> : tensor<64x64xf32>  becomes  "farm.extracted"() {name = "farm.extracted.0"}

This imports no MLIR. It works with the bindings that own the module, which may be JAX's in the user's process.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from workers.compiler.ir.core import Op, TensorType, definitions_in, ops_in, replace
from workers.compiler.ir.elements import ELEMENTS
from workers.compiler.ir.marks import WEIGHT
from workers.spec.weights import CONSTANT_OPS, EXTRACTED_PREFIX, KERNEL_OPS, MIN_WEIGHT_BYTES

# This op stands for a constant that the client has taken out. The parser makes it a `farm.weight`.
EXTRACTED = "farm.extracted"


@dataclass(frozen=True)
class LargeConstant:
    op: Op
    dtype: str
    shape: tuple[int, ...]
    size: int
    # This returns its bytes, as a view of MLIR's own if it can, and else as a copy that is made at each call.
    data: Callable[[], bytes | memoryview]


def constant_ops_in(module: Op) -> Iterator[Op]:
    """Yield the constants and the weights of the module's functions, other than those inside a kernel."""
    for function in definitions_in(module, "func.func"):
        yield from _ops_in(function)


def _ops_in(holder: Op) -> Iterator[Op]:
    for region in holder.regions:
        for block in region.blocks:
            for op in ops_in(block):
                if (name := op.name) in CONSTANT_OPS or name in (WEIGHT, EXTRACTED):
                    yield op
                elif len(op.regions) and not name.startswith(KERNEL_OPS):
                    yield from _ops_in(op)


def large_constants(module: Op, ir: Any) -> list[LargeConstant]:
    """List the constants that the parser would take for weights by their size. `ir` is the bindings' `ir` module."""
    return [constant for op in constant_ops_in(module) if (constant := _large_constant(op, ir))]


def extract(constants: list[LargeConstant], ir: Any) -> dict[str, LargeConstant]:
    """Replace these constants' ops by `EXTRACTED` ops, and return the constants by the names that those give them."""
    named = {f"{EXTRACTED_PREFIX}{number}": constant for number, constant in enumerate(constants)}
    for name, constant in named.items():
        op, context = constant.op, constant.op.context
        allowed, context.allow_unregistered_dialects = context.allow_unregistered_dialects, True
        try:
            attributes = {"name": ir.StringAttr.get(name, context)}
            place = {"loc": op.location, "ip": ir.InsertionPoint(op)}
            replace(op, ir.Operation.create(EXTRACTED, [op.results[0].type], [], attributes, **place).results)
        finally:
            context.allow_unregistered_dialects = allowed
    return named


def _large_constant(op: Op, ir: Any) -> LargeConstant | None:
    declared: Any = op.results[0].type if op.name in CONSTANT_OPS and len(op.results) == 1 else None
    if not isinstance(declared, ir.RankedTensorType) or not declared.has_static_shape:
        return None
    # `TensorType.of` would remember the type, and with it the context and all the constants in that.
    type_ = TensorType(str(declared.element_type), shape := tuple(declared.shape))
    if type_.element not in ELEMENTS or type_.element == "index" or str(type_) != str(declared):
        return None
    element = ELEMENTS[type_.element]
    if (size := math.prod(shape) * element.bytes) < MIN_WEIGHT_BYTES or "value" not in op.attributes:
        return None
    # The bindings raise a TypeError for a complex attribute, and have no buffer for a narrow float or a resource.
    with contextlib.suppress(TypeError, BufferError):
        value: Any = op.attributes["value"]
        if getattr(value, "type", None) != declared or getattr(value, "is_splat", False):
            return None
        view = memoryview(value).cast("B")
        return LargeConstant(op, element.dtype, shape, size, lambda: view)
    alone = op.clone(False).operation
    alone.location = ir.Location.unknown(op.context)
    data = functools.partial(_bytes_in_bytecode, alone, size)
    return LargeConstant(op, element.dtype, shape, size, data) if data() else None


def _bytes_in_bytecode(op: Any, size: int) -> bytes:
    """Return the op's one blob of this size, or nothing. MLIR's bytecode writer hands over each blob in one piece."""
    pieces: list[bytes] = []
    op.write_bytecode(SimpleNamespace(write=pieces.append))
    blobs = [piece for piece in pieces if len(piece) == size]
    return blobs[0] if len(blobs) == 1 else b""
