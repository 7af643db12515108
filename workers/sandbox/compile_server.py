"""The fork server's program: it imports the real compiler once, and every compile process inherits it.

`_answer` runs in a compile process. It routes each request to the compiler, another language's, the linker or the
partitioner.
"""

import contextlib
import gc
import sys
from collections.abc import Iterator

from workers.sandbox import fork_server
from workers.spec.messages import PIECE_STEPS, Outcome, SourceRequest
from workers.spec.toolchain import installation_digest, tool_path


@contextlib.contextmanager
def _hiding(module: str) -> Iterator[None]:
    """Make importing a module fail within the block, unless it has already been imported."""
    sys.modules.setdefault(module, None)  # type: ignore[arg-type]
    yield
    if not sys.modules[module]:
        del sys.modules[module]


# MLIR's bindings import NumPy if they can, for builders that the compiler does not use. That import would take a sixth
# of the start-up time.
with _hiding("numpy"):
    from workers.compiler import pipeline
    from workers.compiler.frontend.parse.stage import may_hold_resources
    from workers.compiler.tools import lld
    from workers.compiler.tools.libm.binding import replace_libm


def main(descriptor: str) -> None:
    prepare()
    fork_server.serve(descriptor, _answer)


def prepare() -> None:
    """Set this process up so that it, or any fork of it, can compile."""
    # The digests are computed and cached now, while the files on disk are still the ones that were just imported.
    installation_digest()
    # These libraries fold constants by calling libm, whose last digits differ between machines.
    for library in ("libjax", "libmlir", "libllvm", "libllvmlite"):
        replace_libm(tool_path(library))
    # Calls are inlined, and shape arithmetic is evaluated, by recursion.
    sys.setrecursionlimit(20_000)
    # Nearly all that a compilation allocates lives until it ends, so frequent garbage collection would be wasted.
    gc.set_threshold(50_000)


def _answer(request: SourceRequest, announce: pipeline.Announce) -> tuple[list[Outcome], bool]:
    """Return the request's outcomes, and whether this process must be replaced before it parses another source."""
    if request.partitioning:
        # Imported here, so that an ordinary build does not wait for it.
        from workers.partitioning import partitioner

        outcomes = [partitioner.run(request.source, request.partitioning, announce)]
    elif request.linking:
        from workers.linking import link

        outcomes = [link.run(request.source, request.linking, announce)]
    elif request.compiles and request.compiles[0].options.language:
        from workers.languages import pipeline as other_languages

        return other_languages.run(request, announce), False
    else:
        if request.compiles and request.step not in ("kernel", "assembly"):
            # Host code is linked last, so lld can load on another core while the stages before that run.
            lld.start()
        outcomes = pipeline.run(request, announce)
    return outcomes, request.step not in PIECE_STEPS and may_hold_resources(request.source)
