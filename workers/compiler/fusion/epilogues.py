"""Fuses a map into the matmul or the convolution in front of it, if nothing else reads that kernel's result.

    linalg.generic {farm.nest = "matmul"} outs(%t) { yield %sum }
    linalg.generic {farm.nest = "map"} ins(%t, %bias) outs(%y) { yield relu(%a + %b) }

becomes

    linalg.generic {farm.nest = "matmul"} outs(%y) { yield relu(%sum + "farm.load"(%bias, %n)) }

Only the whole program shows that a result has no other reader, so this runs last, on the kernels' IR. The fused kernel
has the matmul's loops, and finds the map's coordinates from those. A reshape may lie between the two, and further maps
may follow. On a GPU, where each launch costs time, any other reduction takes an epilogue too.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence, Set
from dataclasses import dataclass

from workers.compiler.frontend.graph.buffers import view
from workers.compiler.frontend.graph.flow import Values
from workers.compiler.frontend.graph.loop_nest import NestOperand, emit_nest_into
from workers.compiler.frontend.graph.origins import inherit_origins
from workers.compiler.frontend.graph.shapes import Sizes, is_static
from workers.compiler.ir.buffers import inputs_of, outputs_of, root_of
from workers.compiler.ir.contexts import front
from workers.compiler.ir.core import Block, Op, Value, body_of, captured_by, defining_op, ops_in, parent_of
from workers.compiler.ir.integers import Index, Int, flatten, unflatten
from workers.compiler.ir.marks import FORALL, MAX_ARGUMENTS, NEST_KIND, NestKind

_PRODUCERS = (NestKind.MATMUL, NestKind.STRIDED, NestKind.ATTENTION)
_GPU_PRODUCERS = (*_PRODUCERS, NestKind.ROWS, NestKind.COLUMNS)
_OVERWRITING = ("memref.copy", FORALL, "farm.launch")


@dataclass(frozen=True)
class _Nest:
    op: Op
    extents: Sizes
    # These are the allocations that it fills, perhaps through views.
    outputs: Sequence[Value]

    @staticmethod
    def of(op: Op, kinds: tuple[NestKind, ...]) -> "_Nest | None":
        """Describe a nest of one of these kinds that fills buffers of its own."""
        if op.name != "linalg.generic" or op.attributes[NEST_KIND].value not in kinds:
            return None
        if (allocation := defining_op(output := outputs_of(op)[0])) is None or allocation.name != "memref.alloc":
            return None
        dynamic = iter(allocation.operands)
        return _Nest(op, tuple(next(dynamic) if size < 0 else size for size in output.type.shape), outputs_of(op))

    def loops_of(self, position: int) -> list[int | None]:
        """Return the loop that subscripts each dimension of an input, or None where the subscript is 0."""
        subscripts = map(str, self.op.attributes["indexing_maps"][position].value.results)
        return [int(text[1:]) if text.startswith("d") else None for text in subscripts]

    def is_read_in_order(self, position: int) -> bool:
        walked = [loop for loop in self.loops_of(position) if loop is not None and self.extents[loop] != 1]
        return walked == [loop for loop, extent in enumerate(self.extents) if extent != 1]

    def cloned_body(self, inputs: Values, index: Index) -> Values:
        """Emit the body for these elements of the inputs, and these counters."""
        block = body_of(self.op)
        values = {each: each for each in captured_by(self.op)} | dict(zip(block.arguments, inputs, strict=False))
        for op in ops_in(block):
            if op.name == "linalg.index":
                values[op.results[0]] = index[op.attributes["dim"].value].value
        return front.clone_block(block, values)


def fuse_epilogues(block: Block, in_place: Set[Value], *, is_for_gpu: bool) -> None:
    """Fuse the block's kernels. A map that fills one of `in_place` stays, since only a map can overwrite its input."""
    # This has the maps that come later in the block. A kernel does not move down past anything that overwrites a
    # buffer, or copies one in order to, since that buffer might be one of its inputs.
    maps: dict[Op, _Nest] = {}
    for op in reversed(ops_in(block)):
        if op.name in _OVERWRITING:
            maps.clear()
        elif op.name.startswith("scf."):
            maps.clear()
            for inner in (inner for region in op.regions for inner in region.blocks):
                fuse_epilogues(inner, in_place, is_for_gpu=is_for_gpu)
        elif nest := _as_producer(op, is_for_gpu=is_for_gpu):
            while nest and len(nest.outputs) == 1:
                readers = {user for user in _users(nest.outputs[0]) if user != nest.op}
                # A map is offered only once, since fusing erases it.
                reader = maps.pop(readers.pop(), None) if len(readers) == 1 else None
                nest = reader and _fuse(nest, reader, notes_links=is_for_gpu)
        elif (nest := _Nest.of(op, (NestKind.MAP,))) and in_place.isdisjoint(outputs_of(op)):
            maps[op] = nest


def awaits_epilogue(buffer: Value) -> bool:
    """Return whether a buffer holds a matmul's sums, which no kernel reads so far."""
    users = list(itertools.islice(_users(buffer), 2))
    return len(users) == 1 and _Nest.of(users[0], (NestKind.MATMUL,)) is not None


