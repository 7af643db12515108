"""Programs that come as linalg on memrefs, or as GPU kernels."""

import numpy as np
import pytest

import farm
from tests.support import assert_same, numbered

M = "memref<?x?xf32>"
ON_BUFFERS = f"""func.func @main(%a: {M}, %sum: {M}, %b: {M}, %copy: {M}) {{
  %c0 = arith.constant 0 : index
  %rows = memref.dim %a, %c0 : {M}
  %one = arith.constant 1.0 : f32
  %scratch = memref.alloc(%rows, %rows) : {M}
  linalg.fill ins(%one : f32) outs(%scratch : {M})
  linalg.matmul ins(%a, %b : {M}, {M}) outs(%scratch : {M})
  memref.copy %scratch, %copy : {M} to {M}
  linalg.add ins(%scratch, %scratch : {M}, {M}) outs(%scratch : {M})
  linalg.add ins(%scratch, %sum : {M}, {M}) outs(%sum : {M})
  memref.dealloc %scratch : {M}
  return
}}"""


def test_written_arguments_come_back_as_results_and_stay_as_they_were(target):
    a, total, b, copy = numbered(2, 3), numbered(2, 2), numbered(3, 2), numbered(2, 2)
    assert_same(
        np.stack(farm.compile(ON_BUFFERS, target)(a, total, b, copy)), np.stack([2 * (a @ b + 1) + total, a @ b + 1])
    )
    assert_same(np.stack([total, copy]), np.stack([numbered(2, 2)] * 2))


SHARED = "memref<8x4xf32, #gpu.address_space<workgroup>>"
# Each block of 4 by 8 threads reverses the rows of its tile, scales it, and counts its threads.
KERNEL = f"""module attributes {{gpu.container_module}} {{
  gpu.module @kernels {{
    gpu.func @flip(%x: {M}, %y: {M}, %by: f32, %last: index, %count: memref<i32>) workgroup(%tile: {SHARED}) kernel {{
      %tx = gpu.thread_id x
      %ty = gpu.thread_id y
      %column = gpu.global_id x
      %row = gpu.global_id y
      %value = memref.load %x[%row, %column] : {M}
      memref.store %value, %tile[%ty, %tx] : {SHARED}
      gpu.barrier
      %other = arith.subi %last, %ty : index
      %flipped = memref.load %tile[%other, %tx] : {SHARED}
      %scaled = arith.mulf %flipped, %by : f32
      %rounded = math.floor %scaled : f32
      memref.store %rounded, %y[%row, %column] : {M}
      %one = arith.constant 1 : i32
      %before = memref.atomic_rmw addi %one, %count[] : (i32, memref<i32>) -> i32
      gpu.return
    }}
  }}
  func.func @main(%x: {M}, %by: f32, %count: memref<i32>, %across: i32) {{
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %c4 = arith.constant 4 : index
    %c7 = arith.constant 7 : index
    %c8 = arith.constant 8 : index
    %rows = memref.dim %x, %c0 : {M}
    %down = arith.divui %rows, %c8 : index
    %wide = arith.index_cast %across : i32 to index
    gpu.launch_func @kernels::@flip blocks in (%wide, %down, %c1) threads in (%c4, %c8, %c1)
      args(%x : {M}, %x : {M}, %by : f32, %c7 : index, %count : memref<i32>)
    return
  }}
}}"""


@pytest.mark.parametrize("options", [{}, {"device": {"max_blocks": 4}}])
def test_a_gpu_kernel_runs_over_its_own_grid(options):
    x, program = numbered(16, 12), farm.compile(KERNEL, "sim", **options)
    flipped, count = program(x, 2.0, 5, 3)
    assert_same(flipped, 2 * x.reshape(2, 8, 12)[:, ::-1].reshape(16, 12))
    assert (count, program.launches[-1].block) == (5 + x.size, (32, 1, 1))
    # With one block too many in x, its threads run past their row and write the elements of another block.
    with pytest.raises(farm.RunError, match="data race"):
        program(x, 2.0, 5, 4)
    with pytest.raises(farm.ArgumentError, match=r"the grid \[-1, 2, 1\]"):
        program(x, 2.0, 5, -1)


def test_it_builds_for_gpus_and_not_for_a_cpu():
    for target in ("sm_80", "gfx942"):
        function = farm.compile(KERNEL, target).metadata["device_functions"][-1]
        assert (function["block_size"], function["shared_memory"]) == (32, 128)
    with pytest.raises(farm.CompileError, match="cannot be built for a CPU"):
        farm.compile(KERNEL, "host")
    with pytest.raises(farm.CompileError, match=r":12:.*'gpu.printf' is not supported inside a kernel"):
        farm.compile(KERNEL.replace("%flipped =", 'gpu.printf "here"\n%flipped ='), "sim")
