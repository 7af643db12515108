"""Finds the user's headers that one shard reads, by following its directives with its defines and its architecture.

The compiler is given these headers and no others, so a binary cannot depend on a file that its key leaves out. The
client may have no toolchain, so it does not know the macros of the toolchain's own headers. Where a condition depends
on one, every branch that may be taken is followed, and afterwards a macro may have any definition that they left.
"""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from farm.frontends.cuda.conditions import evaluate
from farm.frontends.cuda.directives import (
    Branch,
    Define,
    Directive,
    Include,
    SaveOrRestore,
    parse_definition,
    parse_directives,
)
from farm.frontends.cuda.macros import Macro, Tokens, Unexpandable, expand, tokens_of
from farm.frontends.cuda.source_tree import Found, SourceTree, TreeFile
from workers.spec.languages.cuda import Cuda

Answer = TypeVar("Answer")
# These are the definitions that a macro may have at some point. None means that the user's code has not defined it.
Definitions = frozenset[Macro | None]

# NVRTC or the toolchain's headers may define a name that matches this. A test checks it against all their headers.
TOOLCHAIN_MACRO = re.compile(
    r"""_\w*|(cu[A-Zd]|Cub|CUDA[A-Z]*_|CUDA[A-Z]+$|CU_|CUB_|THRUST_|NV_|NVTX3_|CCCL_|LIBCUDACXX_|PFN_|FATBIN|FP_|FLT_|L?DBL_)\w*
      | (M_|va_|MAKE_\w+ARY_COMPOSITE|RESOURCE_ABI_)\w* | U?INT(MAX|\d+)_C | \w+_INCLUDED
      | ([SU]?CHAR|U?SHRT|U?L?LONG|U?INT(_FAST|_LEAST|PTR|MAX)?\d*|SIZE|PTRDIFF)_(MIN|MAX|BIT)
      | HUGE_VALF?|NULL|NAN|INFINITY|NOMINMAX|STD|THROWBADALLOC|MAX_PLANES|LOAD_ENVREG|EXCLUDE_FROM_RTC
      | IF_DEVICE_OR_CUDACC|alloca|assert|atexit|offsetof|warpSize|isEglSupported""",
    re.VERBOSE,
)
_STANDARDS = {"03": "199711L", "11": "201103L", "14": "201402L", "17": "201703L", "20": "202002L"}
_HEADER_NAME = re.compile(r'"([^"]*)"|<([^>]*)>')
_UNDEFINED: Definitions = frozenset([None])
# These bound the work on headers that include themselves without end. The compiler reports such a source.
_MAX_DEPTH, _MAX_DIRECTIVES = 100, 1_000_000
# One condition is tried with at most this many choices among its macros' definitions.
_MAX_CHOICES = 256


class IncludeFinder:
    """Finds headers for many shards of one source, and walks once for all that agree on the macros that mattered."""

    def __init__(self, tree: SourceTree) -> None:
        self.tree = tree
        self._parse = functools.cache(lambda file: parse_directives(file.text, file.path))
        # The outer key is the names that a walk looked up, and the inner one is those of them that were predefined.
        self._walks: dict[frozenset[str], dict[frozenset[Define], list[TreeFile]]] = {}

    def headers(self, settings: Cuda, target: str) -> list[TreeFile]:
        """Return the headers in the order of their paths."""
        predefined = _predefined(settings, target)
        for names, walks in self._walks.items():
            if (known := walks.get(frozenset(each for each in predefined if each.name in names))) is not None:
                return known
        walk = _Walk(self.tree, self._parse, {each.name: frozenset([each.macro]) for each in predefined})
        with contextlib.suppress(RecursionError):
            walk.follow(self._parse(self.tree.source), [Found(self.tree.source, 0)])
        headers = sorted(walk.read, key=lambda file: file.path)
        relevant = frozenset(each for each in predefined if each.name in walk.looked_up)
        self._walks.setdefault(frozenset(walk.looked_up), {})[relevant] = headers
        return headers


def _predefined(settings: Cuda, target: str) -> list[Define]:
    standard = next((flag[-2:] for flag in reversed(settings.flags) if flag.startswith("--std=")), "17")
    builtin = dict.fromkeys(("__CUDACC__", "__CUDACC_RTC__"), "1")
    builtin |= {"__CUDA_ARCH__": re.sub(r"\D", "", target) + "0", "__cplusplus": _STANDARDS[standard]}
    return [each for item in (builtin | settings.defines).items() if (each := _definition(*item))]


@functools.lru_cache(maxsize=4096)
def _definition(name: str, value: str) -> Define | None:
    return parse_definition(f"{name} {value}")


class _Ambiguous(Exception):
    """The macro that is the exception's argument has several possible definitions, and none has been chosen."""


