"""Highlights sources, IR and assembly with Pygments, and returns them as lines of HTML of a bounded size."""

import codecs
from dataclasses import dataclass
from typing import Any, ClassVar

import pygments
from markupsafe import Markup
from pygments import token
from pygments.formatters import HtmlFormatter
from pygments.lexer import RegexLexer
from pygments.lexers import CudaLexer, DiffLexer, LlvmLexer, TextLexer

from farm.spec.reports import printable

# A listing is cut at these limits, since highlighting holds the GIL, and a huge page slows the browser too.
MAX_LINES, _MAX_CHARACTERS, _MAX_LINE_LENGTH = 5000, 400_000, 1000
_EXCERPT_LINES, _EXCERPT_WIDTH = 3, 240
_STRING = r'"(?:[^"\\\n]|\\.)*"'
_NUMBER = r"-?(?:0[xfd][0-9a-fA-F]+|\d+(?:\.\d*)?(?:[eE][-+]?\d+)?)"


class _Mlir(RegexLexer):  # type: ignore[misc]
    tokens: ClassVar[dict[str, Any]] = {
        "root": [
            (r"//.*", token.Comment),
            (r'"\w+\.[\w.]+"(?=\()', token.Keyword),
            (_STRING, token.String),
            (r"[%^][\w$.#-]+", token.Name.Variable),
            (r"@[\w$.]+", token.Name.Function),
            (r"[#!][\w.]+", token.Keyword.Type),
            (r"(?:tensor|memref|vector|complex|tuple|index|bf16|[su]?i\d+|f\d+\w*)\b", token.Keyword.Type),
            (r"(?<=<)(?:[\d?*]+x)+", token.Keyword.Type),
            (r"[a-z]\w*\.[\w.]+|(?:module|return|func)\b", token.Keyword),
            (rf"{_NUMBER}|(?:true|false)\b", token.Number),
            (r"\w+|\s+|.", token.Text),
        ]
    }


class _Assembly(RegexLexer):  # type: ignore[misc]
    """A lexer for PTX and AMD assembly. Pygments' own know neither the newer instructions nor LLVM's directives."""

    tokens: ClassVar[dict[str, Any]] = {
        "root": [
            (r"//.*|;[ \t]*\S.*", token.Comment),
            (_STRING, token.String),
            (r"^[\w$.]+:", token.Name.Function),
            (r"%[\w.]+|[vsa](?:\d+\b|\[\d+:\d+\])|(?:vcc|exec)(?:_lo|_hi)?\b", token.Name.Variable),
            (r"(?<=^\t)[a-z][\w.:]*|\bbra(?:\.uni)?\b", token.Keyword),
            (r"\.[a-z_][\w]*", token.Keyword.Type),
            (_NUMBER, token.Number),
            (r"[\w$]+|\s|.", token.Text),
        ]
    }


_LEXERS = {"mlir": _Mlir, "ll": LlvmLexer, "ptx": _Assembly, "s": _Assembly, "cu": CudaLexer, "diff": DiffLexer}


@dataclass(frozen=True)
class Mark:
    """The position of an error, which is shown as a caret under its line."""

    line_number: int
    # This is the line's text before the error's column. Its width positions the caret.
    text_before: str


@dataclass(frozen=True)
class Listing:
    """Highlighted lines, which the Jinja macro `code` in `templates/macros.html` renders.

    `left_out` counts the lines that were cut from the end.
    """

    lines: list[Markup]
    first_number: int = 1
    left_out: int = 0
    mark: Mark | None = None


def is_text(source: bytes) -> bool:
    """Return whether a source is text. MLIR bytecode, jax.export files and UTF-16 all have zero bytes."""
    return b"\0" not in source


def listing(text: str, suffix: str) -> Listing:
    """Highlight the start of a text, in the language that a file suffix such as `mlir` or `ptx` names."""
    text, shown, room = text.rstrip("\n"), [], _MAX_CHARACTERS
    for line in text.split("\n", MAX_LINES)[:MAX_LINES]:
        shown.append(_cut(line, 0, _MAX_LINE_LENGTH))
        if (room := room - len(shown[-1])) < 0:
            break
    return Listing(_highlighted(shown, suffix), left_out=text.count("\n") + 1 - len(shown))


def excerpt(source: bytes, line: int, column: int, suffix: str = "mlir") -> Listing:
    """Highlight the lines around a position, and mark it. As in MLIR's diagnostics, the column counts bytes."""
    # Lines and columns count from 1.
    first, last = max(line - _EXCERPT_LINES, 1), line + _EXCERPT_LINES
    around = source.removeprefix(codecs.BOM_UTF8).split(b"\n", last)[first - 1 : last]
    marked = line - first
    # Blank lines are dropped from the end, but not the marked one.
    while len(around) > marked + 1 and not around[-1].strip():
        around.pop()
    # The slice is empty if the position lies past the end of the source.
    marked_line = b"".join(around[marked : marked + 1])
    before = marked_line[: column - 1].decode(errors="replace")
    # If the column is far to the right, all the lines are scrolled so that it stays in view.
    start = len(before) - _EXCERPT_WIDTH // 4 if len(before) > _EXCERPT_WIDTH // 2 else 0
    shown = [_cut(each.decode(errors="replace"), start, _EXCERPT_WIDTH) for each in around]
    return Listing(_highlighted(shown, suffix), first, mark=Mark(line, _cut(before, start, _EXCERPT_WIDTH)))


def _cut(line: str, start: int, length: int) -> str:
    """Return part of a line as printable text, with an ellipsis wherever something is left out."""
    line = line.removesuffix("\r")
    part = line[start : start + length]
    # Tabs are kept, though Python does not count them as printable.
    escaped = part if part.replace("\t", "").isprintable() else "\t".join(map(printable, part.split("\t")))
    prefix = "…" if start and part else ""
    suffix = "…" if len(line) > start + length else ""
    return prefix + escaped + suffix


def _highlighted(lines: list[str], suffix: str) -> list[Markup]:
    lexer = _LEXERS.get(suffix, TextLexer)(stripnl=False)
    # The formatter escapes the text, and closes its tags at the end of each line.
    markup = pygments.highlight("\n".join(lines) + "\n", lexer, HtmlFormatter(nowrap=True, classprefix="t-"))
    return [Markup(line) for line in markup.split("\n")[: len(lines)]]
