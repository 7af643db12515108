"""A fake compiler that takes no time and gives results of a realistic size. As a script, a server that uses it."""

import hashlib
import sys

from workers.sandbox import fork_server
from workers.spec.messages import Outcome, SourceRequest
from workers.spec.targets import TARGETS
from workers.spec.toolchain import toolchain_of

STAGES = "parse legalize specialize linalg loops gpu lowlevel amend llvm ptx device host".split()  # noqa: SIM905
IMAGE_BYTES, HOST_BYTES = 6400, 8000


def answer(request: SourceRequest, announce: object) -> tuple[list[Outcome], bool]:
    digest = hashlib.sha256(request.source)
    outcomes = []
    for wanted in request.compiles:
        target = TARGETS[wanted.target]
        image = hashlib.sha256(digest.digest() + wanted.target.encode()).digest() * (IMAGE_BYTES // 32)
        tensor = {"dtype": "float32", "shape": [None]}
        metadata = {
            "format": 1,
            "target": target.name,
            "kind": target.kind,
            "signature": {"arguments": [tensor, tensor], "results": [tensor]},
            "device_functions": [{"name": "main_kernel_0", "block_size": 256, "registers": 24, "shared_memory": 0}],
            "ir": digest.hexdigest(),
            "options": wanted.options.keyed(target),
            "toolchain": toolchain_of(target, emulated=wanted.options.emulates(target)),
        }
        artifacts = {target.kind: image, "host": digest.digest() * (HOST_BYTES // 32)}
        outcomes.append(Outcome(artifacts=artifacts, metadata=metadata, stage_seconds=dict.fromkeys(STAGES, 1e-6)))
    return outcomes or [Outcome(ir_digest=digest.hexdigest())], False


def main(descriptor: str) -> None:
    fork_server.serve(descriptor, answer)


COMMAND = (sys.executable, "-m", __spec__.name)

if __name__ == "__main__":
    from api.server import run_server
    from farm.spec.settings import ServerSettings

    run_server(ServerSettings.read(), compiler=__spec__.name)
