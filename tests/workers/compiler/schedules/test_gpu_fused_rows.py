"""Softmax and the norms on a GPU: their values, and that they load each element once."""

import re

import ml_dtypes
import numpy as np
import pytest

import farm
from tests.workers.compiler.schedules.test_candidates import build
from tests.workers.compiler.xla import assert_agree, by_xla, check, jax, random, text_of
from workers.compiler.ir import vectors
from workers.compiler.schedules.gpu.vectorizer import GpuVectorizer

jnp, BF16 = jax.numpy, ml_dtypes.bfloat16
GPUS = ("sm_80", "sm_90", "gfx942", "gfx1100")


def layer_norm(x, skip):
    wide = (x + skip).astype("f4")
    normal = (wide - wide.mean(-1, keepdims=True)) * jax.lax.rsqrt(wide.var(-1, keepdims=True) + 1e-5)
    return x + skip, normal.astype(x.dtype)


def rms_norm(x, skip):
    wide = x.astype("f4") + skip.astype("f4")
    return (wide * jax.lax.rsqrt((wide * wide).mean(-1, keepdims=True) + 1e-6)).astype(x.dtype) * x


def softmax(x, mask):
    return jax.nn.softmax(jnp.where(mask > -1, x.astype("f4") / 2, -50)).astype(x.dtype)


def log_softmax(x, skip):
    return jax.nn.log_softmax((x + skip).astype("f4")).astype(x.dtype)


FUNCTIONS = (layer_norm, rms_norm, softmax, log_softmax)


def pair(rows, length, dtype):
    x = random(rows, length, dtype=dtype)
    return x, x[::-1, ::-1].copy()


@pytest.fixture
def destructive_loads(monkeypatch):
    """Make each load leave NaNs behind, so that a kernel that loads an element twice gives a wrong result."""
    load = GpuVectorizer.load

    def load_and_destroy(lanes, address, type_):
        loaded = load(lanes, address, type_)
        lanes.store(address, vectors.filled("0x7FC00000" if type_ == "f32" else "0x7FC0", type_, lanes.width))
        return loaded

    monkeypatch.setattr(GpuVectorizer, "load", load_and_destroy)


@pytest.mark.parametrize(
    ("function", "rows", "length", "dtype", "target"),
    [
        (layer_norm, 259, 768, "f2", "sim"),
        (rms_norm, 3, 1001, BF16, "sim64"),
        (softmax, 2, 5000, "f4", "sim64"),
        (log_softmax, 2, 30_001, BF16, "sim"),
    ],
)
def test_a_static_row_is_loaded_once(destructive_loads, function, rows, length, dtype, target):
    arrays = pair(rows, length, dtype)
    assert_agree(build(text_of(function, *arrays), target)(*map(np.copy, arrays)), by_xla(function, *arrays))


@pytest.mark.parametrize(("function", "dtype", "target"), [(softmax, "f4", "sim64"), (layer_norm, "f2", "sim")])
def test_a_dynamic_row_is_loaded_once_up_to_the_limit(destructive_loads, function, dtype, target):
    program = build(text_of(function, *pair(2, 2, dtype), shapes=["r, c"] * 2), target)
    limit = 32_000 // np.dtype(dtype).itemsize
    for shape in ((9, 3), (5, 1537), (2, limit)):
        arrays = pair(*shape, dtype)
        assert_agree(program(*map(np.copy, arrays)), by_xla(function, *arrays))
    arrays = pair(1, 2 * limit, dtype)
    with pytest.raises(AssertionError):
        assert_agree(program(*map(np.copy, arrays)), by_xla(function, *arrays))


def test_a_row_that_does_not_fit_is_right_too():
    others = [pair(1, 1, "f4"), pair(3, 9999, "f4")]
    check(softmax, *pair(1, 270_001, "f4"), shapes=["r, c"] * 2, others=others, targets=["sim64"])


@pytest.mark.parametrize("shapes", [None, pytest.param(["r, c"], marks=pytest.mark.exhaustive)])
def test_rows_with_no_identity_or_with_branches(shapes):
    def work(x):
        padded = jnp.concatenate([x, x[:, :1] * 2], 1)
        return jnp.where(x.argmax(-1, keepdims=True) == jnp.arange(x.shape[1]), x, 0), jax.nn.softmax(padded)

    check(work, random(5, 603), shapes=shapes, targets=["sim"])


@pytest.mark.parametrize(("shape", "shapes"), [((5, 96), None), ((3, 2051), ["r, c"] * 2)])
def test_a_donated_row_is_overwritten_by_one_kernel(target, shape, shapes):
    def work(x, skip):
        return jax.nn.softmax(x + skip) * x, x + skip

    arrays = pair(*shape, "f4")
    source = text_of(work, *arrays, shapes=shapes)
    for number in range(2):
        argument = rf"(@main\(.*?%arg{number}: tensor<[^>]*>)"
        source = re.sub(argument, rf"\1 {{tf.aliasing_output = {number} : i32}}", source, count=1)
    program, given = farm.compile(source, target), list(map(np.copy, arrays))
    results = program(*given, donate=True)
    assert_agree(results, by_xla(work, *arrays))
    assert all(map(np.shares_memory, results, given))
    assert target == "host" or len(program.launches) == 1


def test_a_donated_row_that_is_read_backwards_is_not_overwritten_too_soon(target):
    def work(x):
        return x[:, ::-1] - x.max(-1, keepdims=True)

    x = random(3, 700)
    program = farm.compile(jax.jit(work, donate_argnums=0).lower(x).as_text(), target)
    assert_agree(program(x.copy(), donate=True), by_xla(work, x))


def test_the_ptx_of_a_softmax_loads_sixteen_bytes_and_takes_one_exponential_for_each_element():
    program = farm.compile(text_of(jax.nn.softmax, random(256, 4096, dtype="f2")), "compute_80")
    ptx, (function,) = program.device_binary.decode(), program.metadata["device_functions"]
    loads, columns = re.findall(r"ld\.global\S*", ptx), 4096 // function["block_size"]
    assert all(re.search(r"v4\.b32|v2\.b64", each) for each in loads)
    assert (len(loads) * 8, ptx.count("ex2.approx")) == (columns, columns)


@pytest.mark.exhaustive
@pytest.mark.parametrize("length", [768, 1001, 12288, 50257, None])
@pytest.mark.parametrize("gpu", GPUS)
def test_emulation_finds_them_right_and_nothing_spills(gpu, length):
    """The functions and types rotate, so that each meets each GPU and each length."""
    turn = GPUS.index(gpu) + (length or 2) % 7
    function, dtype = FUNCTIONS[turn % 4], ("f4", "f2", BF16)[turn % 3]
    arrays, others = pair(3, length or 20_001, dtype), [pair(1 if length else 9, length or 333, dtype)]
    shapes = ["r, _" if length else "r, c"] * 2
    program = check(function, *arrays, targets=[gpu], emulate=True, shapes=shapes, others=others)
    assert [(each["spill_bytes"], each["stack_bytes"]) for each in program.metadata["device_functions"]] == [(0, 0)]
