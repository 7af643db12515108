"""Loads and runs built kernels. It needs NumPy, ml_dtypes and, for a GPU, the vendor's driver, but no compiler.

Start at `loading.py`, which turns a kernel's folder into a `Program`. A `HostProgram` hands each call to an
`Executable`, which describes the kernel to the C runtime in `c/`. That makes the whole call: it is the same code that
`--link` gives to C programs, and `_native.pyi` shows it as Python sees it. `calls/` converts a call's tensors,
`devices/` has Python's objects for weights and for tensors on GPUs, and `frameworks/` makes a program an op of JAX or
PyTorch. `structure.py` and `trees.py` apply a program's names and nesting, and `module_calls.py` a PyTorch module's
state. `device_kernel.py` launches device code that has no host code.

Of the rest of kernel-farm, this package imports only `farm.errors`, so it can be shipped on its own. `full_install.py`
holds the two exceptions. Commands import `machine.py` and `artifact_folder.py` and must start quickly, so the public
names below, which need NumPy, are imported on first use.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from farm.runtime.device_kernel import DeviceKernel
    from farm.runtime.devices.device_array import DeviceArray
    from farm.runtime.devices.gpu import release_memory
    from farm.runtime.loading import load
    from farm.runtime.program import Program

__all__ = ["DeviceArray", "DeviceKernel", "Program", "load", "release_memory"]
_MODULES = {
    "DeviceArray": "devices.device_array",
    "DeviceKernel": "device_kernel",
    "Program": "program",
    "load": "loading",
    "release_memory": "devices.gpu",
}


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
    globals()[name] = getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
    return globals()[name]
