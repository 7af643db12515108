"""x86-64 and AArch64."""

from workers.spec.backends.backend import COMMON_OPTIONS, Backend


class Cpu(Backend):
    """Makes tiled vector loops, which are linked with the host code into one library."""

    kind = "cpu"
    vendor = "CPU"
    title = "CPUs, as a shared library and an object file"
    options = COMMON_OPTIONS | {
        "vectorize",
        "vector_size",
        "peel",
        "fuse_fill",
        "reduction_1d_tile_size",
        "reduction_2d_tile_sizes",
        "codegen_transpose",
        "approximate_math",
        "multithread",
    }
    stages = "workers.compiler.backends.cpu:STAGES"
    final_stage = "cpu"
    final_code = "LLVM IR"
    sources = ("spec/backends/cpu.py", "compiler/backends/cpu", "compiler/schedules/cpu")
    link_rank = 3
