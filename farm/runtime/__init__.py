"""Loads and runs built kernels. It needs NumPy, ml_dtypes and, for a GPU, the vendor's driver, but no compiler.

Start at `loading.py`, which turns a kernel's folder into a `Program`. A program hands each call to an `Executable`,
which runs the kernel's host code through the interface in `abi.py`. `calls/` has the steps of one call, and `devices/`
has the CPU, the GPUs and the simulator.

Of the rest of kernel-farm, this package imports only `farm.errors`, so it can be shipped on its own. `full_install.py`
holds the two exceptions. Commands import `machine.py` and `artifact_folder.py` and must start quickly, so the public
names below, which need NumPy, are imported on first use.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from farm.runtime.devices.device_array import DeviceArray
    from farm.runtime.loading import load
    from farm.runtime.program import Program

__all__ = ["DeviceArray", "Program", "load"]
_MODULES = {"DeviceArray": "devices.device_array", "Program": "program", "load": "loading"}


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
    globals()[name] = getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
    return globals()[name]
