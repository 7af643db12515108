"""The yardstick's analysis of machine code, on small kernels whose addresses, counts and conflicts are known."""

import random
import subprocess

import numpy as np
import pytest

from benchmarks.yardstick import compiling
from benchmarks.yardstick.amdgcn import decode_assembly
from benchmarks.yardstick.cases import CASES, TARGETS
from benchmarks.yardstick.main_loop import measure_main_loop
from benchmarks.yardstick.sass import decode_cubin
from benchmarks.yardstick.warps import Launch, run_warp
from tests.support import one_op
from workers.compiler.tools import llvm
from workers.spec.toolchain import tool_path

TRIPS = 12
LAUNCH = Launch((5, 1, 1), 128, [1 << 40, TRIPS])
SUMS = "{float, float, float, float}"


@pytest.fixture
def build(tmp_path):
    """Gives a function that compiles a loop of one matrix instruction and `body`, which may use %thread and %i."""

    def compile_loop(target, *body):
        if target == "gfx942":
            machine, kind, sums = llvm.Machine("amdgcn-amd-amdhsa", target), "amdgpu_kernel", "<4 x float>"
            thread, block = "amdgcn.workitem.id.x", "amdgcn.workgroup.id.x"
            operands = "<4 x half> splat (half 1.0), " * 2 + f"{sums} %sums" + ", i32 0" * 3
            matrix = [f"%more = call {sums} @llvm.amdgcn.mfma.f32.16x16x16f16({operands})"]
        else:
            machine, kind, sums = llvm.Machine("nvptx64-nvidia-cuda", target, "+ptx80"), "ptx_kernel", SUMS
            thread, block = "nvvm.read.ptx.sreg.tid.x", "nvvm.read.ptx.sreg.ctaid.x"
            operands = ", ".join(["<2 x half> splat (half 1.0)"] * 6 + [f"float %sum{at}" for at in range(4)])
            matrix = [f"%sum{at} = extractvalue {sums} %sums, {at}" for at in range(4)]
            matrix.append(f"%more = call {sums} @llvm.nvvm.mma.m16n8k16.row.col.f32.f32({operands})")
        lines = [
            "@tile = external addrspace(3) global [0 x i8], align 1024",
            f"define {kind} void @k(ptr addrspace(1) %data, i32 %trips) {{",
            f"entry: %thread = call i32 @llvm.{thread}()",
            f"%block = call i32 @llvm.{block}()",
            "br label %loop",
            "loop: %i = phi i32 [0, %entry], [%next, %latch]",
            f"%sums = phi {sums} [zeroinitializer, %entry], [%more, %latch]",
            *body,
            "br label %latch",
            "latch:",
            *matrix,
            "%next = add i32 %i, 1",
            "%goes_on = icmp slt i32 %next, %trips",
            "br i1 %goes_on, label %loop, label %end, !llvm.loop !0",
            f"end: store {sums} %more, ptr addrspace(1) %data",
            "ret void }",
            '!0 = distinct !{!0, !1}\n!1 = !{!"llvm.loop.unroll.disable"}',
        ]
        assembly = llvm.emit_assembly(llvm.parse("\n".join(lines), machine), machine)
        if target == "gfx942":
            return decode_assembly(assembly)["k"]
        command = [tool_path("ptxas"), f"-arch={target}", "-o", tmp_path / "k.cubin", "-"]
        subprocess.run(command, input=assembly + '.pragma "nounroll";\n', text=True, check=True)
        return decode_cubin((tmp_path / "k.cubin").read_bytes())["k"]

    return compile_loop


def shared_access(offset, size, is_load=True):
    place, vector = f"ptr addrspace(3) {offset}.at, align {size}", f"<{size // 4} x i32>"
    access = f"load volatile {vector}, {place}" if is_load else f"store volatile {vector} zeroinitializer, {place}"
    return [f"{offset}.at = getelementptr i8, ptr addrspace(3) @tile, i32 {offset}", access]


