"""Matmuls of seeded shapes, layouts and types agree with XLA, with no race reported."""

import ml_dtypes
import numpy as np
import pytest

import farm
from tests.support import assert_same
from tests.workers.compiler.schedules.shapes.seeded import seeds, size, small_integers
from tests.workers.compiler.xla import by_xla, jax, text_of

jnp = jax.numpy
# The operands' type, that of the sums, and the precision. Their number has no factor in common with that of the GPUs.
TYPES = [
    (np.float16, np.float32, None),
    (ml_dtypes.bfloat16, np.float32, None),
    (np.int8, np.int32, None),
    (np.float32, np.float32, "high"),
    (np.float16, np.float16, None),
    (np.float64, np.float64, None),
    (np.float32, np.float32, None),
    (ml_dtypes.float8_e4m3fn, np.float32, None),
    (ml_dtypes.float8_e5m2, np.float32, None),
    (ml_dtypes.float8_e4m3fnuz, np.float32, None),
    (ml_dtypes.float8_e5m2fnuz, np.float32, None),
]


@pytest.mark.parametrize(("seed", "targets"), seeds(["gpu"], ["gpu"], ["sim"], ["gpu"]))
def test_a_matmul_agrees_with_xla(seed, targets):
    chance = np.random.default_rng(seed)
    operand, total, precision = TYPES[seed % len(TYPES)]
    dynamic = [letter for letter in "bmnk" if chance.random() < 0.3]
    is_dequantized = operand in (np.float16, ml_dtypes.bfloat16) and chance.random() < 0.3
    has_epilogue = chance.random() < 0.5
    lhs = str(chance.choice(["mk", "km", "bmk", "bkm", "mbk"]))
    rhs = str(chance.choice(["kn", "nk", "bkn", "bnk"] if "b" in lhs else ["kn", "nk"]))
    result = "bmn" if "b" in lhs else "mn"

    def work(x, w, scale, bias):
        if is_dequantized:
            w = w.astype(operand) * jnp.expand_dims(scale, [at for at, letter in enumerate(rhs) if letter != "n"])
        y = jnp.einsum(f"{lhs},{rhs}->{result}", x, w, precision=precision, preferred_element_type=total)
        return jnp.maximum(y + bias, 0) if has_epilogue else y

    def drawn():
        depth = size(chance, 4200 if chance.random() < 0.15 else 300)
        rows, columns = (size(chance, 40 if depth > 300 else 200) for _ in range(2))
        return {"b": int(chance.integers(1, 4)), "m": rows, "n": columns, "k": depth}

    def arrays(sizes):
        types = operand, np.int8 if is_dequantized else operand, operand, total
        labels = lhs, rhs, "n", "n"
        return [
            small_integers(chance, [sizes[each] for each in axes], t) for axes, t in zip(labels, types, strict=True)
        ]

    first = drawn()
    runs = [arrays(first)]
    if dynamic:
        runs.append(arrays(first | {letter: each for letter, each in drawn().items() if letter in dynamic}))
    shapes = [", ".join(each if each in dynamic else "_" for each in axes) for axes in (lhs, rhs, "n", "n")]
    source, expected = text_of(work, *runs[0], shapes=shapes), [by_xla(work, *each)[0] for each in runs]
    for target in targets:
        program = farm.compile(source, target, emulate=True)
        for given, want in zip(runs, expected, strict=True):
            assert_same(program(*given), want)
