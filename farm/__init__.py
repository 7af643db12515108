"""Compiles tensor programs to GPU and CPU code, once. The names in `__all__` are the public Python interface.

Each name loads on first use, so that a program which only runs kernels never imports the cache or the client. To follow
a build, read `compile_api.py`, then `build/`, then `coordination/`. pyproject.toml gives the order in which the folders
may import one another. kernel-farm-runtime installs this same file, with only the parts that runtime/pyproject.toml
lists.
"""

import contextlib
import importlib
from typing import TYPE_CHECKING, Any, NoReturn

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

try:
    from farm.shadowed_packages import own_packages as _own_packages

    _IS_RUNTIME_ONLY = False
except ModuleNotFoundError:
    _IS_RUNTIME_ONLY = True

if TYPE_CHECKING:
    from farm.client.client import Client
    from farm.compile_api import _compile_for_device as _compile_for_device
    from farm.compile_api import compile
    from farm.deploy.fetching import fetch
    from farm.runtime import DeviceArray, DeviceKernel, Program, load
    from farm.tool_caches.sharing import share_inductor_cache, share_jax_cache

__all__ = [
    "AccessDenied",
    "ArgumentError",
    "ArtifactError",
    "Client",
    "CompileError",
    "CompilerCrashed",
    "DeviceArray",
    "DeviceKernel",
    "FarmError",
    "FarmUnavailable",
    "Program",
    "RunError",
    "UsageError",
    "compile",
    "fetch",
    "load",
    "share_inductor_cache",
    "share_jax_cache",
]
# These are the modules in which the lazily loaded names are defined. Only the first group is in kernel-farm-runtime.
_RUNTIME_HOMES = {
    "fetch": "farm.deploy.fetching",
    **dict.fromkeys(["DeviceArray", "DeviceKernel", "Program", "load"], "farm.runtime"),
}
_HOMES = {
    "Client": "farm.client.client",
    **dict.fromkeys(["compile", "_compile_for_device"], "farm.compile_api"),
    **dict.fromkeys(["share_inductor_cache", "share_jax_cache"], "farm.tool_caches.sharing"),
}


def __getattr__(name: str) -> Any:
    if not (home := (_RUNTIME_HOMES | _HOMES).get(name)):
        raise AttributeError(f"module 'farm' has no attribute '{name}'")
    if _IS_RUNTIME_ONLY and name in _HOMES:
        # The error waits for a call, so that `from farm import *` works and `from farm import compile` keeps it.
        return _needs_kernel_farm
    with contextlib.nullcontext() if _IS_RUNTIME_ONLY else _own_packages():
        if name == "load" and not _IS_RUNTIME_ONLY:
            # `load` would import this at its first call, outside the lock that makes a fork wait for an import.
            importlib.import_module("farm.runtime.device_kernel")
        globals()[name] = getattr(importlib.import_module(home), name)
    return globals()[name]


def _needs_kernel_farm(*arguments: object, **keywords: object) -> NoReturn:
    raise FarmUnavailable(
        "only kernel-farm-runtime is installed, which loads and runs what was built elsewhere. "
        "To compile, or to use farm.Client or a shared cache, install kernel-farm"
    )
