"""The GPU schedules of reductions: teams of threads share each, and pass values by shuffles and shared memory."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from workers.compiler.ir import vectors
from workers.compiler.ir.contexts import back
from workers.compiler.ir.core import Value
from workers.compiler.ir.elements import ELEMENTS
from workers.compiler.kernels.bodies import from_lanes, to_lanes
from workers.compiler.kernels.kernel import ALIGNMENT, Kernel
from workers.compiler.schedules.gpu.block import Block, GpuWidener
from workers.compiler.schedules.vectorize.loops import ROLLED, Carried, Num, Strips, both, digits, loop, product
from workers.compiler.schedules.vectorize.nest import Body, Nest
from workers.compiler.schedules.vectorize.reduction import Folding, Merge, Team
from workers.spec.targets import Device

_WORD = 4
# Wide accesses to fewer terms than this in all would only cost compile time.
_FEW = 4096
# So that a thread has several loads in flight.
_UNROLLED = "#llvm.loop_annotation<vectorize = <disable = true>, unroll = <count = 4 : i32>>"
_SHORT_BODY, _LONG_BODY = 24, 256


@dataclass(frozen=True)
class Teams:
    """How a block's threads are grouped."""

    lanes: int
    # From one thread of a team to the next. Down columns, those between them have the neighbouring results.
    spacing: int
    # Terms or results that a thread takes side by side.
    width: int
    shared_bytes: int


