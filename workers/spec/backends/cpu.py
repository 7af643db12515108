"""x86-64 and AArch64."""

from workers.spec.backends.backend import COMMON_OPTIONS, Backend
from workers.spec.cpu_options import CpuOptions


class Cpu(Backend):
    """Makes tiled vector loops, which are linked with the host code into one library."""

    kind = "cpu"
    vendor = "CPU"
    title = "CPUs, as a shared library and an object file"
    options = COMMON_OPTIONS.union(CpuOptions.model_fields)
    codegen = "workers.compiler.backends.cpu:CODEGEN"
    final_stage = "cpu"
    final_code = "LLVM IR"
    sources = ("spec/backends/cpu.py", "compiler/backends/cpu", "compiler/schedules/cpu")
    variant_kind = 3
