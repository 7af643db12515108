"""The two things for which the runtime needs other parts of kernel-farm: compiling and saving.

This is the runtime's only way to the other packages. Each is imported on first use, so that the runtime loads and runs
kernels without them. kernel-farm-runtime has what saving needs, and no compiler.
"""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from farm.errors import FarmUnavailable
from farm.runtime.artifact_folder import Description

if TYPE_CHECKING:
    from farm.runtime.host_program import HostProgram


def compile_for_device(entry: str, source: bytes, target: str, options: dict[str, Any]) -> "HostProgram":
    """Compile a kernel's IR through the cache or `FARM_SERVER`. `entry` names the kernel in errors."""
    situation = f"{entry} must be compiled for {target} before it can run"
    try:
        # `farm` does this import in a way that works even if the user has a `cache` or `workers` module of their own.
        from farm import _compile_for_device

        return _compile_for_device(source, target, options)
    except ImportError as error:
        advice = "Install kernel-farm with its dependencies, or build the kernel ahead of time"
        raise FarmUnavailable(f"{situation}, and there is no compiler here ({error}). {advice}") from None
    except FarmUnavailable as error:
        raise FarmUnavailable(f"{situation}, and no compiler or farm can be used: {error}") from None


def write_folder(
    folder: Path,
    built: Mapping[str, Description],
    fetch: Callable[[str], bytes],
    read_weight: Callable[[str], Iterable[bytes]],
) -> None:
    """Write these targets into a kernel's folder. The two functions give the bytes that have a digest."""
    from farm.files import artifact_folder, weight_files

    artifact_folder.write_folder(folder, built, fetch, weights=weight_files.WeightFiles(read_weight))
