"""Replaces the build machine's math library for constant folding, so that every machine compiles to the same bytes.

`functions` computes the values, and `binding` makes MLIR, LLVM and nvJitLink call it.
"""
