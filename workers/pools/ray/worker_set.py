"""Keeps a worker handle for each CPU of Ray's nodes as they come and go, and decides which of the handles to start.

A private Ray runs all its handles all the time. On a cluster, as many are started as the backlog calls for. This module
does not stop them when the backlog falls: a handle that has been idle for `RayOptions.idle_seconds` stops itself.
"""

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
from workers.pools.ray.worker_handle import AssignmentQueue, ReportSink, WorkerHandle
from workers.spec.messages import Report

# One worker is started for this many waiting shards, which is about one kernel's worth.
_SHARDS_PER_WORKER = 4
# A cluster's autoscaler holds only one request, which another server may overwrite or withdraw, so it is repeated.
_REQUEST_AGAIN_SECONDS = 10
_STOP_SECONDS = 3


class WorkerSet:
    def __init__(self, options: RayOptions, send_report: ReportSink) -> None:
        self.assignments = AssignmentQueue()
        # This counts the unfinished shards of all servers that share the index.
        self.backlog = 0
        self._options = options
        self._send_report = send_report
        # The key is a node's id and the index of one of its CPUs.
        self._handles: dict[tuple[str, int], WorkerHandle] = {}
        # No count of CPUs equals -1, so the first request is sent even if it is for none.
        self._requested_cpus, self._requested_at = -1, 0.0

    def update(self) -> ClusterState:
        """Bring the handles in line with the nodes and the backlog. This blocks while the head does not answer."""
        nodes = tuple(map(_node_from, ray.nodes()))
        self._sync_with_nodes(nodes)
        wanted = min(math.ceil(self.backlog / _SHARDS_PER_WORKER), self._options.workers)
        is_cluster = bool(self._options.address)
        if is_cluster:
            self.request_cpus(wanted)
        self._start_handles(wanted if is_cluster else self._options.workers)
        workers = tuple(handle.worker for handle in self._handles.values())
        if not any(worker.is_ready for worker in workers):
            self._report_queued_as_outages()
        return ClusterState(nodes=nodes, workers=workers)

    def request_cpus(self, cpus: int) -> None:
        """Ask Ray's autoscaler for this many CPUs."""
        if cpus != self._requested_cpus or (cpus and time.monotonic() - self._requested_at > _REQUEST_AGAIN_SECONDS):
            request_resources(num_cpus=cpus)
            self._requested_cpus, self._requested_at = cpus, time.monotonic()

    def stop(self) -> None:
        """End the handles' threads and wait for them, since Ray kills a process that calls it after its shutdown."""
        for handle in self._handles.values():
            handle.stop()
        deadline = time.monotonic() + _STOP_SECONDS
        while any(handle.is_running for handle in self._handles.values()) and time.monotonic() < deadline:
            time.sleep(0.01)

    def _sync_with_nodes(self, nodes: Sequence[Node]) -> None:
        hosts = {(node.id, index): node.host for node in nodes if node.is_alive for index in range(node.cpus)}
        for cpu in self._handles.keys() - hosts.keys():
            self._handles.pop(cpu).remove()
        for cpu in sorted(hosts.keys() - self._handles.keys()):
            node_id, _ = cpu
            self._handles[cpu] = WorkerHandle(node_id, hosts[cpu], self._options, self.assignments, self._send_report)

    def _start_handles(self, wanted: int) -> None:
        """Start handles until `wanted` are running.

        A handle that is new, or had a problem, is started even with no work, so that the state shown for it is true.
        """
        running = sum(handle.is_running for handle in self._handles.values())
        for handle in sorted(self._handles.values(), key=lambda handle: handle.restart_at):
            has_never_run = not handle.restart_at
            limit = self._options.workers if has_never_run or handle.worker.problem else wanted
            if not handle.is_running and handle.restart_at <= time.monotonic() and running < limit:
                handle.start()
                running += 1

    def _report_queued_as_outages(self) -> None:
        """Report every queued assignment as an outage, so that a server which has workers can take its tasks."""
        with contextlib.suppress(Empty):
            while True:
                queued = self.assignments.get_nowait()
                self._send_report(queued.id, Report(setback="outage", reason="no worker is ready").pack())


def _node_from(node: dict[str, Any]) -> Node:
    return Node(
        id=node["NodeID"],
        host=node["NodeManagerHostname"],
        address=node["NodeManagerAddress"],
        cpus=int(node["Resources"].get("CPU", 0)),
        memory=int(node["Resources"].get("memory", 0)),
        is_alive=node["Alive"],
    )
