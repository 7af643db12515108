"""The CPU backend's one stage: each kernel becomes tiled vector loops, and then machine code. Start with `stage.py`."""

from workers.compiler.backends.cpu.stage import cpu_settings, to_cpu
from workers.compiler.stages import Codegen, Stage

_STAGES = (Stage("cpu", to_cpu, cpu_settings, suffix="ll"),)
CODEGEN = Codegen(for_program=_STAGES, for_kernel=_STAGES)
