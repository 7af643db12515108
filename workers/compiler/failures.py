"""Turns an exception in a stage into the `Failure` that the user sees, with its place in the source if it has one."""

import traceback
from collections.abc import Callable
from pathlib import Path

from workers.compiler.frontend.parse.formats import is_binary
from workers.compiler.frontend.parse.locations import located_by_callers
from workers.compiler.frontend.parse.stage import parse
from workers.compiler.frontend.parse.text import decode
from workers.compiler.ir.diagnostics import Diagnostic, blank_locations
from workers.compiler.tools.errors import ToolError
from workers.spec.messages import Failure
from workers.spec.weights import code_of

PARSE_STAGE = "parse"
_REPORT = "This is a fault of the compiler. Please report it, with the source."


def failure_of(
    error: Exception, stage: str, source: bytes = b"", replay: Callable[[bytes], object] | None = None
) -> Failure:
    """Describe an error. Only a `Diagnostic` is the source's fault; anything else is the compiler's.

    A `MemoryError` is raised again, since it is a limit of the whole process and not the result of one stage.

    `replay` runs the stages up to the one that failed on other bytes. A diagnostic that has lost its position is
    provoked again with it, from a copy of the source whose locations are more useful. Without `replay`, the stage
    did not work on the user's source, so the failure gets no position.
    """
    if isinstance(error, MemoryError):
        raise error
    if isinstance(error, ToolError):
        return Failure(kind="fault", stage=stage, message=str(error), hint=_REPORT)
    if not isinstance(error, Diagnostic):
        frame = traceback.extract_tb(error.__traceback__)[-1]
        message = f"{type(error).__name__} at {Path(frame.filename).name}:{frame.lineno}: {str(error)[:1000]}"
        return Failure(kind="fault", stage=stage, message=message, hint=_REPORT)

    position, message, source = error.position, error.message, code_of(source)
    if not replay:
        return Failure(kind="diagnostic", stage=stage, message=message, hint=error.hint)
    if not position and stage != PARSE_STAGE:
        # The op has no location, so point at the call through which it was inlined.
        try:
            replay(located_by_callers(parse(source)))
        except Diagnostic as again:
            position = again.position
    if position and not position.is_in_source:
        message += f" (from {position.file}:{position.line}:{position.column})"
        position = None
    if not position and b"loc(" in source and not is_binary(source):
        # The op carries a location of its own, which hides its place in this file.
        try:
            replay(blank_locations(decode(source)).encode())
        except Diagnostic as again:
            position, message = again.position, message.replace(error.message, again.message)
    line, column = (position.line, position.column) if position else (None, None)
    return Failure(kind="diagnostic", stage=stage, message=message, hint=error.hint, line=line, column=column)
