"""The canonical form of a parsed module, from which its cache key is made.

The `parse` stage has already removed the module's name and its shardings, so neither reaches the key. The text is also
stored as the `mlir` artifact of a kernel that may be compiled again when it is called, so it must stay parseable.
"""

from cache.keys import digest_of
from workers.compiler.ir.core import Op


def canonical_form(module: Op) -> bytes:
    """Print the module in MLIR's generic form, which has no comments, locations or value names of the source."""
    return module.get_asm(binary=True, print_generic_op_form=True)


def canonical_digest(module: Op) -> str:
    return digest_of(canonical_form(module))
