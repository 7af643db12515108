"""The programs that the GPU check times, with their goals on an H100. Each has a peer of its name in `peers.py`."""

import functools
import math
from dataclasses import replace

from benchmarks import measuring
from benchmarks.gpu_check import formulas, gpt2
from benchmarks.gpu_check.projects import Argument, Goal, Program
from benchmarks.kernel_set import GPU_SIDE, KERNELS, PRODUCT_SIDE
from tests.workers.compiler.xla import jax

TARGETS = [*measuring.TARGETS, "sm_90a"]
F16, BF16 = "float16", "bfloat16"
# PyTorch's matmuls are cuBLAS's.
_MATMUL_GOAL, _ATTENTION_GOAL = Goal(0.85, "PyTorch"), Goal(0.8, "PyTorch")
_STREAMING_GOAL, _GATHERING_GOAL = Goal(0.9, "a copy"), Goal(0.8, "a copy")


def _basic(name: str) -> Program:
    """Describe one of the CPU benchmark's kernels, which are all f32."""
    kernel = KERNELS[name]
    goal = _GATHERING_GOAL if name.endswith(("sum", "transpose")) else _STREAMING_GOAL
    program = Program(
        functools.partial(kernel.formula, jax.numpy),
        lambda side: [Argument((side,) * rank, "float32", (-2, 4)) for rank in kernel.ranks],
        {"side": PRODUCT_SIDE if name == "matmul" else GPU_SIDE},
    )
    return replace(program, flops=2 * PRODUCT_SIDE**3) if name == "matmul" else replace(program, goal=goal)


def _matmul(program: Program, goal: Goal | None = None) -> Program:
    m, k, n = (program.sizes[each] for each in "mkn")
    return replace(program, smaller={"m": min(m, 101), "n": 99}, flops=2 * m * k * n, goal=goal)


def _square(dtype: str, side: int, equation: str = "mk,kn->mn", goal: Goal | None = None) -> Program:
    return _matmul(formulas.matmul(dtype, equation, m=side, k=side, n=side), goal)


def _attention(dtype: str, mask: str = "none", **sizes: int) -> Program:
    # By convention, a causal mask counts as half of the work.
    flops = (2 if mask == "causal" else 4) * math.prod(sizes.values())
    program = formulas.attention(dtype, mask, **sizes)
    return replace(program, smaller={"batch": 2, "heads": 2, "group": 1}, flops=flops, goal=_ATTENTION_GOAL)


def _convolution(side: int, inputs: int, outputs: int, taps: int, stride: int = 1, batch: int = 128) -> Program:
    program = formulas.convolution(
        F16, stride=stride, batch=batch, side=side, inputs=inputs, outputs=outputs, taps=taps
    )
    return replace(program, smaller={"batch": 2}, flops=2 * batch * (side // stride * taps) ** 2 * inputs * outputs)


def _norm(kind: str, dtype: str, length: int) -> Program:
    """Each matrix has about 2^27 elements, which is far more than a GPU's caches hold."""
    program = formulas.norm(kind, dtype, rows=2**27 // length, length=length)
    return replace(program, smaller={"rows": 19}, goal=_STREAMING_GOAL)


PROGRAMS: dict[str, Program] = {
    **{name: _basic(name) for name in KERNELS},
    "matmul_f16_4096": _square(F16, 4096, goal=_MATMUL_GOAL),
    "matmul_f16_8192": _square(F16, 8192, goal=_MATMUL_GOAL),
    "matmul_f16_8192_nk": _square(F16, 8192, "mk,nk->mn", _MATMUL_GOAL),
    "matmul_bf16_8192": _square(BF16, 8192, goal=_MATMUL_GOAL),
    "matmul_int8_8192_nk": _square("int8", 8192, "mk,nk->mn"),
    "matmul_f16_split_k": _matmul(formulas.matmul(F16, m=256, k=65536, n=256)),
    "matmul_f16_1_row_nk": _matmul(formulas.matmul(F16, "mk,nk->mn", m=1, k=8192, n=16384)),
    "matmul_f16_16_rows_nk": _matmul(formulas.matmul(F16, "mk,nk->mn", m=16, k=8192, n=16384)),
    "matmul_epilogue": _matmul(formulas.dense_layer(F16, m=8192, k=4096, n=4096)),
    "matmul_from_int8": _matmul(formulas.dequantized(F16, "int8", m=16, k=8192, n=16384, group=128)),
    "attention_64": _attention(F16, batch=4, heads=32, queries=4096, keys=4096, size=64),
    "attention_128": _attention(F16, batch=4, heads=16, queries=4096, keys=4096, size=128),
    "attention_256": _attention(F16, batch=4, heads=8, queries=4096, keys=4096, size=256),
    "attention_causal": _attention(BF16, "causal", batch=4, heads=16, queries=4096, keys=4096, size=128),
    "attention_grouped": _attention(BF16, "causal", batch=4, heads=8, group=4, queries=2048, keys=2048, size=128),
    "attention_decoding": _attention(BF16, batch=16, heads=8, group=4, queries=1, keys=8192, size=128),
    # These are layers of ResNet-50.
    "conv_3x3_64": _convolution(56, 64, 64, 3),
    "conv_3x3_256": _convolution(14, 256, 256, 3),
    "conv_1x1": _convolution(28, 512, 128, 1),
    "conv_stem": _convolution(224, 3, 64, 7, stride=2),
    "layer_norm_f16_768": _norm("layer_norm", F16, 768),
    "rms_norm_bf16_4096": _norm("rms_norm", BF16, 4096),
    "add_rms_norm_bf16_8192": _norm("add_rms_norm", BF16, 8192),
    "softmax_f16_4096": _norm("softmax", F16, 4096),
    "log_softmax_bf16_50257": _norm("log_softmax", BF16, 50257),
    "gpt2_prefill": replace(gpt2.prefill(batch=8, **gpt2.SMALL), smaller={"batch": 2}),
    "gpt2_decoding": replace(gpt2.decoding(batch=8, **gpt2.SMALL), smaller={"batch": 2}),
}
