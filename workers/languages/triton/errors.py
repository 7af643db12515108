"""Turns a failure of Triton's back end into an error at a line of the user's Python.

A pass that fails raises only "PassManager::run failed". MLIR has written the reason to standard error by then:

    triton/language/standard.py:263:36: error: 'tt.reduce' op ...
    softmax.py:14:22: note: called from
"""

import contextlib
import errno
import os
import re
from collections.abc import Iterator

from workers.languages.unit import CodeError
from workers.spec.languages.language import SourceError

_STANDARD_ERROR, _MAX_LOG_BYTES, _MAX_CHARACTERS = 2, 2**24, 2000
_POSITION = r"(?P<file>[^\s\"][^\"\n]{0,1000}?)\"?:(?P<line>\d{1,9}):(?P<column>\d{1,9})"
_ERROR = re.compile(r"^(?P<place>.{0,4000}?)error: (?P<message>.*)", re.MULTILINE)
_CALLER = re.compile(r"^.*note: called from.*", re.MULTILINE)
_OWN_FILE = re.compile(r"(^|/)triton/(language|experimental)/")
# The assembler's messages name its temporary input, and end with a command that needs that file.
_TEMPORARY = re.compile(r"\S+\.ptx, |Repro command:.*")


@contextlib.contextmanager
def as_code_errors() -> Iterator[None]:
    """Raise Triton's verdicts on the IR as `CodeError`. Trouble of the machine's, which must not be cached, passes."""
    # A compile process's standard error is a file in memory.
    start = os.fstat(_STANDARD_ERROR).st_size
    try:
        yield
    except (MemoryError, OSError):
        raise
    except Exception as error:
        log = os.pread(_STANDARD_ERROR, _MAX_LOG_BYTES, start).decode(errors="replace")
        if killed := re.search(r"`ptxas` failed with error code -(\d+)", str(error)):
            # A killed assembler is a crash, which is tried again, just as if it had run in this process.
            os.kill(os.getpid(), int(killed[1]))
        if re.search(f"(?i)out of memory|allocation failure|could not open|{os.strerror(errno.ENOSPC)}", str(error)):
            raise
        raise CodeError(first_error(log) or SourceError(message=_plain(str(error) or repr(error)))) from None


def first_error(log: str) -> SourceError | None:
    """Return the first of MLIR's errors in a log, at its innermost place that is not in Triton itself."""
    if not (error := _ERROR.search(log)):
        return None
    message = _plain(error["message"])
    # The next error ends this one's notes.
    notes = _CALLER.findall(log[error.end() :].partition("error: ")[0])
    for place in (error["place"], *notes):
        for at in re.finditer(_POSITION, place.rpartition('("')[2]):
            if not _OWN_FILE.search(at["file"]):
                line, column = int(at["line"]) or None, int(at["column"]) or None
                return SourceError(message=message, file=at["file"], line=line, column=column)
    return SourceError(message=message)


def _plain(text: str) -> str:
    return " ".join(_TEMPORARY.sub("", text).split())[:_MAX_CHARACTERS]
