"""The pool of compile processes on this machine."""

from concurrent.futures import Future, ThreadPoolExecutor
from queue import LifoQueue

from workers.pools.assignments import run_assignment
from workers.sandbox.fork_client import ForkServer
from workers.sandbox.guard import GuardedCompiler
from workers.spec.messages import Assignment, Limits, Reply, Report, SourceRequest


class LocalPool:
    """Runs up to `size` requests at once, each in a compile process. No process starts until it is needed."""

    def __init__(self, size: int, limits: Limits, server: ForkServer | None = None) -> None:
        """`server` is a fork server to use, which may have been started already. Closing the pool closes it."""
        self.size = size
        self._server = server or ForkServer()
        self._threads = ThreadPoolExecutor(size, "kernel-farm")
        # The queue is last in, first out, so that a trickle of requests reuses one warm process.
        self._idle: LifoQueue[GuardedCompiler] = LifoQueue()
        for _ in range(size):
            self._idle.put(GuardedCompiler(self._server, limits))

    def start(self) -> None:
        """Begin loading the compiler, without waiting for it."""
        self._server.start()

    def submit(self, request: SourceRequest) -> Future[Reply]:
        """Compile a request in the background. The reply holds the results, and nothing is stored."""
        return self._threads.submit(self.run, request)

    def assign(self, assignment: Assignment) -> Future[Report]:
        """Build an assignment in the background, and put its results in the store."""
        return self._threads.submit(run_assignment, assignment, self.run)

    def close(self) -> None:
        """End every process, without waiting for the work in progress."""
        self._threads.shutdown(wait=False, cancel_futures=True)
        # This kills the compile processes, which is what lets the threads that wait for them be joined.
        self._server.close()
        self._threads.shutdown()
        while not self._idle.empty():
            self._idle.get().close()

    def run(self, request: SourceRequest) -> Reply:
        """Compile a request, blocking the caller's thread until a compile process is free and has replied."""
        compiler = self._idle.get()
        try:
            return compiler.run(request)
        finally:
            self._idle.put(compiler)
