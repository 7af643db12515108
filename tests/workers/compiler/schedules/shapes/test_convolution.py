"""Convolutions of seeded shapes, layouts and types agree with XLA, with no race reported. So do their gradients."""

import functools
import math

import ml_dtypes
import numpy as np
import pytest

import farm
from tests.support import assert_same
from tests.workers.compiler.schedules.shapes.seeded import seeds, size, small_integers
from tests.workers.compiler.xla import by_xla, jax, text_of

jnp, lax = jax.numpy, jax.lax
# The operands' type, that of the result, and the precision. Their number has no factor in common with that of the GPUs.
TYPES = [
    (np.float16, np.float32, None),
    (ml_dtypes.bfloat16, ml_dtypes.bfloat16, None),
    (np.int8, np.int32, None),
    (np.float32, np.float32, "high"),
    (np.float32, np.float32, None),
    (np.float16, np.float16, None),
    (ml_dtypes.bfloat16, np.float32, None),
    (np.float64, np.float64, None),
    (ml_dtypes.float8_e4m3fn, np.float32, None),
]
# The fewest multiplications are enough for a tiled matmul, and the most are still quick to simulate.
FEWEST, MOST = 2**16, 2**22


def geometry(chance):
    """Draw a convolution's settings, and its sizes by their letters in a layout. "I" and "O" are those of one group."""
    axes = "XYZ"[: chance.choice([1, 2, 2, 2, 3])]

    def each_axis(*choices):
        return [int(chance.choice(choices)) for _ in axes]

    kind = chance.choice(["plain"] * 4 + ["pointwise", "patches", "transposed", "grouped", "depthwise"])
    windows = each_axis(1) if kind == "pointwise" else each_axis(1, 2, 3, 3, 3, 4, 7)
    settings = {
        "window_strides": windows
        if kind == "patches"
        else each_axis(1)
        if kind == "transposed"
        else each_axis(1, 1, 2, 3),
        "padding": list(zip(each_axis(-1, 0, 1, 1, 3), each_axis(-1, 0, 1, 1, 2), strict=True)),
        "lhs_dilation": each_axis(1, 2, 2, 3) if kind == "transposed" else each_axis(1),
        "rhs_dilation": each_axis(1) if kind == "patches" else each_axis(1, 1, 1, 2),
        "feature_group_count": {"grouped": int(chance.integers(2, 4)), "depthwise": size(chance, 40)}.get(kind, 1),
    }
    if kind in ("pointwise", "patches"):
        settings["padding"] = [(0, 0)] * len(axes)
    features = int(chance.choice([1, 3, 3, 4])) if chance.random() < 0.25 else size(chance, 80)
    sizes = {"N": int(chance.integers(1, 5)), "I": features, "O": size(chance, 80)}
    if kind == "depthwise":
        sizes |= {"I": 1, "O": int(chance.integers(1, 3))}
    for axis, window, step in zip(axes, windows, settings["rhs_dilation"], strict=True):
        sizes |= {axis: (window - 1) * step + 2 + size(chance, 300 if axes == "X" else 20), axis.lower(): window}
    return axes, settings, sizes


def multiplications(settings, sizes):
    steps = math.prod(settings["window_strides"]) / math.prod(settings["lhs_dilation"])
    return math.prod(sizes.values()) * settings["feature_group_count"] / steps


@pytest.mark.parametrize(("seed", "targets"), seeds(["sim", "gpu"]))
def test_a_convolution_agrees_with_xla(seed, targets):
    chance = np.random.default_rng(seed)
    operand, total, precision = TYPES[seed % len(TYPES)]
    while not FEWEST <= multiplications(*(drawn := geometry(chance))[1:]) <= MOST:
        pass
    axes, settings, sizes = drawn
    groups = settings["feature_group_count"]
    image = str(chance.choice([f"N{axes}C", f"N{axes}C", f"NC{axes}", f"NC{axes}", f"C{axes}N"]))
    filter_ = str(chance.choice([f"{axes}IO", f"OI{axes}", f"O{axes}I"]))
    has_gradients = operand == total and chance.random() < 0.4
    # XLA may keep more precision between two ops than a narrow result has.
    has_epilogue = np.dtype(total).itemsize >= 4 and chance.random() < 0.5
    # JAX cannot differentiate a strided convolution along a dynamic axis.
    free = [axis for axis, step in zip(axes, settings["window_strides"], strict=True) if step == 1 or not has_gradients]
    dynamic = [letter for letter in ["N", *free] if chance.random() < 0.25]
    if groups == 1 and chance.random() < 0.1:
        dynamic += ["C", "I"]

    def convolved(x, w, pads_first):
        layouts, used = (image, filter_, image), settings
        if pads_first:
            rows = zip(axes, settings["padding"], settings["lhs_dilation"], strict=True)
            amounts = {axis: (*padding, step - 1) for axis, padding, step in rows}
            x = lax.pad(x, np.zeros((), operand), [amounts.get(each, (0, 0, 0)) for each in image])
            x, used = lax.optimization_barrier(x), settings | {"padding": "VALID", "lhs_dilation": None}
        return lax.conv_general_dilated(
            x, w, dimension_numbers=layouts, precision=precision, preferred_element_type=total, **used
        )

    def work(x, w, bias, pads_first=False):
        convolve = functools.partial(convolved, pads_first=pads_first)
        if has_gradients:
            y, transposed = jax.vjp(convolve, x, w)
            return y, *transposed(jnp.clip(y, -2, 2))
        bias = jnp.expand_dims(bias, [at for at, letter in enumerate(image) if letter != "C"])
        return (jnp.maximum(convolve(x, w) + bias, 0) if has_epilogue else convolve(x, w),)

    def arrays(sizes):
        of_image = sizes | {"C": sizes["I"] * groups}
        of_filter = {"I": sizes["I"], "O": sizes["O"] * groups} | {axis: sizes[axis.lower()] for axis in axes}
        return [
            small_integers(chance, [of_image[each] for each in image], operand),
            small_integers(chance, [of_filter[each] for each in filter_], operand),
            small_integers(chance, [of_filter["O"]], total),
        ]

    # A dynamic size is its first value plus a symbol that is at least 1, which shows JAX that the window fits.
    least = {letter: sizes[letter] - 1 if letter in axes else 0 for letter in sizes}
    symbols = {letter: f"{letter.lower()} + {least[letter]}" for letter in dynamic if letter != "C"}
    symbols |= {"C": symbols["I"]} if "I" in symbols else {}
    shapes = [
        ", ".join(symbols.get(each, "_") for each in image),
        ", ".join(symbols.get(each, "_") if each == "I" else "_" for each in filter_),
        "_",
    ]
    runs = [arrays(sizes)]
    if dynamic:
        runs.append(
            arrays(sizes | {each: sizes[each] + int(chance.integers(1, 4)) for each in sizes if each in dynamic})
        )
    # XLA's own convolution on a CPU gets some negative paddings wrong, so there it pads the image first.
    reference = functools.partial(work, pads_first=np.min(settings["padding"]) < 0)
    source, expected = text_of(work, *runs[0], shapes=shapes), [by_xla(reference, *each) for each in runs]
    for target in targets:
        program = farm.compile(source, target, emulate=True)
        for given, wanted in zip(runs, expected, strict=True):
            results = program(*given)
            for got, want in zip(results if has_gradients else [results], wanted, strict=True):
                assert_same(got, want)
