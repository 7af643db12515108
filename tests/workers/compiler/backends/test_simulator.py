"""The simulator's checks, on its own kernels and under emulation of both vendors'."""

import functools
import re

import numpy as np
import pytest

import farm
from benchmarks.kernel_set import KERNELS
from farm.runtime import Program, machine
from tests.support import ADD, numbered
from tests.workers.compiler.backends.emulation.launching import Emulated
from tests.workers.compiler.user_kernels import user_kernel
from workers.compiler import pipeline
from workers.compiler.backends.amend import amend
from workers.compiler.backends.simulator.image import simulator_image
from workers.compiler.backends.simulator.lowering import to_simulator
from workers.compiler.ir.contexts import back
from workers.compiler.schedules.gpu.primitives import (
    CommitCopies,
    CopyAsync,
    LoadMatrices,
    MultiplyAccumulate,
    WaitForCopies,
)
from workers.compiler.schedules.gpu.stage import DeviceFunction, DeviceModule
from workers.spec.matrix_instructions import MATRIX_INSTRUCTIONS
from workers.spec.messages import CompileRequest, SourceRequest
from workers.spec.options import Options

EVERYWHERE = pytest.mark.parametrize("gpu", ["sim", "sm_80", "gfx942"])
OWN = "%own = arith.index_cast %t : index to i32\n"
NEIGHBOUR = "%n = arith.xori %t, %c1 : index\n"
IF_LOW = "%low = arith.cmpi ult, %t, %c7 : index\nscf.if %low"
FAULTS = {
    "write and write": (f"{OWN} memref.store %own, %y[%c3] : X", {}, r"data race: .* by thread 0.*\(thread 1 "),
    "write and read": (
        f"{OWN}{NEIGHBOUR} memref.store %own, %y[%t] : X\n%v = memref.load %y[%n] : X\nmemref.store %v, %x[%t] : X",
        {},
        "data race",
    ),
    "many reads and one of their writes": (
        """%v = memref.load %y[%c0] : X
        memref.store %v, %x[%t] : X
        %last = arith.cmpi eq, %t, %c63 : index
        %twice = arith.addi %v, %v : i32
        scf.if %last { memref.store %twice, %y[%c0] : X }""",
        {},
        "data race",
    ),
    "atomic and plain": (
        f"{OWN} %old = memref.atomic_rmw addi %own, %y[%c0] : (T, X) -> T\n"
        "%v = memref.load %y[%c0] : X\nmemref.store %v, %x[%t] : X",
        {},
        "data race",
    ),
    "two blocks, whatever their barriers": (
        f"{OWN} gpu.barrier\nmemref.store %own, %y[%t] : X\ngpu.barrier",
        {"blocks": 2},
        r"data race: .* by another block.*\(thread 0 of block \(1, 0, 0\)\)",
    ),
    "shared memory, where the reader runs first": (
        f"{OWN} memref.store %own, %shared[%t] : S\n%n = arith.subi %c63, %t : index\n"
        "%v = memref.load %shared[%n] : S\nmemref.store %v, %y[%t] : X",
        {},
        "data race: .* of shared memory",
    ),
    "a shuffle is no barrier": (
        f"{OWN}{NEIGHBOUR} memref.store %own, %y[%t] : X\n%w = arith.constant 32 : i32\n"
        "%r, %ok = gpu.shuffle idx %own, %own, %w : i32\n"
        "%v = memref.load %y[%n] : X\n%sum = arith.addi %v, %r : i32\nmemref.store %sum, %x[%t] : X",
        {},
        "data race",
    ),
    "shared memory that only an earlier block wrote": (
        f"{OWN} %first = arith.cmpi eq, %b, %c0 : index\nscf.if %first {{ memref.store %own, %shared[%t] : S }}\n"
        "gpu.barrier\n%v = memref.load %shared[%t] : S\n%g = gpu.global_id x\nmemref.store %v, %y[%g] : X",
        {"blocks": 2, "threads": 32},
        r"offset 0 of shared memory reads shared memory that was never written \(thread 0 of block \(1, 0, 0\)\)",
    ),
    "a barrier that some skip": (
        f"{OWN}{IF_LOW} {{ gpu.barrier }}\nmemref.store %own, %y[%t] : X",
        {},
        "a barrier is not reached by all threads: thread 7 has ended",
    ),
    "a barrier in a loop of uneven length": (
        f"{OWN} scf.for %i = %c0 to %t step %c32 {{ gpu.barrier }}\nmemref.store %own, %y[%t] : X",
        {},
        "a barrier is not reached by all threads",
    ),
    "past a buffer": (
        f"{OWN} memref.store %own, %y[%t] : X",
        {"threads": 65},
        r"4 bytes .* out of bounds \(thread 64 ",
    ),
    "past shared memory": (
        f"{OWN}{NEIGHBOUR} memref.store %own, %shared[%t] : S\ngpu.barrier\n"
        "%v = memref.load %shared[%n] : S\nmemref.store %v, %y[%t] : X",
        {"shared": 60},
        r"offset 240 of shared memory is out of bounds \(thread 60 ",
    ),
}


