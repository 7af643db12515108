"""Compiles kernels for sm_90a with Triton. This is a program of its own, to keep Triton's LLVM out of the tests.

It reads one request a line, as JSON with a kernel's name, its arguments' types, its constants and Triton's options,
and answers each with a line that holds the PTX and what a launch needs.
"""

import json
import sys

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon._runtime import GluonASTSource
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma


@triton.jit
def tile(x, row, column, rows, columns, ROWS: tl.constexpr, COLUMNS: tl.constexpr, FLIP: tl.constexpr):
    """Load a tile of a matrix, which with FLIP is stored transposed."""
    i, j = row + tl.arange(0, ROWS)[:, None], column + tl.arange(0, COLUMNS)[None, :]
    return tl.load(x + (j * rows + i if FLIP else i * columns + j), mask=(i < rows) & (j < columns), other=0.0)


@triton.jit
def matmul(
    a, b, out, m, n, k, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, FLIP_A: tl.constexpr, FLIP_B: tl.constexpr
):
    row, column = tl.program_id(0) * M, tl.program_id(1) * N
    sums = tl.zeros((M, N), out.dtype.element_ty)
    for at in range(0, k, K):
        left, right = tile(a, row, at, m, k, M, K, FLIP_A), tile(b, at, column, k, n, K, N, FLIP_B)
        sums = tl.dot(left, right, sums, out_dtype=out.dtype.element_ty)
    i, j = row + tl.arange(0, M)[:, None], column + tl.arange(0, N)[None, :]
    tl.store(out + i * n + j, sums, mask=(i < m) & (j < n))


