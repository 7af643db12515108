"""A matmul and attention in Triton's language, by the methods of its tutorials.

The sizes are compile-time constants and multiples of the tiles, as ours are, so no kernel masks an edge. Each kernel
has a form that loads through pointers, and one that loads through tensor descriptors, which become TMA on sm_90.
"""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
# This many rows of tiles run side by side, so that they share their columns of the right operand in L2.
GROUP = tl.constexpr(8)


@triton.jit
def _tile_of_block(tiles_across: tl.constexpr):
    block = tl.program_id(0)
    group, place = block // (GROUP * tiles_across), block % (GROUP * tiles_across)
    return group * GROUP + place % GROUP, place // GROUP


@triton.jit
def _offsets(first_row, first_column, ROWS: tl.constexpr, COLUMNS: tl.constexpr, STRIDE: tl.constexpr):
    return (first_row + tl.arange(0, ROWS))[:, None] * STRIDE + (first_column + tl.arange(0, COLUMNS))[None, :]


@triton.jit
def matmul(lhs, rhs, out, SIDE: tl.constexpr, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, TMA: tl.constexpr):
    row, column = _tile_of_block(SIDE // N)
    tl.assume(row >= 0)
    tl.assume(column >= 0)
    sums = tl.zeros((M, N), tl.float32)
    if TMA:
        for step in range(SIDE // K):
            sums = tl.dot(lhs.load([row * M, step * K]), rhs.load([step * K, column * N]), sums)
        out.store([row * M, column * N], sums.to(tl.float16))
    else:
        left, right = lhs + _offsets(row * M, 0, M, K, SIDE), rhs + _offsets(0, column * N, K, N, SIDE)
        for _ in range(SIDE // K):
            sums = tl.dot(tl.load(left), tl.load(right), sums)
            left += K
            right += K * SIDE
        tl.store(out + _offsets(row * M, column * N, M, N, SIDE), sums.to(tl.float16))


@triton.jit
def _load_rows(source, first, ROWS: tl.constexpr, HEAD: tl.constexpr, TMA: tl.constexpr):
    if TMA:  # noqa: SIM108, since Triton must drop the other branch before it checks types.
        rows = source.load([first, 0])
    else:
        rows = tl.load(source + first * HEAD + _offsets(0, 0, ROWS, HEAD, HEAD))
    return rows


@triton.jit
def _attend(
    state, queries, keys, values, first_query, start, stop, N: tl.constexpr, MASK: tl.constexpr, TMA: tl.constexpr
):
    """Add the keys from `start` to `stop` to the state of an online softmax, which works in powers of two."""
    sums, largest, total = state
    M: tl.constexpr = queries.shape[0]
    HEAD: tl.constexpr = queries.shape[1]
    scale: tl.constexpr = LOG2_E / HEAD**0.5
    for first in tl.range(start, stop, N):
        first = tl.multiple_of(first, N)
        scores = tl.dot(queries, _load_rows(keys, first, N, HEAD, TMA).T)
        if MASK:
            visible = (first_query + tl.arange(0, M))[:, None] >= (first + tl.arange(0, N))[None, :]
            scores = tl.where(visible, scores, -1e30)
        new_largest = tl.maximum(largest, tl.max(scores, 1) * scale)
        weights = tl.exp2(scores * scale - new_largest[:, None])
        shrink = tl.exp2(largest - new_largest)
        total = total * shrink + tl.sum(weights, 1)
        sums = tl.dot(weights.to(tl.float16), _load_rows(values, first, N, HEAD, TMA), sums * shrink[:, None])
        largest = new_largest
    return sums, largest, total


@triton.jit
def attention(
    queries,
    keys,
    values,
    out,
    LENGTH: tl.constexpr,
    HEAD: tl.constexpr,
    CAUSAL: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    TMA: tl.constexpr,
):
    first, head_start = tl.program_id(0) * M, tl.program_id(1) * LENGTH
    own = _load_rows(queries, head_start + first, M, HEAD, TMA)
    state = tl.zeros((M, HEAD), tl.float32), tl.full((M,), -float("inf"), tl.float32), tl.zeros((M,), tl.float32)
    first += head_start
    if CAUSAL:
        # Only the tiles on the diagonal need the mask.
        state = _attend(state, own, keys, values, first, head_start, first, N, False, TMA)
        state = _attend(state, own, keys, values, first, first, first + M, N, True, TMA)
    else:
        state = _attend(state, own, keys, values, first, head_start, head_start + LENGTH, N, False, TMA)
    sums, _, total = state
    result = (sums / total[:, None]).to(tl.float16)
    if TMA:
        out.store([first, 0], result)
    else:
        tl.store(out + _offsets(first, 0, M, HEAD, HEAD), result)
