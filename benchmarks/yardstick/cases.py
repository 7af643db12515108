"""The programs that the yardstick compares: the StableHLO that we compile, and Triton's kernel with its settings."""

from collections.abc import Mapping
from dataclasses import dataclass

from tests.support import function, one_op

TARGETS = ("sm_80", "sm_90a", "gfx942")
SIDE = 4096
HEADS, LENGTH, HEAD = 16, 4096, 128


@dataclass(frozen=True)
class TritonKernel:
    """A function of `triton_kernels`, with what a launch of it would give the compiler."""

    function: str
    constants: Mapping[str, int]
    grid: tuple[int, int, int]
    options: Mapping[str, int]
    # These are the blocks of the tensor descriptors, if the kernel takes those in place of pointers.
    blocks: tuple[tuple[int, int], ...] = ()


@dataclass(frozen=True)
class Case:
    source: str
    triton: Mapping[str, TritonKernel]


def _triton_matmul(m: int, n: int, k: int, *, tma: bool = False, **options: int) -> TritonKernel:
    constants = {"SIDE": SIDE, "M": m, "N": n, "K": k, "TMA": tma}
    blocks = ((m, k), (k, n), (m, n)) if tma else ()
    return TritonKernel("matmul", constants, (SIDE // m * (SIDE // n), 1, 1), options, blocks)


def _triton_attention(is_causal: bool, m: int, n: int, *, tma: bool = False, **options: int) -> TritonKernel:
    constants = {"LENGTH": LENGTH, "HEAD": HEAD, "CAUSAL": is_causal, "M": m, "N": n, "TMA": tma}
    blocks = ((m, HEAD), (n, HEAD), (n, HEAD), (m, HEAD)) if tma else ()
    return TritonKernel("attention", constants, (LENGTH // m, HEADS, 1), options, blocks)


def _matmul() -> Case:
    matrix = f"tensor<{SIDE}x{SIDE}xf16>"
    triton = {
        "sm_80": _triton_matmul(128, 256, 64, num_warps=8, num_stages=3),
        "sm_90a": _triton_matmul(128, 256, 64, tma=True, num_warps=8, num_stages=3),
        "gfx942": _triton_matmul(256, 256, 64, num_warps=8, num_stages=2, matrix_instr_nonkdim=16),
    }
    return Case(one_op("stablehlo.dot", [matrix, matrix], matrix), triton)


def _attention_source(is_causal: bool) -> str:
    """Return the ops that JAX writes for attention with an f32 softmax."""
    operand, scores = f"tensor<{HEADS}x{LENGTH}x{HEAD}xf16>", f"tensor<{HEADS}x{LENGTH}x{LENGTH}xf32>"
    rows, weights = f"tensor<{HEADS}x{LENGTH}xf32>", scores.replace("f32", "f16")
    positions, visible = scores.replace("f32", "i32"), scores.replace("f32", "i1")

    def over_rows(name: str, operand: str, start: str, op: str) -> list[str]:
        types = f"({scores}, tensor<f32>) -> {rows}"
        return [
            f"%{name}_rows = stablehlo.reduce({operand} init: {start}) applies {op} across dimensions = [2] : {types}",
            f"%{name} = stablehlo.broadcast_in_dim %{name}_rows, dims = [0, 1] : ({rows}) -> {scores}",
        ]

    def matmul(lhs: str, rhs: str, axis: int, types: str) -> str:
        axes = f"batching_dims = [0] x [0], contracting_dims = [2] x [{axis}]"
        return f"stablehlo.dot_general {lhs}, {rhs}, {axes} : {types}"

    mask = [
        f"%query = stablehlo.iota dim = 1 : {positions}",
        f"%key = stablehlo.iota dim = 2 : {positions}",
        f"%visible = stablehlo.compare GE, %query, %key, SIGNED : ({positions}, {positions}) -> {visible}",
        f"%hidden = stablehlo.broadcast_in_dim %lowest, dims = [] : (tensor<f32>) -> {scores}",
        f"%masked = stablehlo.select %visible, %scaled, %hidden : {visible}, {scores}",
    ]
    logits = "%masked" if is_causal else "%scaled"
    return function(
        [operand] * 3,
        [operand],
        "%zero = stablehlo.constant dense<0.0> : tensor<f32>",
        "%lowest = stablehlo.constant dense<0xFF800000> : tensor<f32>",
        f"%scale = stablehlo.constant dense<{HEAD**-0.5:.9f}> : {scores}",
        f"%scores = {matmul('%x0', '%x1', 2, f'({operand}, {operand}) -> {scores}')}",
        f"%scaled = stablehlo.multiply %scores, %scale : {scores}",
        *(mask if is_causal else ()),
        *over_rows("largest", logits, "%lowest", "stablehlo.maximum"),
        f"%shifted = stablehlo.subtract {logits}, %largest : {scores}",
        f"%powers = stablehlo.exponential %shifted : {scores}",
        *over_rows("total", "%powers", "%zero", "stablehlo.add"),
        f"%shares = stablehlo.divide %powers, %total : {scores}",
        f"%weights = stablehlo.convert %shares : ({scores}) -> {weights}",
        f"%y0 = {matmul('%weights', '%x2', 1, f'({weights}, {operand}) -> {operand}')}",
    )


def _attention(is_causal: bool) -> Case:
    triton = {
        "sm_80": _triton_attention(is_causal, 128, 64, num_warps=8, num_stages=3),
        "sm_90a": _triton_attention(is_causal, 128, 128, tma=True, num_warps=8, num_stages=3),
        # Without `kpack`, this spills in its main loop.
        "gfx942": _triton_attention(
            is_causal, 128, 64, num_warps=4, num_stages=1, waves_per_eu=2, kpack=2, matrix_instr_nonkdim=16
        ),
    }
    return Case(_attention_source(is_causal), triton)


CASES = {"matmul": _matmul(), "attention": _attention(is_causal=False), "causal": _attention(is_causal=True)}
