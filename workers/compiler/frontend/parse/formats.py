"""Tells the forms of a source apart, by their bytes."""

BYTECODE_MAGIC = b"ML\xefR"


def is_bytecode(source: bytes) -> bool:
    return source.startswith(BYTECODE_MAGIC)


def is_jax_export(source: bytes) -> bool:
    """The format has no magic. It starts with a small offset and holds bytecode; a damaged file may show only one."""
    return not is_bytecode(source) and (source[1:4] == bytes(3) or BYTECODE_MAGIC in source)


def is_binary(source: bytes) -> bool:
    return is_bytecode(source) or is_jax_export(source)
