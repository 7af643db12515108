"""Writes one fused group of nodes as a ranked `linalg.generic` on buffers."""

from collections.abc import Callable, Sequence

from workers.compiler.frontend.graph.nodes import Node, Stored, identity
from workers.compiler.frontend.graph.reading import Use, evaluate, in_order, may_broadcast, zero_if_broadcast
from workers.compiler.frontend.graph.shapes import Shape, Shapes, Sizes, Unranked, type_of
from workers.compiler.frontend.graph.views import contiguous_strides, view
from workers.compiler.ir.contexts import front
from workers.compiler.ir.core import Value, integer_array
from workers.compiler.ir.integers import Int
from workers.compiler.ir.marks import NEST_KIND, NestKind

# A buffer, and the subscript of each of its dimensions.
Operand = tuple[Value, list[str]]
# From the operands' elements, and a function that gives each loop's counter, to the results' elements.
Build = Callable[[Sequence[Value], Callable[[int], Int]], Sequence[Value]]


def emit_generic(outputs: Sequence[Node], shape: Shape, shapes: Shapes, max_rank: int) -> list[Value]:
    roots = [(node, identity(shape)) for node in outputs]
    reads = [(node, dims) for node, dims in in_order(roots) if isinstance(node, Stored)]
    if isinstance(shape, Unranked):
        extents, operands = _unranked_operands([node for node, _ in reads], shape, shapes, max_rank)
    else:
        extents = shape
        operands = [_ranked_operand(node, dims or (), extents, shapes) for node, dims in reads]

    def build(loaded: Sequence[Value], counter: Callable[[int], Int]) -> Sequence[Value]:
        values: dict[Use, Value] = dict(zip(reads, loaded, strict=True))
        return evaluate(roots, values, counter, extents, shapes)

    return emit_nest([node.element for node in outputs], extents, operands, build)


def emit_nest(
    elements: Sequence[str],
    extents: Sizes,
    operands: Sequence[Operand],
    build: Build,
    kind: NestKind = NestKind.MAP,
) -> list[Value]:
    """Gives the new buffers that it fills."""
    buffers, loops = [allocate(extents, element) for element in elements], _loops(extents)
    subscripts = [*(each for _, each in operands), *[loops] * len(buffers)]
    maps = ", ".join(f"affine_map<({', '.join(loops)}) -> ({', '.join(each)})>" for each in subscripts)
    generic = front.op(
        "linalg.generic",
        [*(buffer for buffer, _ in operands), *buffers],
        regions=1,
        indexing_maps=f"[{maps}]",
        iterator_types=f"[{', '.join(['#linalg.iterator_type<parallel>'] * len(loops))}]",
        operandSegmentSizes=integer_array([len(operands), len(buffers)], "i32"),
    )
    generic.attributes[NEST_KIND] = front.string(kind.value)
    block = front.block(generic.regions[0], [operand.type.element_type for operand in generic.operands])
    counters: dict[int, Int] = {}

    def counter(loop: int) -> Int:
        if loop not in counters:
            counters[loop] = Int(0 if extents[loop] == 1 else front.value("linalg.index", [], "index", dim=loop))
        return counters[loop]

    with front.at(block):
        front.op("linalg.yield", build(list(block.arguments)[: len(operands)], counter))
    return buffers


def allocate(sizes: Sizes, element: str) -> Value:
    dynamic = [size for size in sizes if not isinstance(size, int)]
    segments = integer_array([len(dynamic), 0], "i32")
    return front.value("memref.alloc", dynamic, f"memref<{type_of(sizes, element).body}>", operandSegmentSizes=segments)


def data_buffer(data: bytes, element: str, sizes: Sizes) -> Value:
    return front.value("farm.data", [], f"memref<{type_of(sizes, element).body}>", bytes=front.string(data))


def _loops(extents: Sizes) -> list[str]:
    return [f"d{loop}" for loop in range(len(extents))]


def _ranked_operand(node: Stored, dims: Sequence[int], extents: Sizes, shapes: Shapes) -> Operand:
    assert isinstance(node.shape, tuple)
    sizes = shapes.sizes(node.shape)
    loops = [
        None if loop < 0 or (size == 1 and extents[loop] != 1) else loop for loop, size in zip(dims, sizes, strict=True)
    ]
    subscripts = ["0" if loop is None else f"d{loop}" for loop in loops]
    seen = [size if loop is None else extents[loop] for loop, size in zip(loops, sizes, strict=True)]
    if not any(map(may_broadcast, sizes, seen)):
        return node.buffer, subscripts
    strides = list(map(zero_if_broadcast, contiguous_strides(sizes), sizes, seen))
    return view(node.buffer, seen, strides), subscripts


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
        (node.buffer, [])
        if node.shape == ()
        else (view(node.buffer, extents, strides.get(node.shape)), _loops(extents))
        for node in nodes
    ]
