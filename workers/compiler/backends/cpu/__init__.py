"""The CPU backend's one stage: each kernel becomes tiled vector loops, and then machine code. Start with `stage.py`."""

from workers.compiler.backends.cpu.stage import cpu_settings, list_candidates, to_cpu
from workers.compiler.stages import Codegen, Input, Stage

_STAGES = (Stage("cpu", to_cpu, cpu_settings, suffix="ll"),)
_CANDIDATES = Stage("candidates", list_candidates, cpu_settings, inputs=(Input("loops"),), suffix="txt")
CODEGEN = Codegen(for_program=_STAGES, for_kernel=_STAGES, candidates=_CANDIDATES)
