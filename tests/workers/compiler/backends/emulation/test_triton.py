"""Emulation of the PTX and the AMD LLVM IR that Triton makes, with each vendor's own lane operations."""

import numpy as np
import pytest
from scipy import special

from tests.support import assert_close
from tests.workers.compiler.backends.emulation.launching import Emulated, by_triton

ROWS, COLUMNS = 5, 1000
CASES = [("sm_80", 32), ("sm_90", 16), ("gfx942", 32), ("gfx1100", 16)]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Gives a function that runs a kernel, and returns its output, which is its last pointer."""
    names = [f"{kernel}:{gpu}:{bits}" for kernel in ("softmax", "layer_norm") for gpu, bits in CASES]
    compiled = by_triton(names, tmp_path_factory.mktemp("triton"))

    def launch(kernel, gpu, *inputs):
        built, out = compiled[f"{kernel}:{gpu}:{8 * inputs[0].itemsize}"], np.zeros_like(inputs[0])
        # Triton adds two pointers to scratch memory, which these kernels do not use.
        arguments = [*inputs, out, np.int32(COLUMNS), np.int64(0), np.int64(0)]
        emulated = Emulated(built["code"], gpu, repeats_stores=True)
        emulated.launch(kernel, ROWS, built["threads"], *arguments, dynamic_shared=built["shared"])
        return out

    return launch


def normal(*shape, bits):
    return (3 * np.random.default_rng(shape).normal(size=shape)).astype(f"float{bits}")


@pytest.mark.parametrize(("gpu", "bits"), CASES)
def test_softmax(run, gpu, bits):
    x = normal(ROWS, COLUMNS, bits=bits)
    assert_close(run("softmax", gpu, x), special.softmax(x.astype(float), 1).astype(x.dtype))


@pytest.mark.parametrize(("gpu", "bits"), CASES)
def test_layer_norm(run, gpu, bits):
    x, (scale, bias) = normal(ROWS, COLUMNS, bits=bits), normal(2, COLUMNS, bits=bits)
    wide = x.astype(float)
    want = (wide - wide.mean(1, keepdims=True)) / np.sqrt(wide.var(1, keepdims=True) + 1e-5) * scale + bias
    assert_close(run("layer_norm", gpu, x, scale, bias), want.astype(x.dtype), slack=4)
