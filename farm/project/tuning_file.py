"""Reads and writes a tuning file, farm.tuning.toml, and turns its entries into the option `tuning` of each shard.

docs/tuning.md gives the format. Only the form is checked here. The compiler decides whether an entry is still offered.
"""

import contextlib
import dataclasses
import json
import re
import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from farm.errors import UsageError
from farm.files.atomic_file import replace_file
from farm.project.toml_positions import position_of
from farm.project.toml_scanner import MAX_WORD_LENGTH, first_excess
from farm.spec.kernels import Kernel, read_source
from farm.spec.reports import printable
from workers.spec.options import Options
from workers.spec.spelling import suggest
from workers.spec.targets import find_target
from workers.spec.tuning import Config, Setting, check_config, check_name, normal_form

FORMAT = 1
_HEADER = "# `farm tune` writes this file. Commit it. Of an entry, only `config` affects a build.\n"
_CONFLICT = re.compile(r"^(<{7}|={7}|>{7})(\s|$)", re.MULTILINE)


@dataclass(frozen=True)
class Winner:
    config: Config
    # The other fields are for people: the kernel's loops, and how much faster than its default it was.
    shape: str = ""
    speedup: float = 1


@dataclass
class TuningFile:
    path: Path
    # The keys are a manifest's kernel and a target, and then the name of one of that program's own kernels.
    winners: dict[tuple[str, str], dict[str, Winner]] = field(default_factory=dict)

    @property
    def kernel_names(self) -> set[str]:
        return {name for name, _ in self.winners}

    def applied_to(self, kernel: Kernel, name: str | None = None) -> Kernel:
        """Give each shard its own entries and no others, so that those of other shards change nothing in its key."""
        shards = {
            target: tuned_options(options, {part: each.config for part, each in winners.items()})
            for target, options in kernel.shards.items()
            if (winners := self.winners.get((name or kernel.name, target)))
        }
        if not shards:
            return kernel
        tuned = dataclasses.replace(kernel, shards={**kernel.shards, **shards})
        return kernel.client_side.with_tuning(tuned) if kernel.client_side else tuned

    def replace(self, kernel: str, target: str, winners: Mapping[str, Winner]) -> None:
        """Set one shard's entries, and save the file if that changes it. Others' edits since it was read are kept."""
        self.winners = read_tuning(self.path, may_be_absent=True).winners
        if self.winners.get((kernel, target), {}) != winners:
            updated = self.winners | {(kernel, target): dict(winners)}
            self.winners = {shard: each for shard, each in updated.items() if each}
            replace_file(self.path, self._text().encode())

    def _text(self) -> str:
        """Each entry is a table of its own, in sorted order, so that a diff or a merge touches only what changed."""
        tables = [f"{_HEADER}format = {FORMAT}\n"]
        for (kernel, target), winners in sorted(self.winners.items()):
            for name, winner in sorted(winners.items()):
                settings = ", ".join(f"{setting} = {_value(value)}" for setting, value in winner.config.items())
                tables.append(
                    f"[kernels.{_key(kernel)}.{target}.{name}]\nshape = {_value(winner.shape)}\n"
                    f"config = {{ {settings} }}\nspeedup = {winner.speedup:.2f}\n"
                )
        return "\n".join(tables)


def tuned_options(options: Options, configs: Mapping[str, Config]) -> Options:
    return options.model_copy(update={"tuning": normal_form(configs)})


def tuning_file_of(manifest: Path) -> Path:
    return manifest.with_suffix(".tuning.toml")


def read_tuning(path: Path, *, may_be_absent: bool = False) -> TuningFile:
    """Read a tuning file. One that is malformed is refused whole, with the line and the column of its fault."""
    if may_be_absent and not path.exists():
        return TuningFile(path)
    return _Reader(path).tuning_file()


def _key(name: str) -> str:
    return name if re.fullmatch(rf"[\w-]{{1,{MAX_WORD_LENGTH}}}", name, re.ASCII) else _value(name)


def _value(value: Setting) -> str:
    """JSON spells numbers, booleans and strings as TOML does, except that TOML has DEL escaped too."""
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")


class _Reader:
    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            self._text = read_source(path).decode("utf-8-sig")
            if conflict := _CONFLICT.search(self._text):
                line = self._text.count("\n", 0, conflict.start()) + 1
                raise self._error(f":{line}:1", "a merge has left a conflict here. Keep either side of each entry.")
            if excess := first_excess(self._text):
                raise self._error(f":{excess[0]}:{excess[1]}", excess[2])
            self._document = tomllib.loads(self._text)
        except UnicodeDecodeError:
            raise self._error("", "the file is not UTF-8 text. Save it as UTF-8.") from None
        except RecursionError:
            raise self._error("", "its values are nested too deeply") from None
        except tomllib.TOMLDecodeError as error:
            problem, _, where = str(error).rpartition(" (at ")
            place = "".join(f":{number}" for number in re.findall(r"\d+", where))
            raise self._error(place, f"{problem[:400]}. Correct or delete this entry.") from None

    def tuning_file(self) -> TuningFile:
        with self._at("format"):
            if type(number := self._document.get("format")) is not int or number < 1:
                raise ValueError(f"a tuning file starts with `format = {FORMAT}`")
            if number != FORMAT:
                raise ValueError(f"the file has format {number}, and this kernel-farm reads {FORMAT}: upgrade it")
        if unknown := self._document.keys() - {"format", "kernels"}:
            with self._at(key := min(unknown)):
                raise ValueError(f"unknown key {key[:80]!a}. {suggest(key[:200], ['kernels'])}")
        winners: dict[tuple[str, str], dict[str, Winner]] = {}
        for kernel in self._table("kernels"):
            for spelling in self._table("kernels", kernel):
                with self._at(*(at := ("kernels", kernel, spelling))):
                    if (shard := (kernel, find_target(spelling).name)) in winners:
                        raise ValueError(f"{shard[1]} is here twice")
                winners[shard] = {name: self._winner((*at, name)) for name in self._table(*at)}
                with self._at(*at):
                    normal_form({name: each.config for name, each in winners[shard].items()})
        return TuningFile(self._path, {shard: each for shard, each in winners.items() if each})

    def _winner(self, at: tuple[str, ...]) -> Winner:
        """Any other field is ignored, so that a later release can add one."""
        table = self._table(*at)
        with self._at(*at):
            check_name(at[-1])
        with self._at(*at, "config"):
            config = check_config(table.get("config"))
        shape, speedup = table.get("shape", ""), table.get("speedup", 1)
        with self._at(*at, "speedup" if isinstance(shape, str) else "shape"):
            if not (isinstance(shape, str) and isinstance(speedup, int | float) and 0 < speedup < 2**32):
                raise ValueError("`shape` is text, and `speedup` is a positive number")
        return Winner(config, shape, speedup)

    def _table(self, *path: str) -> dict[str, Any]:
        value = self._document
        for step in path:
            value = value.get(step, {})
        with self._at(*path):
            if not isinstance(value, dict):
                raise ValueError("an entry is a table, [kernels.KERNEL.TARGET.NAME]")
        return value

    @contextlib.contextmanager
    def _at(self, *path: str) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            line, column = position_of(self._text, path)
            raise self._error(f":{line}:{column}", str(error)) from None

    def _error(self, place: str, problem: str) -> UsageError:
        return UsageError(printable(f"{self._path}{place}: error [tuning]: {problem}"))
