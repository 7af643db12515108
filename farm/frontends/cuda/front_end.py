"""Turns a `.cu` file and one combination of its keys into the source, the settings and the headers of each shard."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from farm.frontends.cuda.includes import IncludeFinder
from farm.frontends.cuda.source_tree import SourceTree
from farm.frontends.languages.front_end import FrontEnd, Keys, SourceFile, Variant
from farm.spec.kernels import BadOption, Origin
from workers.spec.languages.cuda import Cuda, as_code
from workers.spec.spelling import suggest

_PLACEHOLDER = re.compile(r"\{([A-Za-z_]\w*)\}")


class CudaFrontEnd(FrontEnd):
    keys = ("defines", "instantiations", "template_arguments", "include_dirs", "flags")
    multiplied = ("defines.*", "instantiations", "template_arguments.*")
    # A precompiled header serves only one set of defines.
    outermost = ("defines",)

    def variants(self, file: SourceFile, combinations: Sequence[Mapping[str, Keys]]) -> Iterator[Variant]:
        # Each file is read once, so the bytes that are hashed are the bytes that are scanned and sent.
        finders: dict[tuple[str, ...], IncludeFinder] = {}
        for combination in combinations:
            shards, files, origins = {}, dict[str, bytes](), dict[str, Origin]()
            for target, keys in combination.items():
                if (folders := _texts(keys, "include_dirs")) not in finders:
                    finders[folders] = IncludeFinder(SourceTree(file, folders))
                tree = finders[folders].tree
                settings = _settings(keys, tree)
                headers = finders[folders].headers(settings, target)
                shards[target] = settings.model_copy(update={"files": {each.path: each.digest for each in headers}})
                files |= {each.digest: each.text for each in headers}
                origins |= {each.path: each.origin for each in headers}
            yield Variant(tree.source.text, shards, Origin(file.label, tree.source.text, others=origins), files)

    def label(self, key: str, item: Any, keys: Keys) -> str | None:
        if key != "instantiations":
            return None
        # The template's arguments are in the name already, and one instantiation needs no telling from others.
        spelled = " ".join(map(str, item)) if isinstance(item, list | tuple) else str(item)
        return _PLACEHOLDER.sub("", spelled) if len(keys[key]) > 1 else ""

    def for_one_kernel(self, keys: Keys) -> Keys:
        """Put all the instantiations into the one image."""
        together = _texts(keys, "instantiations")
        return {**keys, "instantiations": [together]} if together else keys


def _texts(keys: Keys, key: str) -> tuple[str, ...]:
    """Return the value of a key that takes a text or a list of them."""
    given = keys.get(key, ())
    listed = given if isinstance(given, list | tuple) else [given]
    if not all(isinstance(each, str | Path) for each in listed):
        raise BadOption(f"`{key}` must be text in quotes, or a list of such", (key,))
    return tuple(map(str, listed))


def _settings(keys: Keys, tree: SourceTree) -> Cuda:
    given = {
        "defines": keys.get("defines", {}),
        "instantiations": _instantiations(keys),
        "flags": _texts(keys, "flags"),
    }
    try:
        return Cuda.model_validate({"path": tree.source.path, "include_dirs": tree.include_dirs, **given})
    except ValidationError as error:
        problem = error.errors()[0]
        path = tuple(part for part in problem["loc"][:2] if isinstance(part, str))
        raise BadOption(f"`{'.'.join(path)[:100]}`: {problem['msg'].removeprefix('Value error, ')}", path) from None


def _instantiations(keys: Keys) -> list[str]:
    """Return the instantiations, with each `{NAME}` replaced by that template argument."""
    arguments, patterns = keys.get("template_arguments", {}), _texts(keys, "instantiations")
    for name in arguments:
        if not isinstance(arguments[name], str | int | float):
            raise BadOption(f"the template argument {name} must be text or a number", ("template_arguments", name))
        if not any(f"{{{name}}}" in pattern for pattern in patterns):
            message = f"no instantiation uses the template argument {name}: write {{{name}}} in its place there"
            raise BadOption(message, ("template_arguments", name))

    def argument(placeholder: re.Match[str]) -> str:
        if (name := placeholder[1]) not in arguments:
            advice = suggest(name, arguments, f"Add `template_arguments.{name} = [...]`.")
            raise BadOption(f"{{{name}}} is not a template argument. {advice}", ("instantiations",))
        return str(arguments[name]).lower() if isinstance(arguments[name], bool) else str(as_code(arguments[name]))

    return [_PLACEHOLDER.sub(argument, pattern).strip() for pattern in patterns]
