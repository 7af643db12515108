"""The CPU backend's one stage: each kernel becomes tiled vector loops, and then machine code. Start with `stage.py`."""

from workers.compiler.backends.cpu.stage import CpuCode, to_cpu
from workers.compiler.schedules.cpu.settings import cpu_settings
from workers.compiler.stages import Stage

__all__ = ["STAGES", "CpuCode"]

STAGES = (Stage("cpu", to_cpu, cpu_settings, suffix="ll"),)
