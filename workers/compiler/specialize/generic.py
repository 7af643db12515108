"""Writes one fused group of nodes as a ranked `linalg.generic`."""

from collections.abc import Sequence

from workers.compiler.contexts import front
from workers.compiler.diagnostics import Diagnostic
from workers.compiler.ir import Value, integer_array
from workers.compiler.specialize.graph import (
    Applied,
    Counter,
    Dims,
    HostSize,
    Node,
    Packed,
    Splat,
    Stored,
    compose,
    identity,
)
from workers.compiler.specialize.host_values import as_element
from workers.compiler.specialize.shapes import Shape, Shapes, Size, Sizes, Unranked, as_value, type_of
from workers.compiler.specialize.views import contiguous_strides, view

Use = tuple[Node, Dims]
# A tensor, and the subscript of each of its dimensions.
Operand = tuple[Value, list[str]]


def emit_generic(outputs: Sequence[Node], shape: Shape, shapes: Shapes, max_rank: int) -> list[Value]:
    roots = [(node, identity(shape)) for node in outputs]
    order = _in_order(roots)
    reads = [(node, dims) for node, dims in order if isinstance(node, Stored)]
    if isinstance(shape, Unranked):
        extents, operands = _unranked_operands([node for node, _ in reads], shape, shapes, max_rank)
    else:
        extents = shape
        operands = [_ranked_operand(node, dims or (), extents, shapes) for node, dims in reads]

    dynamic = [extent for extent in extents if not isinstance(extent, int)]
    segments = integer_array([len(dynamic), 0, 0], "i32")
    types = [str(type_of(extents, node.element)) for node in outputs]
    # Unlike `tensor.empty`, this is never merged with its twin, so no kernel writes a buffer that a view still reads.
    buffers = [front.value("bufferization.alloc_tensor", dynamic, each, operandSegmentSizes=segments) for each in types]
    loops = _loops(extents)
    subscripts = [*(each for _, each in operands), *[loops] * len(outputs)]
    maps = ", ".join(f"affine_map<({', '.join(loops)}) -> ({', '.join(each)})>" for each in subscripts)
    generic = front.op(
        "linalg.generic",
        [*(tensor for tensor, _ in operands), *buffers],
        types,
        regions=1,
        indexing_maps=f"[{maps}]",
        iterator_types=f"[{', '.join(['#linalg.iterator_type<parallel>'] * len(loops))}]",
        operandSegmentSizes=integer_array([len(operands), len(outputs)], "i32"),
    )

    block = front.block(generic.regions[0], [node.element for node in (*(node for node, _ in reads), *outputs)])
    values: dict[Use, Value] = dict(zip(reads, block.arguments, strict=False))
    with front.at(block):
        for use in order:
            if use not in values:
                values[use] = _element(use, values, extents, shapes)
        front.op("linalg.yield", [values[root] for root in roots])
    return list(generic.results)


def _loops(extents: Sizes) -> list[str]:
    return [f"d{loop}" for loop in range(len(extents))]


def _inputs(use: Use) -> list[Use]:
    node, dims = use
    return [(operand, compose(inner, dims)) for operand, inner in node.inputs] if isinstance(node, Applied) else []


def _in_order(roots: Sequence[Use]) -> list[Use]:
    """Everything that the roots need, each after its inputs."""
    done: dict[Use, None] = {}
    stack = list(reversed(roots))
    while stack:
        waiting = [use for use in _inputs(stack[-1]) if use not in done]
        if waiting:
            stack.extend(reversed(waiting))
        else:
            done[stack.pop()] = None
    return list(done)


def _element(use: Use, values: dict[Use, Value], extents: Sizes, shapes: Shapes) -> Value:
    node, dims = use
    match node:
        case Applied(body=body):
            inputs = [values[each] for each in _inputs(use)]
            return front.call(body, inputs, [node.element]).results[0] if body else inputs[0]
        case Splat(number=number):
            return front.number(number, node.element)
        case HostSize(size=size):
            return as_element(size, node.element)
        case Counter(shape=tuple(sizes), dimension=dimension) if dims is not None:
            loop, size = dims[dimension], shapes.size(sizes[dimension])
            if loop < 0 or size == 1:
                return as_value(0)
            return _zero_if_broadcast(front.value("linalg.index", [], "index", dim=loop), size, extents[loop])
    assert isinstance(node, Packed)
    hint = "Use it only as the shape of a broadcast, reshape or iota."
    raise Diagnostic("joining vectors is supported only for shapes, and this one is used as data", hint, node.location)


def _may_broadcast(size: Size, extent: Size) -> bool:
    return not isinstance(size, int) and size != extent


def _zero_if_broadcast(value: Size, size: Size, extent: Size) -> Size:
    if not _may_broadcast(size, extent):
        return value
    return front.value("arith.select", [front.compare("eq", size, 1), as_value(0), as_value(value)])


def _ranked_operand(node: Stored, dims: Sequence[int], extents: Sizes, shapes: Shapes) -> Operand:
    assert isinstance(node.shape, tuple)
    sizes = shapes.sizes(node.shape)
    loops = [
        None if loop < 0 or (size == 1 and extents[loop] != 1) else loop for loop, size in zip(dims, sizes, strict=True)
    ]
    subscripts = ["0" if loop is None else f"d{loop}" for loop in loops]
    seen = [size if loop is None else extents[loop] for loop, size in zip(loops, sizes, strict=True)]
    if not any(map(_may_broadcast, sizes, seen)):
        return node.tensor, subscripts
    strides = list(map(_zero_if_broadcast, contiguous_strides(sizes), sizes, seen))
    return view(node.tensor, seen, strides), subscripts


def _unranked_operands(
    nodes: Sequence[Stored], shape: Unranked, shapes: Shapes, max_rank: int
) -> tuple[Sizes, list[Operand]]:
    """Operands of the result's shape flatten to one loop. Others need `max_rank` loops over merged dimensions."""
    smaller = list(dict.fromkeys(node.shape for node in nodes if node.shape not in (shape, ())))
    strides: dict[Shape, Sizes] = {}
    if smaller:
        layout = front.stack_words(max_rank * (1 + len(smaller)))
        shapes.host.stage([shapes.record(each) for each in smaller])
        shapes.host.call("merge_dimensions", shape.record, len(smaller), max_rank, layout)
        extents, *rows = (
            tuple(front.resize(front.load_word(layout, row * max_rank + loop), "index") for loop in range(max_rank))
            for row in range(1 + len(smaller))
        )
        strides = dict(zip(smaller, rows, strict=True))
    else:
        extents = (shapes.count(shape),)
    return extents, [
        (node.tensor, [])
        if node.shape == ()
        else (view(node.tensor, extents, strides.get(node.shape)), _loops(extents))
        for node in nodes
    ]
