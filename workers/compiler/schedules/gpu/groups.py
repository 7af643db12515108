"""The GPU schedule of kernels that share a launch. Each keeps a schedule of its own, and all have one block size.

    side by side                        a chain                     one by one
    if block < blocks[0]:               first(block)                if member == 0: first(block)
        first(block)                    barrier                     if member == 1: second(block)
    elif block < blocks[0] + blocks[1]: second(block)
        second(block - blocks[0])

So a member's code is what it would be alone, and it loads from its operands where they lie. Equal members, such as the
projections of K and V, share their code, and a block selects their arguments.

A chain relies on this: which results a block computes depends only on the configuration, the grid and the extents. If
no configuration suits both members, or the device has fewer blocks than members, the host launches them one by one.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum, auto
from typing import Any, Self

from workers.compiler.ir import core
from workers.compiler.ir.contexts import back
from workers.compiler.ir.core import Value, body_of, integer_array, ops_in, walk
from workers.compiler.ir.integers import Bit, Unsigned
from workers.compiler.kernels.kernel import Kernel, KernelGroup, LoopNest
from workers.compiler.schedules.gpu.block import SHARED_PARAMETERS, ThreadBlock, barrier, gpu_index
from workers.compiler.schedules.gpu.grid import MAX_TILED_WORK, Grid
from workers.compiler.schedules.gpu.registry import SCHEDULES
from workers.compiler.schedules.gpu.schedule import GpuSchedule, Launch
from workers.compiler.schedules.gpu.target import GpuTarget
from workers.compiler.schedules.vectorize.loops import ZERO


class Arrangement(StrEnum):
    SIDE_BY_SIDE = auto()
    CHAIN = auto()
    ONE_BY_ONE = auto()


@dataclass(frozen=True, kw_only=True)
class GroupGrid(Grid):
    """Gives each member the blocks that it would have alone, up to `max_blocks`. The work counts their threads."""

    arrangement: Arrangement
    block_size: int
    max_blocks: int
    # These have each member's grid, and how much of its work one thread does.
    grids: tuple[Grid, ...]
    elements_per_thread: tuple[int, ...]

    def blocks(self, group: KernelGroup, arguments: Sequence[Value]) -> list[Unsigned]:
        """Emit each member's number of blocks."""
        return [
            grid.work(each.kernel, each.select(arguments)).divided_up(self.block_size * share).at_most(self.max_blocks)
            for each, grid, share in zip(group.members, self.grids, self.elements_per_thread, strict=True)
        ]

    def work(self, kernel: Kernel, arguments: Sequence[Value]) -> Unsigned:
        assert isinstance(kernel, KernelGroup)
        first, *others = self.blocks(kernel, arguments)
        return (sum(others, first) if self.arrangement is Arrangement.SIDE_BY_SIDE else first) * self.block_size

    def launches(self, kernel: Kernel, words: Sequence[Value]) -> Iterator[tuple[Unsigned, Sequence[Value]]]:
        assert isinstance(kernel, KernelGroup)
        if self.arrangement is not Arrangement.ONE_BY_ONE:
            yield from super().launches(kernel, words)
            return
        # Parameter 1 tells each launch which member to run.
        for number, blocks in enumerate(self.blocks(kernel, words)):
            yield blocks * self.block_size, [back.constant(number), *words[2:]]


