"""Removes comments, docstrings and blank lines from our own source files, so that rewording one changes no key.

Every command does this to the whole compiler, so it is done with regular expressions: `ast` and `tokenize` are some
fifty times slower, and their output differs between versions of Python. Whatever is in doubt is kept.
"""

import re

# This matches a run of code, short strings included, and then the comment or triple-quoted string that ends it. After
# a string that is never closed, it takes the rest of the file. It relies on Python 3.11's rule that an f-string holds
# no quotes of its own kind. Possessive quantifiers would be faster, but early releases of 3.11 get them wrong.
_PYTHON = re.compile(
    rb"""
    ( [^"'\#]*
      (?: (?: "(?!"") [^"\\]* (?:\\.[^"\\]*)* "
            | '(?!'') [^'\\]* (?:\\.[^'\\]*)* ' ) [^"'\#]* )* )
    (?: \#[^\n]*
      | ( "{3} [^"\\]* (?:(?:\\.|"(?!"")) [^"\\]*)* "{3}
        | '{3} [^'\\]* (?:(?:\\.|'(?!'')) [^'\\]*)* '{3}
        | .+ ) (?=(\n?)) )?
    """,
    re.VERBOSE | re.DOTALL,
)
_ENDS_HEADER = re.compile(rb" *(?:def |async def |class |\)).*:")
# LLVM's strings have no escaped quotes.
_LLVM = re.compile(rb'([^";]*)(?:;[^\n]*|("[^"]*"?))?')


def python_code(source: bytes) -> bytes:
    """Return Python source without its comments, docstrings and blank lines."""
    kept: list[bytes] = []
    code = b""
    for piece, string, line_end in _PYTHON.findall(source):
        code += piece
        if not string:
            continue
        if line_end and _precedes_docstring(unprefixed := code.removesuffix(b"r"), is_start_of_file=not kept):
            code = unprefixed
        else:
            kept += (_without_blank_lines(code), string)
            code = b""
    kept.append(_without_blank_lines(code + b"\n"))
    return b"".join(kept).lstrip(b"\n")


def llvm_code(source: bytes) -> bytes:
    """Return LLVM IR without its comments and blank lines."""
    kept: list[bytes] = []
    code = b""
    for piece, string in _LLVM.findall(source):
        code += piece
        if string:
            kept += (_without_blank_lines(code), string)
            code = b""
    kept.append(_without_blank_lines(code + b"\n"))
    return b"".join(kept).lstrip(b"\n")


def _precedes_docstring(code: bytes, *, is_start_of_file: bool) -> bool:
    """Say whether a string after this code would start a line, and be the first thing in a file, class or function."""
    before = code.rstrip()
    if not before:
        return is_start_of_file
    last_line = before[before.rfind(b"\n") + 1 :]
    return b"\n" in code[len(before) :] and bool(_ENDS_HEADER.fullmatch(last_line))


def _without_blank_lines(code: bytes) -> bytes:
    """Drop blank lines and the spaces at the ends of lines. The first and the last line may be parts of longer ones."""
    if b"\n" not in code:
        return code
    first, *whole, last = code.split(b"\n")
    return b"\n".join([first.rstrip(), *filter(None, map(bytes.rstrip, whole)), last])
