"""The Ray actor that is one worker. `worker_handle` calls its methods, with messages packed as bytes.

The compiler runs in a child of the actor, so a crash costs a fork and not a new actor, and its signal is known.
"""

import gc
from typing import Any

from cache.stores.marker import store_id
from cache.stores.urls import open_store
from workers.pools.assignments import process_name, run_assignment
from workers.pools.ray.protocol import VERSION, RayOptions, Tally
from workers.sandbox.fork_client import ForkServer
from workers.sandbox.guard import GuardedCompiler
from workers.spec.messages import Assignment, SourceRequest
from workers.spec.toolchain import installation


class CompileActor:
    def introduce(self) -> dict[str, Any]:
        """Describe this worker. The form must never change, so that a server can refuse a node of another release."""
        return {"name": process_name(), "toolchain": installation(), "protocol": VERSION}

    def ping(self) -> None:
        """Return at once, so that a busy worker answers and a frozen one does not.

        This runs on a second thread, which `worker_handle` gives the actor with `max_concurrency=2`.
        """

    def warm_up(self, packed_options: bytes, uses_store: bool) -> tuple[str | None, int]:
        """Start a compile process. Return a store's id, and that process's peak memory.

        This must be called before `run_assignment` or `compile`. With `uses_store`, the id is that of the store as this
        machine sees it. Without, the driver reads and writes the store for this worker, so there is nothing to check,
        and the server's own id is echoed.
        """
        options = RayOptions.unpack(packed_options)
        server = ForkServer(options.compiler)
        server.start()
        seen_store_id = store_id(open_store(options.store)) if uses_store else options.store_id
        self._compiler = GuardedCompiler(server, options.limits)
        # The empty request compiles nothing. It forks the process, and returns when the compiler has been imported.
        reply = self._compiler.run(SourceRequest(source=b""))
        # Garbage collection need not walk Ray's imports again, nor run for each report that is about to be freed.
        gc.freeze()
        gc.set_threshold(50_000)
        return seen_store_id, reply.peak_memory

    def run_assignment(self, assignment: bytes) -> tuple[bytes, bytes]:
        """Return the report and its tally."""
        report = run_assignment(Assignment.unpack(assignment), self._compiler.run)
        return report.pack(), Tally.of(report).pack()

    def compile(self, request: bytes) -> bytes:
        """Compile a request and send the bytes back, for a store that only the server's machine can reach."""
        return self._compiler.run(SourceRequest.unpack(request)).pack()
