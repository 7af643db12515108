"""The simulator's matrix instructions and asynchronous copies, in kernels that call the primitives directly."""

import ml_dtypes
import numpy as np
import pytest

import farm
from farm.runtime import machine
from tests.workers.compiler.backends.emulation.launching import Launchable
from workers.compiler.backends.simulator.image import host_module, simulator_library
from workers.compiler.backends.simulator.primitives import definitions_of
from workers.compiler.schedules.gpu.primitives import (
    CommitCopies,
    CopyAsync,
    LoadMatrices,
    MultiplyAccumulate,
    WaitForCopies,
)
from workers.spec.matrix_instructions import MATRIX_INSTRUCTIONS

DTYPES = {"f64": "f8", "f32": "f4", "tf32": "f4", "f16": "f2", "bf16": ml_dtypes.bfloat16, "i8": "i1", "i32": "i4"}
DTYPES |= {f"f8{name}": f"float8_{name.lower()}" for name in ("E4M3FN", "E5M2", "E4M3FNUZ", "E5M2FNUZ")}
KERNEL = """
@shared = internal addrspace(3) global [4096 x i8] undef, align 16
define void @k(ptr addrspace(1) %x, ptr addrspace(1) %y, ptr addrspace(1) %z) {{
  %t = call i32 @farm_sim_thread_id(i32 0)
  {body}
  ret void
}}
declare i32 @farm_sim_thread_id(i32)
declare void @farm_sim_barrier()
"""


def built(body, primitives, lanes=32):
    triple = machine.host_triple()
    with host_module(KERNEL.format(body=body) + definitions_of(primitives), triple) as module:
        return Launchable(simulator_library(module, ["k"], triple), lanes)


def multiplier(row, guard="true"):
    """Each thread takes its fragments from the three arrays, and leaves its new sums in the last."""
    lhs, rhs = (f"<{words} x i32>" if words > 1 else "i32" for words in map(row.words, (row.lhs, row.rhs)))
    sums = f"<{row.sums.elements} x { {'f32': 'float', 'f64': 'double', 'i32': 'i32'}[row.accumulator] }>"
    loads = "".join(
        f"%{name}p = getelementptr {type_}, ptr addrspace(1) %{name}, i32 %t\n"
        f"%{name}v = load {type_}, ptr addrspace(1) %{name}p, align 4\n"
        for name, type_ in zip("xyz", (lhs, rhs, sums), strict=True)
    )
    body = f"""{loads} %is_low = icmp ult i32 %t, 31
      br i1 {guard}, label %go, label %end
    go:
      %new = call {sums} @"{MultiplyAccumulate(row).symbol}"({lhs} %xv, {rhs} %yv, {sums} %zv)
      store {sums} %new, ptr addrspace(1) %zp, align 4
      br label %end
    end:"""
    return built(body, [MultiplyAccumulate(row)], row.lanes)


def spread(matrix, layout, axes):
    """Return each lane's fragment of a matrix."""
    lanes, elements = range(1 << len(layout.lane_bits)), range(layout.elements)
    rows, columns = ([[layout.coordinate(axis, each, lane) for each in elements] for lane in lanes] for axis in axes)
    return np.ascontiguousarray(matrix[rows, columns])


def multiplied(kernel, row, lhs, rhs, sums):
    fragments = spread(sums, row.sums, "mn")
    kernel.launch("k", 1, row.lanes, spread(lhs, row.lhs, "mk"), spread(rhs, row.rhs, "kn"), fragments)
    return fragments


@pytest.mark.parametrize("row", MATRIX_INSTRUCTIONS.values(), ids=str)
def test_each_row_multiplies(row):
    random = np.random.default_rng(0)
    lhs, rhs = (random.integers(-7, 8, shape) for shape in ((row.m, row.k), (row.k, row.n)))
    sums = random.integers(-99, 99, (row.m, row.n))
    operands = [each.astype("f4").astype(DTYPES[row.operand]) for each in (lhs, rhs)]
    got = multiplied(multiplier(row), row, *operands, sums.astype(DTYPES[row.accumulator]))
    assert np.array_equal(got, spread(sums + lhs @ rhs, row.sums, "mn"))


@pytest.mark.parametrize("operand", ["f16", "bf16", "i8", "f8E4M3FN", "f8E5M2", "f8E4M3FNUZ", "f8E5M2FNUZ", "tf32"])
def test_every_kind_of_value_is_read_exactly(operand):
    row = next(each for each in MATRIX_INSTRUCTIONS.values() if each.operand == operand)
    kernel, dtype, total = multiplier(row), np.dtype(DTYPES[operand]), DTYPES[row.accumulator]
    if operand == "tf32":
        values = np.array([1 + 2**-11, -1 - 2**-11, 1 + 2**-12, np.inf, np.nan, np.finfo("f4").max, 0, 3] * 2, "f4")
        want = np.array([1 + 2**-10, -1 - 2**-10, 1, np.inf, np.nan, np.inf, 0, 3] * 2)
    else:
        bits = np.arange(256) if dtype.itemsize == 1 else np.add.outer(np.arange(512) << 7, [0, 1]).ravel()
        values = want = bits.astype(f"u{dtype.itemsize}").view(dtype)
    rhs = np.ones((row.k, row.n), dtype)
    for column, wanted in zip(values.reshape(-1, row.m), want.reshape(-1, row.m), strict=True):
        lhs = np.zeros((row.m, row.k), dtype)
        lhs[:, 0] = column
        got = multiplied(kernel, row, lhs, rhs, np.zeros((row.m, row.n), total))
        with np.errstate(invalid="ignore"):
            expected = spread(wanted.astype(total)[:, None].repeat(row.n, 1), row.sums, "mn")
        np.testing.assert_array_equal(got, expected)


