"""The one exception that the native tools raise."""


class ToolError(Exception):
    """LLVM, an assembler or a linker refused what the compiler gave it."""
