"""Loads and runs built kernels. It needs NumPy, ml_dtypes and, for a GPU, the vendor's driver: no compiler."""

from farm.runtime.devices.device_array import DeviceArray
from farm.runtime.loading import load
from farm.runtime.program import Program

__all__ = ["DeviceArray", "Program", "load"]
