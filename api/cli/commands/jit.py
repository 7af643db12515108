"""`farm jit`, which the C runtime starts to compile a JIT kernel at its first call."""

import sys
from typing import Annotated

import typer

from api.cli import flags
from api.cli.farm_choice import FarmChoice
from farm.errors import UsageError
from farm.linking.recipes import kernel_for
from farm.linking.single import linked_artifact


def jit(
    target: Annotated[str, typer.Argument(help="The device's architecture, or `host`.")],
    index_64bit: flags.Index64Bit = False,
) -> None:
    """For the C runtime: read a JIT kernel's IR from standard input, and print its shared library."""
    if sys.stdin.isatty() or sys.stdout.isatty():
        raise UsageError("this command is for the C runtime. To build a JIT kernel, use `farm compile --jit`")
    kernel = kernel_for(sys.stdin.buffer.read(), target, index_64bit=index_64bit)
    with FarmChoice.from_flags().open() as farm:
        sys.stdout.buffer.write(linked_artifact(farm, kernel, "farm", "library"))
