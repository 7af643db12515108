"""Finds a device function's main loop in the traces of one block's warps, and counts what the loop does."""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from benchmarks.yardstick.banks import extra_cycles
from benchmarks.yardstick.warps import Function, Instruction, Issue, Lanes, Launch, run_warp

_SHORT_LOOP = 8


@dataclass
class MainLoop:
    """Sums over the warps of a block, and over the iterations that were counted."""

    # This is the number of iterations, summed over the warps too.
    iterations: int = 0
    instructions: int = 0
    matrix_instructions: int = 0
    flops: int = 0
    # These include TMA's bytes.
    global_bytes: int = 0
    tma_bytes: int = 0
    shared_bytes: int = 0
    # These three count by the instruction's position: its issues, the cycles that it lost to bank conflicts, and the
    # issues in which its address, its size or its branch's condition was unknown.
    issues: Counter[int] = field(default_factory=Counter)
    conflicts: Counter[int] = field(default_factory=Counter)
    unknowns: Counter[int] = field(default_factory=Counter)


def measure_main_loop(function: Function, launch: Launch) -> MainLoop | None:
    """Return None if no loop has a matrix instruction."""
    if not any(instruction.flops for instruction in function.instructions):
        return None
    # Some blocks of causal attention have too few iterations, and where those lie depends on the kernel's order of
    # blocks. So this takes the longest of a few from the middle of the grid.
    blocks = dict.fromkeys(tuple(max(size // 2 - back, 0) for size in launch.grid) for back in (0, 1, 16))
    block = max(blocks, key=lambda each: len(run_warp(function, launch, each, 0)))
    loop = MainLoop()
    for warp in range(-(-launch.threads // function.warp_size)):
        iterations, issues = _steady_iterations(function.instructions, run_warp(function, launch, block, warp))
        loop.iterations += iterations
        for issue in issues:
            _count(loop, function.instructions[issue.position], issue)
    return loop if loop.flops else None


def _steady_iterations(instructions: Sequence[Instruction], trace: Sequence[Issue]) -> tuple[int, Sequence[Issue]]:
    """Return the first half of the iterations of the loop that does the most matrix work, and their number.

    The later ones are left out because a pipelined loop stops loading before its end. In a warp that only feeds the
    others, the main loop is the one with the most loads.
    """
    issued = Counter(issue.position for issue in trace)
    repeated = [position for position, count in issued.items() if count > 1]
    work = {at: instructions[at].flops for at in repeated if instructions[at].flops}
    work = work or {at: 1 for at in repeated if instructions[at].global_bytes or instructions[at].tma_bytes}
    if not work:
        return 0, ()
    # The instructions of one loop are issued equally often, so the trip count stands for the loop.
    work_by_trips = Counter[int]()
    for position, amount in work.items():
        work_by_trips[issued[position]] += issued[position] * amount
    trips = max(work_by_trips, key=work_by_trips.__getitem__)
    anchor = next(position for position in work if issued[position] == trips)
    starts = [at for at, issue in enumerate(trace) if issue.position == anchor]
    # An enclosing loop, such as one over a block's tiles, shows as a jump to before the first iteration's code. Only
    # the first pass through it counts, unless the inner loop is so short that it is a part of the main loop's body.
    earliest = [min(issue.position for issue in trace[start:end]) for start, end in itertools.pairwise(starts)]
    first_pass = next((count for count, position in enumerate(earliest, 1) if position < earliest[0]), trips)
    trips = first_pass if first_pass > _SHORT_LOOP else trips
    return trips // 2, trace[starts[0] : starts[trips // 2]]


def _count(loop: MainLoop, instruction: Instruction, issue: Issue) -> None:
    loop.issues[issue.position] += 1
    loop.instructions += 1
    loop.matrix_instructions += bool(instruction.flops)
    loop.flops += instruction.flops
    loop.shared_bytes += instruction.operand_bytes_from_shared
    if issue.is_undecided_branch:
        loop.unknowns[issue.position] += 1
    if (enabled := issue.enabled) is None:
        return

    def total(sizes: Lanes | None) -> int:
        if sizes is None:
            return 0
        if (sizes[enabled != 0] < 0).any():
            loop.unknowns[issue.position] += 1
        return int(np.maximum(sizes, 0)[enabled != 0].sum())

    by_tma = total(issue.tma_bytes)
    loop.tma_bytes += by_tma
    loop.global_bytes += by_tma + total(issue.global_bytes)
    for access, addresses in zip(instruction.shared, issue.addresses, strict=True):
        if access.is_load:
            lanes = [lane for group in access.groups for lane in group]
            loop.shared_bytes += access.bytes_per_lane * int(np.count_nonzero(enabled[lanes]))
        cycles = extra_cycles(addresses, enabled, access.bytes_per_lane, access.groups)
        if cycles is None:
            loop.unknowns[issue.position] += 1
        elif cycles:
            loop.conflicts[issue.position] += cycles
