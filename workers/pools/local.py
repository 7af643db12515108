"""Compile processes on this machine. Nothing starts until there is something to compile."""

from concurrent.futures import Future, ThreadPoolExecutor
from queue import LifoQueue

from workers.pools.assignments import carry_out
from workers.sandbox.fork_client import ForkServer
from workers.sandbox.guard import GuardedCompiler
from workers.spec.messages import Assignment, Limits, Reply, Report, SourceRequest


class LocalPool:
    def __init__(self, size: int, limits: Limits, server: ForkServer | None = None) -> None:
        self.size = size
        self._server = server or ForkServer()
        self._threads = ThreadPoolExecutor(size, "kernel-farm")
        # Last in, first out: a trickle of requests keeps to one warm process.
        self._idle: LifoQueue[GuardedCompiler] = LifoQueue()
        for _ in range(size):
            self._idle.put(GuardedCompiler(self._server, limits))

    def start(self) -> None:
        """Begin loading the compiler, without waiting for it."""
        self._server.start()

    def submit(self, request: SourceRequest) -> Future[Reply]:
        return self._threads.submit(self.run, request)

    def assign(self, assignment: Assignment) -> Future[Report]:
        return self._threads.submit(carry_out, assignment, self.run)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._server.close()
        self._threads.shutdown()
        while not self._idle.empty():
            self._idle.get().close()

    def run(self, request: SourceRequest) -> Reply:
        """In the caller's thread, once a compile process is free."""
        compiler = self._idle.get()
        try:
            return compiler.run(request)
        finally:
            self._idle.put(compiler)
