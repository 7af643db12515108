"""Runs the integer arithmetic and the branches of a kernel's machine code for one warp, and returns what it issued.

A register holds a 32-bit number for each lane, or `UNKNOWN`. Whatever is loaded from a tensor is unknown, and so is the
result of any instruction that the decoder has no model of, and anything that is computed from an unknown.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

import numpy as np

Lanes = np.ndarray[Any, np.dtype[np.int64]]
Mask = np.ndarray[Any, np.dtype[np.bool_]]
UNKNOWN, WORD = -1, 0xFFFFFFFF
_MOST_INSTRUCTIONS = 1_000_000


class Warp:
    def __init__(self, size: int) -> None:
        self.lanes = np.arange(size)
        self.unknown = np.full(size, UNKNOWN)
        # Constant memory and the stack's slots are kept here too, under names that the decoder gives them.
        self.registers: dict[str, Lanes] = {}

    def __getitem__(self, name: str) -> Lanes:
        return self.registers.get(name, self.unknown)

    def __setitem__(self, name: str, value: int | Lanes) -> None:
        self.registers[name] = np.zeros_like(self.lanes) + value

    def write(self, name: str, value: Lanes, enabled: Lanes | None) -> None:
        """Write the lanes in which `enabled` is 1, or all if it is None."""
        if enabled is not None:
            value = np.where(enabled == 0, self[name], np.where(enabled == 1, value, UNKNOWN))
        self.registers[name] = value

    def store_bytes(self, prefix: str, offset: int, data: bytes) -> None:
        """Fill constant memory, in which a word's name is the prefix and then its offset."""
        for at in range(0, len(data), 4):
            self[f"{prefix}{offset + at}"] = int.from_bytes(data[at : at + 4], "little")


Reader = Callable[[Warp], Lanes]
Effect = Callable[[Warp, Lanes | None], None]


def register(name: str) -> Reader:
    return lambda warp: warp[name]


def constant(value: int, size: int) -> Reader:
    lanes = np.full(size, value & WORD)
    return lambda _: lanes


def computed(function: Callable[..., Any], *sources: Reader) -> Reader:
    """Read a function of the sources, which is unknown in each lane in which one of them is."""

    def read(warp: Warp) -> Lanes:
        values = [source(warp) for source in sources]
        if any(value is warp.unknown for value in values):
            return warp.unknown
        return np.where(functools.reduce(np.bitwise_or, values) < 0, UNKNOWN, np.asarray(function(*values), int) & WORD)

    return read


def selected(condition: Reader, if_true: Reader, if_false: Reader) -> Reader:
    def read(warp: Warp) -> Lanes:
        chosen = condition(warp)
        return np.where(chosen < 0, UNKNOWN, np.where(chosen, if_true(warp), if_false(warp)))

    return read


def unknown(warp: Warp) -> Lanes:
    return warp.unknown


def signed(value: Lanes, bits: Any = 32) -> Lanes:
    sign = 1 << (bits - 1)
    return ((value & (2 * sign - 1)) ^ sign) - sign


def assign(results: dict[str, Reader], is_scalar: Callable[[str], bool]) -> Effect:
    """Make the effect of an instruction. It reads all before it writes any, and a scalar register has no lanes."""
    scalars = {name for name in results if is_scalar(name)}

    def run(warp: Warp, enabled: Lanes | None) -> None:
        for name, value in [(name, read(warp)) for name, read in results.items()]:
            if enabled is not None and name in scalars:
                warp.write(name, value, np.full_like(enabled, UNKNOWN if enabled.min() < 0 else enabled.max()))
            else:
                warp.write(name, value, enabled)

    return run


class Flow(Enum):
    NEXT = auto()
    BRANCH = auto()
    CALL = auto()
    RETURN = auto()
    EXIT = auto()
    # The lanes that get here first wait for those that took another path.
    JOIN = auto()


@dataclass(frozen=True)
class SharedAccess:
    address: Reader
    bytes_per_lane: int
    # The hardware serves one group of lanes at a time. A lane that is in no group gives no address.
    groups: tuple[tuple[int, ...], ...]
    is_load: bool


@dataclass
class Instruction:
    text: str
    # This says in which lanes the instruction takes effect, or a branch is taken. None stands for all of them.
    guard: Reader | None = None
    effect: Effect | None = None
    flow: Flow = Flow.NEXT
    target: str = ""
    # These two are one warp's share, if several warps run a matrix instruction together.
    flops: int = 0
    operand_bytes_from_shared: int = 0
    shared: Sequence[SharedAccess] = ()
    # These give each lane's number of bytes.
    global_bytes: Reader | None = None
    tma_bytes: Reader | None = None


