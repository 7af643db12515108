"""What the cpu stage knows of a processor, and reads of the options."""

from dataclasses import dataclass

from workers.compiler.tools import llvm
from workers.spec.cpu_options import CpuOptions
from workers.spec.options import Options
from workers.spec.targets import Target


@dataclass(frozen=True)
class Processor:
    vector_bytes: int
    # The rows of a matrix product that stay in registers, and the vectors in each.
    product_tile: tuple[int, int]
    # The smallest element that it loads and stores under a mask.
    masks_from: int | None = None
    # It multiplies by a power of two in one instruction.
    scales: bool = False


_PROCESSORS = {
    "x86-64": Processor(16, (4, 2)),
    "x86-64-v3": Processor(32, (6, 2), masks_from=4),
    "x86-64-v4": Processor(64, (6, 4), masks_from=1, scales=True),
    "aarch64": Processor(16, (5, 4)),
}


@dataclass(frozen=True)
class CpuSettings:
    machine: llvm.Machine
    processor: Processor
    options: CpuOptions
    enable_ftz: bool

    def lanes(self, element_bytes: int) -> int:
        """Of one vector."""
        if not self.options.vectorize:
            return 1
        return self.options.vector_size or max(self.processor.vector_bytes // element_bytes, 1)


def cpu_settings(target: Target, options: Options) -> CpuSettings:
    own = CpuOptions(**{name: getattr(options, name) for name in CpuOptions.model_fields})
    machine = llvm.Machine(str(target.triple), target.processor)
    return CpuSettings(machine, _PROCESSORS[target.name], own, options.enable_ftz)
