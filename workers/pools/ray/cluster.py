"""Connects the driver to Ray: starts a private Ray on this machine, or joins a cluster with a node that has no CPUs.

This module uses Ray's private API, which is why pyproject.toml pins Ray to one version. In Ray's terms, a raylet is the
daemon of one node, and the GCS is the cluster's control store, which runs on the head node.
"""

import contextlib
import os
import socket
from collections.abc import Callable
from pathlib import Path

import ray
from ray import _raylet
from ray._private import services
from ray._private.node import Node
from ray._private.parameter import RayParams

from workers.pools.ray.protocol import ClusterState, RayOptions
from workers.sandbox.stalls import STALL_SECONDS, Timer, is_stopped
from workers.spec.faults import PoolFault

# Requests and replies pass through Ray's object store, and a source may have 64 MiB.
_OBJECT_STORE_BYTES = 512 * 2**20
_CONNECT_SECONDS = 5
_AGENT_MILLISECONDS = 15_000
_AGENT_PORTS = (
    _raylet.DASHBOARD_AGENT_LISTEN_PORT_NAME,
    _raylet.METRICS_AGENT_PORT_NAME,
    _raylet.METRICS_EXPORT_PORT_NAME,
    _raylet.RUNTIME_ENV_AGENT_PORT_NAME,
)


class OwnNode:
    """The node that the driver started and runs on. Ray restarts no part of it, and no call works without it."""

    def __init__(self, node: Node, leave: Callable[[], None]) -> None:
        self.leave = leave
        self._id = node.node_id
        # Only a private Ray's node is a head, so a node that joined a cluster has no GCS process.
        self._processes = {
            name: started[0].process for name in ("raylet", "gcs_server") if (started := node.all_processes.get(name))
        }
        self._stopped_for = Timer()

    def check_processes(self) -> None:
        """Raise if the raylet or the GCS has ended or frozen. Ray's own health checks take up to a minute to say so."""
        for name, process in self._processes.items():
            if process.poll() is not None:
                raise PoolFault(f"its {name} ended")
        if not (stopped := [name for name, process in self._processes.items() if is_stopped(process.pid)]):
            self._stopped_for.restart()
        elif self._stopped_for.read() > STALL_SECONDS:
            raise PoolFault(f"its {stopped[0]} has frozen")

    def check_membership(self, state: ClusterState) -> None:
        """Raise if the head has declared this node dead, since Ray never takes such a node back."""
        if not any(node.id == self._id and node.is_alive for node in state.nodes):
            raise PoolFault("its head has lost the server's node")


def connect(options: RayOptions, folder: Path) -> OwnNode:
    """Start or join Ray, as the options say. Ray keeps its sockets and logs in `folder`."""
    if options.address:
        return _join(options.address, folder)
    omit_helpers()
    ray.init(
        address="local",
        num_cpus=options.workers,
        num_gpus=0,
        object_store_memory=_OBJECT_STORE_BYTES,
        include_dashboard=False,
        log_to_driver=False,
        _node_ip_address="127.0.0.1",
        _temp_dir=str(folder),
    )
    return OwnNode(ray._private.worker.global_worker.node, ray.shutdown)


def omit_helpers() -> None:
    """Patch Ray so that nodes which this process starts get no dashboard, autoscaler, log monitor or agents.

    The farm uses none of these processes, each takes a second to import Ray, and Ray has no option to leave them out.
    Do not use this on a cluster that is shared with other programs.
    """
    start_raylet = Node.start_raylet

    def start_raylet_alone(node: Node, *arguments: object) -> None:
        # A raylet waits to learn its agents' ports, and -1 tells it that they have none.
        for name in _AGENT_PORTS:
            _raylet.persist_port(node.get_session_dir_path(), node.node_id, name, -1)
        start_raylet(node, *arguments)

    Node.start_api_server = Node.start_monitor = Node.start_log_monitor = lambda *_, **__: None
    Node.start_raylet = start_raylet_alone
    # A raylet ends when one of its agents does, so each agent is replaced by a shell that waits for the raylet's end of
    # a pipe to close.
    services._build_python_executable_command_memory_profileable = lambda *_: ["/bin/sh", "-c", "read _"]
    os.environ["RAY_enable_pipe_based_agent_to_parent_health_check"] = "1"  # noqa: SIM112


class _NodeThatAwaitsAgents(Node):  # type: ignore[misc]
    def start_ray_processes(self) -> None:
        """Start the node and sleep until its agents are up. Otherwise Ray polls the head in a tight loop meanwhile."""
        super().start_ray_processes()
        with contextlib.suppress(RuntimeError):
            for name in _AGENT_PORTS:
                _raylet.wait_for_persisted_port(
                    self.get_session_dir_path(), self.node_id, name, timeout_ms=_AGENT_MILLISECONDS
                )


def _join(address: str, folder: Path) -> OwnNode:
    """Join the cluster at `address`.

    A driver must run on a node, so this starts one with no CPUs. `ray start` cannot be used for that, since it opens a
    socket towards a public DNS server to learn its own address.
    """
    host, _, port = address.rpartition(":")
    try:
        with socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS) as probe:
            own_address = probe.getsockname()[0]
    except OSError as error:
        raise PoolFault(error.strerror or str(error)) from None
    parameters = RayParams(
        gcs_address=address,
        node_ip_address=own_address,
        temp_dir=str(folder),
        num_cpus=0,
        num_gpus=0,
        object_store_memory=_OBJECT_STORE_BYTES,
        include_log_monitor=False,
        # Zero takes any free port, since another node may share the machine.
        node_manager_port=0,
        dashboard_agent_listen_port=0,
        min_worker_port=0,
        max_worker_port=0,
    )
    node = _NodeThatAwaitsAgents(parameters, head=False, shutdown_at_exit=False)
    ray.init(address=address, log_to_driver=False, _temp_dir=str(folder))

    def leave() -> None:
        ray.shutdown()
        node.kill_all_processes(check_alive=False, allow_graceful=True)

    return OwnNode(node, leave)