@EVERYWHERE
@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_kernel_is_reported(fault, gpu):
    body, shape, message = FAULTS[fault]
    program = farm.compile(user_kernel(body, **shape), gpu, emulate=True)
    with pytest.raises(farm.RunError, match=message):
        program(numbered(64, dtype="i4"), numbered(64, dtype="i4"))


@pytest.mark.parametrize("gpu", ["sim", "sm_80"])
def test_a_shuffle_that_some_of_its_lanes_never_reach_is_reported(gpu):
    body = f"""{OWN} %w = arith.constant 32 : i32
      {IF_LOW} {{
        %r, %ok = gpu.shuffle xor %own, %own, %w : i32
        memref.store %r, %y[%t] : X
      }}
      gpu.barrier"""
    with pytest.raises(farm.RunError, match="a shuffle is not reached by all the lanes"):
        farm.compile(user_kernel(body), gpu, emulate=True)(numbered(64, dtype="i4"), numbered(64, dtype="i4"))


PTX = """.entry k(.param .u64 .ptr .global .align 16 x) {{
  .reg .b32 %r<6>; .reg .b64 %rd<3>;
  ld.param.u64 %rd0, [x]; mov.u32 %r0, %tid.x; mul.wide.u32 %rd1, %r0, {stride}; add.s64 %rd2, %rd0, %rd1;
  {access}
}}"""


def test_a_faulty_store_is_not_made_even_where_another_buffer_follows():
    memory = np.zeros(64, "i4")
    kernel = Emulated(PTX.format(stride=4, access="st.global.u32 [%rd2], 7;").replace(" x)", " x, .param .u64 y)"))
    with pytest.raises(farm.RunError, match=r"out of bounds \(thread 32 "):
        kernel.launch("k", 1, 64, memory[:32], memory[32:])
    assert memory.tolist() == [7] * 32 + [0] * 32


def test_a_choice_between_an_argument_and_a_loaded_address_may_be_in_either_buffer():
    choose = "ld.global.u64 %rd1, [%rd0+8]; setp.eq.u32 %p, %r0, 0; selp.b64 %rd2, %rd0, %rd1, %p;"
    other = np.zeros(4, "i8")
    first = np.array([0, other.ctypes.data])
    kernel = Emulated(
        PTX.format(stride=0, access=f".reg .pred %p; {choose} st.global.u64 [%rd2], 7;").replace(
            " x)", " x, .param .u64 y)"
        )
    )
    kernel.launch("k", 1, 2, first, other)
    assert (first[0], other[0]) == (7, 7)


def test_a_false_claim_of_alignment_is_reported():
    kernel = Emulated(PTX.format(stride=4, access="st.global.u64 [%rd2], 7;"))
    with pytest.raises(farm.RunError, match=r"8 bytes .* not aligned as the kernel claims \(thread 1 "):
        kernel.launch("k", 1, 2, np.zeros(64, "i4"))
    with pytest.raises(farm.RunError, match=r"not aligned as the kernel claims \(thread 0 "):
        kernel.launch("k", 1, 1, np.int64(8))


def test_races_are_found_to_the_byte():
    neighbours = "st.global.u8 [%rd2], 1;"
    Emulated(PTX.format(stride=1, access=neighbours)).launch("k", 1, 64, memory := np.zeros(64, "u1"))
    assert memory.all()
    wide_then_narrow = "st.global.v4.u32 [%rd2], {0, 0, 0, 0}; st.global.u8 [%rd0+15], 1;"
    with pytest.raises(farm.RunError, match=r"data race: an access of 1 bytes .* by thread 0"):
        Emulated(PTX.format(stride=16, access=wide_then_narrow)).launch("k", 1, 2, memory)


