"""Emulation of the PTX and the AMD LLVM IR that Triton makes, with each vendor's own lane operations."""

import re
import struct

import numpy as np
import pytest
import triton
import triton.language as tl
from scipy import special
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from tests.support import assert_close
from tests.workers.compiler.emulation.launching import Emulated
from workers.compiler.diagnostics import Diagnostic

ROWS, COLUMNS, BLOCK = 5, 1000, 1024
TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
    "gfx1100": GPUTarget("hip", "gfx1100", 32),
}


@triton.jit
def softmax(x, out, columns, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    places, is_inside = tl.program_id(0) * columns + at, at < columns
    row = tl.load(x + places, mask=is_inside, other=-float("inf")).to(tl.float32)
    powers = tl.exp(row - tl.max(row, 0))
    tl.store(out + places, powers / tl.sum(powers, 0), mask=is_inside)


@triton.jit
def layer_norm(x, scale, bias, out, columns, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    places, is_inside = tl.program_id(0) * columns + at, at < columns
    row = tl.load(x + places, mask=is_inside, other=0).to(tl.float32)
    centred = tl.where(is_inside, row - tl.sum(row, 0) / columns, 0)
    normal = centred * tl.rsqrt(tl.sum(centred * centred, 0) / columns + 1e-5)
    tl.store(out + places, normal * tl.load(scale + at, is_inside) + tl.load(bias + at, is_inside), mask=is_inside)


@triton.jit
def matmul(a, b, out, columns, BLOCK: tl.constexpr):
    places = tl.arange(0, 32)[:, None] * columns + tl.arange(0, 32)[None, :]
    tl.store(out + places, tl.dot(tl.load(a + places), tl.load(b + places)))


@pytest.fixture(autouse=True)
def _private_triton_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_HOME", str(tmp_path))
    monkeypatch.setenv("TRITON_DEFAULT_FP_FUSION", "1")
    # Emulation has no rows for AMD's buffer instructions, which our compiler never emits.
    monkeypatch.setenv("AMDGCN_USE_BUFFER_OPS", "0")


def with_older_literals(code):
    """Triton's LLVM is newer than ours, and spells floats in ways that ours cannot read."""

    def respelled(match):
        text = match[0]
        if text.startswith("f0x"):
            number = np.frombuffer(bytes.fromhex(text[3:]), f">f{len(text[3:]) // 2}")[0]
        else:
            number = np.float32(text.replace("qnan", "nan"))
        return "0x" + struct.pack(">d", number).hex()

    return re.sub(r"(?<= )(f0x\w+|[-+](inf|qnan)|-?\d\.\d+e[-+]\d+)\b", respelled, code)


def run(kernel, gpu, *inputs):
    """Gives the kernel's output, which is its last pointer."""
    arrays, target = [*inputs, np.zeros_like(inputs[0])], TARGETS[gpu]
    types = [*(f"*fp{each.itemsize * 8}" for each in arrays), "i32", "constexpr"]
    aligned = {(at,): [["tt.divisibility", 16]] for at in range(len(arrays))}
    source = ASTSource(kernel, dict(zip(kernel.arg_names, types, strict=True)), {"BLOCK": BLOCK}, aligned)
    built = triton.compile(source, target=target)
    if target.backend == "cuda":
        emulated = Emulated(built.asm["ptx"], repeats_stores=True)
    else:
        emulated = Emulated(with_older_literals(built.asm["llir"]), target.warp_size, repeats_stores=True)
    # Triton adds two pointers to scratch memory, which these kernels do not use.
    arguments = [*arrays, np.int32(COLUMNS), np.int64(0), np.int64(0)]
    threads = built.metadata.num_warps * target.warp_size
    emulated.launch(built.name, ROWS, threads, *arguments, dynamic_shared=built.metadata.shared)
    return arrays[-1]


def normal(*shape, dtype):
    return (3 * np.random.default_rng(shape).normal(size=shape)).astype(dtype)


EVERY_GPU = pytest.mark.parametrize(
    ("gpu", "dtype"), [("sm_80", "f4"), ("sm_90", "f2"), ("gfx942", "f4"), ("gfx1100", "f2")]
)


@EVERY_GPU
def test_softmax(gpu, dtype):
    x = normal(ROWS, COLUMNS, dtype=dtype)
    assert_close(run(softmax, gpu, x), special.softmax(x.astype(float), 1).astype(dtype))


@EVERY_GPU
def test_layer_norm(gpu, dtype):
    x, (scale, bias) = normal(ROWS, COLUMNS, dtype=dtype), normal(2, COLUMNS, dtype=dtype)
    wide = x.astype(float)
    want = (wide - wide.mean(1, keepdims=True)) / np.sqrt(wide.var(1, keepdims=True) + 1e-5) * scale + bias
    assert_close(run(layer_norm, gpu, x, scale, bias), want.astype(dtype), slack=4)


def test_a_matrix_instruction_is_refused_by_name():
    x = normal(32, COLUMNS, dtype="f2")
    with pytest.raises(Diagnostic, match=r"emulation does not model `llvm\.amdgcn\.mfma\.f32\."):
        run(matmul, "gfx942", x, x)
