"""Finds the first error in NVRTC's log, and its place in the user's own files.

include/tile.h(12): error: identifier "width" is undefined
    return width;
           ^
          detected during instantiation of "void scale<N>(float *) [with N=4]" at line 7 of scale.cu
"""

import posixpath
import re

from workers.spec.languages.cuda import Cuda
from workers.spec.languages.language import SourceError

_ERROR = re.compile(
    r"^(?P<file>\S.*?)\((?P<line>\d+)\): (?:catastrophic |internal )?error(?: #[\w-]+)?: (?P<text>.*(?:\n .*)*)",
    re.MULTILINE,
)
_CALLER = re.compile(r" at line (\d+) of (.+)")
# NVRTC writes the instantiations into a file of this name, after one line of its own.
_INSTANTIATIONS = "__nv_name_map"
_MAX_CONTEXT_LINES, _MAX_CHARACTERS = 6, 2000
_NOT_FOUND = (
    "A source may include the toolchain's headers, and files under its own folder, the manifest's or `include_dirs`, "
    "by a relative path. It can read nothing else."
)
_HOST_CODE = "Only device code is built. Put host code and its headers under `#ifndef __CUDACC_RTC__`."
# NVRTC says this of a launch, of a `__host__` function, of the runtime's API, and of a header such as <vector>.
_OF_HOST_CODE = re.compile(
    r'kernel launch|__host__|"cuda[A-Z]\w*" is undefined|source file "([a-z_]+|(torch|ATen|c10)/.*)"'
)


def first_error(log: str, settings: Cuda) -> SourceError:
    if not (error := _ERROR.search(log)):
        # The assembler's errors, and those about a flag, have no place in the source.
        lines = [line for line in log.splitlines() if re.search("error|fatal", line, re.IGNORECASE)]
        return SourceError(message=" ".join(("; ".join(lines) or log).split())[:_MAX_CHARACTERS])
    message, *rest = error["text"].split("\n")
    caret = next((at for at, line in enumerate(rest) if line.strip() == "^"), None)
    # The quoted line, which comes before the caret, is indented by two spaces.
    column = None if caret is None else max(rest[caret].index("^") - 1, 1)
    context = [line.strip() for line in (rest if caret is None else rest[: max(caret - 1, 0)] + rest[caret + 1 :])]
    hint = _HOST_CODE if _OF_HOST_CODE.search(message) else _NOT_FOUND if "open source file" in message else ""
    if (others := len(_ERROR.findall(log)) - 1) and not hint:
        hint = f"NVRTC found {others} more error{'s' * (others > 1)}."
    file, line = posixpath.normpath(error["file"]), int(error["line"])
    own = {settings.path, *settings.files}
    if file == _INSTANTIATIONS:
        quoted = rest[caret - 1].partition("nv_mangled_name")[2].strip() if caret else ""
        return SourceError(message=f"in the instantiation `{quoted}`: {message}"[:_MAX_CHARACTERS], hint=hint)
    callers = [(posixpath.normpath(each[2]), int(each[1])) for each in map(_CALLER.search, context) if each]
    if file not in own and (caller := next((each for each in callers if each[0] in own), None)):
        # The error is in a template of the toolchain's, so the line to correct is the one that uses it.
        message, (file, line), column = f"{message} (in {file}:{line})", caller, None
    context = [each.partition(f" of {_INSTANTIATIONS}")[0] for each in context[:_MAX_CONTEXT_LINES]]
    context = [re.sub(r" at line \d+$", "", each) for each in context]
    message = "\n  ".join([message, *context])[:_MAX_CHARACTERS]
    file = "" if file == settings.path else file[:1024]
    return SourceError(message=message, hint=hint, file=file, line=min(line, 2**31) or None, column=column)
