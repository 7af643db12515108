"""Works out, at compile time, how much memory a host program needs for its temporaries."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass

from workers.compiler.ir.buffers import RESULT, element_of, static_count_of
from workers.compiler.ir.core import Block, Op, Value, body_of, ops_in
from workers.compiler.ir.host_interface import WORKSPACE_GRANULE
from workers.compiler.ir.marks import CONSTANTS, WEIGHT


@dataclass(frozen=True)
class Footprint:
    # This many bytes suffice for the workspace allocator that the manual describes.
    # It is None if any buffer has a dynamic size, or if the host reads a value back from the device.
    workspace_bytes: int | None
    # This is the number of elements in the largest buffer of static shape.
    largest_static: int

    def workspace_with(self, sizes: Collection[int | None]) -> int | None:
        """Add room for further blocks, of which only one is live at a time. None is a dynamic size."""
        if self.workspace_bytes is None or None in sizes:
            return None
        return self.workspace_bytes + sum({_in_granules(each) for each in sizes if each})


def _in_granules(byte_count: int) -> int:
    return -(-byte_count // WORKSPACE_GRANULE) * WORKSPACE_GRANULE


def footprint_of(function: Op) -> Footprint:
    counter = _WorkspaceCounter()
    # The first parameter is the runtime's state. The arguments take no workspace, but their sizes count otherwise.
    for argument in list(body_of(function).arguments)[1:]:
        counter.measure(argument)
    counter.follow(body_of(function), Counter())
    workspace = sum(size * count for size, count in counter.peaks.items())
    return Footprint(workspace if counter.is_static else None, counter.largest)


class _WorkspaceCounter:
    """Replays a program's allocations as the runtime's workspace allocator would serve them.

    That allocator reuses only blocks of equal size, so for each size it needs the most blocks that are live at once.
    """

    def __init__(self) -> None:
        self.peaks: Counter[int] = Counter()
        self.is_static = True
        self.largest = 0

    def measure(self, buffer: Value) -> int:
        """Return the bytes of a buffer's block, and note its size in `is_static` and `largest`."""
        count = static_count_of(buffer)
        self.is_static &= count is not None
        self.largest = max(self.largest, count or 0)
        return _in_granules((count or 0) * element_of(buffer).bytes)

    def follow(self, block: Block, before: Counter[int]) -> Counter[int]:
        """Replay a block of IR. The argument and the result count the live allocations of each size."""
        live = before.copy()
        for op in ops_in(block):
            if op.name == "memref.alloc":
                size = self.measure(op.results[0])
                if RESULT not in op.attributes:
                    live[size] += 1
                    self.peaks[size] = max(self.peaks[size], live[size])
            elif op.name == "memref.dealloc":
                live[self.measure(op.operands[0])] -= 1
            elif op.name in (WEIGHT, *CONSTANTS):
                self.measure(op.results[0])
            elif op.name == "farm.read":
                self.is_static = False
            elif op.name.startswith("scf."):
                # Every region of a branch or a loop starts with the allocations that are live before the op.
                start = live.copy()
                for inner in (inner for region in op.regions for inner in region.blocks):
                    # On counters, `|` keeps the larger count of each size.
                    live |= self.follow(inner, start)
        return live
