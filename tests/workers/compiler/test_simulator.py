"""The simulator on hand-written GPU kernels, for what elementwise programs do not exercise."""

import ctypes

import numpy as np
import pytest

import farm
from farm import machine
from farm.runtime.device import Launch
from farm.runtime.libraries import load_library
from farm.runtime.simulator import Simulator
from workers.compiler.amend import amend
from workers.compiler.contexts import back
from workers.compiler.device.simulator import to_simulator
from workers.compiler.device.simulator_image import simulator_image
from workers.compiler.gpu import DeviceModule, Geometry

AT = "llvm.getelementptr {}[{}] : (!llvm.ptr<1>, i32) -> !llvm.ptr<1>, i32"


def simulate(body, grid, block, x, y, warp_size=32, shift=0):
    """`body` has %x and %y, its thread %t and its block %b, and 64 integers of %shared memory."""
    text = f"""module {{ gpu.module @kernels {{
      gpu.func @k(%x: !llvm.ptr<1>, %y: !llvm.ptr<1>)
          workgroup(%shared: memref<64xi32, #gpu.address_space<workgroup>>) kernel {{
        %thread = gpu.thread_id x
        %block = gpu.block_id y
        %t = arith.index_cast %thread : index to i32
        %b = arith.index_cast %block : index to i32
        {body}
        gpu.return
      }} }} }}"""
    module = DeviceModule(back.ir.Operation.parse(text, context=back.context).operation, (Geometry("k", block, 1, 1),))
    image = simulator_image(amend(to_simulator(module, False), False), machine.host_triple())
    device = Simulator(load_library(image.artifacts["sim"]), warp_size, {"k": image.functions[0]["shared_memory"]})
    words = np.array([device.upload(x) + shift, device.upload(y)], np.int64)
    pointers = (ctypes.c_void_p * 2)(words.ctypes.data, words.ctypes.data + 8)
    device.launch(Launch("k", (1, grid, 1), (block, 1, 1)), ctypes.addressof(pointers))
    return y


def load(index):
    return f"%from = {AT.format('%x', index)}\n%v = llvm.load %from : !llvm.ptr<1> -> i32\n"


def store(value):
    return f"%to = {AT.format('%y', '%t')}\nllvm.store {value}, %to : i32, !llvm.ptr<1>\n"


def counting(count):
    return np.arange(count, dtype=np.int32)


SHARED = "memref<64xi32, #gpu.address_space<workgroup>>"


def test_a_barrier_orders_shared_memory():
    body = f"""{load("%t")}
      memref.store %v, %shared[%thread] : {SHARED}
      gpu.barrier
      %last = arith.constant 63 : index
      %mirror = arith.subi %last, %thread : index
      %r = memref.load %shared[%mirror] : {SHARED}
      {store("%r")}"""
    assert simulate(body, 1, 64, counting(64), counting(64)).tolist() == list(range(63, -1, -1))


@pytest.mark.parametrize("warp_size", [32, 64])
def test_shuffles_in_a_loop_sum_each_warp(warp_size):
    body = f"""{load("%t")}
      %zero = arith.constant 0 : i32
      %one = arith.constant 1 : i32
      %steps = arith.constant {warp_size.bit_length() - 1} : i32
      %width = arith.constant {warp_size} : i32
      %sum = scf.for %step = %zero to %steps step %one iter_args(%own = %v) -> i32 : i32 {{
        %offset = arith.shli %one, %step : i32
        %other, %valid = gpu.shuffle xor %own, %offset, %width : i32
        %both = arith.addi %own, %other : i32
        scf.yield %both : i32
      }}
      {store("%sum")}"""
    want = np.repeat(counting(128).reshape(-1, warp_size).sum(1), warp_size)
    assert simulate(body, 1, 128, counting(128), counting(128), warp_size).tolist() == want.tolist()


def test_atomics_see_every_thread_of_every_block():
    body = "%old = llvm.atomicrmw add %y, %b monotonic : !llvm.ptr<1>, i32"
    assert simulate(body, 5, 96, counting(4), np.zeros(4, np.int32))[0] == 96 * (0 + 1 + 2 + 3 + 4)


def test_an_access_out_of_bounds_is_reported_and_not_made():
    memory = np.full(64, -1, np.int32)
    with pytest.raises(farm.RunError, match=r"4 bytes .* is out of bounds \(thread 32 of block \(0, 0, 0\)\)"):
        simulate(store("%t"), 1, 64, counting(4), memory[:32])
    assert memory.tolist() == [*range(32), *[-1] * 32]


def test_an_overrun_into_another_buffer_is_out_of_bounds_too():
    memory = counting(64)
    with pytest.raises(farm.RunError, match="out of bounds"):
        simulate(load("%t") + store("%v"), 1, 32, memory[:16], memory[16:])


def test_an_overrun_of_shared_memory_is_reported():
    body = f"""memref.store %t, %shared[%thread] : {SHARED}"""
    with pytest.raises(farm.RunError, match=r"out of bounds \(thread 64 "):
        simulate(body, 1, 96, counting(4), counting(4))


def test_a_false_claim_of_alignment_is_reported():
    wide = f"%from = {AT.format('%x', '%t')}\n%v = llvm.load %from {{alignment = 16}} : !llvm.ptr<1> -> i32\n"
    with pytest.raises(farm.RunError, match=r"not aligned as the kernel claims \(thread 1 "):
        simulate(wide + store("%v"), 1, 32, counting(64), counting(64))
    with pytest.raises(farm.RunError, match="not aligned"):
        simulate(load("%t") + store("%v"), 1, 32, counting(64), counting(64), shift=4)
