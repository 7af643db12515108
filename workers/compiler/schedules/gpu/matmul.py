"""The GPU schedules that pass tiles through shared memory: transposes and matrix products."""

import functools
import math
from collections.abc import Sequence

from workers.compiler.ir import vectors
from workers.compiler.ir.contexts import back
from workers.compiler.ir.core import Value
from workers.compiler.kernels.kernel import ALIGNMENT, PRODUCT_THREADS, PRODUCT_TILE, Kernel
from workers.compiler.schedules.gpu.block import Block, GpuWidener
from workers.compiler.schedules.vectorize.loops import Carried, Num, Strips, both, digits, each, loop, product
from workers.compiler.schedules.vectorize.nest import Nest, replaced
from workers.compiler.schedules.vectorize.reduction import Folding
from workers.compiler.schedules.vectorize.vectorizer import Ramp, Wide

# A thread's square of a product, and the terms in a tile.
_OWN, _DEPTH = 4, 16
# Padding keeps the threads that write down a column in different banks, and rows aligned.
_PITCH = PRODUCT_TILE + _OWN
_UNROLLED = "#llvm.loop_annotation<vectorize = <disable = true>, unroll = <count = 2 : i32>>"


def _lanes(width: int = 1, active: Num | None = None) -> GpuWidener:
    return GpuWidener(Folding(Strips(1))).scope(width, active)


def _within(first: Num, extent: Num, width: int) -> Num | None:
    return None if extent.is_multiple_of(width) else (extent - first).at_most(width)


def transpose_shape(kernel: Kernel, turned: Sequence[int]) -> tuple[int, int, int]:
    """The side of a tile, the elements in an access, and the bytes of shared memory."""
    widest = max(access.element.bytes for access in (*kernel.inputs, *kernel.outputs))
    side = 32 if widest >= 4 else 64
    return side, ALIGNMENT // widest, sum(side * (side + 1) * kernel.inputs[at].element.bytes for at in turned)