@dataclass(frozen=True)
class Launch:
    grid: tuple[int, int, int]
    threads: int
    # These are the first eight bytes of each argument, as a number.
    arguments: Sequence[int] = ()


@dataclass(frozen=True)
class Parameter:
    offset: int
    size: int

    def bytes_of(self, argument: int) -> bytes:
        """Return nothing for a structure, such as a tensor map, so that it stays unknown."""
        return argument.to_bytes(8, "little")[: self.size] if self.size <= 8 else b""


@dataclass(frozen=True)
class Function:
    """A decoded device function."""

    instructions: Sequence[Instruction]
    labels: dict[str, int]
    warp_size: int
    parameters: Sequence[Parameter]
    # This sets what the hardware gives a warp at its start, from the launch, the block's position and the thread ids.
    start: Callable[[Warp, Launch, Sequence[int], Lanes], None]
    registers: int
    spill_bytes: int
    static_shared_bytes: int


@dataclass
class Issue:
    """One instruction that a warp issued. The lanes and values are recorded only if it accesses memory."""

    position: int
    is_undecided_branch: bool = False
    enabled: Lanes | None = None
    addresses: Sequence[Lanes] = ()
    global_bytes: Lanes | None = None
    tma_bytes: Lanes | None = None


@dataclass
class _Path:
    """Lanes that are at the same instruction."""

    position: int
    lanes: Mask
    returns: list[int] = field(default_factory=list)


def run_warp(function: Function, launch: Launch, block: Sequence[int], number: int) -> list[Issue]:
    """Follow one warp to its end. A branch on an unknown value is not taken, and its issue says so."""
    warp, trace = Warp(function.warp_size), []
    threads = number * function.warp_size + warp.lanes
    function.start(warp, launch, block, threads)
    paths = [_Path(0, threads < launch.threads)]
    is_whole = bool(paths[0].lanes.all())
    while paths:
        path = _next_path(function, paths) if len(paths) > 1 else paths[0]
        instruction = function.instructions[path.position]
        enabled = instruction.guard(warp) if instruction.guard else None
        if not is_whole:
            enabled = np.where(path.lanes, 1 if enabled is None else enabled, 0)
        trace.append(issue := Issue(path.position))
        if instruction.shared or instruction.global_bytes or instruction.tma_bytes:
            _record_accesses(issue, instruction, warp, enabled)
        if instruction.effect:
            instruction.effect(warp, enabled)
        path.position += 1
        if instruction.flow is not Flow.NEXT:
            if instruction.flow is not Flow.JOIN:
                issue.is_undecided_branch = enabled is not None and enabled.min() < 0
                _branch(function, instruction, paths, path, path.lanes if enabled is None else enabled == 1)
            is_whole = len(paths) == 1 and bool(paths[0].lanes.all())
            if len(trace) > _MOST_INSTRUCTIONS:
                raise RuntimeError(f"a warp is still running after {len(trace)} instructions, at `{instruction.text}`")
    return trace


def _record_accesses(issue: Issue, instruction: Instruction, warp: Warp, enabled: Lanes | None) -> None:
    issue.enabled = np.ones_like(warp.lanes) if enabled is None else enabled
    issue.addresses = [access.address(warp) for access in instruction.shared]
    issue.global_bytes = instruction.global_bytes(warp) if instruction.global_bytes else None
    issue.tma_bytes = instruction.tma_bytes(warp) if instruction.tma_bytes else None


def _next_path(function: Function, paths: list[_Path]) -> _Path:
    """Return the earliest path that is not waiting, after merging into it the others that are at its instruction."""
    first = min(paths, key=lambda path: (function.instructions[path.position].flow is Flow.JOIN, path.position))
    for other in paths:
        if other.position == first.position:
            first.lanes = first.lanes | other.lanes
    paths[:] = [path for path in paths if path is first or path.position != first.position]
    return first


def _branch(function: Function, instruction: Instruction, paths: list[_Path], path: _Path, taken: Mask) -> None:
    # A call of another function, such as the slow path of a division, is stepped over.
    if not taken.any() or (instruction.flow is Flow.CALL and instruction.target not in function.labels):
        return
    if instruction.flow is Flow.RETURN:
        paths.append(_Path(path.returns[-1], taken, path.returns[:-1]))
    elif instruction.flow is not Flow.EXIT:
        returns = [*path.returns, path.position] if instruction.flow is Flow.CALL else path.returns
        paths.append(_Path(function.labels[instruction.target], taken, returns))
    path.lanes = path.lanes & ~taken
    paths[:] = [each for each in paths if each.lanes.any()]