@triton.jit
def described(x, rows, columns, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    return tl.make_tensor_descriptor(x, [rows, columns], [columns, 1], [ROWS, COLUMNS])


@triton.jit
def tma_matmul(
    a, b, out, m, n, k, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, FLIP_A: tl.constexpr, FLIP_B: tl.constexpr
):
    lefts = described(a, k, m, K, M) if FLIP_A else described(a, m, k, M, K)
    rights = described(b, n, k, N, K) if FLIP_B else described(b, k, n, K, N)
    row, column = tl.program_id(0) * M, tl.program_id(1) * N
    sums = tl.zeros((M, N), out.dtype.element_ty)
    for at in range(0, k, K):
        left = lefts.load([at, row]).T if FLIP_A else lefts.load([row, at])
        right = rights.load([column, at]).T if FLIP_B else rights.load([at, column])
        sums = tl.dot(left, right, sums, out_dtype=out.dtype.element_ty)
    described(out, m, n, M, N).store([row, column], sums)


@triton.jit
def attention(q, k, v, out, length, M: tl.constexpr, N: tl.constexpr, D: tl.constexpr, TMA: tl.constexpr):
    """Causal attention with an online softmax. The second matmul takes its left operand from registers."""
    row = tl.program_id(0) * M
    rows = row + tl.arange(0, M)[:, None]
    if TMA:
        keys, values = described(k, length, D, N, D), described(v, length, D, N, D)
    queries = tile(q, row, 0, length, D, M, D, False)
    peak, total, sums = tl.full((M,), -1e30, tl.float32), tl.zeros((M,), tl.float32), tl.zeros((M, D), tl.float32)
    for at in range(0, row + M, N):
        key = keys.load([at, 0]) if TMA else tile(k, at, 0, length, D, N, D, False)
        scores = tl.where(at + tl.arange(0, N)[None, :] <= rows, tl.dot(queries, key.T), -1e30)
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
        value = values.load([at, 0]) if TMA else tile(v, at, 0, length, D, N, D, False)
        sums = tl.dot(weights.to(value.dtype), value, sums * decay[:, None])
        peak, total = new_peak, total * decay + tl.sum(weights, 1)
    tl.store(out + rows * D + tl.arange(0, D)[None, :], sums / total[:, None], mask=rows < length)


@triton.jit
def box(x, out, first, SHAPE: tl.constexpr, STRIDES: tl.constexpr, BOX: tl.constexpr, START: tl.constexpr):
    """Load a box of any rank with TMA, and write it out in row-major order. `first` is its innermost coordinate."""
    loaded = tl.make_tensor_descriptor(x, SHAPE, STRIDES, BOX).load(START + (first,))  # noqa: RUF005
    tl.store(out + tl.arange(0, loaded.numel), tl.reshape(loaded, [loaded.numel]))


@gluon.jit
def produce(lefts, rights, left, right, full, empty, k, K: gl.constexpr):
    for step in range(gl.cdiv(k, K)):
        stage = step % 2
        mbarrier.wait(empty.index(stage), step // 2 % 2 ^ 1)
        mbarrier.expect(full.index(stage), lefts.block_type.nbytes + rights.block_type.nbytes)
        tma.async_load(lefts, [gl.program_id(0) * left.shape[1], step * K], full.index(stage), left.index(stage))
        tma.async_load(rights, [step * K, gl.program_id(1) * right.shape[2]], full.index(stage), right.index(stage))


@gluon.jit
def consume(left, right, full, empty, out, m, n, k, M: gl.constexpr, N: gl.constexpr, K: gl.constexpr):
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, N, 16])
    sums = gl.zeros((M, N), gl.float32, layout)
    for step in range(gl.cdiv(k, K)):
        stage = step % 2
        mbarrier.wait(full.index(stage), step // 2 % 2)
        sums = hopper.warpgroup_mma(left.index(stage), right.index(stage), sums, use_acc=step > 0)
        mbarrier.arrive(empty.index(stage))
    i = gl.program_id(0) * M + gl.arange(0, M, gl.SliceLayout(1, layout))[:, None]
    j = gl.program_id(1) * N + gl.arange(0, N, gl.SliceLayout(0, layout))[None, :]
    gl.store(out + i * n + j, sums, mask=(i < m) & (j < n))


@gluon.jit
def specialized_matmul(a, b, out, m, n, k, M: gl.constexpr, N: gl.constexpr, K: gl.constexpr, SWIZZLE: gl.constexpr):
    """One warp loads and four multiply, and only mbarriers order them. Gluon, Triton's lower level, allows that."""
    layout: gl.constexpr = gl.NVMMASharedLayout(SWIZZLE, 16)
    lefts = tma.make_tensor_descriptor(a, [m, k], [k, 1], [M, K], layout)
    rights = tma.make_tensor_descriptor(b, [k, n], [n, 1], [K, N], layout)
    left = gl.allocate_shared_memory(gl.float16, [2, M, K], layout)
    right = gl.allocate_shared_memory(gl.float16, [2, K, N], layout)
    full = gl.allocate_shared_memory(gl.int64, [2, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [2, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(2):
        mbarrier.init(full.index(stage), count=1)
        mbarrier.init(empty.index(stage), count=1)
    gl.warp_specialize(
        [
            (consume, (left, right, full, empty, out, m, n, k, M, N, K)),
            (produce, (lefts, rights, left, right, full, empty, k, K)),
        ],
        [1],
        [24],
    )


@gluon.constexpr_function
def core_matrices(rows, columns, flip):
    """Return the layout in which each 8 by 8 square of a tile is contiguous."""
    down = [[1 << bit, 0] for bit in range(rows.bit_length() - 1)]
    across = [[0, 1 << bit] for bit in range(columns.bit_length() - 1)]
    inner, outer = (down, across) if flip else (across, down)
    return gl.SharedLinearLayout(inner[:3] + outer[:3] + inner[3:] + outer[3:])


@gluon.jit
def unswizzled_matmul(
    a, b, out, m, n, k, M: gl.constexpr, N: gl.constexpr, K: gl.constexpr, FLIP_A: gl.constexpr, FLIP_B: gl.constexpr
):
    """Triton itself always swizzles an operand. With FLIP, a tile is transposed in shared memory too."""
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, N, 16])
    down: gl.constexpr = gl.SliceLayout(1, layout)
    across: gl.constexpr = gl.SliceLayout(0, layout)
    i, j = (
        gl.program_id(0) * M + gl.arange(0, M, down)[:, None],
        gl.program_id(1) * N + gl.arange(0, N, across)[None, :],
    )
    sums = gl.zeros((M, N), gl.float32, layout)
    for at in range(0, k, K):
        p, q = at + gl.arange(0, K, across)[None, :], at + gl.arange(0, K, down)[:, None]
        left = gl.load(a + (p * m + i if FLIP_A else i * k + p), mask=(i < m) & (p < k), other=0.0)
        right = gl.load(b + (j * k + q if FLIP_B else q * n + j), mask=(q < k) & (j < n), other=0.0)
        lefts = gl.allocate_shared_memory(gl.float16, [M, K], core_matrices(M, K, FLIP_A), left)
        rights = gl.allocate_shared_memory(gl.float16, [K, N], core_matrices(K, N, FLIP_B), right)
        hopper.fence_async_shared()
        sums = hopper.warpgroup_mma(lefts, rights, sums)
    gl.store(out + i * n + j, sums, mask=(i < m) & (j < n))


def compiled(name, types, constants, options):
    kernel = globals()[name]
    constants = {key: tuple(each) if isinstance(each, list) else each for key, each in constants.items()}
    signature = dict(zip(kernel.arg_names, types, strict=False)) | dict.fromkeys(constants, "constexpr")
    aligned = {(at,): [["tt.divisibility", 16]] for at in range(len(types))}
    source = (GluonASTSource if kernel.is_gluon() else ASTSource)(kernel, signature, constants, aligned)
    built = triton.compile(source, target=GPUTarget("cuda", 90, 32), options=options)
    facts = built.metadata
    return {
        "ptx": built.asm["ptx"],
        "threads": 32 * facts.num_warps,
        "shared": facts.shared,
        "scratch": facts.global_scratch_size,
    }


if __name__ == "__main__":
    for line in sys.stdin:
        print(json.dumps(compiled(*json.loads(line))), flush=True)
