"""The GPU simulator."""

from workers.spec.backends.backend import GPU_OPTIONS, Backend


class Simulator(Backend):
    """Compiles the GPU kernels, unchanged, into a CPU library that runs their whole grid and checks its accesses."""

    kind = "sim"
    vendor = "simulator"
    title = "The GPU kernels, simulated on the CPU with 32 or 64 lanes"
    options = GPU_OPTIONS
    has_configurable_hardware = True
    codegen = "workers.compiler.backends.simulator:CODEGEN"
    final_stage = "device"
    final_code = "LLVM IR"
    sources = ("spec/backends/simulator.py", "compiler/backends/simulator")
    variant_kind = None