# A group of lanes that falls on one bank N times loses N - 1 cycles. These are the cycles for 32 lanes.
@pytest.mark.parametrize("target", ["sm_80", "gfx942"])
@pytest.mark.parametrize(
    ("size", "stride", "cycles"),
    [(4, 4, 0), (4, 0, 0), (4, 8, 1), (4, 128, 31), (4, 132, 0), (8, 8, 0), (8, 16, 2), (16, 16, 0), (16, 128, 28)],
)
def test_a_strided_load_has_its_known_conflicts(build, target, size, stride, cycles):
    function = build(target, f"%offset = mul i32 %thread, {stride}", *shared_access("%offset", size))
    loop, lanes = measure_main_loop(function, LAUNCH), function.warp_size
    assert loop.iterations == loop.matrix_instructions == TRIPS // 2 * LAUNCH.threads // lanes
    assert loop.flops == loop.iterations * 2 * 16 * 16 * (16 if target == "gfx942" else 8)
    assert loop.conflicts.total() == loop.iterations * cycles * lanes // 32
    assert (loop.shared_bytes, loop.global_bytes, loop.unknowns) == (loop.iterations * lanes * size, 0, {})


@pytest.mark.parametrize(
    ("target", "is_load", "cycles"), [("gfx942", True, 8), ("gfx942", False, 0), ("sm_80", True, 0)]
)
def test_only_amds_widest_read_serves_lanes_that_are_not_adjacent(build, target, is_load, cycles):
    # Lanes 0 to 7 cover the banks, and so do 16 to 23, but with their halves swapped: lane 20 is on the bank of lane 0.
    swizzle = ["%bit = and i32 %thread, 16", "%flip = lshr i32 %bit, 2", "%place = xor i32 %thread, %flip"]
    function = build(target, *swizzle, "%offset = mul i32 %place, 16", *shared_access("%offset", 16, is_load))
    loop = measure_main_loop(function, LAUNCH)
    assert (loop.conflicts.total(), loop.unknowns) == (loop.iterations * cycles, {})


@pytest.mark.parametrize(("stride", "cycles"), [(128, 14), (144, 0)])
def test_ldmatrix_takes_a_row_from_each_of_its_first_lanes(build, stride, cycles):
    function = build(
        "sm_80",
        f"%offset = mul i32 %thread, {stride}",
        "%row = getelementptr i8, ptr addrspace(3) @tile, i32 %offset",
        "%pair = call {i32, i32} @llvm.nvvm.ldmatrix.sync.aligned.m8n8.x2.b16.p3(ptr addrspace(3) %row)",
        "store volatile {i32, i32} %pair, ptr addrspace(1) %data",
    )
    loop = measure_main_loop(function, LAUNCH)
    assert (loop.conflicts.total(), loop.shared_bytes) == (loop.iterations * cycles, loop.iterations * 2 * 8 * 16)


@pytest.mark.parametrize("target", TARGETS)
def test_an_address_that_comes_from_a_tensor_is_unknown(build, target):
    place = "%place = getelementptr i32, ptr addrspace(1) %data, i32 %thread"
    function = build(
        target, place, "%offset = load volatile i32, ptr addrspace(1) %place", *shared_access("%offset", 4)
    )
    loop = measure_main_loop(function, LAUNCH)
    assert (loop.unknowns.total(), loop.global_bytes) == (loop.iterations, loop.iterations * 4 * function.warp_size)


