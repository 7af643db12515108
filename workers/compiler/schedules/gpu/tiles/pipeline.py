"""The main loop of a tiled kernel, which copies later tiles while it computes on the current ones.

    copy tiles 0 to stages - 2
    for each tile t:
        wait for tile t; barrier
        start to copy tile t + stages - 1          // Into the buffer that was read in the iteration before.
        compute on tile t
        finish that copy

With one stage, the next tile waits in registers, and a second barrier comes before it overwrites the current one.
"""

from collections.abc import Callable, Sequence

from workers.compiler.ir.core import Value
from workers.compiler.ir.integers import Unsigned
from workers.compiler.schedules.gpu.block import ThreadBlock, barrier
from workers.compiler.schedules.gpu.primitives import CommitCopies, WaitForCopies
from workers.compiler.schedules.gpu.tiles.copies import TileCopy
from workers.compiler.schedules.vectorize.loops import ZERO, Carried, for_each, loop, when


def pipelined(
    block: ThreadBlock,
    copies: Sequence[TileCopy],
    count: Unsigned,
    stages: int,
    compute: Callable[[Unsigned, Unsigned, Carried], Carried],
    initial: Carried,
) -> Carried:
    """Emit the loop over `count` tiles of each operand, and return what it carries.

    `compute` takes the tile's number, the start of its buffer, and the carried values. The buffers lie at the start of
    shared memory, which must be free before the loop, and is free again after it.
    """
    buffer_bytes, ahead = max(each.tile.start + each.tile.bytes for each in copies), max(stages - 1, 1)
    is_async = any(each.is_async for each in copies)
    assert stages > 1 or not is_async

    def run(primitive: CommitCopies | WaitForCopies) -> None:
        if is_async:
            block.run(primitive)

    def fill(number: Unsigned) -> None:
        buffer = (number if number.is_known else Unsigned(number.typed("i32"))) * buffer_bytes

        def copy() -> None:
            for each, chunks in [(each, each.start(number, buffer)) for each in copies]:
                each.finish(number, buffer, chunks)

        when(number < count, copy)
        # Every iteration makes a group, even an empty one, so that a wait can count them.
        run(CommitCopies())

    def iteration(number: Unsigned, carried: Carried) -> Carried:
        current, free = map(Unsigned, carried[:2]) if stages > 1 else (ZERO, ZERO)
        run(WaitForCopies(stages - 2))
        barrier()
        started = [each.start(number + ahead, free) for each in copies]
        run(CommitCopies())
        results = compute(number, current, carried[2:])
        if stages == 1:
            barrier()
        for each, chunks in zip(copies, started, strict=True):
            each.finish(number + ahead, free, chunks)
        following = (current + buffer_bytes).typed("i32")
        following = (current + buffer_bytes < stages * buffer_bytes).pick(following, _word(0))
        return [following, current.typed("i32"), *results]

    for_each(0, ahead, 1, fill)
    results = loop(0, count, 1, iteration, [_word(0), _word((stages - 1) * buffer_bytes), *initial])
    run(WaitForCopies(0))
    barrier()
    return results[2:]


def _word(number: int) -> Value:
    return Unsigned(number).typed("i32")
