"""The NVIDIA backend: NVVM and LLVM make PTX, and nvJitLink makes a cubin of it."""