@pytest.mark.parametrize("target", TARGETS)
def test_lanes_that_skip_an_access_neither_load_nor_conflict(build, target):
    branch = ["%is_early = icmp ult i32 %thread, 3", "br i1 %is_early, label %early, label %latch", "early:"]
    function = build(target, *branch, "%offset = mul i32 %thread, 128", *shared_access("%offset", 4))
    loop = measure_main_loop(function, LAUNCH)
    assert (loop.conflicts.total(), loop.shared_bytes, loop.unknowns) == (TRIPS // 2 * 2, TRIPS // 2 * 12, {})


def random_arithmetic(seed, bits):
    """Return lines that compute %offset, and a function of the thread, the iteration and the block that does too."""
    chance, kind, unsigned = random.Random(seed), f"i{bits}", np.dtype(f"uint{bits}")

    def as_signed(x):
        return x.astype(f"int{bits}")

    with_value = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "xor": np.bitwise_xor, "or": np.bitwise_or}
    with_constant = {"shl": np.left_shift, "lshr": np.right_shift, "udiv": np.floor_divide, "urem": np.remainder}
    with_constant |= {"and": np.bitwise_and, "ashr": lambda x, n: as_signed(x) >> as_signed(n), **with_value}
    comparisons = {"ult": np.less, "slt": lambda x, y: as_signed(x) < as_signed(y), "eq": np.equal}
    widen = "bitcast" if bits == 32 else "zext"
    lines = [f"%v{at} = {widen} i32 %{name} to {kind}" for at, name in enumerate(("thread", "i", "block"))]
    steps = []
    for at in range(3, 20):
        name, a, b, n = (
            chance.choice([*with_constant, *comparisons]),
            at - 1,
            chance.randrange(at - 1),
            chance.randrange(1, 9),
        )
        if name in comparisons:
            lines += [
                f"%c{at} = icmp {name} {kind} %v{a}, %v{b}",
                f"%t{at} = select i1 %c{at}, {kind} {n}, {kind} %v{a}",
            ]
            steps.append(lambda v, f=comparisons[name], a=a, b=b, n=n: np.where(f(v[a], v[b]), n, v[a]))
        elif name in with_value and chance.random() < 0.7:
            lines.append(f"%t{at} = {name} {kind} %v{a}, %v{b}")
            steps.append(lambda v, f=with_value[name], a=a, b=b: f(v[a], v[b]))
        else:
            lines.append(f"%t{at} = {name} {kind} %v{a}, {n}")
            steps.append(lambda v, f=with_constant[name], a=a, n=n: f(v[a], unsigned.type(n)))
        # Mixing in an earlier value keeps the result from collapsing to a constant.
        mix, other = chance.choice(["add", "sub", "xor"]), chance.randrange(at - 1)
        lines.append(f"%v{at} = {mix} {kind} %t{at}, %v{other}")
        steps[-1] = lambda v, f=steps[-1], g=with_value[mix], other=other: g(f(v).astype(unsigned), v[other])
    shift, narrow = bits - 32 - chance.randrange(bits - 31), "bitcast" if bits == 32 else "trunc"
    lines += [
        f"%top = lshr {kind} %v19, {shift}",
        f"%low = {narrow} {kind} %top to i32",
        "%offset = and i32 %low, 32764",
    ]

    def compute(*inputs):
        values = [each.astype(unsigned) for each in np.broadcast_arrays(*inputs)]
        for step in steps:
            values.append(step(values))
        return (values[-1] >> shift & 32764).astype(int)

    return lines, compute


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("bits", [32, 64])
@pytest.mark.parametrize(
    "seeds", [range(2), pytest.param(range(2, 20), marks=pytest.mark.exhaustive)], ids=["few", "many"]
)
def test_the_interpreted_addresses_are_those_of_the_source(build, target, bits, seeds):
    for seed in seeds:
        lines, compute = random_arithmetic(seed, bits)
        function = build(target, *lines, *shared_access("%offset", 4))
        got = np.array([each.addresses[0] for each in run_warp(function, LAUNCH, (3, 0, 0), 1) if each.addresses])
        # On sm_90, the driver keeps the first KiB.
        want = compute(function.warp_size + np.arange(function.warp_size), np.arange(TRIPS)[:, None], 3)
        want += 1024 * (target == "sm_90a")
        assert np.array_equal(got, want), seed


@pytest.mark.parametrize("target", ["sm_80", "gfx942"])
def test_our_matmul_is_followed_from_its_real_launch(target):
    matrix = "tensor<512x512xf16>"
    (kernel,) = compiling.farm_kernels(one_op("stablehlo.dot", [matrix, matrix], matrix), target)
    warps = kernel.launch.threads // kernel.function.warp_size
    trace = run_warp(kernel.function, kernel.launch, (0, 0, 0), 0)
    flops = sum(kernel.function.instructions[issue.position].flops for issue in trace)
    assert flops * warps * np.prod(kernel.launch.grid) == 2 * 512**3
    assert not measure_main_loop(kernel.function, kernel.launch).unknowns


@pytest.mark.exhaustive
@pytest.mark.parametrize("target", TARGETS)
def test_tritons_matmul_loads_each_tile_once(target, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_HOME", str(tmp_path))
    settings = CASES["matmul"].triton[target]
    kernel = compiling.triton_kernel(settings, target)
    loop, m, n = measure_main_loop(kernel.function, kernel.launch), settings.constants["M"], settings.constants["N"]
    assert loop.global_bytes * m * n == loop.flops * (m + n)
    assert loop.tma_bytes == loop.global_bytes * (target == "sm_90a")
    assert not (loop.conflicts or loop.unknowns)
