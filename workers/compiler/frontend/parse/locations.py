"""JAX shares one copy of a function between its callers, and gives its ops no place in the user's Python."""

import io

from workers.compiler.ir.core import Op, walk
from workers.compiler.ir.diagnostics import position_of
from workers.compiler.ir.signature import functions_in


def located_by_callers(module: Op) -> bytes:
    """The module as a source in which each such op has the place of the first call that reaches it."""
    functions = functions_in(module)
    reached = [(functions.pop("main"), None)] if "main" in functions else []
    for function, call_site in reached:
        for op in walk(function):
            if call_site is not None and not position_of(op.location):
                op.location = call_site
            if op.name == "func.call" and (callee := functions.pop(op.attributes["callee"].value, None)):
                reached.append((callee, op.location))
    module.write_bytecode(source := io.BytesIO())
    return source.getvalue()
