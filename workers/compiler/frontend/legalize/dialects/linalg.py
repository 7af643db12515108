"""linalg, and the tensor, arith and math ops that come with it."""

import re

from workers.compiler.frontend.legalize import farm_ops
from workers.compiler.frontend.legalize.dialects import shape as from_shapes
from workers.compiler.frontend.legalize.dialects.linalg_nests import indexing_maps, loop_nest
from workers.compiler.frontend.legalize.source_op import Lowering, SourceOp
from workers.compiler.frontend.scalar.float8 import refuse_plain_arithmetic
from workers.compiler.ir.contexts import front
from workers.compiler.ir.core import Op, TensorType, Value, body_of, captured_by, defining_op, walk
from workers.compiler.ir.elements import ELEMENTS
from workers.compiler.ir.signature import checked_type

SCALAR_DIALECTS = ("arith.", "math.", "complex.")
BODY_HINT = "Its body may hold arith, math, complex and scf ops."
_NAMED = """abs add ceil copy div div_unsigned erf exp floor log map max min mul negf powf reciprocal round rsqrt select
    sqrt square sub tanh""".split()  # noqa: SIM905
_NESTS = """batch_matmul batch_matvec batch_reduce_matmul batch_vecmat contract conv_1d
    conv_1d_ncw_fcw conv_1d_nwc_wcf conv_2d conv_2d_nchw_fchw conv_2d_ngchw_gfchw
    conv_2d_nhwc_fhwc conv_2d_nhwc_hwcf conv_3d conv_3d_ncdhw_fcdhw conv_3d_ndhwc_dhwcf
    depthwise_conv_2d_nchw_chw depthwise_conv_2d_nhwc_hwc depthwise_conv_2d_nhwc_hwcm dot matmul
    matvec mmt4d pooling_nchw_max pooling_nchw_sum pooling_nhwc_max pooling_nhwc_min
    pooling_nhwc_sum reduce vecmat""".split()  # noqa: SIM905


def _loops_of(source: SourceOp) -> list[list[int]] | None:
    """For an elementwise op: the loop that each dimension of each operand follows, or -1 for a fixed unit one."""
    ranks = [farm_ops.rank_of(operand) for operand in source.operands]
    everything = list(range(ranks[-1]))
    if source.name == "linalg.broadcast":
        return [[loop for loop in everything if loop not in source.integers("dimensions")], everything]
    if source.name == "linalg.transpose":
        return [[source.integers("permutation").index(loop) for loop in everything], everything]
    if (maps := indexing_maps(source)) is None:
        assert source.name.removeprefix("linalg.") not in _NESTS
        return [list(range(rank)) for rank in ranks]
    loops = []
    for operand, subscripts in zip(source.operands, maps[1], strict=True):
        for subscript, size in zip(subscripts, TensorType.of(operand.type).sizes or (), strict=True):
            if not re.fullmatch(r"d\d+", subscript) and (subscript, size) != ("0", 1):
                return None
        loops.append([-1 if subscript == "0" else int(subscript[1:]) for subscript in subscripts])
    return loops if all(sorted(each) == list(range(maps[0])) for each in loops[-len(source.outputs) :]) else None


def strangers_in(op: Op) -> list[Op]:
    """What the body of a linalg op holds, and may not."""
    return [
        inner
        for inner in (walk(op) if op.name.startswith("linalg.") else ())
        if not inner.name.startswith((*SCALAR_DIALECTS, "scf.", "linalg.index", "linalg.yield"))
        and (inner.name, len(inner.operands)) != ("tensor.extract", 1)
    ]


def _structured(source: SourceOp) -> list[Value]:
    results = _results_of(source)
    source.values.update(zip(source.outputs, results, strict=True))
    return results[: len(source.op.results)]


def _results_of(source: SourceOp) -> list[Value]:
    op, block = source.op, body_of(source.op)
    for inner in walk(op):
        refuse_plain_arithmetic(inner)

    if (loops := _loops_of(source)) is None:
        maps = indexing_maps(source)
        assert maps
        return loop_nest(source, *maps)

    # Whatever the body takes from outside becomes one more operand: loop counters, scalars and rank-0 tensors.
    counters = [inner for inner in walk(op) if inner.name == "linalg.index"]
    reads = [inner for inner in walk(op) if inner.name == "tensor.extract"]
    scalars = [value for value in captured_by(op) if not hasattr(value.type, "has_rank")]
    stand_for = [*(inner.results[0] for inner in (*counters, *reads)), *scalars]
    outside = [source.values[value] for value in (*(inner.operands[0] for inner in reads), *scalars)]
    if any(inner.parent != op for inner in (*counters, *reads)):
        raise source.error("reads an index or a tensor inside a nested region", "Move that op to the top of the body.")

    results = []
    for number, result in enumerate(source.outputs):
        position = len(op.operands) - len(source.outputs) + number
        output, order = source.operands[position], loops[position]
        type_ = checked_type(result.type, op.location)
        iotas = [_counter(output, order.index(counter.attributes["dim"].value)) for counter in counters]
        dims = [[-1 if loop < 0 else order.index(loop) for loop in operand] for operand in loops]
        dims += [list(range(len(order)))] * len(iotas) + [[]] * len(outside)

        def build(*values: Value, number: int = number) -> Value:
            mapping = dict(zip(block.arguments, values, strict=False))
            mapping.update(zip(stand_for, values[len(op.operands) :], strict=True))
            return front.clone_block(block, mapping)[number]

        operands = [*source.operands, *iotas, *outside]
        results.append(source.maps.of_values(source.name, (op, number), build, operands, type_, dims=dims))
    return results


