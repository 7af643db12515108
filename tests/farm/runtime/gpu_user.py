"""What a user's process has beside the runtime: the stand-in driver's own handle, and another library's tensors."""

import contextlib
import ctypes
import os
import sys
import weakref
from ctypes import byref, c_void_p

import numpy as np

import farm
from farm.runtime.devices import dlpack

IS_HIP = os.environ["DEVICE"].startswith("gfx")
driver = ctypes.CDLL(os.environ.get("OWN_DRIVER") or ("libamdhip64.so.7" if IS_HIP else "libcuda.so.1"))


def show(*words):
    ctypes.CDLL(None).fflush(None)
    print(*words, flush=True)


def load(name):
    return farm.load(f"{sys.argv[1]}/{name}")


@contextlib.contextmanager
def capture(stream):
    """In the global mode, which is PyTorch's default. Gives a function that replays the graph."""
    graph = c_void_p()
    driver.cuStreamBeginCapture_v2(c_void_p(stream), 0)
    yield lambda: driver.cuGraphLaunch(graph, c_void_p(stream))
    driver.cuStreamEndCapture(c_void_p(stream), byref(graph))


class Foreign:
    """A tensor on a GPU that exports as PyTorch's does. The stand-in's device memory is the host's."""

    def __init__(self, count=4, offset=0, device=0, name=None):
        self.values = np.zeros(count + offset, np.float32)[offset:]
        self.device = (dlpack.ROCM if IS_HIP else dlpack.CUDA, device)
        if name:
            weakref.finalize(self.values, show, name, "is released")

    def __dlpack_device__(self):
        return self.device

    def __dlpack__(self, *, stream, max_version):
        if driver.stand_in_device() != self.device[1]:
            raise BufferError("the tensor's device is not current")
        assert stream not in ((1, 2) if IS_HIP else (0,))
        return dlpack.capsule_of(self.values, self.device, max_version)
