"""Keeps LLVM from hoisting a thread's addresses out of the loops around the main loop.

Those loops seldom have a second iteration. Yet all that the first copies and the epilogue compute from the thread's
number would be moved in front of them, and would occupy registers throughout the main loop, which has none to spare. So
in such a loop the thread's number is made to look as if it depended on the iteration.
"""

from collections.abc import Callable

from workers.compiler.ir.contexts import back
from workers.compiler.ir.core import ops_in, replace, walk
from workers.compiler.ir.integers import Unsigned
from workers.compiler.schedules.gpu.block import ThreadBlock, gpu_index


def pinned(block: ThreadBlock, counter: Unsigned, emit: Callable[[], None]) -> None:
    """Emit the body of a loop. `counter` is any number that changes with its iterations."""
    # Parameter 0 is the launch's work, which is at most 2^30. So this is 0, but LLVM cannot know that.
    zero = (Unsigned(back.resize(block.parameters[0], "i32")) + (Unsigned(counter.typed("i32")) & 2**29 - 1)) // 2**31
    thread = ((gpu_index("thread_id", "i32") + zero) % block.size).typed("index")
    earlier = len(ops_in(back.current_block))
    emit()
    for op in ops_in(back.current_block)[earlier:]:
        for each in [inner for inner in (op, *walk(op)) if inner.name == "gpu.thread_id"]:
            replace(each, [thread])
