"""Matches the arguments of a JAX function to the tensors of a weight file, by name.

JAX names each argument of `main` by its path, such as `params['encoder']['w']`, and a checkpoint calls the same tensor
`encoder.w` or `params/encoder/w`. The parser binds arguments by these rules, and the client picks what to send by them.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from workers.spec.weights import SuppliedTensor

# An argument with this attribute is the weight that the attribute names.
WEIGHT_ATTRIBUTE = "farm.weight"
_STEP = r"""\.(\w+)|\['((?:[^'\\]|\\.)*)'\]|\["([^"]*)"\]|\[(?:<flat index )?(\w+)>?\]"""
_PATH = rf"(?P<first>\w+)(?:{_STEP})*+"


@dataclass(frozen=True)
class ArgumentPath:
    """Where a tensor is among a function's arguments: `root` is a parameter, and `steps` lead to a leaf of it."""

    root: tuple[str, ...]
    steps: tuple[str, ...]

    @staticmethod
    def parse(name: str) -> "ArgumentPath | None":
        if not (match := re.fullmatch(_PATH, name)):
            return None
        steps = [match["first"], *("".join(groups) for groups in re.findall(_STEP, name[match.end("first") :]))]
        # Each item of `*args` or `**kwargs` is a parameter of its own.
        depth = 2 if steps[0] in ("args", "kwargs") else 1
        return ArgumentPath(tuple(steps[:depth]), tuple(steps[depth:]))

    @property
    def spellings(self) -> list[str]:
        """The names that a file may have for it, longest first."""
        paths = [self.root + self.steps, self.steps]
        if self.root[0] == "kwargs":
            paths.insert(1, self.root[1:] + self.steps)
        # Flax wraps a model's parameters in {"params": …}, and checkpoints often leave that out.
        if self.steps[:1] == ("params",):
            paths.append(self.steps[1:])
        return [dotted(".".join(path)) for path in paths if path]


def dotted(name: str) -> str:
    return name.replace("/", ".")


def match_arguments(paths: Mapping[int, ArgumentPath], table: Mapping[str, SuppliedTensor]) -> dict[int, str]:
    """Return a tensor's name for each argument that is a weight, by the argument's position.

    A parameter is bound whole or not at all. So if only some of its leaves match, the others get the names that they
    would have in the file, for the caller to report as missing.
    """
    by_spelling = {
        dotted(name): name for name in sorted(table, reverse=True) if table[name].digest and table[name].file
    }
    found: dict[int, str] = {}
    # For each parameter that has a match, this says which of the spellings the file uses.
    styles: dict[tuple[str, ...], int] = {}
    for position, path in paths.items():
        for style, spelling in enumerate(path.spellings):
            if (name := by_spelling.get(spelling)) and (path.steps or not table[name].is_found):
                found[position] = name
                styles.setdefault(path.root, style)
                break
    return {
        position: found.get(position) or path.spellings[: styles[path.root] + 1][-1]
        for position, path in paths.items()
        if path.root in styles
    }
