"""The samples of two programs that took turns on the device, and what they say of which is faster.

A machine's speed drifts, so samples are compared only with those of the same measurement.
"""

import math
import statistics
from typing import NamedTuple

from pydantic import BaseModel

# Half of the normal distribution's 99th percentile, for the sign test's bound on a median.
_CONFIDENCE = 1.163
_LEAST_SECONDS = 1e-9


class Effort(NamedTuple):
    """A measurement goes on until it has taken this long and has had this many turns."""

    seconds: float
    turns: int


class Speedup(NamedTuple):
    """The median of the turns' ratios. With enough turns, the true one is 99% sure to reach `at_least`."""

    median: float
    at_least: float

    def is_gain(self, least: float) -> bool:
        return self.median >= least and self.at_least > 1


class Measurement(BaseModel):
    # Each has a sample for each turn, as `Run.sample` gives it: the whole call's seconds, and perhaps each kernel's.
    base: list[list[float]]
    trial: list[list[float]]
    # Other processes took a good share of the cores meanwhile.
    is_busy: bool = False

    @property
    def times_kernels(self) -> bool:
        return len(self.base[0]) > 1

    def seconds(self, kernel: int | None = None) -> float:
        """Return the base's least time in a kernel, which is given by its number, or with None in the whole call."""
        return min(sample[self._column(kernel)] for sample in self.base)

    def speedup(self, kernel: int | None = None) -> Speedup:
        """Compare a kernel's times if they are known, and otherwise the whole call's."""
        at, pairs = self._column(kernel), zip(self.base, self.trial, strict=True)
        ratios = sorted(max(base[at], _LEAST_SECONDS) / max(trial[at], _LEAST_SECONDS) for base, trial in pairs)
        rank = max(int(len(ratios) / 2 - _CONFIDENCE * math.sqrt(len(ratios)) - 0.5), 0)
        return Speedup(statistics.median(ratios), ratios[rank])

    def undisturbed_speedup(self, kernel: int | None = None) -> float:
        """Compare the quickest samples of each. Noise only adds time, so a few turns tell this better than a median."""
        at = self._column(kernel)
        base, trial = (sorted(sample[at] for sample in each)[len(each) // 6] for each in (self.base, self.trial))
        return max(base, _LEAST_SECONDS) / max(trial, _LEAST_SECONDS)

    def _column(self, kernel: int | None) -> int:
        return 1 + kernel if kernel is not None and self.times_kernels else 0
