"""Decides which configurations of one kernel to try next, from the speedups of those that have been tried.

    1. each change of each knob alone, and each of the other configurations
    2. the changes that gained, together
    3. one more change to the best so far, for as long as that gains

The order follows from the results alone, so a search resumes from a journal of those.
"""

import itertools
import json
from collections.abc import Iterator
from dataclasses import dataclass

from workers.spec.tuning import Config, Tunable, spelled

# A change counts as a gain from this speedup on.
_GAIN = 1.02
# A change that lost more than this alone is not tried again among others.
_LOSS = 0.95


@dataclass
class Search:
    tunable: Tunable
    # This is the kernel's position in the list that it came from, and so among a sample's times.
    number: int
    # This is its share of the whole call's time, as measured or as estimated.
    share: float
    # This has the speedup of each configuration that has been tried, by `spelled`. One that was dropped has 0.
    speedups: dict[str, float]

    @property
    def name(self) -> str:
        return self.tunable.name

    def untried(self) -> list[Config]:
        """Return the rest of the first step that is not finished. This is empty once the search is."""
        for step in (self._alone, self._together, self._neighbours):
            if waiting := {spelled(each): each for each in step() if spelled(each) not in self.speedups}:
                return list(waiting.values())
        return []

    def note(self, config: Config, speedup: float) -> None:
        self.speedups[spelled(config)] = speedup

    def finalists(self, count: int) -> list[Config]:
        """Return the best of those that gained."""
        ranked = sorted(self.speedups, key=self.speedups.__getitem__, reverse=True)[:count]
        return [self._ordered(json.loads(each)) for each in ranked if self.speedups[each] >= _GAIN]

    def _alone(self) -> Iterator[Config]:
        # The knobs take turns, so that a short budget has tried something of each.
        columns = [*(list(map(self._changed, knob)) for knob in self.tunable.knobs), self.tunable.others]
        return (each for row in itertools.zip_longest(*columns) for each in row if each)

    def _together(self) -> Iterator[Config]:
        best = sorted((max(knob, key=self._alone_speedup) for knob in self.tunable.knobs), key=self._alone_speedup)
        gains = [change for change in reversed(best) if self._alone_speedup(change) >= _GAIN]
        return map(self._changed, itertools.accumulate(gains, lambda so_far, change: so_far | change))

    def _neighbours(self) -> Iterator[Config]:
        # A best that gains little is mostly the luckiest of its equals, and its neighbours would be no better.
        for best in self.finalists(1):
            if self.speedups[spelled(best)] >= _GAIN**3 and best not in self.tunable.others:
                changes = itertools.chain.from_iterable(self.tunable.knobs)
                yield from (self._ordered(best | each) for each in changes if self._alone_speedup(each) >= _LOSS)

    def _alone_speedup(self, change: Config) -> float:
        return self.speedups[spelled(self._changed(change))]

    def _changed(self, change: Config) -> Config:
        """A configuration has only what differs from the default, and the schedule's name if there is one."""
        named = {name: value for name, value in self.tunable.default.items() if name == "schedule"}
        return self._ordered(named | change)

    def _ordered(self, config: Config) -> Config:
        return {name: config[name] for name in self.tunable.default if name in config} | config