def _counter(output: Value, dimension: int) -> Value:
    type_ = TensorType("index", TensorType.of(output.type).sizes)
    return front.value("farm.iota", [farm_ops.shape_of(output)], str(type_), dimension=dimension)


def scalar_op(source: SourceOp) -> list[Value]:
    """An arith, math or complex op, on scalars or on whole tensors."""
    op = source.op
    types = [checked_type(result.type, op.location) for result in op.results]
    if source.name == "arith.constant" and hasattr(op.results[0].type, "has_rank"):
        return [farm_ops.constant(op)]
    refuse_plain_arithmetic(op)
    attributes = {name: op.attributes[name] for name in op.attributes}
    if source.name == "arith.constant" and ELEMENTS[types[0].element].kind == "i":
        return [farm_ops.splat(attributes["value"].value, types[0])]

    def lower(number: int) -> Value:
        def build(*values: Value) -> Value:
            return front.op(source.name, values, [type_.element for type_ in types], **attributes).results[number]

        return source.maps.of_values(source.name, (number, *attributes.items()), build, source.operands, types[number])

    return [lower(number) for number in range(len(types))]


def _known_index(source: SourceOp, position: int) -> int:
    definition: Op = defining_op(source.op.operands[position])
    if definition is None or definition.name != "arith.constant":
        raise source.error("has an index that is not constant", "Give it an `arith.constant`.")
    return int(definition.attributes["value"].value)


def _dimension(source: SourceOp) -> list[Value]:
    tensor, index = source.operands
    if TensorType.of(tensor.type).sizes is None:
        return from_shapes.dimension(tensor, index)
    return [farm_ops.size_of(tensor, _known_index(source, 1))]


def _shape(sizes: tuple[int | None, ...] | None, dynamic: list[Value]) -> Value:
    remaining, index = iter(dynamic), TensorType("index")
    return farm_ops.pack([next(remaining) if size is None else farm_ops.splat(size, index) for size in sizes or ()])


def _empty(source: SourceOp) -> list[Value]:
    result = source.result
    return [farm_ops.broadcast([farm_ops.zero(result.element), _shape(result.sizes, source.operands)], [], result)]


def _splat(source: SourceOp) -> list[Value]:
    value, *sizes = source.operands
    return [farm_ops.broadcast([value, _shape(source.result.sizes, sizes)], [], source.result)]


def _extract(source: SourceOp) -> list[Value]:
    tensor, *indices = source.operands
    if len(indices) > 1:
        raise source.error("is supported only for scalars and vectors of sizes", "Pass the element as an argument.")
    if not indices:
        return [tensor]
    if from_shapes.is_open(tensor):
        return from_shapes.element(tensor, *indices)
    return [front.value("farm.pick", [tensor], str(source.result), position=_known_index(source, 1))]


def _from_elements(source: SourceOp) -> list[Value]:
    if len(source.operands) == 1:
        return [farm_ops.broadcast(source.operands, [], source.result)]
    return [front.value("farm.pack", source.operands, str(source.result))]


def _expand(source: SourceOp) -> list[Value]:
    tensor, *dynamic = source.operands
    sizes = tuple(size if size >= 0 else None for size in source.integers("static_output_shape"))
    return [front.value("farm.reshape", [tensor, _shape(sizes, dynamic)], str(source.result))]


def _collapse(source: SourceOp) -> list[Value]:
    tensor, index = source.operands[0], TensorType("index")
    sizes = []
    for group in source.attribute("reassociation"):
        size, *others = (farm_ops.size_of(tensor, dimension.value) for dimension in group)
        for other in others:
            size = source.maps.of_values(
                "arith.muli", None, lambda *x: front.value("arith.muli", x), [size, other], index
            )
        sizes.append(size)
    return [front.value("farm.reshape", [tensor, farm_ops.pack(sizes)], str(source.result))]


LOWERINGS: dict[str, Lowering] = {
    **{
        f"linalg.{name}": _structured
        for name in (*_NAMED, *_NESTS, "broadcast", "elementwise", "fill", "generic", "transpose")
    },
    "tensor.collapse_shape": _collapse,
    "tensor.dim": _dimension,
    "tensor.empty": _empty,
    "tensor.expand_shape": _expand,
    "tensor.extract": _extract,
    "tensor.from_elements": _from_elements,
    "tensor.splat": _splat,
}