def _as_producer(op: Op, *, is_for_gpu: bool) -> _Nest | None:
    nest = _Nest.of(op, _GPU_PRODUCERS if is_for_gpu else _PRODUCERS)
    if is_for_gpu and (map_ := _Nest.of(op, (NestKind.MAP,))) and not inputs_of(op):
        # A map with a loop is a short reduction, such as the one that merges the parts of attention's keys.
        nest = map_ if any(each.name == "scf.for" for each in ops_in(body_of(op))) else None
    return None if nest is None or _is_loop_invariant(op) else nest


def _is_loop_invariant(op: Op) -> bool:
    """Return whether a kernel in a loop reads only what was there before. Alone, it can be moved out of the loop."""
    if parent_of(op).name != "scf.while":
        return False
    for value in map(root_of, (*inputs_of(op), *captured_by(op))):
        origin = defining_op(value)
        if (value.owner if origin is None else origin.block) == op.block:
            return False
    return True


def _is_allocation(buffer: Value) -> bool:
    return (op := defining_op(buffer)) is not None and op.name == "memref.alloc"


def _is_contiguous(buffer: Value) -> bool:
    return not isinstance(buffer.type.layout, front.ir.StridedLayoutAttr)


def _views(buffer: Value) -> Iterator[Value]:
    """Yield a buffer, and its views under other sizes."""
    yield buffer
    for user in (use.owner.operation for use in buffer.uses):
        if user.name == "memref.reinterpret_cast" and _is_contiguous(user.results[0]):
            yield from _views(user.results[0])


def _users(buffer: Value) -> Iterator[Op]:
    views = set(_views(buffer))
    for user in (use.owner.operation for each in views for use in each.uses):
        if user.name != "memref.dim" and views.isdisjoint(user.results):
            yield user


def _first_column_loop(producer: _Nest, reader: _Nest) -> int | None:
    """Return the reader's loop from which on its loops make up the producer's last, if there is such a one."""
    for first in reversed(range(len(reader.extents)) if producer.extents else ()):
        extents = tuple(extent for extent in reader.extents[first:] if extent != 1)
        if extents == producer.extents[-1:] or (is_static(extents) and math.prod(extents) == producer.extents[-1]):
            return first
    return None


def _links(producer: _Nest, reader: _Nest) -> list[Value]:
    """Return the buffers of which the fused nest will read only the element at the position that it writes.

    They become inputs that its body ignores, which is how `memory/shared_launches.py` recognizes a chain.
    """
    reads = [(root_of(buffer), reader.is_read_in_order(at)) for at, buffer in enumerate(inputs_of(reader.op))]
    known = list(map(root_of, inputs_of(producer.op)))
    anywhere = {*map(root_of, captured_by(producer.op))}.difference(known) | {*map(root_of, captured_by(reader.op))}
    anywhere |= {*producer.outputs, *(root for root, is_in_order in reads if not is_in_order)}
    roots = dict.fromkeys([*known, *(root for root, _ in reads)])
    return [root for root in roots if root not in anywhere and _is_allocation(root)]


def _fuse(producer: _Nest, reader: _Nest, *, notes_links: bool) -> _Nest | None:
    """Replace the two nests by one where the reader is, and return it, if the way in which it reads allows that."""
    inputs, totals = inputs_of(reader.op), set(_views(producer.outputs[0]))
    first_column, outputs = _first_column_loop(producer, reader), outputs_of(reader.op)
    are_plain = all(
        _is_contiguous(buffer)
        and (buffer not in totals or reader.is_read_in_order(position))
        and all(
            size == 1 for size, loop in zip(buffer.type.shape, reader.loops_of(position), strict=True) if loop is None
        )
        for position, buffer in enumerate(inputs)
    )
    passed = {*inputs, *outputs, *captured_by(producer.op), *captured_by(reader.op), *producer.extents, *reader.extents}
    if first_column is None or not are_plain or len(passed) + len(producer.extents) >= MAX_ARGUMENTS:
        return None
    kind = NestKind(producer.op.attributes[NEST_KIND].value)
    # Control flow in an epilogue would keep a plain reduction from loading its terms in vectors.
    if kind not in _PRODUCERS and any(len(op.regions) for op in ops_in(body_of(reader.op))):
        return None
    extents, reader_extents = (list(map(Int, each.extents)) for each in (producer, reader))

    def body(_: Values, counter: Callable[[int], Int]) -> Values:
        index = [counter(loop) for loop in range(len(extents))]
        (total,) = producer.cloned_body([], index)
        row = unflatten(flatten(index[:-1], extents[:-1]), reader_extents[:first_column])
        reader_index = [*row, *unflatten(index[-1], reader_extents[first_column:])]

        def element(position: int, buffer: Value) -> Value:
            loops = [loop for loop in reader.loops_of(position) if loop is not None]
            place = flatten([reader_index[loop] for loop in loops], [reader_extents[loop] for loop in loops])
            return front.value("farm.load", [buffer, place.value], buffer.type.element_type)

        elements = [total if buffer in totals else element(at, buffer) for at, buffer in enumerate(inputs)]
        return reader.cloned_body(elements, reader_index)

    with front.at(reader.op), front.located(producer.op.location):
        views = [view(buffer, producer.extents) for buffer in outputs]
        links = _links(producer, reader) if notes_links and kind is not NestKind.MAP else []
        operands = [NestOperand(view(buffer, producer.extents), range(len(extents))) for buffer in links]
        fused = emit_nest_into(views, producer.extents, operands, body, kind)
    inherit_origins(reader.op, producer.op)
    reader.op.erase()
    producer.op.erase()
    return _Nest(fused, producer.extents, outputs)
