"""AMD's GPUs."""

from workers.spec.backends.backend import GPU_OPTIONS, Backend


class Amd(Backend):
    """Lowers to ROCDL, links OCML, and has LLVM and lld make an hsaco."""

    kind = "hsaco"
    vendor = "AMD"
    title = "AMD, as an hsaco"
    options = GPU_OPTIONS | {"emulate"}
    codegen = "workers.compiler.backends.amd:CODEGEN"
    final_stage = "device"
    final_code = "AMD assembly"
    sources = ("spec/backends/amd.py", "compiler/backends/amd")
    libraries = ("ocml",)
    variant_kind = 1
    container = "bundle"
