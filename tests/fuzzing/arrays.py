"""The arrays that programs are called on, drawn from a NumPy generator."""

import numpy as np


def booleans(rng, shape):
    """Draw booleans. Some arrays are nearly all true or false, or every long `all` and `any` would agree."""
    rare = 1 / max(shape, default=2) if all(shape) else 0
    return np.asarray(rng.random(shape) < rng.choice([0.5, 0.5, rare, 1 - rare]))


def integers(rng, shape, dtype):
    limits = np.iinfo(dtype)
    if rng.random() < 0.25:
        array = rng.integers(limits.min, limits.max, shape, dtype, endpoint=True)
        return _plant(rng, array, [limits.min, limits.max, 0])
    array = rng.integers(max(limits.min, -9), 10, shape, dtype)
    return _plant(rng, array, [max(limits.min, -40), 33, 64])


def floats(rng, shape, dtype, within, with_nans):
    """Draw floats from a `Range`. Few are extreme, so that a maximum depends on every part of a long row."""
    steps = int(within.bound / within.step)
    array = np.asarray(rng.integers(-steps // 2, steps // 2, shape, endpoint=True) * within.step).astype(dtype)
    array = _plant(rng, array, [within.bound, -within.bound, within.bound - within.step])
    return _plant(rng, array, [np.nan, np.inf, -np.inf, -0.0]) if with_nans else array


def indices(rng, shape, dtype, extent):
    """Draw indices. Most are within `extent`, some are just outside, and a few are as large as the type allows."""
    limits = np.iinfo(dtype)
    array = rng.integers(max(limits.min, -2), min(limits.max, extent + 1), shape, dtype, endpoint=True)
    return _plant(rng, array, [limits.min, limits.max, limits.max // 2 + 1]) if rng.random() < 0.3 else array


def _plant(rng, array, outliers):
    """Overwrite a few elements. The last is often one of them, since a loop's tail is what reads it."""
    array = np.array(array)
    for _ in range(rng.integers(min(array.size, 4) + 1)):
        array.flat[-1 if rng.random() < 0.2 else rng.integers(array.size)] = outliers[rng.integers(len(outliers))]
    return array
