"""Emits the runs of kernels in host code: launches through the runtime for a GPU, and plain calls for a CPU."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from workers.compiler.frontend.graph.host_calls import HostCalls
from workers.compiler.host.timers import timed
from workers.compiler.ir.contexts import back
from workers.compiler.ir.core import POINTER, Value
from workers.compiler.ir.integers import Unsigned
from workers.compiler.kernels.kernel import Kernel, KernelGroup
from workers.compiler.schedules.gpu.grid import WORKSPACE_ALIGNMENT, Grid


@dataclass(frozen=True)
class Launch:
    number: int
    kernel: Kernel
    # These are the kernel's arguments, which are all i64, addresses included.
    words: Sequence[Value]
    # The kernel fills a persistent buffer, and is skipped once that has been done.
    is_once: bool

    def output(self, position: int) -> Value:
        return back.value("llvm.inttoptr", [self.words[self.kernel.outputs[position].buffer.position]], POINTER)


class Launcher:
    """After a failure, buffers may be null, so no kernel may run. A CPU's calls are collected to share that test."""

    def __init__(self, host: HostCalls, grids: Sequence[Grid] | None, *, prints: bool, has_timers: bool) -> None:
        """`grids` has each kernel's grid on a GPU. It is None for a CPU."""
        self._host = host
        self._grids = grids
        self._prints = prints
        self._has_timers = has_timers
        self._waiting: list[Launch] = []
        # These are the sizes of the launches' own workspaces, where None is a dynamic one.
        self.workspace_sizes: set[int | None] = set()

    def add(self, launch: Launch) -> None:
        """Run a kernel, at the latest by the next `flush`."""
        kernel, words = launch.kernel, launch.words
        if self._grids is None:
            self._waiting.append(launch)
        else:
            grid = self._grids[launch.number]
            for work, arguments in grid.launches(kernel, words):
                workspace = [self._allocate_workspace(grid, work)] if grid.workspace_per_thread else []
                self._host.stage([work.typed("i64"), *arguments, *workspace])
                self._host.run("launch", kernel.name, launch.number)
                for each in workspace:
                    self._host.run("free", each)
        if self._prints:
            self.flush()
            self._print_outputs(launch)

    def _allocate_workspace(self, grid: Grid, work: Unsigned) -> Value:
        threads = work + WORKSPACE_ALIGNMENT
        self.workspace_sizes.add(None if threads.known is None else threads.known * grid.workspace_per_thread)
        return self._host.call("allocate", threads.typed("i64"), grid.workspace_per_thread)

    def _print_outputs(self, launch: Launch) -> None:
        parts, numbers = [launch], itertools.count()
        if isinstance(group := launch.kernel, KernelGroup):
            parts = [replace(launch, kernel=each.kernel, words=each.select(launch.words)) for each in group.members]
        for part in parts:
            count = part.kernel.count if isinstance(part.kernel.count, int) else part.words[part.kernel.count.position]
            for position, access in enumerate(part.kernel.outputs):
                label = f"{launch.kernel.name} output {next(numbers)}"
                self._host.run("print", label, access.element.dtype, part.output(position), count)

    def flush(self) -> None:
        def call_all() -> None:
            while self._waiting:
                launch = self._waiting.pop(0)
                if self._has_timers:
                    timed(launch.number, functools.partial(self._call, launch))
                else:
                    self._call(launch)

        if self._waiting:
            back.branch(self._host.is_running(), call_all)

    def _call(self, launch: Launch) -> None:
        """Both CPU calling conventions pass a pointer and a 64-bit integer alike."""

        def fill() -> None:
            back.call(launch.kernel.name, launch.words)
            self._host.run("mark_filled", launch.output(0))

        if launch.is_once:
            back.branch(back.compare("eq", self._host.pure("is_filled", launch.output(0)), 0), fill)
        else:
            back.call(launch.kernel.name, launch.words)
