"""What a user's `gpu.func` computes, on the simulator and in each vendor's final code."""

import functools

import numpy as np
import pytest

import farm
from tests.support import DTYPES, assert_same, numbered
from tests.workers.compiler.user_kernels import user_kernel

GPUS = {"sim": 32, "sm_80": 32, "gfx942": 64, "gfx1100": 32}
EVERYWHERE = pytest.mark.parametrize("gpu", GPUS)


@EVERYWHERE
def test_threads_pass_values_through_a_buffer_across_barriers(gpu):
    body = """%next = arith.addi %t, %c1 : index
      %first = arith.constant 1 : i32
      %second = arith.constant 42 : i32
      memref.store %first, %x[%t] : X
      gpu.barrier
      memref.store %second, %x[%next] : X
      gpu.barrier
      %seen = memref.load %x[%t] : X
      memref.store %seen, %y[%t] : X"""
    _, seen = farm.compile(user_kernel(body), gpu, emulate=True)(np.zeros(65, "i4"), np.zeros(64, "i4"))
    assert seen.tolist() == [1] + [42] * 63


SOURCES = {
    "xor": lambda lane: lane ^ 5,
    "up": lambda lane: lane - 5,
    "down": lambda lane: lane + 5,
    "idx": lambda lane: lane * 0 + 5,
}


@EVERYWHERE
@pytest.mark.parametrize("element", ["i8", "f16", "bf16", "f32", "f64"])
def test_shuffles_of_every_type_mode_and_width(element, gpu):
    """A lane whose source is outside its segment keeps its value. Invalid shuffles are marked by adding it again."""
    cases = [(mode, width) for mode in SOURCES for width in (4, 16, GPUS[gpu])]
    add = "arith.addi" if element == "i8" else "arith.addf"
    body = "%v = memref.load %x[%t] : X\n%five = arith.constant 5 : i32\n" + "\n".join(
        f"""%w{at} = arith.constant {width} : i32
        %r{at}, %valid{at} = gpu.shuffle {mode} %v, %five, %w{at} : T
        %twice{at} = {add} %r{at}, %r{at} : T
        %marked{at} = arith.select %valid{at}, %r{at}, %twice{at} : T
        %row{at} = arith.muli %c{at}, %c64 : index
        %at{at} = arith.addi %row{at}, %t : index
        memref.store %marked{at}, %y[%at{at}] : X"""
        for at, (mode, width) in enumerate(cases)
    )
    x, own = (np.arange(64) / (1 if element == "i8" else 3)).astype(DTYPES[element]), np.arange(64)
    want = []
    for mode, width in cases:
        source = SOURCES[mode](own % width)
        want.append(np.where((source >= 0) & (source < width), x[(own - own % width + source) % 64], x + x))
    program = farm.compile(user_kernel(body, element=element), gpu, emulate=True)
    assert_same(program(x, np.zeros(64 * len(cases), x.dtype)), np.concatenate(want))


@EVERYWHERE
def test_only_the_lanes_of_its_width_need_reach_a_shuffle(gpu):
    body = """%in = arith.cmpi ult, %t, %c8 : index
      scf.if %in {
        %v = memref.load %y[%t] : X
        %one = arith.constant 1 : i32
        %eight = arith.constant 8 : i32
        %r, %valid = gpu.shuffle xor %v, %one, %eight : i32
        memref.store %r, %y[%t] : X
      }
      gpu.barrier"""
    y = np.arange(10, dtype="i4")
    assert farm.compile(user_kernel(body), gpu, emulate=True)(y, y).tolist() == [1, 0, 3, 2, 5, 4, 7, 6, 8, 9]


FLOAT_UPDATES = {
    "addf": np.add,
    "mulf": np.multiply,
    **dict.fromkeys(("maximumf", "maxnumf"), np.maximum),
    **dict.fromkeys(("minimumf", "minnumf"), np.minimum),
}
INTEGER_UPDATES = {
    "addi": np.add,
    "muli": np.multiply,
    "maxs": np.maximum,
    "mins": np.minimum,
    "maxu": lambda a, b: max(a, b, key=lambda each: int(each) % 2**64),
    "andi": np.bitwise_and,
    "ori": np.bitwise_or,
}


@pytest.mark.parametrize("gpu", ["sim", "sm_80", "gfx942", pytest.param("sm_50", marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("element", ["i8", "i64", "f16", "bf16", "f32", "f64"])
def test_every_atomic_in_global_and_in_shared_memory(element, gpu):
    updates = INTEGER_UPDATES if element[0] == "i" else FLOAT_UPDATES
    lines = [
        f"%{buffer}{kind} = memref.atomic_rmw {kind} %v, %{buffer}[%c{at + 8 * (buffer == 'y')}] : (T, {type_}) -> T"
        for at, kind in enumerate(updates)
        for buffer, type_ in (("y", "X"), ("shared", "S"))
    ]
    body = "\n".join(
        [
            "%start = memref.load %y[%t] : X\nmemref.store %start, %shared[%t] : S\ngpu.barrier",
            "%v = memref.load %x[%t] : X",
            *lines,
            "gpu.barrier\n%end = memref.load %shared[%t] : S\nmemref.store %end, %y[%t] : X",
        ]
    )
    x = np.array([1, -3, 1, 1, 5, -1, 1, 1] if element[0] == "i" else [1, -3, 0.5, 2, 5, -1, 1, 4], DTYPES[element])
    got = farm.compile(user_kernel(body, threads=8, element=element), gpu, emulate=True)(x, np.full(16, 3, x.dtype))
    want = [functools.reduce(update, x, x.dtype.type(3)) for update in updates.values()] + [3] * (8 - len(updates))
    assert_same(got, np.array(want * 2, x.dtype))


MIRROR = """%v = memref.load %x[%t] : X
  memref.store %v, %shared[%t] : S
  gpu.barrier
  %mirror = arith.subi %c63, %t : index
  %r = memref.load %shared[%mirror] : S
  memref.store %r, %y[%t] : X"""


@pytest.mark.parametrize(("gpu", "limit"), [("compute_80", 48), ("sm_90", 48), ("gfx942", 64), ("sim", 48)])
def test_workgroup_memory_is_reported_and_held_to_the_devices_limit(gpu, limit):
    program, x = farm.compile(user_kernel(MIRROR, shared=256 * limit), gpu, emulate=True), numbered(64, dtype="i4")
    assert_same(program(x, x), x[::-1])
    assert max(each["shared_memory"] for each in program.metadata["device_functions"]) == 1024 * limit
    # No option can give real hardware more.
    roomy = {} if gpu == "sim" else {"shared_memory_per_block": 2**20}
    with pytest.raises(farm.CompileError, match=f"workgroup memory, but the device allows {1024 * limit} a block"):
        farm.compile(user_kernel(MIRROR, shared=256 * limit + 1), gpu, device=roomy)


def test_a_shuffle_wider_than_a_warp_is_refused():
    body = """%v = memref.load %x[%t] : X
      %w = arith.constant 64 : i32
      %r, %valid = gpu.shuffle xor %v, %v, %w : i32
      memref.store %r, %y[%t] : X"""
    with pytest.raises(farm.CompileError, match="width 64, but a warp has 32 lanes"):
        farm.compile(user_kernel(body), "sm_80")
