"""The interface between host code and its runtime, for ctypes. docs/artifacts.md gives it in C.

`python -m scripts.host_interface` writes this file from workers/compiler/ir/host_interface.py. Do not edit it.
"""

from ctypes import CFUNCTYPE, POINTER, Structure, c_char_p, c_int32, c_int64, c_void_p

VERSION = 1
MAX_RANK = 64
ALIGNMENT = 16
WORKSPACE_GRANULE = 256
BAD_ARGUMENT = 1
NO_MEMORY = 2
FAILED = 3
TOO_LARGE = 4
HOST_TO_DEVICE = 0
DEVICE_TO_DEVICE = 1

Allocate = CFUNCTYPE(c_void_p, c_void_p, c_int64)
Free = CFUNCTYPE(None, c_void_p, c_void_p)
Copy = CFUNCTYPE(c_int32, c_void_p, c_void_p, c_void_p, c_int64, c_int32)
Launch = CFUNCTYPE(c_int32, c_void_p, c_char_p, POINTER(c_int64), POINTER(c_int64), c_void_p)
ReportError = CFUNCTYPE(None, c_void_p, c_int32, c_char_p)
Print = CFUNCTYPE(None, c_void_p, c_char_p, c_char_p, c_void_p, c_int64)
Read = CFUNCTYPE(c_int32, c_void_p, c_void_p, c_void_p, c_int64)
Call = CFUNCTYPE(c_int32, c_void_p, c_char_p, c_char_p, c_char_p, c_void_p, c_int64, c_int64)
Result = CFUNCTYPE(c_void_p, c_void_p, c_int64, c_int64)


class Tensor(Structure):
    _fields_ = (
        ("data", c_void_p),
        ("rank", c_int64),
        ("sizes", c_int64 * 64),
    )


class Geometry(Structure):
    _fields_ = (
        ("block_size", c_int64),
        ("elements_per_thread", c_int64),
        ("max_blocks", c_int64),
    )


class Runtime(Structure):
    _fields_ = (
        ("version", c_int64),
        ("size", c_int64),
        ("context", c_void_p),
        ("allocate", Allocate),
        ("free", Free),
        ("copy", Copy),
        ("launch", Launch),
        ("report_error", ReportError),
        ("print", Print),
        ("read", Read),
        ("call", Call),
        ("result", Result),
        ("weights", c_void_p),
    )
