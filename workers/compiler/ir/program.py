"""`Program`: what the stages from `legalize` to `linalg` give to the stage after them."""

from collections.abc import Sequence
from dataclasses import dataclass

from workers.compiler.ir.core import Location, Op
from workers.compiler.ir.signature import Signature, functions_in

# The name of the entry function in a `Program`, whatever the source called it.
ENTRY = "program"


@dataclass(frozen=True)
class Program:
    """A module with one entry function, into which every call of the source has been inlined.

    The module's other functions work on single elements: they are the bodies of its elementwise ops and, from the
    `linalg` stage on, of its loop nests. From `specialize` on, it also declares the host's support library.
    """

    module: Op
    signature: Signature
    # The contents of large constants. The `linalg` stage moves them here, so that no pass has to copy them.
    data: tuple[bytes, ...] = ()
    # For each loop nest, these are the locations of the source's ops that it computes. They belong to jaxlib's MLIR.
    origins: Sequence[Sequence[Location]] = ()

    @property
    def function(self) -> Op:
        """The entry function."""
        return functions_in(self.module)[ENTRY]

    def __str__(self) -> str:
        return str(self.module)
