"""`farm serve`."""

import contextlib
import logging
import signal
import socket
from typing import Annotated

import typer

from api.cli import flags
from farm import settings
from farm.errors import FarmUnavailable, UsageError
from farm.locations import locate


def serve(
    host: Annotated[str, typer.Option(help="A loopback address.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 8080,
    workers: Annotated[int | None, typer.Option(min=1, max=1024, help="Ray workers. Default: the cores.")] = None,
    store: flags.Store = None,
    db: flags.Db = None,
) -> None:
    """Serve builds over REST, on a Ray of its own."""
    import uvicorn

    from api.rest.app import create_app
    from farm.coordinator import SERVER_SCOPE, Coordinator
    from farm.embedded import open_cache
    from workers.local_pool import LocalPool
    from workers.pool import PoolFault
    from workers.ray_pool import RayPool

    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(levelname)s %(message)s")
    limits, size = settings.limits(), workers or settings.cores()
    with contextlib.suppress(KeyboardInterrupt), contextlib.ExitStack() as running:
        _stop_on_signals()
        listener = running.enter_context(_listen(host, port))
        cache = open_cache(locate(store, db))
        parser = running.enter_context(contextlib.closing(LocalPool(1, limits)))
        parser.start()
        try:
            pool = running.enter_context(contextlib.closing(RayPool(size, limits)))
        except PoolFault as fault:
            raise FarmUnavailable(str(fault)) from None
        coordinator = Coordinator(cache, pool, parser, SERVER_SCOPE)
        running.enter_context(coordinator.serving())

        address = f"[{host}]" if ":" in host else host
        print(f"Serving at http://{address}:{listener.getsockname()[1]} with {size} Ray workers", flush=True)
        config = uvicorn.Config(create_app(coordinator), log_level="warning", timeout_graceful_shutdown=5)
        uvicorn.Server(config).run([listener])


def _stop_on_signals() -> None:
    """The first one unwinds the server. Later ones must not cut its cleaning up short."""
    stopping = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

    def stop(*_: object) -> None:
        for number in stopping:
            signal.signal(number, signal.SIG_IGN)
        raise KeyboardInterrupt

    for number in stopping:
        signal.signal(number, stop)


def _listen(host: str, port: int) -> socket.socket:
    from farm.client import is_loopback

    if not is_loopback(host):
        raise UsageError(f"--host {host} is not a loopback address, and the server has no authentication: use a tunnel")
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise UsageError(f"cannot listen on {host}:{port}: {error.strerror}. Choose another --port.") from None
    # Accepted connections inherit this. Without it, each answer's body waits 40 ms behind its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
