"""Finds a place in the user's Python for an error in an op that has none.

JAX shares one copy of a function between its callers, and gives the ops in that copy no file or line. When such an op
fails, `failures.py` compiles the result of `located_by_callers`, and reports the place of the error that this gives.
"""

import io

from workers.compiler.ir.core import Location, Op, walk
from workers.compiler.ir.diagnostics import position_of
from workers.compiler.ir.signature import functions_in


def located_by_callers(module: Op) -> bytes:
    """Give each op without a place that of the first call that reaches it, and return the module as bytecode.

    This changes the module in place. Calls are followed from `main` only, which is the entry that JAX writes.
    """
    unreached = functions_in(module)
    reached: list[tuple[Op, Location | None]] = [(unreached.pop("main"), None)] if "main" in unreached else []
    # The list grows as the loop runs, so this is a breadth-first search.
    for function, call_site in reached:
        for op in walk(function):
            if call_site is not None and not position_of(op.location):
                op.location = call_site
            if op.name == "func.call" and (callee := unreached.pop(op.attributes["callee"].value, None)):
                reached.append((callee, op.location))
    module.write_bytecode(source := io.BytesIO())
    return source.getvalue()
