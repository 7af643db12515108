"""Expands the macros in the operand of an `#if` or an `#include`, as the C++ preprocessor does."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeAlias

Tokens: TypeAlias = tuple[str, ...]

_TOKEN = re.compile(r""""[^"]*"|'(?:\\.|[^'\\])*'|\.?\d[\w.']*|[\w$]+|##|<<|>>|&&|\|\||[<>=!]=|\S""")
# Macros can double their text at each level, so an expansion is given up after this many tokens.
_MAX_STEPS = 20_000


class Macro(NamedTuple):
    # This is None for a macro that takes no arguments. A last parameter that takes all the rest ends in `...`.
    parameters: Tokens | None
    body: Tokens


class Unexpandable(Exception):
    """The text is not valid, or is too long."""


class _Token(NamedTuple):
    text: str
    # The token came from these macros, which therefore do not expand it again.
    origins: frozenset[str] = frozenset()


def tokens_of(text: str) -> Tokens:
    return tuple(_TOKEN.findall(text))


def expand(tokens: Tokens, macro_named: Callable[[str], Macro | None]) -> list[str]:
    """Expand every macro, except the operand of `defined` and a header's name in `__has_include(<...>)`."""
    return [token.text for token in _Expansion(macro_named).of(map(_Token, tokens))]


class _Expansion:
    def __init__(self, macro_named: Callable[[str], Macro | None]) -> None:
        self._macro_named = macro_named
        self._steps = 0

    def of(self, tokens: Iterable[_Token]) -> list[_Token]:
        # The next token is the last of `pending`.
        pending, done = list(tokens)[::-1], list[_Token]()
        while pending:
            if (steps := self._steps + 1) > _MAX_STEPS:
                raise Unexpandable
            self._steps, token = steps, pending.pop()
            macro = None if token.text in token.origins else self._macro_named(token.text)
            following = [each.text for each in pending[:-3:-1]]
            if token.text == "defined":
                done += [token, *(pending.pop() for _ in following[: 2 if following[:1] == ["("] else 1])]
            elif token.text.startswith("__has_include") and following == ["(", "<"]:
                done.append(token)
                while pending and done[-1].text != ">":
                    done.append(pending.pop())
            elif macro and (macro.parameters is None or following[:1] == ["("]):
                arguments = {} if macro.parameters is None else _take_arguments(pending, macro.parameters)
                origins = token.origins | {token.text}
                replaced = self._substitute(macro.body, arguments)
                pending += [_Token(each.text, each.origins | origins) for each in reversed(replaced) if each.text]
            else:
                done.append(token)
        return done

    def _substitute(self, body: Tokens, arguments: dict[str, list[_Token]]) -> list[_Token]:
        result: list[_Token] = []
        for before, text, after in zip(("", *body), body, (*body[1:], ""), strict=False):
            if text == "##" or (text == "#" and after in arguments):
                continue
            if text not in arguments:
                piece = [_Token(text)]
            elif before == "#":
                piece = [_Token('"' + "".join(each.text for each in arguments[text]) + '"')]
            elif "##" in (before, after):
                piece = arguments[text] or [_Token("")]
            else:
                piece = self.of(arguments[text])
            if before == "##" and result:
                # A comma is pasted only to drop it before an empty `__VA_ARGS__`.
                left = result.pop()
                is_kept = left.text == "," and piece[0].text
                piece = [left, *piece] if is_kept else [_Token(left.text.strip(",") + piece[0].text), *piece[1:]]
            result += piece
        return result


def _take_arguments(pending: list[_Token], parameters: Sequence[str]) -> dict[str, list[_Token]]:
    """Take a parenthesized list off the end of `pending`, and return each parameter's tokens."""
    pending.pop()
    arguments: list[list[_Token]] = [[]]
    most, depth = len(parameters) if parameters and parameters[-1].endswith("...") else None, 0
    while pending:
        token = pending.pop()
        if (depth := depth + (token.text == "(") - (token.text == ")")) < 0:
            arguments += [[]] * len(parameters)
            return {name.removesuffix("..."): each for name, each in zip(parameters, arguments, strict=False)}
        if token.text == "," and not depth and len(arguments) != most:
            arguments.append([])
        else:
            arguments[-1].append(token)
    raise Unexpandable
