"""Finds the names by which a source asks for weights, so that only those tensors of a file are hashed and sent.

The parser has the last word on what is a weight. This may list a name too many, and never one too few.
"""

import re
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass

from farm.weights.bytecode_names import names_in_bytecode
from workers.compiler.frontend.parse.formats import is_binary
from workers.spec.weight_names import WEIGHT_ATTRIBUTE, ArgumentPath, dotted
from workers.spec.weights import EXTRACTED_PREFIX

STRING = rb'"(?:[^"\\\n]++|\\.)*+"'
RESOURCE_NAME = rb"(?:[\w$.]++|%b)" % STRING
# Patterns are left for `re` to compile on first use, since most builds never need them.
_NAMES = (
    rb"dense_resource\s*<\s*(?P<used>%(name)b)"
    rb'|[{,]\s*(?P<defined>%(name)b)\s*:\s*"0x'
    rb'|"?farm\.weight"?\s*(?:\(\s*\)[^}]*?\bname\s*)?=\s*(?P<declared>%(string)b)'
    rb"|loc\s*\(\s*(?P<location>%(string)b)(?!\s*:)"
    rb"|//.*|%(string)b" % {b"name": RESOURCE_NAME, b"string": STRING}
)
_ESCAPES = {b"n": b"\n", b"t": b"\t"}


@dataclass(frozen=True)
class SourceNames:
    # The source cannot be built without the weights that it declares.
    declared: set[str]
    # Any of these may be the path of an argument, which is a weight only if a tensor has its name.
    paths: list[ArgumentPath]

    def used(self, tensors: Collection[str], *, has_whole_arguments: bool) -> set[str]:
        """Return the tensors that it may use. An argument that is one array counts with `has_whole_arguments`."""
        spellings = {each for path in self.paths if path.steps or has_whole_arguments for each in path.spellings}
        return {name for name in tensors if name in self.declared or dotted(name) in spellings}

    @property
    def has_pytrees(self) -> bool:
        return any(path.steps for path in self.paths)


def names_in(code: bytes) -> SourceNames:
    if is_binary(code):
        locations, resources = names_in_bytecode(code)
        # Which strings the attributes hold is not known without parsing the ops.
        has_attribute = WEIGHT_ATTRIBUTE in locations
        declared = {*resources, *(locations if has_attribute else ())}
    else:
        found: dict[str, set[str]] = defaultdict(set)
        for match in re.finditer(_NAMES, code):
            if kind := match.lastgroup:
                found[kind].add(unquoted(match[kind]))
        locations, declared = list(found["location"]), (found["used"] - found["defined"]) | found["declared"]
    paths = filter(None, map(ArgumentPath.parse, locations))
    return SourceNames(
        {name for name in declared if name != "__elided__" and not name.startswith(EXTRACTED_PREFIX)},
        # JAX names results as it does arguments.
        [path for path in paths if path.root != ("result",)],
    )


def unquoted(token: bytes) -> str:
    """Return the text of one of MLIR's identifiers or strings."""

    def unescaped(escape: re.Match[bytes]) -> bytes:
        return bytes.fromhex(escape[1].decode()) if escape[1] else _ESCAPES.get(escape[2], escape[2])

    inner = token[1:-1] if token.startswith(b'"') else token
    return re.sub(rb"\\(?:([0-9a-fA-F]{2})|(.))", unescaped, inner).decode(errors="replace")
