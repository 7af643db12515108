"""The options `tuning` and `for_tuning`: whatever is listed can be chosen and is right, and nothing else can be."""

import itertools
import random

import ml_dtypes
import numpy as np
import pytest

from benchmarks.kernel_set import layer_norm
from benchmarks.program_set import PROGRAMS, Arrays
from tests.support.layers import arrays_for, layers, reference
from tests.workers.compiler.schedules.test_candidates import build
from tests.workers.compiler.xla import jax
from workers.spec.tuning import Tunable

jnp, normal = jax.numpy, Arrays().normal
WIDTHS, ACTIVATIONS = (40, 72, 56, 24), ("tanh", "abs", "sine")


def attention(q, k, v):
    return jax.nn.softmax(q @ k.T / 4) @ v


def small(*shape, dtype):
    return (normal(*shape) * 3).astype(dtype)


def widening(type_):
    return lambda x, y: jnp.dot(x, y, preferred_element_type=type_)


# Few sizes are multiples of a tile or a vector, so every configuration meets its edge cases.
CASES = {
    "matmul": (lambda x, y: jnp.tanh(x @ y / 16), normal(413, 300), normal(300, 141)),
    "softmax": (jax.nn.softmax, normal(37, 301)),
    "transposed_matmul": (lambda x, y: x @ (2 * y).T, normal(53, 270), normal(150, 270)),
    "one_row": (jnp.dot, normal(1, 300), normal(300, 384)),
    "shallow_matmul": (jnp.matmul, normal(3, 100, 9), normal(3, 9, 200)),
    "int8_matmul": (widening(np.int32), small(29, 300, dtype=np.int8), small(300, 130, dtype=np.int8)),
    "bf16_matmul": (widening(np.float32), *(small(*it, dtype=ml_dtypes.bfloat16) for it in ((29, 300), (300, 130)))),
    "convolution": (lambda x, w: jax.lax.conv(x, w, (1, 1), "SAME"), normal(2, 19, 13, 13), normal(70, 19, 3, 3)),
    "map": (lambda x, y: jnp.exp(x) + y, normal(3, 4099), normal(4099)),
    "bytes": (lambda x: x * x, small(4099, dtype=np.int8)),
    "transpose": (lambda x: x.T + 1, normal(301, 67)),
    "sums": (lambda x: (x.sum(0), x.sum(1)), normal(301, 203)),
    "argmax": (lambda x: (x.argmax(0), x.argmax(1)), small(301, 203, dtype=np.int32)),
    "layer_norm": (lambda *each: layer_norm(jnp, *each), normal(37, 96), normal(96), normal(96)),
    "long_rows": (jax.nn.log_softmax, normal(3, 5003)),
    "attention": (attention, normal(150, 24), normal(300, 24), normal(300, 40)),
    "scans": (lambda x: (jnp.cumsum(x, 0), jnp.cumsum(x, 1)), normal(67, 301)),
    "sort": (lambda x: (jnp.sort(x), *jax.lax.top_k(x, 5)), normal(3, 5003)),
    "fft": (lambda x: jnp.abs(jnp.fft.rfft(x)), normal(67, 120)),
    "scatter": (lambda x, at: jax.ops.segment_sum(x, at, 50), normal(300, 67), Arrays().below(50, 300)),
}


def tunables(source, target):
    return [Tunable(**each) for each in build(source, target, for_tuning=True).metadata["candidates"]]


def flat(results):
    return [np.asarray(each, np.float64) for each in jax.tree.leaves(results)]


def mixes(kernel, chance):
    """Return the other configurations, and enough mixes of the knobs to turn each one to every place."""
    knobs = [[*chance.sample(knob, len(knob)), {}] for knob in kernel.knobs]
    rows = range(max(map(len, knobs), default=1) - 1)
    return [{name: it for knob in knobs for name, it in knob[row % len(knob)].items()} for row in rows] + kernel.others


