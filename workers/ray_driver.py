"""Ray's driver, run by `workers.ray_pool`: it starts Ray, keeps the actors alive and hands them requests."""

import contextlib
import os
import shutil
import signal
import sys
import threading
import time
import traceback
from multiprocessing.connection import Connection
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import msgpack
import ray

from workers import descendants
from workers.ray_actor import CompileActor

# Requests and replies pass through it, and a source may have 64 MiB.
_OBJECT_STORE_BYTES = 512 * 2**20
_RETRY_SECONDS = 1


def main(descriptor: str, size: str, limits: str) -> None:
    os.set_inheritable(int(descriptor), False)
    connection, home = Connection(int(descriptor)), Path.home()
    descendants.adopt_orphans()
    signal.signal(signal.SIGTERM, _stop)
    try:
        ray.init(
            address="local",
            num_cpus=int(size),
            num_gpus=0,
            object_store_memory=_OBJECT_STORE_BYTES,
            include_dashboard=False,
            log_to_driver=False,
            _node_ip_address="127.0.0.1",
            _temp_dir=str(home),
        )
        # Ray has installed a handler of its own.
        signal.signal(signal.SIGTERM, _stop)
        with contextlib.suppress(EOFError, OSError):
            _relay(connection, int(size), limits)
    except SystemExit:
        pass
    except BaseException:
        traceback.print_exc()
        descendants.end_descendants()
        os._exit(1)
    # A server that was killed cannot clean up, so the driver does.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    ray.shutdown()
    descendants.end_descendants()
    shutil.rmtree(home, ignore_errors=True)
    os._exit(0)


def _stop(*_: object) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    sys.exit()


def _relay(connection: Connection, size: int, limits: str) -> None:
    requests: SimpleQueue[tuple[int, bytes]] = SimpleQueue()
    sending = threading.Lock()
    actor_class = ray.remote(num_cpus=1)(CompileActor)

    def replacement() -> Any:
        while True:
            actor = actor_class.remote(limits)
            with contextlib.suppress(ray.exceptions.RayError):
                ray.get(actor.warm_up.remote())
                return actor
            time.sleep(_RETRY_SECONDS)

    def feed(actor: Any) -> None:
        while True:
            number, request = requests.get()
            try:
                answer = [number, ray.get(actor.run.remote(request)), None]
            except ray.exceptions.RayError as error:
                answer = [number, None, f"a Ray worker was lost ({type(error).__name__})"]
            with sending:
                connection.send_bytes(msgpack.packb(answer))
            if answer[-1]:
                ray.kill(actor)
                actor = replacement()

    actors = [actor_class.remote(limits) for _ in range(size)]
    ray.get([actor.warm_up.remote() for actor in actors])
    connection.send_bytes(b"ready")
    for actor in actors:
        threading.Thread(target=feed, args=(actor,), daemon=True).start()
    while True:
        requests.put(msgpack.unpackb(connection.recv_bytes()))
