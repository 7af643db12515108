"""The fork server with the real compiler in it. The imports are its start-up time, paid once."""

import sys
from typing import get_args

from workers import fork_server
from workers.compiler import pipeline
from workers.compiler.parse import may_hold_resources
from workers.targets import Kind
from workers.toolchain import toolchain_digest


def main(descriptor: str) -> None:
    # Read now, while the files are the ones that were just imported.
    for kind in get_args(Kind):
        toolchain_digest(kind)
    # Calls are inlined, and shape arithmetic is evaluated, by recursion.
    sys.setrecursionlimit(20_000)
    fork_server.serve(
        descriptor, lambda request, announce: (pipeline.run(request, announce), may_hold_resources(request.source))
    )
