"""NVIDIA's GPUs, as PTX or as a cubin."""

from workers.spec.backends.backend import GPU_OPTIONS, Backend


class NvidiaPtx(Backend):
    """Lowers to NVVM, links libdevice, and has LLVM write PTX, which the driver assembles when it loads it."""

    kind = "ptx"
    vendor = "NVIDIA"
    title = "NVIDIA, as PTX"
    options = GPU_OPTIONS | {"emulate"}
    codegen = "workers.compiler.backends.nvidia:PTX"
    final_stage = "ptx"
    final_code = "PTX"
    sources = ("spec/backends/nvidia.py", "compiler/backends/nvidia")
    libraries = ("libdevice",)
    variant_kind = 2
    container = "fatbin"


class NvidiaCubin(NvidiaPtx):
    """Goes on to assemble the PTX with nvJitLink or ptxas."""

    kind = "cubin"
    title = "NVIDIA, as a cubin"
    codegen = "workers.compiler.backends.nvidia:CUBIN"
    packages = ("nvidia-cuda-nvcc-cu12", "nvidia-nvjitlink-cu12")
    variant_kind = 0
