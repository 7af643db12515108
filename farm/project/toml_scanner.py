"""Scans TOML text in linear time, to refuse input that would stall `tomllib` and to find where statements end."""

import re
from collections.abc import Iterator

# `tomllib` takes time and memory for the square of a key's parts. A manifest's longest key has five.
MAX_KEY_PARTS = 16
# Python refuses to read or print an integer of thousands of digits.
MAX_WORD_LENGTH = 100
# A token is a `string` of any of the four kinds, a comment, a `word`, or any other character but a space or a tab.
# A string that is not closed ends where it can, so that no text is scanned twice.
_TOKEN = re.compile(
    r'''(?P<string>"""(?:[^"\\]++|\\[\s\S]|"(?!""))*+"{0,5}|"(?:[^"\\\n]++|\\.)*+"?'''
    r"""|'''(?:[^']++|'(?!''))*+'{0,5}|'[^'\n]*+'?)|#.*+|(?P<word>[\w-]++)|[^ \t]"""
)


def first_excess(text: str) -> tuple[int, int, str] | None:
    """Return the line, the column and a description of the first key or number that is too long to parse."""
    key_start = dots = 0
    for token in _TOKEN.finditer(text):
        if token.lastgroup == "word" and len(token[0]) > MAX_WORD_LENGTH:
            return *_place(text, token.start()), f"a number or a key is longer than {MAX_WORD_LENGTH} characters"
        if token[0] == ".":
            dots += 1
        elif not token.lastgroup:
            # Only dots, words and strings make up a key, so any other token ends it.
            key_start, dots = token.end(), 0
        if dots >= MAX_KEY_PARTS:
            return *_place(text, key_start), f"a dotted key has more than {MAX_KEY_PARTS} parts"
    return None


def statement_ends(text: str) -> Iterator[int]:
    """Yield each offset at which a valid document can be cut and stay valid."""
    depth = 0
    for token in _TOKEN.finditer(text):
        depth += (token[0] in ("[", "{")) - (token[0] in ("]", "}"))
        if token[0] == "\n" and not depth:
            yield token.end()
    yield len(text)


def _place(text: str, offset: int) -> tuple[int, int]:
    return text.count("\n", 0, offset) + 1, offset - text.rfind("\n", 0, offset)
