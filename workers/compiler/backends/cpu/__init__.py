"""The CPU back end."""

from workers.compiler.backends.cpu.stage import CpuCode, to_cpu
from workers.compiler.schedules.cpu.settings import cpu_settings

__all__ = ["CpuCode", "cpu_settings", "to_cpu"]
