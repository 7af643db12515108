"""The CPU schedules of maps and reductions. Each cuts a kernel into units, which threads may take in any order."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from workers.compiler.ir.contexts import back
from workers.compiler.ir.core import POINTER, Value
from workers.compiler.schedules.cpu.settings import CpuSettings
from workers.compiler.schedules.cpu.vectorizer import CpuWidener
from workers.compiler.schedules.vectorize.loops import ROLLED, Carried, Num, Strips, digits, loop, pick, product
from workers.compiler.schedules.vectorize.nest import Nest
from workers.compiler.schedules.vectorize.reduction import Folding

# A long row is cut into units of this many elements.
_CHUNK = 4096
# Vectors that a reduction keeps going at once, to hide the latency of combining them.
_ALONG_ROWS, _DOWN_COLUMNS = 4, 8
# Beside a body of more instructions than this, a mask costs little to run, and a second copy much to compile.
_CHEAP = 48
_UNROLLED = "#llvm.loop_annotation<vectorize = <disable = true>, unroll = <count = 2 : i32>>"


@dataclass(frozen=True)
class Units:
    # The loops over them, outermost first.
    extents: Sequence[Num]
    run: Callable[[Sequence[Num]], None]
    # For the range that one call takes, if it needs any preparing.
    prepare: Callable[[], None] = lambda: None

    def run_range(self, start: Num, stop: Num) -> None:
        """Only the first unit's place takes divisions."""
        self.prepare()
        extents = [extent for extent in self.extents if extent.known != 1]

        def turn(number: Num, carried: Carried) -> Carried:
            places = list(map(Num, carried)) or [number]
            remaining = iter(places)
            self.run([Num(0) if extent.known == 1 else next(remaining) for extent in self.extents])
            carry = Num(1)
            for at in reversed(range(len(carried))):
                following = places[at] + carry
                wraps = following.equals(extents[at])
                places[at], carry = pick(wraps, 0, following), pick(wraps, 1, 0)
            return [place.value for place in places[: len(carried)]]

        first = [place.value for place in digits(start, extents)] if len(extents) > 1 else []
        loop(start, stop, 1, turn, first, None)

    @property
    def count(self) -> Num:
        return product(self.extents)


def stack_array(type_: str, count: int) -> Value:
    return back.value("llvm.alloca", [back.constant(count)], POINTER, elem_type=type_, alignment=64)


def fitted(width: int, extent: Num) -> int:
    """No wider than a short loop needs."""
    return width if extent.known is None else min(width, 1 << max(extent.known - 1, 0).bit_length())


class Tiler:
    def __init__(self, nest: Nest, settings: CpuSettings, is_wide: bool) -> None:
        self.nest, self.settings, self._is_wide = nest, settings, is_wide
        sizes = [*nest.body.element_sizes(nest.kernel), *(access.element.bytes for access in nest.kernel.outputs)]
        self._narrowest = min(sizes)
        # Narrow floats are computed as f32.
        is_widened = any(str(result.type) == "f32" for op in nest.body.ops for result in op.results)
        self.width = settings.lanes(max(*sizes, 4 if is_widened else 1)) if is_wide else 1

    def strips(self, width: int) -> Strips:
        if width == 1:
            return Strips(1, hint=None)
        is_cheap = len(self.nest.body.ops) <= _CHEAP
        has_masks = self._narrowest >= (self.settings.processor.masks_from or 99)
        peel = self.settings.options.peel
        is_short = len(self.nest.body.ops) <= _CHEAP // 4 and self.nest.kernel.form == "map"
        return Strips(width, is_cheap or not has_masks if peel is None else peel, _UNROLLED if is_short else ROLLED)

    def units(self) -> Units:
        form, options = self.nest.kernel.form, self.settings.options
        if form in ("rows", "whole rows"):
            return self._rows(options.reduction_1d_tile_size or self._several(_ALONG_ROWS))
        if form == "map":
            return self._strips(self.width, _CHUNK)
        width = options.reduction_2d_tile_sizes[1] if options.reduction_2d_tile_sizes else self._several(_DOWN_COLUMNS)
        width = fitted(width if self._is_wide else 1, self.nest.extents[-1])
        return self._strips(width, width)

    def _several(self, count: int) -> int:
        """Fewer for a body that has enough to do of its own, or that may need a mask where the processor has none."""
        ops, is_even = len(self.nest.body.ops), self.nest.is_even(self.width * count)
        if ops > 4 * _CHEAP or any(op.name == "scf.if" for op in self.nest.body.ops):
            return self.width
        if not is_even and self._narrowest < (self.settings.processor.masks_from or 99):
            return self.width * (2 if self.width <= 4 else 1)
        return min(self.width * (count if is_even else min(count, _ALONG_ROWS)), 256)

    def _strips(self, width: int, chunk: int) -> Units:
        """The lanes take neighbouring results."""
        *outer, length = self.nest.extents
        strips = self.strips(fitted(width, length))

        def run(places: Sequence[Num]) -> None:
            start = places[-1] * chunk
            stop = start + chunk if length.is_multiple_of(chunk) else (start + chunk).at_most(length)
            self._along(CpuWidener(Folding(Strips(1))), places[:-1], strips, start, stop)

        return Units([*outer, length.divided_up(chunk)], run)

    def _along(self, lanes: CpuWidener, row: Sequence[Num], strips: Strips, start: Num, stop: Num) -> None:
        def strip(first: Num, active: Num | None, _: Carried) -> None:
            self.nest.run(lanes.scope(strips.width, active), [*row, first])

        strips.run((start, stop, Num(strips.width)), self.nest.extents[-1].is_multiple_of(strips.width), strip)

    def _rows(self, across: int) -> Units:
        """The lanes take neighbouring terms."""
        nest = self.nest
        terms = Num(nest.body.most_terms) if nest.body.most_terms else None
        across = 1 if not self._is_wide else fitted(across, terms) if terms else across
        lanes = functools.partial(CpuWidener, Folding(self.strips(across)))
        if nest.kernel.form == "rows":
            return Units(nest.extents, lambda places: nest.run(lanes(), places))

        def run(row: Sequence[Num]) -> None:
            nest.fold_row(shared := lanes(), row)
            self._along(shared, row, self.strips(fitted(self.width, nest.extents[-1])), Num(0), nest.extents[-1])

        return Units(nest.extents[:-1], run)
