"""The program of one node of `ray_cluster.py`. It imports nothing of the tests, which would double its start-up."""

import json
import os
import sys
import time


def be_a_node(given):
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    from workers.pools.ray.cluster import omit_helpers

    omit_helpers()
    ports = dict.fromkeys(("node_manager_port", "dashboard_agent_listen_port", "min_worker_port", "max_worker_port"), 0)
    parameters = RayParams(node_ip_address="127.0.0.1", num_gpus=0, object_store_memory=150 * 2**20, **ports, **given)
    print(Node(parameters, head="gcs_address" not in given).node_id, flush=True)
    parent = os.getppid()
    while os.getppid() == parent:
        time.sleep(1)


def print_requests(address):
    from ray._private.ray_constants import AUTOSCALER_RESOURCE_REQUEST_CHANNEL
    from ray._raylet import GcsClient

    stored = GcsClient(address=address).internal_kv_get(AUTOSCALER_RESOURCE_REQUEST_CHANNEL, None)
    print(sum(bundle["CPU"] for bundle in json.loads(stored or "[]")))


if __name__ == "__main__":
    print_requests(sys.argv[2]) if sys.argv[1] == "--requests" else be_a_node(json.loads(sys.argv[1]))
