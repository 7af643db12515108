"""The Ray actor. It holds no compiler itself: a crash costs a fork, not an actor, and shows its signal."""

from workers.fork_client import ForkServer
from workers.guard import GuardedCompiler
from workers.messages import Limits, Request


class CompileActor:
    def __init__(self, limits: str) -> None:
        self._compiler = GuardedCompiler(ForkServer(), Limits.model_validate_json(limits))

    def warm_up(self) -> None:
        self._compiler.run(Request(source=b""))

    def run(self, request: bytes) -> bytes:
        return self._compiler.run(Request.unpack(request)).pack()
