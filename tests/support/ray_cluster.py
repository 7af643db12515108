"""A real Ray cluster on loopback, each of whose nodes can be killed."""

import contextlib
import json
import os
import secrets
import shutil
import signal
import subprocess
import sys

import psutil

from tests.support import ROOT
from tests.support.services import free_port
from workers.pools.ray.driver_process import SILENCE, private_home

_NODE = ROOT / "tests/support/ray_node.py"


class Node:
    def __init__(self, parameters, environment):
        self.home = private_home()
        self.process = subprocess.Popen(
            [sys.executable, "-P", _NODE, json.dumps({**parameters, "temp_dir": str(self.home)})],
            cwd=self.home,
            env={**os.environ, **SILENCE, "HOME": str(self.home), "PYTHONPATH": str(ROOT), **environment},
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    def wait(self):
        with self.process.stdout:
            self.id = self.process.stdout.readline().strip()
        assert self.id, "the node did not start"
        return self

    def family(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            return psutil.Process(self.process.pid).children(recursive=True)
        return []

    def kill(self):
        if self.process.poll() is None:
            family = self.family()
            os.killpg(self.process.pid, signal.SIGKILL)
            for process in family:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            self.process.wait()
        shutil.rmtree(self.home, ignore_errors=True)


class RayCluster:
    def __init__(self):
        self.port = free_port()
        self.address = f"127.0.0.1:{self.port}"
        self.environment = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": f"secret{secrets.token_hex(16)}"}
        self.nodes = []
        self.start_head()

    def start_head(self):
        quick = {
            "health_check_initial_delay_ms": 0,
            "health_check_period_ms": 1000,
            "health_check_failure_threshold": 3,
        }
        self.head = self._start({"gcs_server_port": self.port, "num_cpus": 0, "_system_config": quick}).wait()

    def add_nodes(self, count=1, **environment):
        """Start nodes with one CPU each, and wait for them."""
        started = [self._start({"gcs_address": self.address, "num_cpus": 1}, **environment) for _ in range(count)]
        return [node.wait() for node in started]

    def requested_cpus(self):
        """The request for CPUs that Ray's autoscaler would see."""
        asking = subprocess.run(
            [sys.executable, "-P", _NODE, "--requests", self.address],
            env={**os.environ, **SILENCE, **self.environment, "HOME": str(self.head.home), "PYTHONPATH": str(ROOT)},
            stdout=subprocess.PIPE,
            check=True,
        )
        return int(asking.stdout)

    def close(self):
        for node in self.nodes:
            node.kill()

    def _start(self, parameters, **environment):
        self.nodes.append(Node(parameters, {**self.environment, **environment}))
        return self.nodes[-1]
