"""What the tests of Hopper's schedules share. The simulator has no `wgmma`, so they run under emulation."""

import re

import numpy as np
import pytest

import farm
from tests.support import assert_same
from tests.support.native import cuobjdump
from tests.workers.compiler.xla import by_xla, text_of


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.exhaustive)


def saved(program, folder, suffix):
    program.save(folder)
    return next(folder.rglob(f"*.{suffix}"))


def check(function, runs, shapes, folder, *, maps, tolerance=0, **options):
    """The code must use `wgmma`, and build `maps` tensor maps, or with None any. It must not be serialized or spill."""
    program = farm.compile(text_of(function, *runs[0], shapes=shapes), "sm_90", emulate=True, **options)
    sass = cuobjdump("--dump-sass", saved(program, folder, "cubin"))
    multiplies = re.findall(r"[HIQ]GMMA.*", sass)
    # Only the last instruction of a group names a scoreboard, unless each is waited for.
    assert 0 < 4 * sum("gsb0" in each for each in multiplies) <= len(multiplies)
    built = sass.count("UTMACCTL.IV")
    assert built > 0 if maps is None else built == maps
    for arrays in runs:
        got = program(*arrays)
        for have, want in zip(got if isinstance(got, tuple) else [got], by_xla(function, *arrays), strict=True):
            if tolerance:
                np.testing.assert_allclose(have.astype("f4"), want.astype("f4"), tolerance, tolerance)
            else:
                assert_same(have, want)
    assert not any(each["spill_bytes"] for each in program.metadata["device_functions"])
    return program
