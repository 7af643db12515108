"""A fake compiler that takes no time and gives results of a realistic size. As a script, a server that uses it."""

import functools
import hashlib
import os
import sys
import time
from typing import Any

from workers.sandbox import fork_server
from workers.spec.messages import CompileRequest, Outcome, SourceRequest
from workers.spec.targets import TARGETS
from workers.spec.toolchain import toolchain_of

STAGES = "parse legalize specialize linalg loops gpu lowlevel amend llvm ptx device host".split()  # noqa: SIM905
IMAGE_BYTES, HOST_BYTES = 6400, 8000
# This variable makes it wait so many seconds for each target, which costs no CPU time.
SECONDS_VARIABLE = "STAND_IN_SECONDS"
_SECONDS = float(os.environ.get(SECONDS_VARIABLE, 0))


@functools.cache
def _described(wanted: CompileRequest) -> dict[str, Any]:
    """Return the metadata that every result for this target and these options has."""
    target, tensor = TARGETS[wanted.target], {"dtype": "float32", "shape": [None]}
    return {
        "format": 1,
        "target": target.name,
        "kind": target.kind,
        "signature": {"arguments": [tensor, tensor], "results": [tensor]},
        "device_functions": [{"name": "main_kernel_0", "block_size": 256, "registers": 24, "shared_memory": 0}],
        "options": wanted.options.keyed(target),
        "toolchain": toolchain_of(target, emulated=wanted.options.emulates(target)),
    }


def answer(request: SourceRequest, announce: object) -> tuple[list[Outcome], bool]:
    digest = hashlib.sha256(request.source)
    outcomes = []
    for wanted in request.compiles:
        image = hashlib.sha256(digest.digest() + wanted.target.encode()).digest() * (IMAGE_BYTES // 32)
        metadata = _described(wanted) | {"ir": digest.hexdigest()}
        artifacts = {metadata["kind"]: image, "host": digest.digest() * (HOST_BYTES // 32)}
        outcomes.append(Outcome(artifacts=artifacts, metadata=metadata, stage_seconds=dict.fromkeys(STAGES, 1e-6)))
    if _SECONDS:
        time.sleep(_SECONDS * len(outcomes))
    return outcomes or [Outcome(ir_digest=digest.hexdigest())], False


def main(descriptor: str) -> None:
    fork_server.serve(descriptor, answer)


COMMAND = (sys.executable, "-m", __spec__.name)

if __name__ == "__main__":
    from api.server import run_server
    from farm.spec.settings import ServerSettings

    run_server(ServerSettings.read(), compiler=__spec__.name)
