"""A matmul, a softmax, a layer norm and attention, as a program that runs them with Triton's JIT would have them."""

import triton
import triton.language as tl
from tiles import load_tile, tile_of_program


@triton.autotune(
    [
        triton.Config({"BLOCK_M": 64, "BLOCK_N": 64, "BLOCK_K": 32}, num_warps=4, num_stages=3),
        triton.Config({"BLOCK_M": 128, "BLOCK_N": 64, "BLOCK_K": 32}, num_warps=8, num_stages=2),
    ],
    key=["M", "N", "K"],
)
@triton.jit
def matmul(a, b, c, M, N, K, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr):
    row, column = tile_of_program(tl.cdiv(M, BLOCK_M), tl.cdiv(N, BLOCK_N))
    rows, columns = row * BLOCK_M + tl.arange(0, BLOCK_M), column * BLOCK_N + tl.arange(0, BLOCK_N)
    sums = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for step in range(tl.cdiv(K, BLOCK_K)):
        inner = step * BLOCK_K + tl.arange(0, BLOCK_K)
        sums = tl.dot(load_tile(a, rows, inner, K, M, K), load_tile(b, inner, columns, N, K, N), sums)
    is_inside = (rows[:, None] < M) & (columns[None, :] < N)
    tl.store(c + rows[:, None] * N + columns[None, :], sums.to(c.dtype.element_ty), is_inside)


@triton.jit
def softmax(x, y, rows, columns, BLOCK: tl.constexpr):
    """Each program takes a row, which must fit in a block."""
    at = tl.program_id(0) * columns + tl.arange(0, BLOCK)
    is_inside = (tl.arange(0, BLOCK) < columns) & (tl.program_id(0) < rows)
    row = tl.load(x + at, is_inside, -float("inf")).to(tl.float32)
    powers = tl.exp(row - tl.max(row, 0))
    tl.store(y + at, powers / tl.sum(powers, 0), is_inside)


@triton.heuristics({"HAS_BIAS": lambda arguments: arguments["bias"] is not None})
@triton.jit
def layer_norm(x, scale, bias, y, rows, columns, epsilon, BLOCK: tl.constexpr, HAS_BIAS: tl.constexpr):
    """Each program takes a row of any length, in two passes."""
    start = tl.program_id(0) * columns
    # The sums are of distances from the first element, so that a large mean costs no precision.
    first = tl.load(x + start).to(tl.float32)
    sums, squares = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for step in range(0, columns, BLOCK):
        at = step + tl.arange(0, BLOCK)
        distances = tl.where(at < columns, tl.load(x + start + at, at < columns).to(tl.float32) - first, 0.0)
        sums += distances
        squares += distances * distances
    mean = tl.sum(sums, 0) / columns
    factor = tl.rsqrt(tl.sum(squares, 0) / columns - mean * mean + epsilon)
    for step in range(0, columns, BLOCK):
        at = step + tl.arange(0, BLOCK)
        centred = tl.load(x + start + at, at < columns).to(tl.float32) - first - mean
        result = centred * factor * tl.load(scale + at, at < columns)
        if HAS_BIAS:
            result += tl.load(bias + at, at < columns)
        tl.store(y + start + at, result, at < columns)


@triton.jit
def attention(
    q, k, v, out, length, HEAD: tl.constexpr, CAUSAL: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr
):
    """Each program takes a block of one head's queries, and keeps an online softmax over the keys."""
    start, width = tl.program_id(1) * length * HEAD, tl.arange(0, HEAD)
    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    queries = load_tile(q + start, rows, width, HEAD, length, HEAD)
    sums = tl.zeros((BLOCK_M, HEAD), tl.float32)
    largest, total = tl.full((BLOCK_M,), -float("inf"), tl.float32), tl.zeros((BLOCK_M,), tl.float32)
    end = min(length, (tl.program_id(0) + 1) * BLOCK_M) if CAUSAL else length
    for first in range(0, end, BLOCK_N):
        keys = first + tl.arange(0, BLOCK_N)
        scores = tl.dot(queries, load_tile(k + start, keys, width, HEAD, length, HEAD).T) * HEAD**-0.5
        is_seen = keys[None, :] <= rows[:, None] if CAUSAL else keys[None, :] < length
        scores = tl.where(is_seen, scores, -float("inf"))
        new_largest = tl.maximum(largest, tl.max(scores, 1))
        weights, shrink = tl.exp(scores - new_largest[:, None]), tl.exp(largest - new_largest)
        values = load_tile(v + start, keys, width, HEAD, length, HEAD)
        sums = tl.dot(weights.to(values.dtype), values, sums * shrink[:, None])
        largest, total = new_largest, total * shrink + tl.sum(weights, 1)
    tl.store(out + start + rows[:, None] * HEAD + width[None, :], sums / total[:, None], rows[:, None] < length)
