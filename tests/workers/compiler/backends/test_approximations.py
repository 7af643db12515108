"""The errors that docs/schedules.md states for f32 functions on a CPU."""

import numpy as np
import pytest
from scipy import special

import farm
from farm.runtime import machine
from tests.support import chain, one_op

# The op, its reference in f64, and its bound in ULPs.
FUNCTIONS = {
    "exp": ("stablehlo.exponential", np.exp, 1.5),
    "expm1": ("stablehlo.exponential_minus_one", np.expm1, 2.5),
    "log": ("stablehlo.log", np.log, 1.5),
    "log1p": ("stablehlo.log_plus_one", np.log1p, 2),
    "sin": ("stablehlo.sine", np.sin, 2),
    "cos": ("stablehlo.cosine", np.cos, 2),
    "tanh": ("stablehlo.tanh", np.tanh, 7),
    "erf": ("chlo.erf", special.erf, 8),
}
SPECIALS = np.float32([0, -0.0, np.inf, -np.inf, np.nan, 1, -1, 1e-45, 88.72283, 88.72284, -103.9, -104.1, 2**20, 3e38])


def worst_error(program, reference, x):
    """In ULPs. A result that is not finite, or is zero, must be the right one, with its sign."""
    with np.errstate(all="ignore"):
        got, exact = program(x), reference(x.astype(np.float64))
        rounded = exact.astype(np.float32)
        is_plain = np.isfinite(rounded) & (exact != 0)
        np.testing.assert_array_equal(got[~is_plain], rounded[~is_plain])
        np.testing.assert_array_equal(np.signbit(got[exact == 0]), np.signbit(exact[exact == 0]))
        ulps = np.ldexp(1.0, np.maximum(np.frexp(exact[is_plain])[1] - 24, -149))
        return (np.abs(got[is_plain] - exact[is_plain]) / ulps).max(initial=0)


def compiled(name, target):
    return farm.compile(one_op(FUNCTIONS[name][0], ["tensor<?xf32>"], "tensor<?xf32>"), target)


@pytest.mark.parametrize("target", sorted({machine.cpu_targets()[0], machine.cpu_targets()[-1]}))
@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_error_is_within_its_bound(name, target):
    x = np.concatenate([SPECIALS, np.arange(0, 2**32, 4099, np.uint32).view(np.float32)])
    assert worst_error(compiled(name, target), FUNCTIONS[name][1], x) <= FUNCTIONS[name][2]


def test_an_element_does_not_depend_on_its_neighbours():
    program, x = compiled("sin", "host"), np.linspace(-9, 9, 67, dtype=np.float32)
    beside_huge = np.where(np.arange(67) % 2, np.float32(1e30), x)
    assert program(beside_huge)[::2].tolist() == program(x)[::2].tolist()


def test_a_kernel_with_a_thousand_calls_leaves_them_to_libm():
    x, source = np.linspace(-3, 3, 99, dtype=np.float32), chain(1000)
    assert farm.compile(source)(x).tolist() == farm.compile(source, approximate_math=False)(x).tolist()
