"""Times the kernels of a packed GPU check, and prints a table that compares them with a plain copy and PyTorch."""

import importlib
import runpy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from farm.measuring.stopwatch import Stopwatch, stopwatch_for
from farm.runtime.dtypes import Array
from farm.runtime.program import Program

# This file of the user's has a PyTorch function, called a peer, under the name of each kernel that it computes too.
PEERS = "peers.py"
_COLUMNS = ("µs", "GB/s", "of a copy", "PyTorch, µs", "torch.compile", "of PyTorch", "TFLOPS", "goal")


@dataclass(frozen=True)
class Expectations:
    """What `check_settings.Settings` says of a timed kernel."""

    flops: float | None
    goal: float | None
    goal_of: str

    def verdict(self, shares: dict[str, float | None]) -> str:
        """Return the goal's cell, given the kernel's share of each rate that a goal can be of."""
        if not self.goal:
            return ""
        share = shares[self.goal_of]
        outcome = "unmeasured" if share is None else "met" if share >= self.goal else "MISSED"
        return f"  {self.goal:.0%} of {self.goal_of}: {outcome}"


class Timings:
    """Collects the table's rows. `folder` is the unpacked archive."""

    def __init__(self, folder: Path) -> None:
        self._peers_file = folder / PEERS
        self._copy_seconds: dict[int, float] = {}
        self._rows: list[tuple[str, ...]] = []
        # Only the keys count: this is a set that keeps its order.
        self._notes: dict[str, None] = {}

    def add(
        self, name: str, program: Program, inputs: Sequence[Array], results: Sequence[Array], expected: Expectations
    ) -> None:
        """Time a kernel. Its rate counts the bytes of all its tensors, and is compared with a copy of the largest."""
        stopwatch, sizes = stopwatch_for(program), [each.nbytes for each in (*inputs, *results)]
        seconds, largest = stopwatch.kernel(program, inputs, results), max(*sizes, 1)
        if largest not in self._copy_seconds:
            self._copy_seconds[largest] = stopwatch.copy(largest)
        # A copy moves each byte twice: it reads it and writes it.
        rate, copy_rate = sum(sizes) / seconds, 2 * largest / self._copy_seconds[largest]
        eager, compiled = (self._peer(stopwatch, name, inputs, is_compiled) for is_compiled in (False, True))
        shares = {"a copy": rate / copy_rate, "PyTorch": eager and eager / seconds}
        own = f"{seconds * 1e6:.1f}", f"{rate / 1e9:.1f}", f"{rate / copy_rate:.0%}"
        peers = (f"{each * 1e6:.1f}" if each else "-" for each in (eager, compiled))
        of_peer = f"{eager / seconds:.0%}" if eager else ""
        tflops = f"{expected.flops / seconds / 1e12:.1f}" if expected.flops else ""
        self._rows.append((name, *own, *peers, of_peer, tflops, expected.verdict(shares)))

    def _peer(self, stopwatch: Stopwatch, name: str, inputs: Sequence[Array], is_compiled: bool) -> float | None:
        """Return the seconds that a kernel's peer takes, if it can be timed."""
        if not self._peers_file.exists():
            return None
        try:
            function: Callable[..., Any] | None = runpy.run_path(str(self._peers_file)).get(name)
            if function and is_compiled:
                function = importlib.import_module("torch").compile(function, dynamic=False)
            return stopwatch.peer(function, inputs) if function else None
        # Whatever stops a peer, the kernel's own time is still worth having.
        except Exception as error:
            cause = str(error).strip().partition("\n")[0]
            self._notes[f"A peer was not timed: {type(error).__name__}: {cause}"] = None
            return None

    def show(self) -> None:
        if not self._rows:
            return
        copies = [
            (f"a copy of {size:,} bytes", f"{seconds * 1e6:.1f}", f"{2 * size / seconds / 1e9:.1f}")
            for size, seconds in self._copy_seconds.items()
        ]
        width = max(len(row[0]) for row in (*self._rows, *copies))
        for name, *figures in (("", *_COLUMNS), *self._rows, *copies):
            print((name.ljust(width) + "".join(each.rjust(14) for each in figures)).rstrip())
        for note in self._notes:
            print(note)
