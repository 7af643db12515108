"""What the tests of seeded shapes share. `make test` runs the first few seeds, and `make emulate` all 200."""

import numpy as np
import pytest

SEEDS = 200
# Between them, these have every row of the table of matrix instructions.
EMULATED = ("sm_80", "gfx942", "sm_90", "gfx1100", "sm_89", "gfx90a", "sm_75", "gfx1201", "gfx950", "gfx908")


def seeds(*quick):
    """Return each seed with its targets: both simulators, and one GPU under emulation.

    `quick` says, for each of the first seeds, which of these `make test` runs. A GPU is given there as "gpu".
    """
    cases = []
    for seed in range(SEEDS):
        targets = {"sim": "sim", "sim64": "sim64", "gpu": EMULATED[seed % len(EMULATED)]}
        if sample := [targets.pop(name) for name in (quick[seed] if seed < len(quick) else ())]:
            cases.append(pytest.param(seed, sample, id=f"{seed}-sample"))
        cases.append(pytest.param(seed, list(targets.values()), id=str(seed), marks=pytest.mark.exhaustive))
    return cases


def size(chance, most):
    """A size up to `most`, which is often a whole number of tiles or of vectors, or one off that."""
    unit = int(chance.choice([1, 8, 16, 64]))
    whole = unit * int(chance.integers(1, max(most // unit, 1) + 1))
    return max(min(whole + int(chance.choice([0, 0, 0, 0, -1, 1])), most), 1)


def small_integers(chance, shape, dtype):
    """Every type holds these, and their sums are exact in any order, so one misplaced element shows."""
    return chance.integers(0 if np.dtype(dtype).kind == "u" else -4, 5, shape).astype(dtype)
