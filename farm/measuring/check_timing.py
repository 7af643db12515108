"""Times the kernels of a packed GPU check, and prints a table that compares them with a plain copy and PyTorch."""

import importlib
import runpy
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from farm.measuring.stopwatch import Stopwatch, stopwatch_for
from farm.runtime.dtypes import Array
from farm.runtime.program import Program

# This file of the user's has a PyTorch function, called a peer, under the name of each kernel that it computes too.
PEERS = "peers.py"
_COLUMNS = ("µs", "GB/s", "of a copy", "PyTorch, µs", "torch.compile")


class Timings:
    """Collects the table's rows. `folder` is the unpacked archive."""

    def __init__(self, folder: Path) -> None:
        self._peers_file = folder / PEERS
        self._copy_seconds: dict[int, float] = {}
        self._rows: list[tuple[str, ...]] = []
        # Only the keys count: this is a set that keeps its order.
        self._notes: dict[str, None] = {}

    def add(self, name: str, program: Program, inputs: Sequence[Array], results: Sequence[Array]) -> None:
        """Time a kernel. Its rate counts the bytes of all its tensors, and is compared with a copy of the largest."""
        stopwatch, sizes = stopwatch_for(program), [each.nbytes for each in (*inputs, *results)]
        seconds, largest = stopwatch.kernel(program, inputs, results), max(*sizes, 1)
        if largest not in self._copy_seconds:
            self._copy_seconds[largest] = stopwatch.copy(largest)
        # A copy moves each byte twice: it reads it and writes it.
        rate, copy_rate = sum(sizes) / seconds, 2 * largest / self._copy_seconds[largest]
        peers = (self._peer(stopwatch, name, inputs, is_compiled) for is_compiled in (False, True))
        self._rows.append((name, f"{seconds * 1e6:.1f}", f"{rate / 1e9:.1f}", f"{rate / copy_rate:.0%}", *peers))

    def _peer(self, stopwatch: Stopwatch, name: str, inputs: Sequence[Array], is_compiled: bool) -> str:
        """Return the cell for a kernel's peer: its time in microseconds, or a dash if it cannot be timed."""
        if not self._peers_file.exists():
            return "-"
        try:
            function: Callable[..., Any] | None = runpy.run_path(str(self._peers_file)).get(name)
            if function and is_compiled:
                function = importlib.import_module("torch").compile(function, dynamic=False)
            return f"{stopwatch.peer(function, inputs) * 1e6:.1f}" if function else "-"
        # Whatever stops a peer, the kernel's own time is still worth having.
        except Exception as error:
            cause = str(error).strip().partition("\n")[0]
            self._notes[f"A peer was not timed: {type(error).__name__}: {cause}"] = None
            return "-"

    def show(self) -> None:
        if not self._rows:
            return
        copies = [
            (f"a copy of {size:,} bytes", f"{seconds * 1e6:.1f}", f"{2 * size / seconds / 1e9:.1f}")
            for size, seconds in self._copy_seconds.items()
        ]
        width = max(len(row[0]) for row in (*self._rows, *copies))
        for name, *figures in (("", *_COLUMNS), *self._rows, *copies):
            print(name.ljust(width) + "".join(each.rjust(15) for each in figures))
        for note in self._notes:
            print(note)
