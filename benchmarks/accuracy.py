"""The largest error of each approximated function over all f32, or with an argument N over every Nth."""

import sys

import numpy as np

from benchmarks.measuring import verdict
from farm.runtime import machine
from tests.workers.compiler.backends.test_approximations import FUNCTIONS, compiled, worst_error

AT_ONCE = 2**16


def main() -> None:
    step, verdicts = int(sys.argv[1]) if sys.argv[1:] else 1, []
    # The oldest CPU target has no fused multiply-add, and so rounds differently.
    for target in (machine.cpu_targets()[0], machine.cpu_targets()[-1]):
        for name, (_, reference, bound) in FUNCTIONS.items():
            program, offsets = compiled(name, target), np.arange(AT_ONCE, dtype=np.uint32) * np.uint32(step)
            runs = ((offsets + np.uint32(start)).view(np.float32) for start in range(0, 2**32, AT_ONCE * step))
            worst = max(worst_error(program, reference, x) for x in runs)
            verdicts.append(verdict(f"{name} on {target}", f"{worst:.2f} ULPs", worst <= bound))
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
