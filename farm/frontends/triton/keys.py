"""Checks one target's keys against the function that they name, and fills in what its autotuner lists."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from farm.frontends.languages.front_end import Keys
from farm.frontends.triton.candidates import Candidates
from farm.spec.kernels import BadOption
from workers.spec.languages.triton import OPTIONS, check_options
from workers.spec.spelling import suggest

_LINE_INFO = ("relative", "absolute", "none")
# Each of these keys has a value of these types, which messages describe so.
_KINDS: dict[str, tuple[Any, str]] = {
    "function": (str, "text in quotes"),
    "fill_cache": (bool, "true or false"),
    "configs": (list | tuple, "a list of tables, such as [{ BLOCK = 64, num_warps = 4 }]"),
    "python_path": (list | tuple, "a list of folders"),
    "grid": (str | int | list | tuple, 'up to three formulas, such as ["cdiv(N, BLOCK)"]'),
}


def check_forms(keys: Keys) -> None:
    """Raise for a mistake that shows without the user's Python."""
    for key, (kinds, wording) in _KINDS.items():
        if key in keys and not isinstance(keys[key], kinds):
            raise BadOption(f"`{key}` must be {wording}", (key,))
    if not all(isinstance(each, Mapping) for each in keys.get("configs", ())):
        raise BadOption(f"`configs` must be {_KINDS['configs'][1]}", ("configs",))
    if keys.get("line_info", _LINE_INFO[0]) not in _LINE_INFO:
        raise BadOption(f"`line_info` must be one of {', '.join(_LINE_INFO)}", ("line_info",))
    if "candidates" in keys and "grid" not in keys:
        raise BadOption(
            '`farm tune` needs a `grid` to launch the candidates, such as ["cdiv(N, BLOCK)"]', ("candidates",)
        )


def completed(keys: Keys, function: Mapping[str, Any]) -> Keys:
    """Return the keys with the autotuner's configurations in them. `function` is the child's description."""
    given = {*keys.get("constants", ()), *(keys.keys() & OPTIONS.keys())}
    # What the manifest gives takes the place of the autotuner's value, and may leave two configurations the same.
    reduced = ({name: value for name, value in each.items() if name not in given} for each in function["configs"])
    configs = list({repr(each): each for each in reduced}.values())
    keys = dict(keys)
    if keys.get("candidates") == "autotune":
        if configs == [{}]:
            raise BadOption("the function has no `@triton.autotune` that leaves anything to choose", ("candidates",))
        keys["candidates"] = configs
    elif not keys.keys() & {"configs", "candidates"} and configs != [{}]:
        keys["configs"] = configs
    for name in keys.get("signature", ()):
        _check_name(name, function["arguments"], function, ("signature", name))
    for path, name, value in _settings(keys):
        _check_value(value, path)
        if name in OPTIONS and name not in function["constants"]:
            try:
                check_options({name: value})
            except ValueError as error:
                raise BadOption(str(error), path) from None
        else:
            _check_name(name, function["constants"], function, path)
    return keys


def _settings(keys: Keys) -> Iterator[tuple[tuple[str, ...], str, Any]]:
    """Yield each value that a constant or an option is given, after the path of its key and its name."""
    lists: dict[tuple[str, ...], Any] = {("constants", name): each for name, each in keys.get("constants", {}).items()}
    lists |= {(name,): keys[name] for name in OPTIONS if name in keys}
    for path, given in lists.items():
        yield from ((path, path[-1], each) for each in (given if isinstance(given, list | tuple | range) else [given]))
    tables = {"configs": keys.get("configs", ())}
    if "candidates" in keys:
        tables["candidates"] = Candidates.read(keys["candidates"]).tables()
    for key, listed in tables.items():
        yield from (((key,), name, value) for table in listed for name, value in table.items())


def _check_name(name: str, known: Sequence[str], function: Mapping[str, Any], path: tuple[str, ...]) -> None:
    if name in known:
        return
    if name in function["constants"]:
        raise BadOption(f"{name} is a `tl.constexpr`, so it belongs in `constants`", path)
    if name in function["arguments"]:
        raise BadOption(f"{name} is not a `tl.constexpr`, so it belongs in `signature`", path)
    advice = suggest(str(name)[:80], known, f"Those here are {', '.join(known) or 'none'}.")
    raise BadOption(f"{function['function']} has no parameter {name!a:.80}. {advice}", path)


def _check_value(value: Any, path: tuple[str, ...]) -> None:
    if isinstance(value, list | tuple):
        for each in value:
            _check_value(each, path)
        return
    is_python = isinstance(value, dict) and isinstance(value.get("python"), str) and value.keys() <= {"python", "label"}
    if not (is_python or value is None or isinstance(value, int | float | str)):
        example = '{ python = "tl.float16" }'
        raise BadOption(f"a constant is a number, a boolean, text, or an expression such as {example}", path)
