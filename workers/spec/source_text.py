"""Removes comments, docstrings and blank lines from our own source files, so that rewording one changes no key.

Every command does this to the whole compiler, so it goes by lines, and looks closely only at the few that need it.
`ast` and `tokenize` are many times slower, and their output differs between versions of Python. Whatever is in doubt
is kept.
"""

import re
from collections.abc import Iterator

# This matches a line whose strings are all closed, and captures what comes before its comment. It relies on Python
# 3.11's rule that an f-string holds no quotes of its own kind.
_PYTHON_LINE = re.compile(
    r"""
    ( [^"'\#]*
      (?: (?: "(?!"") [^"\\]* (?:\\.[^"\\]*)* "
            | '(?!'') [^'\\]* (?:\\.[^'\\]*)* '
            | "{3} [^"\\]* (?:(?:\\.|"(?!"")) [^"\\]*)* "{3}
            | '{3} [^'\\]* (?:(?:\\.|'(?!'')) [^'\\]*)* '{3} )
          [^"'\#]* )* )
    (?:\#[^\n]*)?
    """,
    re.VERBOSE | re.DOTALL,
)
_DOCSTRING = re.compile(r' *r?"""[^"]*(?:"(?!"")[^"]*)*(?<!\\)""" *(?:#.*)?')
# The last line of a signature that takes several starts with its closing bracket.
_STARTS_HEADER = ("def ", "async def ", "class ", ")")
# LLVM's strings have no escaped quotes.
_LLVM_LINE = re.compile(r'([^";]*(?:"[^"]*"[^";]*)*)(?:;[^\n]*)?')


def python_code(source: str) -> str:
    """Return Python source without its comments, docstrings and blank lines."""
    kept: list[str] = []
    lines = iter(source.split("\n"))
    for line in lines:
        # Any other line holds no comment, and leaves no string open for the next line.
        if "#" in line or '"""' in line or "'''" in line or "\\" in line:
            start = line.lstrip()
            if start[0] == "#":
                continue
            # A string is a docstring only at the start of the file, or just after a `def` or a `class`.
            if start.startswith(('"""', 'r"""')) and (not kept or _ends_header(kept[-1])):
                while line.count('"""') < 2 and (more := next(lines, None)) is not None:
                    line += f"\n{more}"
                if _DOCSTRING.fullmatch(line):
                    continue
            line = _before_comment(line, lines, _PYTHON_LINE)
        if line := line.rstrip():
            kept.append(line)
    return "\n".join(kept)


def llvm_code(source: str) -> str:
    """Return LLVM IR without its comments and blank lines."""
    lines = iter(source.split("\n"))
    code = (_before_comment(line, lines, _LLVM_LINE) if '"' in line else line.partition(";")[0] for line in lines)
    return "\n".join(filter(None, map(str.rstrip, code)))


def _ends_header(line: str) -> bool:
    return line.endswith(":") and line.lstrip().startswith(_STARTS_HEADER)


def _before_comment(line: str, following: Iterator[str], pattern: re.Pattern[str]) -> str:
    """Return a line's code. If a string is open at its end, that takes in as many following lines as close it."""
    match = pattern.fullmatch(line)
    while not match and (more := next(following, None)) is not None:
        line += f"\n{more}"
        match = pattern.fullmatch(line) if '"' in more or "'" in more else None
    return match[1] if match else line
