"""Launches kernels that other compilers made, with no host program around them."""

import ctypes
import json
import sys
from pathlib import Path

import numpy as np

from farm.runtime import _native, machine
from farm.runtime.executable import load_library
from tests.support.launcher import run_afresh
from workers.compiler.backends.emulation.stage import emulate_amdgpu, emulate_ptx
from workers.spec.targets import TARGETS


def by_triton(names, home, **environment):
    """Compile the kernels that `triton_kernels.py` knows by these names."""
    command = [sys.executable, Path(__file__).with_name("triton_kernels.py"), *names]
    # Emulation has no rows for AMD's buffer instructions, which our compiler never emits.
    done = run_afresh(command, TRITON_HOME=str(home), AMDGCN_USE_BUFFER_OPS="0", **environment)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


class Launchable:
    """A `SimulatorLibrary`, loaded."""

    def __init__(self, built, lanes):
        self.built, self._library, self._lanes = built, load_library(built.library), lanes

    def launch(self, name, grid, block, *arguments, dynamic_shared=0):
        """An array is passed by its address and changed in place. A NumPy scalar is passed by value."""
        buffers, shared = (
            tuple(each for each in arguments if each.ndim),
            self.built.shared_memory[name] + dynamic_shared,
        )
        words = [np.array([np.int64(each.ctypes.data) if each.ndim else each]) for each in arguments]
        pointers = (ctypes.c_void_p * len(words))(*(each.ctypes.data for each in words))
        grid, block = ((*np.atleast_1d(each).tolist(), 1, 1)[:3] for each in (grid, block))
        _native.simulate(self._library, self._lanes, name, shared, grid, block, ctypes.addressof(pointers), buffers)


class Emulated(Launchable):
    """PTX, or for an AMD `gpu`, its LLVM IR."""

    def __init__(self, code, gpu="sm_80", **settings):
        triple = machine.host_triple()
        if gpu.startswith("gfx"):
            lanes = TARGETS[gpu].device.warp_size
            super().__init__(emulate_amdgpu(code, gpu, lanes, triple, **settings), lanes)
        else:
            super().__init__(emulate_ptx(code, triple, **settings), 32)