def check_mixes(source, arrays, target, most=None):
    kernels, chance, expected = tunables(source, target), random.Random(0), flat(build(source, target)(*arrays))
    rows = list(itertools.zip_longest(*(mixes(each, chance) for each in kernels)))[:most]
    assert rows
    for row in rows:
        tuning = {kernel.name: config for kernel, config in zip(kernels, row, strict=True) if config}
        program = build(source, target, tuning=tuning)
        assert program.metadata["tuning"] == {"applied": sorted(tuning), "stale": []}
        for got, want in zip(flat(program(*arrays)), expected, strict=True):
            np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-5 * np.abs(want).max(), err_msg=str(tuning))


def source_of(function, *arrays):
    return jax.jit(function, keep_unused=True).lower(*arrays).as_text()


@pytest.mark.parametrize("name", ["matmul", "softmax"])
def test_a_sample_of_the_knobs_gives_the_default_s_values(name):
    check_mixes(source_of(*CASES[name]), CASES[name][1:], "host", most=3)


@pytest.mark.large
@pytest.mark.parametrize("cpu", ["host", "x86-64"])
@pytest.mark.parametrize("name", CASES)
def test_every_knob_gives_the_default_s_values(name, cpu):
    check_mixes(source_of(*CASES[name]), CASES[name][1:], cpu)


@pytest.mark.large
def test_every_knob_is_right_on_dynamic_sizes_and_on_the_packed_panels_of_a_loop():
    check_mixes(layers((300, 141), ["abs"]).replace("<4x", "<?x"), [normal(413, 300), normal(300, 141)], "host")
    function, arrays = PROGRAMS["lstm"](Arrays())
    check_mixes(source_of(function, *arrays), arrays, "host")


def test_a_gpu_model_s_host_code_launches_the_grids_of_its_tuned_kernels():
    source, arrays = layers(WIDTHS, ACTIVATIONS).replace("<4x", "<96x"), [normal(96, 40), *arrays_for(WIDTHS)[1:]]
    tuning = {each.name: each.others[-1] for each in tunables(source, "sim")[:2]}
    default, tuned = build(source, "sim"), build(source, "sim", tuning=tuning)
    np.testing.assert_allclose(tuned(*arrays), reference(ACTIVATIONS, *arrays), rtol=1e-4, atol=1e-4)
    default(*arrays)
    assert tuned.metadata["tuning"]["applied"] == sorted(tuning)
    assert tuned.launches[:2] != default.launches[:2] and tuned.launches[2:] == default.launches[2:]


@pytest.mark.parametrize(
    "config",
    [
        {"tile_rows": 10**9},
        {"k_block": 0},
        {"band_rows": 99, "panel_vectors": 99},
        {"schedule": "os.system"},
        {"schedule": "BlockedMatmul", "typo": 1},
        {"vector_width": True},
        {"grain": 8192.0},
    ],
    ids=str,
)
def test_a_configuration_that_is_not_offered_is_stale_and_changes_no_byte(config, one_matmul):
    source, name, default = one_matmul
    program = build(source, "host", tuning={name: config, "farm_map_0123456789abcdef": {"grain": 8192}})
    assert program.metadata["tuning"] == {"applied": [], "stale": [name, "farm_map_0123456789abcdef"]}
    assert program.device_binary == default.device_binary


@pytest.fixture(scope="module")
def one_matmul():
    source = layers((40, 72), ["abs"]).replace("<4x", "<32x")
    return source, tunables(source, "host")[0].name, build(source, "host")


def test_no_knob_overrides_an_option():
    options = {"multithread": False, "vector_size": 8, "peel": True}
    (kernel,) = build(source_of(*CASES["map"]), "host", for_tuning=True, **options).metadata["candidates"]
    assert {name for knob in kernel["knobs"] for change in knob for name in change} == {"is_unrolled", "chunk"}


GPU_CASES = {
    "shared_launch": (lambda x, v, w: (x @ v, x @ w), normal(70, 40), normal(40, 72), normal(40, 72)),
    "attention": (attention, normal(70, 32), normal(90, 32), normal(90, 32)),
    **{name: CASES[name] for name in ("sums", "layer_norm", "transpose", "scans")},
}


@pytest.mark.large
@pytest.mark.parametrize("name", GPU_CASES)
def test_every_listed_candidate_of_a_gpu_can_be_chosen_and_gives_the_default_s_values(name):
    check_mixes(source_of(*GPU_CASES[name]), GPU_CASES[name][1:], "sim")
