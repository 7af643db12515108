"""The CPU back end."""

from workers.compiler.cpu.settings import cpu_settings
from workers.compiler.cpu.stage import CpuCode, to_cpu

__all__ = ["CpuCode", "cpu_settings", "to_cpu"]
