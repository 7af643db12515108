"""Compiles tensor programs to GPU and CPU code, once. The names in `__all__` are the public Python interface.

Each name loads on first use, so that a program which only runs kernels never imports the cache or the client. To follow
a build, read `compile_api.py`, then `build/`, then `coordination/`. pyproject.toml gives the order in which the folders
may import one another.
"""

import importlib
from typing import TYPE_CHECKING, Any

from farm.errors import (
    AccessDenied,
    ArgumentError,
    ArtifactError,
    CompileError,
    CompilerCrashed,
    FarmError,
    FarmUnavailable,
    RunError,
    UsageError,
)
from farm.shadowed_packages import own_packages as _own_packages

if TYPE_CHECKING:
    from farm.client.client import Client
    from farm.compile_api import _compile_for_device as _compile_for_device
    from farm.compile_api import compile
    from farm.runtime import DeviceArray, Program, load

__all__ = [
    "AccessDenied",
    "ArgumentError",
    "ArtifactError",
    "Client",
    "CompileError",
    "CompilerCrashed",
    "DeviceArray",
    "FarmError",
    "FarmUnavailable",
    "Program",
    "RunError",
    "UsageError",
    "compile",
    "load",
]
# These are the modules in which the lazily loaded names are defined.
_HOMES = {
    "Client": "farm.client.client",
    **dict.fromkeys(["compile", "_compile_for_device"], "farm.compile_api"),
    **dict.fromkeys(["DeviceArray", "Program", "load"], "farm.runtime"),
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'farm' has no attribute '{name}'")
    with _own_packages():
        globals()[name] = getattr(importlib.import_module(_HOMES[name]), name)
    return globals()[name]
