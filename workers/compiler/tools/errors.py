"""The exception for a native tool's failure. The module `llvm` lets llvmlite's own `RuntimeError` through instead."""


class ToolError(Exception):
    """LLVM, an assembler or a linker refused what the compiler gave it."""
