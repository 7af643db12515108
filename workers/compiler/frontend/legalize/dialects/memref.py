"""Legalizes programs on memrefs into programs on tensors.

No supported op makes a view of a memref, so a memref can stand for the last tensor that was written to it. An argument
that is written becomes one more result:

    func.func @main(%a: memref<4xf32>, %b: memref<4xf32>) { memref.copy %a, %b ... }

becomes

    func.func @program(%a: tensor<4xf32>, %b: tensor<4xf32>) -> tensor<4xf32> { %0 = "farm.map"(%a, %b) ... }

Only the ops listed here, linalg's ops and those of `gpu.py` may use a memref, so there are no loads or stores.
`inlining.py` also refuses a memref inside a region or in a call. A new allocation holds zeros.
"""

from workers.compiler.frontend.legalize.dialects import tensor
from workers.compiler.frontend.legalize.source_op import Lowering, SourceOp
from workers.compiler.ir.core import TensorType, Value


def _copy(source: SourceOp) -> list[Value]:
    """Emit a map that gives the copied elements. It takes the destination too, so that their shapes are compared."""
    copied, destination = source.operands
    type_ = TensorType.of(destination.type)
    contents = source.maps.of_values(source.name, None, lambda x, _: x, [copied, destination], type_)
    source.values[source.op.operands[1]] = contents
    return []


LOWERINGS: dict[str, Lowering] = {
    "memref.alloc": tensor.LOWERINGS["tensor.empty"],
    "memref.alloca": tensor.LOWERINGS["tensor.empty"],
    "memref.copy": _copy,
    "memref.dealloc": lambda source: [],
    "memref.dim": tensor.LOWERINGS["tensor.dim"],
}
