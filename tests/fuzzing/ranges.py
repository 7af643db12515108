"""What is known of a float tensor's elements, which is how the generator proves that an op never rounds.

Arithmetic that never rounds gives the same result in any order, with or without fused multiply-adds. So results are
compared exactly, and may feed comparisons, sorts and indices.
"""

import math
from dataclasses import dataclass

import ml_dtypes


@dataclass(frozen=True)
class Range:
    """Each finite element is a multiple of `step`, a power of two, and no larger in magnitude than `bound`."""

    bound: float = 1
    step: float = 1

    def __add__(self, other):
        return Range(self.bound + other.bound, min(self.step, other.step))

    def __mul__(self, other):
        return Range(self.bound * other.bound, self.step * other.step)

    def __or__(self, other):
        return Range(max(self.bound, other.bound), min(self.step, other.step))

    def __le__(self, other):
        return self.bound <= other.bound and self.step >= other.step

    def summed(self, terms):
        """The range of a sum of this many terms, and of each of its partial sums."""
        return Range(self.bound * max(terms, 1), self.step)

    def rounded(self):
        return Range(math.ceil(self.bound))

    def fits(self, dtype):
        """Whether the type holds every such number exactly, and none as a subnormal, which XLA would flush."""
        limits = ml_dtypes.finfo(dtype)
        has_digits = self.bound <= self.step * 2 ** (limits.nmant + 1)
        return has_digits and self.bound <= float(limits.max) and self.step >= float(limits.smallest_normal)