def emit_transpose(nest: Nest, block: Block, across: int, turned: Sequence[int]) -> None:
    """Both the reads and the writes run along rows. The odd pitch between them spreads a column over the banks."""
    side, width, _ = transpose_shape(nest.kernel, turned)
    height, length = nest.extents[across], nest.extents[-1]
    tiles = replaced(replaced(nest.extents, across, height.divided_up(side)), -1, length.divided_up(side))
    order = sorted(turned, key=lambda number: -nest.inputs[number].element.bytes)
    sizes = [side * (side + 1) * nest.inputs[number].element.bytes for number in order]

    def slot(number: int, row: Num, column: Num) -> Value:
        type_ = nest.inputs[number].element.stored_as
        return block.shared_at(row * (side + 1) + column, type_, sum(sizes[: order.index(number)]))

    def turn(tile: Num) -> None:
        corner = digits(tile, tiles, block.index_type)

        def for_groups(run: "functools.partial[None]", along: int) -> None:
            def group(number: Num) -> None:
                line, first = number // (side // width), number % (side // width) * width
                row, column = (first, line) if along == across else (line, first)
                place = replaced(replaced(corner, across, corner[across] * side + row), -1, corner[-1] * side + column)
                lanes = _lanes(width, _within(place[along], nest.extents[along], width))
                back.branch(both(place[across] < height, place[-1] < length), lambda: run(lanes, place, row, column))

            each(block.thread, side * side // width, block.threads, group)
            back.op("gpu.barrier")

        def read(lanes: GpuWidener, place: Sequence[Num], row: Num, column: Num) -> None:
            for number in turned:
                operand = nest.inputs[number]
                loaded = lanes.vector(lanes.load(operand.address(lanes, place, across), operand.element.stored_as))
                for lane, value in enumerate(vectors.split(loaded)):
                    back.op("llvm.store", [value, slot(number, row + lane, column)])

        def write(lanes: GpuWidener, place: Sequence[Num], row: Num, column: Num) -> None:
            def staged(number: int) -> Wide:
                type_ = nest.inputs[number].element.stored_as
                # A lane past the tensor's edge reads what the last busy one does, since its own slot was never written.
                busy = [Num(at).at_most(lanes.active - 1) if lanes.active else Num(at) for at in range(width)]
                values = [back.value("llvm.load", [slot(number, row, column + lane)], type_) for lane in busy]
                return lanes.spread(vectors.join(values))

            nest.run(lanes, place, {number: functools.partial(staged, number) for number in turned})

        for_groups(functools.partial(read), across)
        for_groups(functools.partial(write), -1)

    block.share_out(product(tiles), turn)


def product_bytes(kernel: Kernel) -> int:
    return 2 * _DEPTH * _PITCH * kernel.outputs[0].element.bytes


def emit_product(nest: Nest, block: Block) -> None:
    """For each run of terms, a block stages both operands, a term to a row. Each thread then adds to its own square."""
    assert block.threads == PRODUCT_THREADS
    element, terms = nest.outputs[0].element, nest.terms(_lanes())
    type_, alignment = element.stored_as, math.gcd(ALIGNMENT, element.bytes * _OWN)
    tiles = [nest.extents[0], *(extent.divided_up(PRODUCT_TILE) for extent in nest.extents[1:])]
    zero, groups = vectors.zeros(type_, _OWN), PRODUCT_TILE // _OWN

    def slot(side: int, term: Num, place: Num) -> Value:
        return block.shared_at((term + side * _DEPTH) * _PITCH + place, type_)

    def turn(tile: Num) -> None:
        batch, *corner = digits(tile, tiles, block.index_type)

        def stage(side: int, first: Num) -> None:
            """Each thread brings four elements that are neighbours in memory. Past an edge they are zeros."""
            extent, is_along_terms = nest.extents[1 + side], _runs_along_terms(nest, side)
            per_line = _DEPTH // _OWN if is_along_terms else groups
            line, start = block.thread // per_line, block.thread % per_line * _OWN
            place, term = (line, start) if is_along_terms else (start, line)
            at, number = corner[side] * PRODUCT_TILE + place, first + term

            def fetch() -> Carried:
                lanes = _lanes(_OWN, _within(number, terms, _OWN) if is_along_terms else _within(at, extent, _OWN))
                counters = replaced([batch, Num(0), Num(0)], 1 + side, at)
                values, mask = (
                    nest.factor(lanes, side, counters, number, None if is_along_terms else 1 + side),
                    lanes.mask(),
                )
                return [values if mask is None else vectors.select(mask, values, zero)]

            if extent.is_multiple_of(PRODUCT_TILE) and terms.is_multiple_of(_DEPTH):
                (values,) = fetch()
            else:
                (values,) = back.branch(both(at < extent, number < terms), fetch, lambda: [zero], [zero.type])
            if is_along_terms:
                for lane, value in enumerate(vectors.split(values)):
                    back.op("llvm.store", [value, slot(side, term + lane, place)])
            else:
                back.op("llvm.store", [values, slot(side, term, place)], alignment=alignment)

        own = [block.thread // groups * _OWN, block.thread % groups * _OWN]

        def multiply(term: Num, sums: Carried) -> Carried:
            left, right = (
                back.value("llvm.load", [slot(side, term, own[side])], zero.type, alignment=alignment)
                for side in (0, 1)
            )
            pairs = zip(vectors.split(left), sums, strict=True)
            return [vectors.multiply_add(vectors.splat(each, _OWN), right, total) for each, total in pairs]

        def run_of_terms(first: Num, sums: Carried) -> Carried:
            stage(0, first)
            stage(1, first)
            back.op("gpu.barrier")
            sums = loop(0, _DEPTH, 1, multiply, sums, _UNROLLED)
            back.op("gpu.barrier")
            return sums

        top, left = (corner[side] * PRODUCT_TILE + own[side] for side in (0, 1))
        for number, total in enumerate(loop(0, terms, _DEPTH, run_of_terms, [zero] * _OWN)):
            lanes = _lanes(_OWN, _within(left, nest.extents[2], _OWN))
            store = functools.partial(nest.store, lanes, [batch, top + number, left], [total])
            if all(extent.is_multiple_of(PRODUCT_TILE) for extent in nest.extents[1:]):
                store()
            else:
                back.branch(both(top + number < nest.extents[1], left < nest.extents[2]), store)

    block.share_out(product(tiles), turn)


def _runs_along_terms(nest: Nest, side: int) -> bool:
    """Whether an operand's neighbours in memory are neighbouring terms. It tries, in code that is never run."""

    def attempt() -> None:
        nest.factor(lanes, side, [Num(0)] * 3, Num(0), None)

    lanes = _lanes(_OWN)
    never = back.value("arith.constant", [], "i1", value="false")
    back.branch(never, attempt)
    positions = [getattr(each, "position", None) for each in lanes.values.values()]
    steps = [position.step for position in positions if isinstance(position, Ramp)]
    is_along = all(step.known == 1 for step in steps) if any(step.known for step in steps) else side == 0
    next(iter(never.uses)).owner.operation.erase()
    return is_along
