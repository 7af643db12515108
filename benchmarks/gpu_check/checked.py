"""Small programs that between them reach every matrix instruction, and every path of the schedules that use those."""

from benchmarks.gpu_check.formulas import attention, convolution, dense_layer, dequantized, matmul, norm, rescaled_int8
from benchmarks.gpu_check.projects import Program

# There is one for each set of matrix instructions.
TARGETS = ["sm_75", "sm_80", "sm_89", "sm_90", "sm_90a", "gfx908", "gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201"]
F16, BF16, F32 = "float16", "bfloat16", "float32"
# The keys are the types of operand in the table of matrix instructions.
OPERANDS = {
    "f16": F16,
    "bf16": BF16,
    "tf32": "tf32",
    "f32": F32,
    "f64": "float64",
    "i8": "int8",
    **{f"f8{each.upper()}": f"float8_{each}" for each in ("e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz")},
}
# These sizes allow 16-byte copies, but are no multiples of a tile, and K is longer than a pipeline is deep.
_ALIGNED, _RAGGED = {"m": 144, "k": 592, "n": 208}, {"m": 131, "k": 77, "n": 93}
_ANY_MATMUL = [_ALIGNED, _RAGGED, {"m": 1, "k": 1, "n": 1}, {"m": 3, "k": 2048, "n": 520}]

_MATMULS = {
    **{f"matmul_{name}": matmul(dtype, **_ALIGNED) for name, dtype in OPERANDS.items()},
    **{f"matmul_{name}_mk_nk": matmul(dtype, "mk,nk->mn", **_ALIGNED) for name, dtype in OPERANDS.items()},
    **{
        f"matmul_{name}_km_{rhs}": matmul(OPERANDS[name], f"km,{rhs}->mn", **_ALIGNED)
        for name in ("f16", "tf32", "i8")
        for rhs in ("kn", "nk")
    },
    **{f"matmul_{name}_ragged": matmul(OPERANDS[name], **_RAGGED) for name in ("f16", "f32", "i8")},
    **{f"matmul_{name}_dynamic": matmul(OPERANDS[name], cases=_ANY_MATMUL) for name in ("bf16", "i8")},
    "matmul_dynamic_rows": matmul(F16, "mk,nk->mn", [{"m": m} for m in (1, 7, 300)], k=512, n=384),
    "matmul_batched": matmul(BF16, "bmk,bnk->bnm", b=5, m=72, k=136, n=40),
    "matmul_large_tiles": matmul(F16, m=4096, k=320, n=4096),
    "matmul_split_k": matmul(F16, m=64, k=16384, n=48),
    "matmul_split_k_ragged": matmul(F32, "km,kn->mn", m=33, k=9001, n=47),
    "matmul_1_row": matmul(F16, m=1, k=2048, n=1024),
    "matmul_1_row_nk": matmul(BF16, "mk,nk->mn", m=1, k=2048, n=1001),
    "matmul_4_rows_nk": matmul(F16, "mk,nk->mn", m=4, k=1024, n=2048),
    "matmul_13_rows": matmul(BF16, m=13, k=1024, n=768),
    "matmul_from_int8": dequantized(F16, "int8", m=144, k=512, n=208, group=512),
    "matmul_from_int4": dequantized(BF16, "int4", m=72, k=512, n=208, group=64),
    "matmul_from_int8_2_rows": dequantized(F16, "int8", m=2, k=2048, n=512, group=128),
    "matmul_epilogue": dense_layer(F16, **_ALIGNED),
    "matmul_epilogue_ragged": dense_layer(BF16, **_RAGGED),
    "matmul_rescaled": rescaled_int8(**_ALIGNED),
}

_ANY_LENGTHS = [{"queries": queries, "keys": keys} for queries, keys in ((1, 1), (1, 777), (67, 67), (256, 384))]
_ATTENTION = {
    **{f"attention_{size}": attention(F16, queries=192, keys=320, size=size) for size in (32, 64, 80, 128, 256)},
    "attention_causal": attention(F16, "causal", queries=384, keys=384, size=64),
    "attention_causal_ragged": attention(BF16, "causal", queries=203, keys=203, size=128),
    "attention_additive": attention(BF16, "additive", queries=130, keys=200, size=96),
    "attention_boolean": attention(F16, "boolean", queries=77, keys=131, size=64),
    "attention_grouped": attention(BF16, "causal", queries=160, keys=160, size=128, group=4),
    "attention_f32": attention(F32, "causal", queries=100, keys=100, size=64),
    "attention_decoding": attention(F16, "cache", batch=5, queries=1, keys=2048, size=64),
    "attention_decoding_grouped": attention(BF16, "cache", batch=3, queries=1, keys=1000, size=128, group=4),
    "attention_dynamic": attention(F16, cases=_ANY_LENGTHS, size=64),
    "attention_dynamic_causal": attention(BF16, "causal", _ANY_LENGTHS, size=128),
}

_IMAGES = {"batch": 2, "side": 14, "inputs": 64, "outputs": 96}
_ANY_IMAGES = [{"batch": 1, "side": 5}, {"batch": 3, "side": 19}]
_CONVOLUTIONS = {
    **{f"conv_{name}": convolution(OPERANDS[name], **_IMAGES) for name in ("f16", "f32", "i8")},
    "conv_nchw": convolution(BF16, layout="NCHW", **_IMAGES),
    "conv_1x1_strided": convolution(F16, stride=2, taps=1, **_IMAGES),
    "conv_stem": convolution(F16, stride=2, batch=2, side=37, inputs=3, outputs=64, taps=7),
    "conv_dilated_epilogue": convolution(BF16, dilation=2, has_epilogue=True, **_IMAGES),
    "conv_grouped": convolution(F16, groups=2, **_IMAGES),
    "conv_transposed": convolution(F16, spread=2, **_IMAGES),
    "conv_dynamic": convolution(F16, cases=_ANY_IMAGES, inputs=32, outputs=40),
}

# The longest row does not fit in shared memory.
_ANY_ROWS = [{"rows": rows, "length": length} for rows, length in ((1, 1), (67, 333), (9, 4096), (3, 50257))]
_NORMS = {
    "layer_norm_768": norm("layer_norm", F16, rows=301, length=768),
    "layer_norm_ragged": norm("layer_norm", F32, rows=37, length=1001),
    "layer_norm_dynamic": norm("layer_norm", BF16, _ANY_ROWS),
    "rms_norm_donated": norm("rms_norm", BF16, is_donated=True, rows=256, length=4096),
    "add_rms_norm_long": norm("add_rms_norm", F16, rows=16, length=16384),
    "softmax_dynamic": norm("softmax", F32, _ANY_ROWS),
    "softmax_vocabulary": norm("softmax", BF16, rows=256, length=50257),
    "log_softmax_vocabulary": norm("log_softmax", F32, rows=256, length=128256),
}

PROGRAMS: dict[str, Program] = _MATMULS | _ATTENTION | _CONVOLUTIONS | _NORMS