def plan_teams(kernel: Kernel, body: Body, threads: int, device: Device, warp_size: int) -> Teams:
    is_down = kernel.form in ("columns", "product")
    length = kernel.extents[-1] if is_down and kernel.extents else 1 if is_down else body.most_terms
    width = ALIGNMENT // max(body.element_sizes(kernel), default=ALIGNMENT)
    if not body.is_straight or len(body.ops) > _LONG_BODY:
        width = 1
    elif isinstance(kernel.count, int) and body.most_terms is not None:
        terms = 1 if kernel.form == "whole rows" else body.most_terms
        width = width if kernel.count * terms >= _FEW else 1
    while isinstance(length, int) and length % width:
        width //= 2
    if kernel.form != "rows":
        width = min(width, ALIGNMENT // max(access.element.bytes for access in kernel.outputs) * (1 if is_down else 4))

    # A shuffle takes whole warps.
    lanes = min(kernel.team, threads) if threads >= warp_size else 1
    words = max((sum(map(_words_of, fold.results)) for fold in body.folds), default=0) * (width if is_down else 1)
    spacing = threads // lanes if is_down else 1
    if lanes == 1 or lanes * spacing <= warp_size:
        return Teams(lanes, spacing, width, 0)
    shared_bytes = _WORD * words * (threads // max(warp_size // spacing, 1))
    if shared_bytes <= device.shared_memory_per_block:
        return Teams(lanes, spacing, width, shared_bytes)
    return Teams(min(lanes, warp_size), 1, width, 0)


def _words_of(value: Value) -> int:
    return -(-ELEMENTS[str(value.type)].bytes // _WORD)


def _to_words(values: Carried) -> list[Value]:
    words = []
    for part in (part for value in values for scalar in vectors.split(value) for part in to_lanes(scalar)):
        integer = f"i{part.type.width}"
        bits = back.value("arith.bitcast", [part], integer)
        for shift in range(0, part.type.width, 32):
            words.append(back.resize(back.value("arith.shrui", [bits, back.constant(shift, integer)]), "i32"))
    return words


def _from_words(words: Sequence[Value], models: Carried) -> Carried:
    remaining = iter(words)

    def part(type_: str) -> Value:
        integer = f"i{back.type(type_).width}"
        pieces = [
            back.value("arith.shli", [back.resize(next(remaining), integer), back.constant(shift, integer)])
            for shift in range(0, int(integer[1:]), 32)
        ]
        return back.value("arith.bitcast", [functools.reduce(lambda *two: back.value("arith.ori", two), pieces)], type_)

    def like(model: Value) -> Value:
        element, lanes = ELEMENTS[vectors.scalar_type(model)], range(vectors.width_of(model))
        return vectors.join(
            [from_lanes([part(element.stored_as) for _ in range(element.lanes)], element) for _ in lanes]
        )

    return list(map(like, models))


class _Team(Team):
    def __init__(self, block: Block, teams: Teams) -> None:
        self._block, self._teams = block, teams
        self.lane, self.lanes = block.thread // teams.spacing % teams.lanes, Num(teams.lanes)
        self.number = block.thread // (teams.spacing * teams.lanes) * teams.spacing + block.thread % teams.spacing

    def total(self, own: Carried, merge: Merge, has_terms: Callable[[Num], Value]) -> Carried:
        block, (lanes, spacing) = self._block, (self._teams.lanes, self._teams.spacing)
        in_warp = min(lanes, max(block.warp_size // spacing, 1))

        def butterfly(level: Num, values: Carried) -> Carried:
            distance = Num(back.value("arith.shli", [Num(1).value, level.value]))
            others = _from_words([block.shuffle(word, distance * spacing) for word in _to_words(values)], values)
            # Both threads of a pair combine in one order, so that they agree to the bit.
            is_lower = (self.lane & distance).equals(0)
            lower, upper = (
                [vectors.select(is_lower, *pair) for pair in zip(*sides, strict=True)]
                for sides in ((values, others), (others, values))
            )
            first_upper = self.lane - (self.lane & (distance * 2 - 1)) + distance
            return merge(lower, upper, lambda: has_terms(first_upper))

        own = loop(0, in_warp.bit_length() - 1, 1, butterfly, own, None if len(_to_words(own)) == 1 else ROLLED)
        if in_warp == lanes:
            return own
        words, warps = _to_words(own), lanes // in_warp
        teams = block.threads // lanes

        def slot(word: int, warp: Num) -> Value:
            return block.shared_at((warp + word * warps) * teams + self.number, "i32")

        def write() -> None:
            for number, word in enumerate(words):
                back.op("llvm.store", [word, slot(number, self.lane // in_warp)])

        def read(warp: Num) -> Carried:
            return _from_words([back.value("llvm.load", [slot(at, warp)], "i32") for at in range(len(words))], own)

        def add(warp: Num, so_far: Carried) -> Carried:
            return merge(so_far, read(warp), lambda: has_terms(warp * in_warp))

        back.branch((self.lane % in_warp).equals(0), write)
        back.op("gpu.barrier")
        total = loop(1, warps, 1, add, read(Num(0)))
        back.op("gpu.barrier")
        return total


def emit_teams(nest: Nest, block: Block, teams: Teams) -> None:
    """A team that is past the end repeats the last result and stores nothing, so that none misses a barrier."""
    team, form, width = _Team(block, teams), nest.kernel.form, teams.width
    is_down = form in ("columns", "product")
    *outer, length = nest.extents
    extents = outer if form == "whole rows" else [*outer, length.divided_up(width)] if is_down else nest.extents
    count, per_block = product(extents), block.threads // teams.lanes
    hint = _UNROLLED if len(nest.body.ops) <= _SHORT_BODY and width > 1 and form != "whole rows" else ROLLED
    lanes = functools.partial(GpuWidener, Folding(Strips(1 if is_down else width, hint=hint), team))

    def turn(number: Num) -> None:
        own = number * per_block + team.number
        places, is_real, shared = digits(own.at_most(count - 1), extents, block.index_type), own < count, lanes()
        if form == "whole rows":
            nest.fold_row(shared, places)

            def strip(first: Num, active: Num | None, _: Carried) -> None:
                nest.run(shared.scope(width, active), [*places, first])

            bounds = (team.lane * width, length, team.lanes * width)
            back.branch(is_real, lambda: Strips(width).run(bounds, length.is_multiple_of(width), strip))
            return
        if is_down:
            places[-1] *= width
            shared = shared.scope(width, None if length.is_multiple_of(width) else (length - places[-1]).at_most(width))
        results = nest.compute(shared, places)
        back.branch(both(team.lane.equals(0), is_real), lambda: nest.store(shared, places, results))

    block.share_out(count.divided_up(per_block), turn)