@dataclass(frozen=True)
class SharedLaunch(GpuSchedule[KernelGroup]):
    """This is made of the registry's schedules, and so is not listed there itself."""

    kernel_types = (KernelGroup,)

    configs: tuple[GpuSchedule[Any], ...]
    grid: GroupGrid

    @classmethod
    def candidates(cls, kernel: KernelGroup, target: GpuTarget) -> Iterator[Self]:
        members = [member.kernel for member in kernel.members]
        for config in _common_configs(members, target) if kernel.link else ():
            yield cls._of(members, [config] * len(members), Arrangement.CHAIN, target)
        for configs in _configs_of_one_block_size(members, target):
            lacks_blocks = target.max_blocks(configs[0].launch(members[0], target).block_size) < len(members)
            arrangement = Arrangement.ONE_BY_ONE if kernel.link or lacks_blocks else Arrangement.SIDE_BY_SIDE
            yield cls._of(members, configs, arrangement, target)

    @classmethod
    def _of(
        cls, members: Sequence[LoopNest], configs: Sequence[GpuSchedule[Any]], how: Arrangement, target: GpuTarget
    ) -> Self:
        launches = [config.launch(member, target) for member, config in zip(members, configs, strict=True)]
        size = launches[0].block_size
        max_blocks = min(target.max_blocks(size), MAX_TILED_WORK // size)
        grid = GroupGrid(
            workspace_per_thread=max(each.grid.workspace_per_thread for each in launches),
            arrangement=how,
            block_size=size,
            max_blocks=max_blocks // len(members) if how is Arrangement.SIDE_BY_SIDE else max_blocks,
            grids=tuple(each.grid for each in launches),
            elements_per_thread=tuple(each.elements_per_thread for each in launches),
        )
        return cls(tuple(configs), grid)

    def launch(self, kernel: KernelGroup, target: GpuTarget) -> Launch:
        launches = [
            config.launch(each.kernel, target) for each, config in zip(kernel.members, self.configs, strict=True)
        ]
        shared_bytes = max(each.shared_bytes for each in launches)
        return Launch(self.grid.block_size, 1, shared_bytes, self.grid, min(each.resident_blocks for each in launches))

    def emit(self, kernel: KernelGroup, block: ThreadBlock) -> None:
        kinds = zip(block.parameters, kernel.parameters, strict=True)
        counts = self.grid.blocks(
            kernel, [back.resize(each, "index") if kind == "size" else each for each, kind in kinds]
        )
        block_id = gpu_index("block_id")
        if self.grid.arrangement is Arrangement.CHAIN:
            assert kernel.link
            block.function.attributes[SHARED_PARAMETERS] = back.attribute(integer_array([kernel.link.position]))
            for number, (member, config) in enumerate(zip(kernel.members, self.configs, strict=True)):
                if number:
                    barrier()
                self._emit_member(member.kernel, config, block, member.select(block.parameters), counts[number])
            return
        if self.grid.arrangement is Arrangement.SIDE_BY_SIDE:
            starts = list(itertools.accumulate(counts[:-1], initial=ZERO))
            # A block before the start wraps around, and so is out of range too.
            tests = [block_id - start < count for start, count in zip(starts, counts, strict=True)]
        else:
            starts = [ZERO] * len(counts)
            tests = [Unsigned(block.parameters[1]).equals(number) for number in range(len(counts))]
        alike: dict[tuple[LoopNest, GpuSchedule[Any]], list[_Share]] = {}
        for at, (member, config) in enumerate(zip(kernel.members, self.configs, strict=True)):
            share = _Share(tests[at], starts[at], counts[at], member.select(block.parameters))
            alike.setdefault((member.kernel, config), []).append(share)
        for (nest, config), shares in alike.items():
            self._emit_share(nest, config, block, functools.reduce(_Share.joined, shares))

    def _emit_share(self, nest: LoopNest, config: GpuSchedule[Any], block: ThreadBlock, share: "_Share") -> None:
        """Emit a member for its share of the blocks, which it sees as a grid of its own."""
        own_id = gpu_index("block_id") - share.start
        back.branch(
            share.has_block.value, lambda: self._emit_member(nest, config, block, share.parameters, share.count)
        )
        for op in [op for op in walk(ops_in(body_of(block.function))[-1]) if op.name == "gpu.block_id"]:
            core.replace(op, [own_id.value])

    def _emit_member(
        self, nest: LoopNest, config: GpuSchedule[Any], block: ThreadBlock, parameters: Sequence[Value], count: Unsigned
    ) -> None:
        config.emit(
            nest, replace(block, parameters=parameters, max_blocks=self.grid.max_blocks, grid_size=lambda: count)
        )


@dataclass(frozen=True)
class _Share:
    """The blocks that run a member, and what they pass to it."""

    has_block: Bit
    start: Unsigned
    count: Unsigned
    parameters: Sequence[Value]

    def joined(self, other: "_Share") -> "_Share":
        """Describe the blocks of two equal members together."""

        def number(own: Unsigned, theirs: Unsigned) -> Unsigned:
            return (
                own if own.is_known and own.known == theirs.known else Unsigned.of(self.has_block.select(own, theirs))
            )

        pairs = zip(self.parameters, other.parameters, strict=True)
        parameters = [own if own == theirs else self.has_block.pick(own, theirs) for own, theirs in pairs]
        either = self.has_block | other.has_block
        return _Share(either, number(self.start, other.start), number(self.count, other.count), parameters)


def _common_configs(members: Sequence[LoopNest], target: GpuTarget) -> Iterator[GpuSchedule[Any]]:
    """Yield the configurations that give every member the same blocks, without leaving the schedule it would take."""
    offers = [list(SCHEDULES.candidates(member, target)) for member in members]
    for config in offers[-1]:
        if all(config in each and type(config) is type(each[0]) for each in offers):
            launches = [config.launch(member, target) for member in members]
            if len({(each.block_size, each.elements_per_thread, each.grid) for each in launches}) == 1:
                yield config


def _configs_of_one_block_size(members: Sequence[LoopNest], target: GpuTarget) -> Iterator[list[GpuSchedule[Any]]]:
    """Yield a configuration for each member. The block is the largest that any prefers, if the others can follow."""
    offers = [list(SCHEDULES.candidates(member, target)) for member in members]

    def size_of(number: int, config: GpuSchedule[Any]) -> int:
        return config.launch(members[number], target).block_size

    def config_for(number: int, size: int, *, keeps_schedule: bool) -> GpuSchedule[Any] | None:
        # Schedules that take any block size offer only the one that they are asked for.
        asked = SCHEDULES.candidates(members[number], replace(target, tile_size=size))
        best = offers[number][0]
        for config in itertools.chain([best], asked, offers[number]):
            if size_of(number, config) == size and (type(config) is type(best) or not keeps_schedule):
                return config
        return None

    preferred = sorted((size_of(number, each[0]) for number, each in enumerate(offers)), reverse=True)
    sizes = dict.fromkeys([*preferred, *(size_of(at, config) for at, each in enumerate(offers) for config in each)])
    for keeps_schedule, size in itertools.product((True, False), sizes):
        found = [config_for(number, size, keeps_schedule=keeps_schedule) for number in range(len(members))]
        if len(configs := [config for config in found if config is not None]) == len(members):
            yield configs