@dataclass
class _Walk:
    tree: SourceTree
    parse: Callable[[TreeFile], list[Directive]]
    macros: dict[str, Definitions]
    read: set[TreeFile] = field(default_factory=set)
    looked_up: set[str] = field(default_factory=set)
    # An include guard is the user's own, even if its name is one that the toolchain might use.
    guards: set[str] = field(default_factory=set)
    steps: int = 0

    def follow(self, directives: Sequence[Directive], stack: Sequence[Found]) -> None:
        """Carry out the directives of the last file on the `stack` of includes."""
        for directive in directives:
            if (steps := self.steps + 1) > _MAX_DIRECTIVES:
                return
            self.steps = steps
            match directive:
                case Define(name, macro):
                    self.macros[name] = frozenset([macro])
                case SaveOrRestore(name, restores):
                    source, destination = (f"saved {name}", name) if restores else (name, f"saved {name}")
                    self.macros[destination] = self.macros.get(destination, frozenset()) | self.definitions(source)
                case Include():
                    self._include(directive, stack)
                case list():
                    self._branch(directive, stack)

    def definitions(self, name: str) -> Definitions:
        self.looked_up.add(name)
        return self.macros.get(name, _UNDEFINED)

    def find(self, operand: str, includer: Found, *, is_next: bool) -> Found | None:
        if not (name := _HEADER_NAME.match(operand)):
            return None
        beside = includer.file if name[1] and not is_next else None
        if found := self.tree.find(name[1] or name[2] or "", beside, includer.next_folder if is_next else 0):
            self.read.add(found.file)
        return found

    def _include(self, include: Include, stack: Sequence[Found]) -> None:
        operands = {include.operand}
        if not _HEADER_NAME.match(include.operand):
            spelled = self._answers(tokens_of(include.operand), stack[-1], lambda tokens, _: "".join(tokens))
            operands = {each for each in spelled if each}
        before, outcomes = self.macros, []
        for operand in sorted(operands):
            self.macros = dict(before) if len(operands) > 1 else before
            if (found := self.find(operand, stack[-1], is_next=include.is_next)) and len(stack) < _MAX_DEPTH:
                self.follow(self.parse(found.file), [*stack, found])
            outcomes.append(self.macros)
        self.macros = functools.reduce(self._merged, outcomes or [before])

    def _branch(self, branches: Sequence[Branch], stack: Sequence[Found]) -> None:
        outcomes = []
        for branch in branches:
            if guard := branch.guard:
                self.guards.add(guard)
            if (holds := self._holds(branch.condition, stack[-1])) is False:
                continue
            if holds:
                self.follow(branch.body, stack)
                break
            otherwise, self.macros = self.macros, dict(self.macros)
            self.follow(branch.body, stack)
            outcomes.append(self.macros)
            self.macros = otherwise
            if guard:
                # The guard is now defined either way, so the next include of this header needs no walk.
                self.macros[guard] = self.definitions(guard) - _UNDEFINED or _UNDEFINED
        self.macros = functools.reduce(self._merged, outcomes, self.macros)

    def _holds(self, condition: Tokens, file: Found) -> bool | None:
        """Return a condition's value if that is known and the same for every choice, and otherwise None."""
        seen = set()
        for value in self._answers(condition, file, evaluate):
            seen.add(bool(value))
            if value is None or len(seen) > 1:
                return None
        return seen.pop()

    def _merged(self, one: dict[str, Definitions], other: dict[str, Definitions]) -> dict[str, Definitions]:
        differing = {name for name, _ in one.items() ^ other.items()}
        return one | {name: one.get(name, _UNDEFINED) | other.get(name, _UNDEFINED) for name in differing}

    def _answers(
        self, tokens: Tokens, file: Found, answer: Callable[[list[str], "_Choice"], Answer]
    ) -> Iterator[Answer | None]:
        """Expand tokens with each choice among their macros' definitions, and yield the answers. None is unknown."""
        choices = [_Choice(self, file, {})]
        for _ in range(_MAX_CHOICES):
            choice = choices.pop()
            try:
                yield answer(expand(tokens, choice.macro_named), choice)
            except _Ambiguous as ambiguous:
                (name,) = ambiguous.args
                # A set's order differs between processes, and must not decide which choices the limit leaves out.
                possible = sorted(self.definitions(name), key=repr)
                choices += [_Choice(self, file, {**choice.chosen, name: each}) for each in possible]
            except (Unexpandable, RecursionError):
                yield None
            if not choices:
                return
        yield None


@dataclass(frozen=True)
class _Choice:
    """The macros at one directive of a file, where some of those that have several definitions have been given one."""

    walk: _Walk
    file: Found
    chosen: Mapping[str, Macro | None]

    def macro_named(self, name: str) -> Macro | None:
        if name in self.chosen:
            return self.chosen[name]
        macro, *others = self.walk.definitions(name)
        if others:
            raise _Ambiguous(name)
        return macro

    def is_defined(self, name: str) -> bool | None:
        if self.macro_named(name) or name == "__has_include":
            return True
        return None if TOOLCHAIN_MACRO.fullmatch(name) and name not in self.walk.guards else False

    def has_include(self, operand: str, *, is_next: bool) -> bool | None:
        # A header that the user does not have may be the toolchain's.
        return True if self.walk.find(operand, self.file, is_next=is_next) else None
