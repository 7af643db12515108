"""Turns a failure of Triton's back end into an error at a line of the user's Python.

A pass that fails raises only "PassManager::run failed". MLIR has written the reason to standard error by then:

    triton/language/standard.py:263:36: error: 'tt.reduce' op ...
    softmax.py:14:22: note: called from
"""

import contextlib
import errno
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

from workers.languages.unit import CodeError
from workers.spec.languages.language import SourceError

_STANDARD_ERROR, _MAX_LOG_BYTES, _MAX_CHARACTERS, _MAX_PLACES = 2, 2**24, 2000, 10
_POSITION = r"(?P<file>[^\s\"][^\"\n]{0,1000}?)\"?:(?P<line>\d{1,9}):(?P<column>\d{1,9})"
_ERROR = re.compile(r"^(?P<place>.{0,4000}?)error: (?P<message>.*)", re.MULTILINE)
_CALLER = re.compile(r"^.*note: called from.*", re.MULTILINE)
_OWN_FILE = re.compile(r"(^|/)triton/(language|experimental)/|^triton-amdgpu-assembler$|<inline asm>")
# The assembler's messages name its temporary input, and end with a command that needs that file.
_TEMPORARY = re.compile(r"\S+\.ptx, |Repro command:.*")
# Generated code has no mistake of these kinds, so the assemblers and LLVM find them only in inline assembly.
_OF_ASSEMBLY = re.compile(r"(?i)constraint|inline.asm|instruction|operand|syntax|unknown|requires \.target|incbin")


@contextlib.contextmanager
def as_code_errors() -> Iterator[None]:
    """Raise Triton's verdicts on the IR as `CodeError`. Trouble of the machine's, which must not be cached, passes."""
    # A compile process's standard error is a file in memory.
    start = os.fstat(_STANDARD_ERROR).st_size
    try:
        yield
    except (MemoryError, OSError, CodeError):
        raise
    except Exception as error:
        log = os.pread(_STANDARD_ERROR, _MAX_LOG_BYTES, start).decode(errors="replace")
        if killed := re.search(r"`ptxas` failed with error code -(\d+)", str(error)):
            # A killed assembler is a crash, which is tried again, just as if it had run in this process.
            os.kill(os.getpid(), int(killed[1]))
        if re.search(f"(?i)out of memory|allocation failure|could not open|{os.strerror(errno.ENOSPC)}", str(error)):
            raise
        raise CodeError(first_error(log) or SourceError(message=_plain(str(error) or repr(error)))) from None


@contextlib.contextmanager
def checking_code_generation(assembly_places: Sequence[SourceError]) -> Iterator[None]:
    """Run a stage that comes after MLIR, whose errors have no location. Those of inline assembly are given one.

    After an error such as a constraint of the other vendor's, LLVM prints it, drops the statement and goes on. Triton
    returns that wrong code, which must not be cached.
    """
    start = os.fstat(_STANDARD_ERROR).st_size
    try:
        with as_code_errors():
            yield
        if error := first_error(os.pread(_STANDARD_ERROR, _MAX_LOG_BYTES, start).decode(errors="replace")):
            raise CodeError(error)
    except CodeError as raised:
        if raised.error.line or not assembly_places or not _OF_ASSEMBLY.search(raised.error.message):
            raise
        first, *others = assembly_places
        listed = ", ".join(f"{each.file}:{each.line}" for each in others[:_MAX_PLACES])
        hint = f"The cause may also be the inline assembly at {listed}." if others else ""
        raise CodeError(first.model_copy(update={"message": raised.error.message, "hint": hint})) from None


def places_of_assembly(module: Any) -> list[SourceError]:
    """List where the user's code has inline assembly, as errors without a message."""
    locations: list[str] = []

    def visit(op: Any) -> None:
        if op.get_name() == "tt.elementwise_inline_asm" and op.get_num_results():
            locations.append(str(op.get_result(0).get_loc()))

    module.walk(visit)
    return [place for each in dict.fromkeys(locations) if (place := _placed("", [each])).line]


def first_error(log: str) -> SourceError | None:
    """Return the first of MLIR's errors in a log, at its innermost place that is not in Triton itself."""
    if not (error := _ERROR.search(log)):
        return None
    # The next error ends this one's notes.
    notes = _CALLER.findall(log[error.end() :].partition("error: ")[0])
    return _placed(_plain(error["message"]), [error["place"], *notes])


def _placed(message: str, places: Sequence[str]) -> SourceError:
    for place in places:
        for at in re.finditer(_POSITION, place.rpartition('("')[2]):
            if not _OWN_FILE.search(at["file"]):
                line, column = int(at["line"]) or None, int(at["column"]) or None
                return SourceError(message=message, file=at["file"], line=line, column=column)
    return SourceError(message=message)


def _plain(text: str) -> str:
    return " ".join(_TEMPORARY.sub("", text).split())[:_MAX_CHARACTERS]
