"""Picks a CPU schedule for a kernel, and emits the functions through which host code and the thread pool run it.

NAME(parameters...)                     Host code calls this. It runs the tiles, on the pool if there is enough work.
NAME_task(record, start, stop)          The pool calls this. It reads the parameters from the record.
NAME_units(parameters..., start, stop)  This holds the schedule's loops, for a range of tiles.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from workers.compiler.ir.contexts import back
from workers.compiler.ir.core import POINTER, Op, Value, body_of, ops_in, symbol_of, walk
from workers.compiler.ir.integers import Unsigned
from workers.compiler.kernels.kernel import LoopNest
from workers.compiler.schedules.cpu.registry import SCHEDULES
from workers.compiler.schedules.cpu.schedule import CpuSchedule
from workers.compiler.schedules.cpu.target import CpuTarget
from workers.compiler.schedules.vectorize.loops import when
from workers.compiler.schedules.vectorize.nest import Nest
from workers.compiler.schedules.vectorize.vectorizer import CannotVectorize
from workers.compiler.tools.native import POOL


def loops_function_name(kernel: LoopNest) -> str:
    """Return the name of the function that holds the kernel's loops."""
    return f"{kernel.name}_units"


def declare_support(module: Op) -> None:
    """Declare what the kernels call and the link adds: the thread pool's entry, and the microkernels."""
    defined = {symbol_of(op) for op in ops_in(body_of(module))}
    calls = {op.attributes["callee"].value: op for op in walk(module) if op.name == "func.call"}
    with back.at(body_of(module)):
        for name in sorted(calls.keys() - defined):
            back.declare(name, [operand.type for operand in calls[name].operands])


def emit_functions(kernel: LoopNest, target: CpuTarget, tuned: Sequence[CpuSchedule[Any]] = ()) -> CpuSchedule[Any]:
    """Emit a kernel's functions, and return the configuration that its loops have. Those in `tuned` are tried first."""
    types, loops_name = kernel.parameter_types(POINTER, "i64"), loops_function_name(kernel)
    config = _emit_loops(kernel, itertools.chain(tuned, SCHEDULES.candidates(kernel, target)), types)

    def task(record: Value, *tile_range: Value) -> None:
        back.call(loops_name, [*(back.load_word(record, *each) for each in enumerate(types)), *tile_range])

    def run_all(parameters: Sequence[Value], record: Value) -> None:
        nest = Nest(kernel, parameters)
        # This only counts the tiles. Their loops are not emitted again, since no range of them is asked for.
        tiles = config.emit(kernel, nest)
        threads, tile_count = config.work(kernel, nest) // config.grain, tiles.count.typed("i64")
        if not target.options.multithread or (threads.known is not None and threads.known < 2):
            back.call(loops_name, [*parameters, back.constant(0), tile_count])
            return
        with back.at(module):
            _define(f"{kernel.name}_task", [POINTER, "i64", "i64"], task)
        for number, parameter in enumerate(parameters):
            back.store_word(record, number, parameter)
        # The pool takes a task, its record, the number of tiles and the most threads to use.
        function = back.value("func.constant", [], f"({POINTER}, i64, i64) -> ()", value=f"@{kernel.name}_task")
        address = back.value("builtin.unrealized_conversion_cast", [function], POINTER)
        back.call(POOL, [address, record, tile_count, threads.typed("i64")])

    def unless_empty(*parameters: Value) -> None:
        count, record = Nest(kernel, parameters).size(kernel.count), back.stack_words(len(types))
        when(count > 0, lambda: run_all(parameters, record))

    module = back.current_block
    _define(kernel.name, types, unless_empty, public=True)
    return config


def _emit_loops(kernel: LoopNest, configs: Iterable[CpuSchedule[Any]], types: Sequence[str]) -> CpuSchedule[Any]:
    """Emit the first configuration that the body allows, and return it. Every kernel's last candidate is scalar."""
    for config in configs:

        def run_range(*parameters: Value, config: CpuSchedule[Any] = config) -> None:
            tiles = config.emit(kernel, Nest(kernel, parameters))
            # The range of tiles follows the kernel's own parameters.
            start, stop = (Unsigned(back.resize(each, "index")) for each in parameters[-2:])
            tiles.emit_range(start, stop)

        with contextlib.suppress(CannotVectorize):
            _define(loops_function_name(kernel), [*types, "i64", "i64"], run_range)
            return config
    raise AssertionError(f"no CPU schedule takes {kernel}")


def _define(name: str, types: Sequence[str], emit_body: Callable[..., None], *, public: bool = False) -> None:
    """Emit a function. On `CannotVectorize` it is erased, so that the next configuration can take its name."""
    function = back.function(name, types, public=public)
    try:
        with back.at(body_of(function)):
            emit_body(*body_of(function).arguments)
    except CannotVectorize:
        function.erase()
        raise
    back.finish(function)
