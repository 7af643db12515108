"""Prints the figures of several kernels side by side, and holds ours to the bounds."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from benchmarks.measuring import verdict
from benchmarks.yardstick.compiling import LaunchedKernel
from benchmarks.yardstick.main_loop import MainLoop, measure_main_loop
from workers.spec.occupancy import Occupancy, estimate_occupancy
from workers.spec.targets import TARGETS

MOST_OF_TRITONS = 1.15
_AMOUNTS: dict[str, Callable[[MainLoop], int]] = {
    "instructions": lambda loop: loop.instructions,
    "global bytes": lambda loop: loop.global_bytes,
    "shared bytes": lambda loop: loop.shared_bytes,
}


@dataclass(frozen=True)
class Measured:
    kernel: LaunchedKernel
    loop: MainLoop
    target: str

    @property
    def shared_memory(self) -> int:
        return self.kernel.function.static_shared_bytes + self.kernel.dynamic_shared_bytes

    @property
    def occupancy(self) -> Occupancy:
        threads, registers = self.kernel.launch.threads, self.kernel.function.registers
        return estimate_occupancy(TARGETS[self.target], threads, registers, self.shared_memory)

    @property
    def conflicts(self) -> str:
        """The cycles that a warp loses in an iteration."""
        cycles = f"{self.loop.conflicts.total() / self.loop.iterations:.4g}"
        return f"{cycles} + unknown" if self.loop.unknowns else cycles


def measure(kernels: Sequence[LaunchedKernel], target: str) -> Measured | None:
    """Measure the kernel whose main loop does the most matrix work, if any has such a loop."""
    loops = [(kernel, measure_main_loop(kernel.function, kernel.launch)) for kernel in kernels]
    measured = [Measured(kernel, loop, target) for kernel, loop in loops if loop]
    return max(measured, key=lambda each: each.loop.flops, default=None)


def _figures(measured: Measured) -> dict[str, object]:
    loop, function, occupancy = measured.loop, measured.kernel.function, measured.occupancy
    matrix = next(function.instructions[at].text for at in loop.issues if function.instructions[at].flops)
    figures: dict[str, object] = {
        "matrix instruction": matrix.split()[0].removeprefix("v_"),
        "a warp's iteration: instructions": f"{loop.instructions / loop.iterations:.1f}",
        "  matrix instructions": f"{loop.matrix_instructions / loop.iterations:.1f}",
        "  their share": f"{loop.matrix_instructions / loop.instructions:.1%}",
        "  cycles lost to bank conflicts": measured.conflicts,
    }
    for unit, count in (("matrix instruction", loop.matrix_instructions), ("MFLOP", loop.flops / 1e6)):
        figures |= {f"{name} / {unit}": f"{amount(loop) / count:,.2f}" for name, amount in _AMOUNTS.items()}
    return figures | {
        "TMA's share of the global bytes": f"{loop.tma_bytes / max(loop.global_bytes, 1):.0%}",
        "threads": measured.kernel.launch.threads,
        "registers": function.registers,
        "spilled bytes": function.spill_bytes,
        "shared memory": measured.shared_memory,
        "occupancy": f"{occupancy.share:.0%}, {occupancy.limit}",
    }


def print_table(columns: Mapping[str, Measured]) -> None:
    figures = [_figures(measured) for measured in columns.values()]
    print(f"{'':36}" + "".join(f"{name:>24}" for name in columns))
    for label in figures[0]:
        print(f"{label:36}" + "".join(f"{each[label]!s:>24}" for each in figures))


def print_loop(name: str, measured: Measured) -> None:
    """Print each instruction with its issues in a warp's iteration, and then the totals for each opcode."""
    loop, opcodes = measured.loop, Counter[str]()
    print(f"\nThe main loop of {name}:")
    for position, issues in sorted(loop.issues.items()):
        text = measured.kernel.function.instructions[position].text
        opcodes[next(word for word in text.split() if not word.startswith("@"))] += issues
        conflicts = f"   <- CONFLICT: {loop.conflicts[position] / issues:.3g} cycles" * (position in loop.conflicts)
        print(f"{issues / loop.iterations:6.2f}  {text}{conflicts}{'   <- UNKNOWN' * (position in loop.unknowns)}")
    print("Opcodes:", ", ".join(f"{count / loop.iterations:.4g} {opcode}" for opcode, count in opcodes.most_common()))


def check_bounds(label: str, ours: Measured, triton: Measured | None) -> list[bool]:
    spilled = ours.kernel.function.spill_bytes
    verdicts = [
        verdict(f"{label}, spills", f"{spilled} bytes", not spilled),
        verdict(f"{label}, bank conflicts", ours.conflicts, not (ours.loop.conflicts or ours.loop.unknowns)),
    ]
    if triton:
        # For instructions of one shape, this is the ratio for each matrix instruction. Otherwise only this one is fair.
        for name, amount in _AMOUNTS.items():
            ratio = (amount(ours.loop) / ours.loop.flops) / (amount(triton.loop) / triton.loop.flops)
            verdicts.append(verdict(f"{label}, {name}", f"{ratio:.2f} times Triton's", ratio <= MOST_OF_TRITONS))
    return verdicts
