"""The server's pool. It passes assignments to Ray's driver, and completes their futures as reports come back.

Ray may end its driver's process, and a driver never reconnects. So the driver is a child process, which a thread of
this pool watches and restarts. While it is down, every assignment is reported as an outage, and so are those that it
had been given. The pool retries none of them: that is left to the coordinator.
"""

import itertools
import logging
import threading
import time
from concurrent.futures import Future

from cache.keys import key_of
from workers.pools.pool import Node, Worker
from workers.pools.ray.driver_process import DriverProcess
from workers.pools.ray.protocol import ASSIGN, BACKLOG, REPORT, ClusterState, RayOptions
from workers.sandbox.stalls import STALL_SECONDS, Timer
from workers.spec.faults import PoolFault
from workers.spec.messages import Assignment, Report

_log = logging.getLogger(__name__)
_START_SECONDS = 60
# The driver sends the cluster's state several times a second while the head answers, so this long without one is an
# outage.
_SILENCE_SECONDS = 10
_WARM_UP_SECONDS = 20
_RESTART_PAUSE_SECONDS = 1


class RayPool:
    def __init__(self, options: RayOptions) -> None:
        """Start the driver. Return when Ray is up, and its workers have started or have had some time to."""
        self.nodes: tuple[Node, ...] = ()
        self.workers: tuple[Worker, ...] = ()
        self._options = options
        self._name = f"the Ray cluster at {options.address}" if options.address else "Ray"
        self._outage: str | None = None
        self._assignment_ids = itertools.count()
        self._waiting: dict[int, Future[Report]] = {}
        self._lock = threading.Lock()
        self._closing = threading.Event()
        self._driver = DriverProcess(options)
        try:
            self._warm_up()
        except BaseException as error:
            self._driver.stop()
            raise PoolFault(f"cannot use {self._name}: {error}") if isinstance(error, PoolFault) else error from None
        self._supervisor = threading.Thread(target=self._supervise, name="ray-supervisor", daemon=True)
        self._supervisor.start()

    @property
    def size(self) -> int:
        return sum(worker.is_ready for worker in self.workers)

    @property
    def problem(self) -> str | None:
        """The reason why nothing can compile, if any. A cluster that has scaled down to no nodes has no problem."""
        workers = self.workers
        if workers and all(worker.problem for worker in workers):
            return f"no worker can be used: {workers[0].name}: {workers[0].problem}"
        return self._outage

    def assign(self, assignment: Assignment) -> Future[Report]:
        future: Future[Report] = Future()
        # An assignment cannot be called back once it is sent, so its future cannot be cancelled.
        future.set_running_or_notify_cancel()
        with self._lock:
            if self._outage:
                future.set_result(Report(setback="outage", reason=self._outage))
                return future
            driver, assignment_id = self._driver, next(self._assignment_ids)
            self._waiting[assignment_id] = future
        driver.send(ASSIGN, assignment_id, assignment.pack(), list(map(key_of, assignment.batches[0].parts)))
        return future

    def show_backlog(self, shards: int) -> None:
        """Tell the driver how many shards are unfinished, which decides how many of a cluster's CPUs it takes."""
        if not self._outage:
            self._driver.send(BACKLOG, shards)

    def close(self) -> None:
        """End every process that the pool started, without waiting for work."""
        with self._lock:
            self._closing.set()
            self._driver.disconnect()
        self._supervisor.join()

    def _warm_up(self) -> None:
        """Wait for the workers to start. No usable worker is an error only for a private Ray: a cluster may get one."""
        self._receive(_START_SECONDS)
        deadline = time.monotonic() + (_WARM_UP_SECONDS if self._options.address else _START_SECONDS)
        while any(worker.state == "starting" for worker in self.workers) and time.monotonic() < deadline:
            self._receive(_START_SECONDS)
        if not self._options.address and self.problem:
            raise PoolFault(self.problem)

    def _supervise(self) -> None:
        """Handle the driver's frames, and start a new driver each time that one fails, until the pool closes."""
        timeout = _SILENCE_SECONDS
        while True:
            try:
                while True:
                    self._receive(timeout)
                    timeout = _SILENCE_SECONDS
            except PoolFault as fault:
                self._begin_outage(f"cannot use {self._name}: {fault}")
            self._driver.stop()
            self._closing.wait(_RESTART_PAUSE_SECONDS)
            with self._lock:
                if self._closing.is_set():
                    return
                self._restart_driver()
            timeout = _START_SECONDS

    def _restart_driver(self) -> None:
        try:
            self._driver = DriverProcess(self._options)
        except OSError as error:
            # The stopped driver stays, so the next round comes here again.
            _log.error("cannot start Ray's driver: %s", error.strerror)

    def _begin_outage(self, reason: str) -> None:
        if not self._closing.is_set() and reason != self._outage:
            _log.error(reason)
        with self._lock:
            self._outage, self.nodes, self.workers = reason, (), ()
            lost, self._waiting = self._waiting, {}
        for future in lost.values():
            future.set_result(Report(setback="outage", reason=reason))

    def _receive(self, timeout: float) -> None:
        """Handle reports until the cluster's state arrives, or raise PoolFault after `timeout` seconds.

        Only a state proves that the head is alive: reports can go on arriving from workers whose head has long gone.
        """
        waited = Timer()
        while waited.read() < timeout:
            if not (frame := self._driver.receive(1)):
                if waited.read() > STALL_SECONDS and self._driver.is_stopped:
                    raise PoolFault("its driver has frozen")
                continue
            # `receive` has raised on an ERROR frame, so this is a STATE or a REPORT.
            if frame[0] != REPORT:
                self._update_state(ClusterState.unpack(frame[1]))
                return
            _, assignment_id, report = frame
            self._waiting.pop(assignment_id).set_result(Report.unpack(report))
        raise PoolFault("its head does not answer")

    def _update_state(self, state: ClusterState) -> None:
        already_logged = {(worker.node, worker.problem) for worker in self.workers}
        if self._outage:
            _log.info("%s is back", self._name)
        self._outage, self.nodes, self.workers = None, state.nodes, state.workers
        problems = {(worker.node, worker.problem) for worker in self.workers if worker.problem}
        for node, problem in problems - already_logged:
            _log.warning("a worker cannot be used", extra={"node": node, "reason": problem})