def test_integer_sums_wrap():
    row = MATRIX_INSTRUCTIONS["mma.m16n8k32.row.col.s8"]
    ones = np.ones((32, 32), "i1")
    assert (multiplied(multiplier(row), row, ones, ones, np.full((16, 8), 2**31 - 1, "i4")) == -(2**31) + 31).all()


@pytest.mark.parametrize(("guard", "threads"), [("%is_low", 32), ("true", 48)])
def test_a_lane_that_misses_a_matrix_instruction_is_reported(guard, threads):
    kernel = multiplier(MATRIX_INSTRUCTIONS["mma.m16n8k16.row.col.bf16"], guard)
    with pytest.raises(farm.RunError, match="a matrix instruction is not reached by all the lanes of its warp"):
        kernel.launch("k", 1, threads, *np.zeros((3, 256), "f4"))


COPIES = [CopyAsync(), CommitCopies(), WaitForCopies(0), WaitForCopies(1)]
PLACES = """%n = xor i32 %t, 33
  %own = getelementptr i128, ptr addrspace(3) @shared, i32 %t
  %other = getelementptr i128, ptr addrspace(3) @shared, i32 %n
  %spare = getelementptr i128, ptr addrspace(3) %own, i32 64
  %from = getelementptr i128, ptr addrspace(1) %x, i32 %t
  %askew = getelementptr i8, ptr addrspace(1) %x, i32 4
  %beyond = getelementptr i128, ptr addrspace(1) %from, i32 64
  %out = getelementptr i128, ptr addrspace(1) %y, i32 %t
"""


def copy(to="own", source="from", reads="true"):
    return f"call void @{CopyAsync().symbol}(ptr addrspace(3) %{to}, ptr addrspace(1) %{source}, i1 {reads})"


def read(place):
    return f"%v = load i128, ptr addrspace(3) %{place}\nstore i128 %v, ptr addrspace(1) %out"


COMMIT, WAIT, WAIT_BUT_ONE = (f"call void @{each.symbol}()" for each in COPIES[1:])
BARRIER = "call void @farm_sim_barrier()"
IN_FLIGHT, RACE = "an asynchronous copy that has not been waited for", "no barrier is between them"


def copied(steps, primitives=(), blocks=1):
    """Run 64 threads on adjacent buffers of 16 bytes for each, and return the first and the second."""
    memory = np.arange(3 * 256, dtype="i4").reshape(3, 64, 4)
    built(PLACES + "\n".join(steps), [*COPIES, *primitives]).launch("k", blocks, 64, *memory)
    return memory[:2]


def test_a_copy_lands_when_its_group_is_waited_for():
    x, y = copied([copy(), COMMIT, copy("spare"), COMMIT, WAIT_BUT_ONE, BARRIER, read("other")])
    assert np.array_equal(y, x[np.arange(64) ^ 33])


def test_a_copy_with_a_false_predicate_reads_nothing_and_writes_zeros():
    _, y = copied([copy(source="beyond", reads="false"), COMMIT, WAIT, read("own")])
    assert not y.any()


def test_a_block_may_end_with_copies_in_flight():
    x, _ = copied([copy()], blocks=3)
    assert np.array_equal(x.ravel(), np.arange(256))


FAULTS = {
    "no wait": ([copy(), COMMIT, BARRIER, read("own")], IN_FLIGHT),
    "no commit": ([copy(), WAIT, BARRIER, read("own")], IN_FLIGHT),
    "a wait that leaves the group": ([copy(), COMMIT, WAIT_BUT_ONE, BARRIER, read("other")], IN_FLIGHT),
    "a store": ([copy(), "store i8 0, ptr addrspace(3) %own"], IN_FLIGHT),
    "a second copy": ([copy(), COMMIT, BARRIER, copy()], IN_FLIGHT),
    "the barrier before the wait": ([copy(), COMMIT, BARRIER, WAIT, read("other")], "data race"),
    "no barrier": ([copy(), COMMIT, WAIT, read("other")], RACE),
    "a copy over what is being read": ([copy(), COMMIT, WAIT, BARRIER, read("own"), copy("other")], "data race"),
    "a source in the next buffer": ([copy(source="beyond")], "out of bounds"),
    "a misaligned source": ([copy(source="askew")], "not aligned"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_copy_is_reported(fault):
    steps, message = FAULTS[fault]
    with pytest.raises(farm.RunError, match=message):
        copied(steps)


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("count", [1, 2, 4])
def test_matrices_are_loaded(count, is_transposed):
    primitive, type_ = LoadMatrices(count, is_transposed), f"<{count} x i32>" if count > 1 else "i32"
    load = f"%v = call {type_} @{primitive.symbol}(ptr addrspace(3) %own)\nstore {type_} %v, ptr addrspace(1) %out"
    x, y = copied([copy(), COMMIT, WAIT, BARRIER, load], [primitive])
    matrices = x.view("i2").reshape(2, 4, 8, 8)[:, :count]
    want = (matrices.swapaxes(2, 3) if is_transposed else matrices).reshape(2, count, 32, 2).swapaxes(1, 2)
    assert np.array_equal(y.view("i2").reshape(2, 32, 4, 2)[:, :, :count], want)
    with pytest.raises(farm.RunError, match=IN_FLIGHT):
        copied([copy(), COMMIT, BARRIER, load], [primitive])
