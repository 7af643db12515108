"""A program that takes the large constants out of bytecode, for a client that must not load MLIR itself.

Standard input is the source. Standard output gets each constant's bytes and then the remaining code, as bytecode.
The file whose descriptor is the one argument gets a JSON list of the constants. On failure, the last line of standard
error says why.
"""

import json
import os
import sys

from workers.compiler.frontend.parse.constant_ops import extract, large_constants
from workers.compiler.frontend.parse.stage import parse
from workers.compiler.ir.contexts import front
from workers.compiler.ir.diagnostics import Diagnostic


def main(listing_descriptor: str) -> None:
    sys.setrecursionlimit(20_000)
    try:
        module = parse(sys.stdin.buffer.read())
    except Diagnostic as error:
        sys.exit(f"{error.message}. {error.hint}")
    constants = extract(large_constants(module, front.ir), front.ir)
    for constant in constants.values():
        sys.stdout.buffer.write(constant.data())
    module.write_bytecode(sys.stdout.buffer)
    with os.fdopen(int(listing_descriptor), "w") as listing:
        json.dump([[name, each.dtype, each.shape, each.size] for name, each in constants.items()], listing)
