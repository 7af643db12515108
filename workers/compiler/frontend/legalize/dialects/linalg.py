"""Legalizes linalg's ops, named or generic, on tensors or on memrefs.

An op that writes each output element once, and whose subscripts are plain loop counters, becomes a `farm.map` for each
output. Its body is a copy of the op's own, and its indexing maps become `dims`:

    linalg.transpose ins(%x : tensor<2x3xf32>) outs(%y : tensor<3x2xf32>) permutation = [1, 0]

becomes

    "farm.map"(%x, %y) {body = @linalg_transpose_0, dims = [array<i64: 1, 0>, array<i64: 0, 1>], ...}

Any other op, such as a matmul, goes to `linalg_nests.py`.
"""

import re

from workers.compiler.frontend.graph.nodes import NO_DIMENSION
from workers.compiler.frontend.legalize import farm_ops
from workers.compiler.frontend.legalize.dialects import arith
from workers.compiler.frontend.legalize.dialects.linalg_nests import indexing_maps, loop_nest
from workers.compiler.frontend.legalize.source_op import Lowering, SourceOp
from workers.compiler.frontend.scalar.float8 import refuse_plain_arithmetic
from workers.compiler.ir.contexts import front
from workers.compiler.ir.core import Op, TensorType, Value, body_of, captured_by, walk
from workers.compiler.ir.signature import checked_type

BODY_HINT = "Its body may hold arith, math, complex and scf ops."
_NAMED_ELEMENTWISE = """abs add ceil copy div div_unsigned erf exp floor log map max min mul negf powf reciprocal round
    rsqrt select sqrt square sub tanh""".split()  # noqa: SIM905
_NAMED_NESTS = """batch_matmul batch_matvec batch_reduce_matmul batch_vecmat contract conv_1d
    conv_1d_ncw_fcw conv_1d_nwc_wcf conv_2d conv_2d_nchw_fchw conv_2d_ngchw_gfchw
    conv_2d_nhwc_fhwc conv_2d_nhwc_hwcf conv_3d conv_3d_ncdhw_fcdhw conv_3d_ndhwc_dhwcf
    depthwise_conv_2d_nchw_chw depthwise_conv_2d_nhwc_hwc depthwise_conv_2d_nhwc_hwcm dot matmul
    matvec mmt4d pooling_nchw_max pooling_nchw_sum pooling_nhwc_max pooling_nhwc_min
    pooling_nhwc_sum reduce vecmat""".split()  # noqa: SIM905


def _elementwise_loops(source: SourceOp) -> list[list[int]] | None:
    """For each dimension of each operand, the loop that indexes it, or `NO_DIMENSION` if it has size 1 and index 0.

    Return None if the op is not elementwise: a subscript is an expression, or some loop does not index an output.
    """
    ranks = [farm_ops.rank_of(operand) for operand in source.operands]
    # The last operand is an output, and an elementwise op has one loop for each of its dimensions.
    all_loops = list(range(ranks[-1]))
    if source.name == "linalg.broadcast":
        return [[loop for loop in all_loops if loop not in source.integers("dimensions")], all_loops]
    if source.name == "linalg.transpose":
        return [[source.integers("permutation").index(loop) for loop in all_loops], all_loops]
    if (maps := indexing_maps(source)) is None:
        assert source.name.removeprefix("linalg.") not in _NAMED_NESTS
        return [list(range(rank)) for rank in ranks]
    loops = []
    for operand, subscripts in zip(source.operands, maps.subscripts, strict=True):
        for subscript, size in zip(subscripts, TensorType.of(operand.type).sizes or (), strict=True):
            if not re.fullmatch(r"d\d+", subscript) and (subscript, size) != ("0", 1):
                return None
        loops.append([NO_DIMENSION if subscript == "0" else int(subscript[1:]) for subscript in subscripts])
    of_outputs = loops[-len(source.outputs) :]
    return loops if all(sorted(each) == list(range(maps.loop_count)) for each in of_outputs) else None


def unsupported_in_body(op: Op) -> list[Op]:
    """The unsupported ops in the body of a linalg op. For an op of another dialect, there are none.

    `tensor.extract` is allowed only without indices, which is to say from a tensor of rank 0.
    """
    return [
        inner
        for inner in (walk(op) if op.name.startswith("linalg.") else ())
        if not inner.name.startswith((*arith.DIALECTS, "scf.", "linalg.index", "linalg.yield"))
        and (inner.name, len(inner.operands)) != ("tensor.extract", 1)
    ]


def _structured(source: SourceOp) -> list[Value]:
    results = _new_outputs(source)
    # On memrefs the op has no results, and this records the new contents of its outputs.
    source.values.update(zip(source.outputs, results, strict=True))
    return results[: len(source.op.results)]


def _new_outputs(source: SourceOp) -> list[Value]:
    """Emit the op's computation, and return the new tensor for each of its outputs."""
    op, block = source.op, body_of(source.op)
    for inner in walk(op):
        refuse_plain_arithmetic(inner)

    if (loops := _elementwise_loops(source)) is None:
        maps = indexing_maps(source)
        assert maps
        return loop_nest(source, maps)

    # Whatever the body takes from outside becomes one more operand: loop counters, scalars and rank-0 tensors.
    counters = [inner for inner in walk(op) if inner.name == "linalg.index"]
    reads = [inner for inner in walk(op) if inner.name == "tensor.extract"]
    scalars = [value for value in captured_by(op) if not hasattr(value.type, "has_rank")]
    replaced = [*(inner.results[0] for inner in (*counters, *reads)), *scalars]
    outside = [source.legalized(value) for value in (*(inner.operands[0] for inner in reads), *scalars)]
    if any(inner.parent != op for inner in (*counters, *reads)):
        raise source.error("reads an index or a tensor inside a nested region", "Move that op to the top of the body.")

    results = []
    for output_index, result in enumerate(source.outputs):
        position = len(op.operands) - len(source.outputs) + output_index
        output, order = source.operands[position], loops[position]
        type_ = checked_type(result.type, op.location)
        iotas = [_iota_like(output, order.index(counter.attributes["dim"].value)) for counter in counters]
        # The map's dimensions are those of this output, so each loop is replaced with its position in the output.
        dims = [[NO_DIMENSION if loop == NO_DIMENSION else order.index(loop) for loop in operand] for operand in loops]
        # An iota has the output's shape, and a value from outside is a scalar.
        dims += [list(range(len(order)))] * len(iotas) + [[]] * len(outside)

        def build(*values: Value, output_index: int = output_index) -> Value:
            # The values for the op's own operands come first, and then those for `replaced`.
            mapping = dict(zip(block.arguments, values, strict=False))
            mapping.update(zip(replaced, values[len(op.operands) :], strict=True))
            return front.clone_block(block, mapping)[output_index]

        operands = [*source.operands, *iotas, *outside]
        results.append(source.maps.of_values(source.name, (op, output_index), build, operands, type_, dims=dims))
    return results


def _iota_like(output: Value, dimension: int) -> Value:
    type_ = TensorType("index", TensorType.of(output.type).sizes)
    return front.value("farm.iota", [farm_ops.shape_of(output)], str(type_), dimension=dimension)


LOWERINGS: dict[str, Lowering] = {
    f"linalg.{name}": _structured
    for name in (*_NAMED_ELEMENTWISE, *_NAMED_NESTS, "broadcast", "elementwise", "fill", "generic", "transpose")
}
