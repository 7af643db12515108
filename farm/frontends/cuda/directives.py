"""Parses a file's preprocessing directives into a tree, and drops all else. Errors are left for the compiler."""

import re
from dataclasses import dataclass, field
from typing import TypeAlias

from farm.frontends.cuda.macros import Macro, Tokens, tokens_of

# This matches a comment or a raw string, which may hide lines that look like directives. It also matches what may hold
# a quote or a comment's start without being one: a string, a header's name, a number such as 1'000, and a character.
_HIDING = re.compile(
    r"""(?P<blank>//[^\n]*|/\*.*?(?:\*/|\Z)|\b(?:u8|[uUL])?R"(?P<delimiter>[^\s()\\]{0,16})\(.*?(?:\)(?P=delimiter)"|\Z))
      | "(?:\\.|[^"\\\n])*" | include[ \t]*<[^>\n]*> | \b\d[\w.]*(?:'\w[\w.]*)* | '(?:\\.|[^'\\\n])*'""",
    re.DOTALL | re.VERBOSE,
)
_DIRECTIVE = re.compile(r"^[ \t\f\v]*(?:#|%:)[ \t]*(\w+)(.*)", re.MULTILINE)
_DEFINITION = re.compile(r"([\w$]+)(?:\(([^)]*)\))?(.*)", re.DOTALL)
_POP_MACRO = re.compile(r'(push|pop)_macro\s*\(\s*"(\w+)"')
_ONCE = re.compile(r'^[ \t]*#[ \t]*pragma[ \t]+once\b|\b_Pragma\s*\(\s*"once"', re.MULTILINE)


@dataclass(frozen=True)
class Include:
    # This is the rest of the line, which may be a macro.
    operand: str
    is_next: bool


@dataclass(frozen=True)
class Define:
    name: str
    # This is None for `#undef`.
    macro: Macro | None


@dataclass(frozen=True)
class SaveOrRestore:
    """A `#pragma push_macro` or `pop_macro`."""

    name: str
    restores: bool


@dataclass
class Branch:
    condition: Tokens
    body: "list[Directive]" = field(default_factory=list)

    @property
    def guard(self) -> str | None:
        """The macro of an include guard: an `#ifndef` whose first directive defines that macro as nothing, or as 1."""
        match [each for each in self.condition if each not in "()"], self.body:
            case ["!", "defined", tested], [Define(name, Macro(None, () | ("1",))), *_] if name == tested:
                return name
        return None


# A list of branches is an `#if` with its `#elif` and `#else` parts.
Directive: TypeAlias = Include | Define | SaveOrRestore | list[Branch]


def parse_directives(data: bytes, path: str) -> list[Directive]:
    # Bytes that are not UTF-8, as in a Latin-1 comment, pass through.
    text = re.sub(r"\\[ \t]*\n", "", data.decode(errors="surrogateescape"))
    text = _HIDING.sub(lambda match: " " if match["blank"] else match[0], text)
    top: list[Directive] = []
    open_ifs: list[list[Branch]] = []
    for name, rest in _DIRECTIVE.findall(text):
        body = open_ifs[-1][-1].body if open_ifs else top
        if name in ("if", "ifdef", "ifndef"):
            open_ifs.append([Branch(_condition(name, rest))])
            body.append(open_ifs[-1])
        elif name in ("elif", "elifdef", "elifndef", "else") and open_ifs:
            open_ifs[-1].append(Branch(_condition(name, rest)))
        elif name == "endif" and open_ifs:
            open_ifs.pop()
        elif directive := _simple(name, rest.strip()):
            body.append(directive)
    if not _ONCE.search(text):
        return top
    # `#pragma once` acts as an include guard whose macro no source can name.
    guard = f"once {path}"
    return [[Branch(("!", "defined", guard), [Define(guard, Macro(None, ())), *top])]]


def parse_definition(text: str) -> Define | None:
    """Parse what follows `#define`."""
    if not (match := _DEFINITION.match(text)):
        return None
    names = re.findall(r"[\w$]*\.{3}|[\w$]+", match[2] or "")
    parameters = None if match[2] is None else tuple("__VA_ARGS__..." if each == "..." else each for each in names)
    return Define(match[1], Macro(parameters, tokens_of(match[3])))


def _condition(name: str, rest: str) -> Tokens:
    if name.endswith("def"):
        return (*(["!"] if name.endswith("ndef") else []), "defined", *tokens_of(rest)[:1])
    return ("1",) if name == "else" else tokens_of(rest)


def _simple(name: str, rest: str) -> Directive | None:
    if name in ("include", "include_next", "import"):
        return Include(rest, name == "include_next")
    if name == "define":
        return parse_definition(rest)
    if name == "undef" and rest:
        return Define(rest.split()[0], None)
    if name == "pragma" and (match := _POP_MACRO.match(rest)):
        return SaveOrRestore(match[2], match[1] == "pop")
    return None
