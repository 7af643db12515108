"""Launches kernels that other compilers made, with no host program around them."""

import ctypes

import numpy as np

from farm.runtime import _native, machine
from farm.runtime.executable import load_library
from workers.compiler.backends.emulation.stage import emulate_amdgpu, emulate_ptx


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
    """PTX, or with `lanes`, AMD's LLVM IR."""

    def __init__(self, code, lanes=None, **settings):
        triple = machine.host_triple()
        built = emulate_amdgpu(code, lanes, triple, **settings) if lanes else emulate_ptx(code, triple, **settings)
        super().__init__(built, lanes or 32)
