"""The farm under test, with what a container platform adds: whatever ends is started again."""

import contextlib
import os
import shutil
import threading
import time
from pathlib import Path

import psutil

from tests.campaign.link import Link
from tests.support.ray_cluster import RayCluster
from tests.support.server import Server, is_alive, named
from tests.support.services import Minio, Postgres, free_port

_DISK_BYTES, _DISK_BYTES_PER_SHARD = 256 * 2**20, 40_000


class SmallMinio(Minio):
    """Its data lies on a tmpfs that only it can see, so filling that disk touches no other."""

    def __init__(self, size):
        self._size = size
        super().__init__(MINIO_SCANNER_SPEED="slowest", GOGC="400")

    def wrapper(self):
        (self.folder / "data").mkdir()
        mounting = f'{shutil.which("mount")} -t tmpfs -o size={self._size} none data && exec "$@"'
        return [shutil.which("unshare"), "-rm", "/bin/sh", "-c", mounting, "sh"]

    @contextlib.contextmanager
    def full(self):
        disk = Path(f"/proc/{self.process.pid}/root{self.folder}/data")
        assert disk.stat().st_dev != self.folder.stat().st_dev, "this is not the small disk"

        def free():
            return shutil.disk_usage(disk).free

        with (disk / "ballast").open("wb", buffering=0) as ballast:
            (disk / "ballast").unlink()

            def top_up():
                """Take whatever MinIO has freed since. True if the disk is full."""
                with contextlib.suppress(OSError):
                    os.posix_fallocate(ballast.fileno(), os.fstat(ballast.fileno()).st_size, free())
                return free() < 2**20

            top_up()
            yield top_up


class Site:
    def __init__(self, folder, node_count, shards, running):
        """Starts everything, and leaves it to the exit stack `running` to stop it."""
        self.folder = folder
        self.postgres = running.enter_context(contextlib.closing(Postgres(fsync="off")))
        self.minio = running.enter_context(contextlib.closing(SmallMinio(_DISK_BYTES + shards * _DISK_BYTES_PER_SHARD)))
        self.links = {"index": Link(self.postgres.port), "store": Link(self.minio.port)}
        self.database, self.store = self.postgres.new_database(), self.minio.new_store()
        self._relayed = {**self.minio.environment, "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.links['store'].port}"}
        self.cluster = running.enter_context(contextlib.closing(RayCluster()))
        self.nodes = self.cluster.add_nodes(node_count, **self._relayed)
        self._port = free_port()
        self.url = f"http://127.0.0.1:{self._port}"
        self.server = self._start_server()
        # The names of what a fault has in hand. They are not started again until it lets go.
        self.held = set()
        self._closing = threading.Event()
        self._keepers = [
            threading.Thread(target=self._keep, args=[each]) for each in (self._keep_server, self._keep_ray)
        ]
        for keeper in self._keepers:
            keeper.start()
        running.callback(self._close)

    def actors(self, node):
        return named(self.nodes[node].family(), "ray::CompileActor")

    def drivers(self):
        with contextlib.suppress(psutil.Error):
            return named(self.server.own.children(), "pools.ray.driver")
        return []

    def serving_since(self):
        return self._server_started_at if self.server.process.poll() is None else time.monotonic()

    def server_log(self):
        return "".join(path.read_text() for path in sorted(self.folder.glob("*.log"), key=os.path.getmtime))

    def _start_server(self):
        database = self.database.replace(f":{self.postgres.port}/", f":{self.links['index'].port}/")
        arguments = ("--ray", self.cluster.address, "--port", self._port, "--db", database, "--store", self.store)
        server = Server(self.folder, *arguments, FARM_WORKERS="64", **self.cluster.environment, **self._relayed)
        self._server_started_at = time.monotonic()
        return server

    def _keep(self, restart):
        while not self._closing.wait(0.3):
            try:
                restart()
            except (AssertionError, psutil.Error, StopIteration):
                # Nothing starts while what it needs is down.
                time.sleep(1)

    def _keep_server(self):
        if "server" not in self.held and self.server.process.poll() is not None:
            self.server = self._start_server()

    def _keep_ray(self):
        if "head" in self.held:
            return
        if not _has_raylet(self.cluster.head):
            # A new head is a new cluster, so the nodes start again too, as under KubeRay or Compose.
            for node in (self.cluster.head, *self.nodes):
                node.kill()
            self.cluster.start_head()
        ended = [at for at, node in enumerate(self.nodes) if f"node {at}" not in self.held and not _has_raylet(node)]
        for at in ended:
            self.nodes[at].kill()
        for at, node in zip(ended, self.cluster.add_nodes(len(ended), **self._relayed), strict=True):
            self.nodes[at] = node

    def _close(self):
        self._closing.set()
        for keeper in self._keepers:
            keeper.join()
        self.server.process.terminate()
        self.server.process.wait(60)


def _has_raylet(node):
    return any(map(is_alive, named(node.family(), "raylet/raylet")))
