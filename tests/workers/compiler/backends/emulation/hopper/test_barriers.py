"""Mbarriers and named barriers order ordinary accesses between the warps that use them, and no others."""

import numpy as np
import pytest

import farm
from tests.workers.compiler.backends.emulation.launching import Emulated
from tests.workers.compiler.backends.emulation.test_cuda import by_nvrtc

# A value passes from the last of three warps to the first, which is against the order in which they run.
SOURCE = r"""
#define AT(barrier) "r"((unsigned)__cvta_generic_to_shared(&barrier))
__device__ void arrive(long &barrier) { asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::AT(barrier) : "memory"); }
__device__ bool is_done(long &barrier) {
  int done;
  asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], 0; selp.b32 %0, 1, 0, p; }"
               : "=r"(done) : AT(barrier) : "memory");
  return done;
}

enum { SOUND, PEEKS, ARRIVES_EARLY, NEVER_ARRIVES, MISCOUNTS };

extern "C" __global__ void relay(int *x, int variant) {
  __shared__ int first[32], second[32];
  __shared__ long barrier;
  int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  if (threadIdx.x == 0) asm volatile("mbarrier.init.shared.b64 [%0], 32;" ::AT(barrier) : "memory");
  __syncthreads();
  if (warp == 2) {
    // This phase cannot end before this warp arrives, so the wait has to time out.
    if (variant == PEEKS && is_done(barrier)) __trap();
    if (variant == ARRIVES_EARLY) arrive(barrier);
    first[lane] = x[lane];
    if (variant != ARRIVES_EARLY && variant != NEVER_ARRIVES) arrive(barrier);
  } else if (warp == 1) {
    // The other lanes wait at the warp's barrier while this one waits at the mbarrier.
    if (lane == 0) while (!is_done(barrier));
    __syncwarp();
    second[lane] = first[31 - lane];
    asm volatile("bar.arrive 1, %0;" ::"r"(variant == MISCOUNTS ? 96 : 64) : "memory");
  } else {
    asm volatile("bar.sync 1, 64;" ::: "memory");
    x[lane] = 100 * first[lane] + second[lane];
  }
}
"""
SOUND, PEEKS, ARRIVES_EARLY, NEVER_ARRIVES, MISCOUNTS = map(np.int32, range(5))


@pytest.fixture(scope="module")
def gpu():
    return Emulated(by_nvrtc(SOURCE, "compute_90"))


@pytest.mark.parametrize("variant", [SOUND, PEEKS])
def test_order_passes_from_one_barrier_to_the_next(gpu, variant):
    x = np.arange(32, dtype=np.int32)
    gpu.launch("relay", 1, 96, x, variant)
    assert x.tolist() == [100 * lane + 31 - lane for lane in range(32)]


@pytest.mark.parametrize(
    ("variant", "message"),
    [(ARRIVES_EARLY, "data race"), (NEVER_ARRIVES, "deadlock"), (MISCOUNTS, "disagree about its count")],
)
def test_a_misused_barrier_is_reported(gpu, variant, message):
    with pytest.raises(farm.RunError, match=message):
        gpu.launch("relay", 1, 96, np.arange(32, dtype=np.int32), variant)