@pytest.mark.parametrize(("stored", "is_sound"), [("%r3", True), ("%r4", False)])
def test_a_widened_load_may_pass_the_end_only_with_elements_that_are_never_read(stored, is_sound):
    access = f"ld.global.v4.u32 {{%r1, %r2, %r3, %r4}}, [%rd2]; st.global.u32 [%rd2], {stored};"
    run = functools.partial(Emulated(PTX.format(stride=16, access=access)).launch, "k", 1, 1)
    if is_sound:
        run(memory := numbered(3, dtype="i4"))
        assert memory.tolist() == [3, 2, 3]
    else:
        with pytest.raises(farm.RunError, match="out of bounds"):
            run(numbered(3, dtype="i4"))


# The stage whose text is edited, and what a barrier looks like there.
BARRIERS = {
    "sim": ("gpu", r"gpu\.barrier.*"),
    "sm_80": ("ptx", r"bar(rier)?\.sync.*"),
    "gfx942": ("llvm", r"(tail )?call void @llvm\.amdgcn\.s\.barrier\(\).*"),
}

PRIMITIVES = [CopyAsync(), CommitCopies(), *map(WaitForCopies, range(8))]
PRIMITIVES += [LoadMatrices(count, is_transposed) for count in (1, 2, 4) for is_transposed in (False, True)]
PRIMITIVES += map(MultiplyAccumulate, MATRIX_INSTRUCTIONS.values())


def library_of(code, gpu, program):
    if gpu != "sim":
        return {"emulation": Emulated(code, gpu).built.library}
    functions = tuple(DeviceFunction(each["name"], 1, 1, 1) for each in program.metadata["device_functions"])
    primitives = tuple(each for each in PRIMITIVES if f"@{each.symbol}(" in code)
    module = DeviceModule(back.ir.Operation.parse(code, context=back.context).operation, functions, primitives)
    return simulator_image(amend(to_simulator(module, False), False), machine.host_triple()).artifacts


@EVERYWHERE
@pytest.mark.parametrize(("name", "shape"), [("row_sum", (3, 8192)), ("matmul", (128, 128))])
def test_each_barrier_of_a_reduction_and_a_matmul_is_missed_as_a_race(name, shape, gpu):
    """One block does all the work, so that even the barrier at the end of an iteration is needed."""
    source, arrays = KERNELS[name].source(*shape), KERNELS[name].arrays(*shape)
    settings = {"emulate": True, "device": {"max_blocks": 1}}
    program = farm.compile(source, gpu, **settings)
    program(*arrays)
    wanted = CompileRequest.of(gpu, Options(**settings))
    (outcome,) = pipeline.run(SourceRequest(source=source.encode(), compiles=(wanted,), dump_stages=True))
    stage, pattern = BARRIERS[gpu]
    code = next(text for file, text in outcome.dumps.items() if f"-{stage}." in file)
    barriers = list(re.finditer(pattern, code))
    assert len(barriers) >= 2
    for barrier in barriers:
        artifacts = program._artifacts | library_of(code[: barrier.start()] + code[barrier.end() :], gpu, program)
        with pytest.raises(farm.RunError, match=r"data race: .* of shared memory"):
            Program(program.metadata, artifacts, cached=False, emulate=True)(*arrays)


@pytest.mark.parametrize(
    ("gpu", "wait"),
    [("sim", r".*call @farm\.wait_for_copies.*"), ("sm_80", r"cp\.async\.wait_group.*")],
    ids=["sim", "ptx"],
)
def test_a_matmul_without_its_waits_is_reported(gpu, wait):
    source = """func.func @main(%a: tensor<32x256xf16>, %b: tensor<256x32xf16>) -> tensor<32x32xf16> {
      %c = stablehlo.dot %a, %b : (tensor<32x256xf16>, tensor<256x32xf16>) -> tensor<32x32xf16>
      return %c : tensor<32x32xf16>
    }"""
    arrays, program = (np.ones((32, 256), "f2"), np.ones((256, 32), "f2")), farm.compile(source, gpu, emulate=True)
    assert (program(*arrays) == 256).all()
    wanted = CompileRequest.of(gpu, Options(emulate=True))
    (outcome,) = pipeline.run(SourceRequest(source=source.encode(), compiles=(wanted,), dump_stages=True))
    code = next(text for file, text in outcome.dumps.items() if f"-{BARRIERS[gpu][0]}." in file)
    artifacts = program._artifacts | library_of(re.sub(wait, "", code), gpu, program)
    with pytest.raises(farm.RunError, match="an asynchronous copy that has not been waited for"):
        Program(program.metadata, artifacts, cached=False, emulate=True)(*arrays)


def test_overlapping_views_are_each_their_own_buffer():
    x = numbered(64)
    assert farm.compile(ADD, "sim")(x[:40], x[24:]).tolist() == (x[:40] + x[24:]).tolist()
