"""Shows the compiler's IR, for `--dump-stages`, `print_ptx` and `print_llvmir`.

The cache holds no IR, so these compile again on this machine. They therefore work on a hit too.
"""

import sys
from collections.abc import Sequence
from pathlib import Path

from farm.errors import FarmUnavailable
from farm.files.atomic_folder import update_folder
from farm.spec.kernels import Kernel
from workers.pools.local import LocalPool
from workers.spec.faults import PoolFault
from workers.spec.messages import CompileRequest, SourceRequest


def wants_printing(kernels: Sequence[Kernel]) -> bool:
    return any(options.print_ptx or options.print_llvmir for kernel in kernels for options in kernel.shards.values())


def show_stages(pool: LocalPool, kernels: Sequence[Kernel], folder: Path | None = None) -> None:
    """Print what the options ask for to standard error, and write every stage under `folder`.

    A compile error is not raised here, since the build itself reports it.
    """
    for kernel in kernels:
        for target, options in kernel.shards.items():
            if not (folder or options.print_ptx or options.print_llvmir):
                continue
            compiles = (CompileRequest.of(target, options),)
            request = SourceRequest(source=kernel.source, compiles=compiles, files=dict(kernel.files), dump_stages=True)
            try:
                dumps = pool.submit(request).result().outcomes[0].dumps
            except PoolFault as fault:
                raise FarmUnavailable(str(fault)) from None
            for name, text in dumps.items():
                is_device_ir = name.endswith(".ll") and not name.endswith(("-host.ll", "-emulation.ll"))
                if (options.print_ptx and name.endswith(".ptx")) or (options.print_llvmir and is_device_ir):
                    print(text, file=sys.stderr)
            if folder:
                _write(folder / kernel.name / target, dumps)


def _write(folder: Path, dumps: dict[str, str]) -> None:
    """Write the dumps in place of an earlier run's, which are known by the stage number that starts their names."""
    files = {name: text.encode() for name, text in dumps.items()}
    update_folder(folder, lambda: {**{earlier.name: None for earlier in folder.glob("[0-9][0-9]-*")}, **files})
