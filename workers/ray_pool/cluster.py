"""Starts a Ray, or joins one."""

import socket
from collections.abc import Callable
from pathlib import Path

import ray
from ray._private.node import Node
from ray._private.parameter import RayParams

from workers.pool import PoolFault
from workers.ray_pool.protocol import RayOptions

# Requests and replies pass through it, and a source may have 64 MiB.
_OBJECT_STORE_BYTES = 512 * 2**20
_CONNECT_SECONDS = 5


def connect(options: RayOptions, folder: Path) -> Callable[[], None]:
    """Gives the function that leaves again."""
    if options.address:
        return _join(options.address, folder)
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
    return lambda: ray.shutdown()


def _join(address: str, folder: Path) -> Callable[[], None]:
    """A driver must sit on a node. So it starts one with no CPUs, which `ray start` cannot do without a DNS probe."""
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
        # Any free ports, since another node may share the machine.
        node_manager_port=0,
        dashboard_agent_listen_port=0,
        min_worker_port=0,
        max_worker_port=0,
    )
    node = Node(parameters, head=False, shutdown_at_exit=False)
    ray.init(address=address, log_to_driver=False, _temp_dir=str(folder))

    def leave() -> None:
        ray.shutdown()
        node.kill_all_processes(check_alive=False, allow_graceful=True)

    return leave
