"""Compiles Triton's IR with Triton's own back ends. Start at `compiler.py`.

`library.py` loads Triton, cut off from the worker's environment and files, and `freed_memory.py` makes its results
independent of the heap. `errors.py` reads its diagnostics, and `functions.py` describes the kernel that comes out.
`literals.py` prepares AMD's LLVM IR for emulation.
"""
