"""Reads the key `candidates`: the configurations among which `farm tune` chooses. The first is the default.

candidates = [{ BLOCK = 64, num_warps = 4 }, { BLOCK = 128, num_warps = 8 }]        these two
candidates = { BLOCK = [64, 128], num_warps = [4, 8] }                              all four
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from farm.spec.kernels import BadOption
from workers.spec.tuning import Config, Tunable, check_config, spelled

_FORMS = '`candidates` is a table of lists, a list of tables, or "autotune"'


@dataclass(frozen=True)
class Candidates:
    # This has the constants and the options of each that was listed whole, or else only of the default.
    listed: list[Mapping[str, Any]]
    # Any mix of these is a candidate too.
    choices: Mapping[str, list[Any]]

    @staticmethod
    def read(given: Any) -> "Candidates":
        if isinstance(given, Mapping):
            choices = {name: list(each) if isinstance(each, list | tuple) else [each] for name, each in given.items()}
            candidates = Candidates([{name: each[0] for name, each in choices.items() if each}], choices)
        else:
            candidates = Candidates(list(given) if isinstance(given, list | tuple) else [], {})
        tables = candidates.tables()
        if not (tables and all(candidates.choices.values()) and all(isinstance(each, Mapping) for each in tables)):
            raise BadOption(_FORMS, ("candidates",))
        try:
            for table in tables:
                check_config(_config(table))
        except ValueError as error:
            raise BadOption(f"`candidates`: {error}", ("candidates",)) from None
        return candidates

    def tables(self) -> list[Mapping[str, Any]]:
        """Return tables that have every value of every candidate between them."""
        return [*self.listed, *({name: each} for name, values in self.choices.items() for each in values)]

    def find(self, config: Config) -> Mapping[str, Any] | None:
        """Return the constants and the options that a tuning file's configuration selects, if it selects any."""
        if not self.choices:
            return next((each for each in self.listed if spelled(_config(each)) == spelled(config)), None)
        found = dict(self.listed[0])
        for name, wanted in config.items():
            matches = [
                each for each in self.choices.get(name, ()) if spelled(_config({name: each})) == spelled({name: wanted})
            ]
            if not matches:
                return None
            found[name] = matches[0]
        return found

    def tunable(self, name: str, shape: str) -> Tunable:
        default, *others = map(_config, self.listed)
        knobs = [[_config({key: each}) for each in values[1:]] for key, values in self.choices.items() if values[1:]]
        return Tunable(name=name, shape=shape, default=default, others=others, knobs=knobs)


def label_of(value: Any) -> Any:
    """Return what stands for a constant in a name or in the tuning file."""
    if isinstance(value, Mapping):
        return value.get("label", value.get("python"))
    return ",".join(str(label_of(each)) for each in value) if isinstance(value, list | tuple) else value


def _config(table: Mapping[str, Any]) -> Config:
    return {name: label_of(value) for name, value in table.items()}
