"""The Ray actor. It holds no compiler itself: a crash costs a fork, not an actor, and shows its signal."""

from typing import Any

from cache.stores.marker import store_id
from cache.stores.urls import open_store
from workers.pools.assignments import carry_out, process_name
from workers.pools.ray.protocol import VERSION, RayOptions
from workers.sandbox.fork_client import ForkServer
from workers.sandbox.guard import GuardedCompiler
from workers.spec.messages import Assignment, SourceRequest
from workers.spec.toolchain import installation


class CompileActor:
    def introduce(self) -> dict[str, Any]:
        """Every release answers this alike, so that one can refuse another."""
        return {"name": process_name(), "toolchain": installation(), "protocol": VERSION}

    def ping(self) -> None:
        """Answered on a second thread, so a worker that compiles answers and one that has frozen does not."""

    def warm_up(self, packed_options: bytes, uses_store: bool) -> tuple[str | None, int]:
        """Gives the id of the store as this machine sees it, and the compile process's memory."""
        options = RayOptions.unpack(packed_options)
        server = ForkServer(options.compiler)
        server.start()
        found = store_id(open_store(options.store)) if uses_store else options.store_id
        self._compiler = GuardedCompiler(server, options.limits)
        return found, self._compiler.run(SourceRequest(source=b"")).peak_memory

    def carry_out(self, assignment: bytes) -> bytes:
        return carry_out(Assignment.unpack(assignment), self._compiler.run).pack()

    def compile(self, request: bytes) -> bytes:
        """For a store that only the server's machine can reach."""
        return self._compiler.run(SourceRequest.unpack(request)).pack()
