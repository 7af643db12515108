"""What can be said of a host program's memory before it runs."""

from collections import Counter
from dataclasses import dataclass

from workers.compiler.ir.buffers import RESULT, element_of, static_count_of
from workers.compiler.ir.core import Block, Op, Value, body_of, ops_in
from workers.compiler.ir.host_interface import WORKSPACE_GRANULE


@dataclass(frozen=True)
class Footprint:
    # For the allocator that docs/artifacts.md describes. None if a size, or the path taken, depends on the call.
    workspace_bytes: int | None
    # The most elements in a buffer of static shape.
    largest_static: int


def footprint_of(function: Op) -> Footprint:
    tally = _Tally()
    for argument in list(body_of(function).arguments)[1:]:
        tally.size_of(argument)
    tally.follow(body_of(function), Counter())
    workspace = sum(size * count for size, count in tally.peaks.items())
    return Footprint(workspace if tally.is_static else None, tally.largest)


class _Tally:
    """That allocator reuses only blocks of equal size, so it needs of each size the most that are live at once."""

    def __init__(self) -> None:
        self.peaks: Counter[int] = Counter()
        self.is_static = True
        self.largest = 0

    def size_of(self, buffer: Value) -> int:
        count = static_count_of(buffer)
        self.is_static &= count is not None
        self.largest = max(self.largest, count or 0)
        return -(-(count or 0) * element_of(buffer).bytes // WORKSPACE_GRANULE) * WORKSPACE_GRANULE

    def follow(self, block: Block, before: Counter[int]) -> Counter[int]:
        """Gives the blocks that are live after it."""
        live = before.copy()
        for op in ops_in(block):
            if op.name == "memref.alloc":
                size = self.size_of(op.results[0])
                if RESULT not in op.attributes:
                    live[size] += 1
                    self.peaks[size] = max(self.peaks[size], live[size])
            elif op.name == "memref.dealloc":
                live[self.size_of(op.operands[0])] -= 1
            elif op.name == "farm.read":
                self.is_static = False
            elif op.name.startswith("scf."):
                # Each part of a branch or a loop starts with as many as the op does.
                start = live.copy()
                for inner in (inner for region in op.regions for inner in region.blocks):
                    live |= self.follow(inner, start)
        return live
