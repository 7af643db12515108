"""Follows a cluster's nodes as they come and go, and takes as many of their CPUs as the backlog calls for."""

import contextlib
import math
import time
from collections.abc import Sequence
from queue import Empty
from typing import Any

import ray
from ray.autoscaler.sdk import request_resources

from workers.pools.pool import Node
from workers.pools.ray.protocol import ClusterState, RayOptions
from workers.pools.ray.worker_handle import Answer, Work, WorkerHandle
from workers.spec.messages import Report

# About one kernel's worth.
_SHARDS_PER_WORKER = 4
# A cluster holds one request, which another server may have overwritten or withdrawn.
_REQUEST_AGAIN_SECONDS = 10
_DISMISSAL_SECONDS = 3


class WorkerSet:
    def __init__(self, options: RayOptions, answer: Answer) -> None:
        self.work = Work()
        # Unfinished shards, over all servers.
        self.backlog = 0
        self._options = options
        self._answer = answer
        self._seats: dict[tuple[str, int], WorkerHandle] = {}
        self._requested, self._requested_at = -1, 0.0

    def follow(self) -> ClusterState:
        """One round. It blocks while the head does not answer."""
        nodes = tuple(map(_described, ray.nodes()))
        self._follow_nodes(nodes)
        wanted = min(math.ceil(self.backlog / _SHARDS_PER_WORKER), self._options.workers)
        if self._options.address:
            self.request(wanted)
        self._take_seats(wanted if self._options.address else self._options.workers)
        workers = tuple(seat.describe() for seat in self._seats.values())
        if not any(worker.is_ready for worker in workers):
            self._return_work()
        return ClusterState(nodes=nodes, workers=workers)

    def request(self, cpus: int) -> None:
        """Show the backlog to Ray's autoscaler."""
        if cpus != self._requested or (cpus and time.monotonic() - self._requested_at > _REQUEST_AGAIN_SECONDS):
            request_resources(num_cpus=cpus)
            self._requested, self._requested_at = cpus, time.monotonic()

    def dismiss(self) -> None:
        """Wait for the seats' threads to end. Ray kills a process that calls it after it has been shut down."""
        for seat in self._seats.values():
            seat.dismiss()
        deadline = time.monotonic() + _DISMISSAL_SECONDS
        while any(seat.is_taken for seat in self._seats.values()) and time.monotonic() < deadline:
            time.sleep(0.01)

    def _follow_nodes(self, nodes: Sequence[Node]) -> None:
        hosts = {(node.id, number): node.host for node in nodes if node.is_alive for number in range(node.cpus)}
        for place in self._seats.keys() - hosts.keys():
            self._seats.pop(place).remove()
        for place in sorted(hosts.keys() - self._seats.keys()):
            self._seats[place] = WorkerHandle(place[0], hosts[place], self._options, self.work, self._answer)

    def _take_seats(self, wanted: int) -> None:
        """A seat that is new, or had a problem, is tried even with no work, so that what is shown of it is true."""
        taken = sum(seat.is_taken for seat in self._seats.values())
        for seat in sorted(self._seats.values(), key=lambda seat: seat.free_at):
            limit = self._options.workers if not seat.free_at or seat.worker.problem else wanted
            if not seat.is_taken and seat.free_at <= time.monotonic() and taken < limit:
                seat.take()
                taken += 1

    def _return_work(self) -> None:
        """Another server may have workers for it."""
        with contextlib.suppress(Empty):
            while True:
                self._answer(self.work.get_nowait()[0], Report(setback="outage", reason="no worker is ready").pack())


def _described(node: dict[str, Any]) -> Node:
    return Node(
        id=node["NodeID"],
        host=node["NodeManagerHostname"],
        address=node["NodeManagerAddress"],
        cpus=int(node["Resources"].get("CPU", 0)),
        memory=int(node["Resources"].get("memory", 0)),
        is_alive=node["Alive"],
    )
