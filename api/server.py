"""Runs `farm serve`: opens the cache, starts Ray and the coordinator, and serves HTTP and gRPC until a signal comes."""

import asyncio
import contextlib
import gc
import signal
import socket

import uvicorn

from api.grpc_cache.gateway import Gateway
from api.grpc_cache.port_sharing import ProtocolChooser
from api.logs import configure_logs
from api.metrics import Metrics
from api.rest.app import create_app, create_blob_server
from api.rest.blob_server import BlobServer
from api.rest.connection import Connection
from api.rest.connection_limits import ConnectionLimiter, raise_descriptor_limit
from cache.stores.marker import store_id
from farm.cache_access.connections import open_cache, public_errors
from farm.client.transport import is_loopback
from farm.errors import UsageError
from farm.serving.service import Service
from farm.serving.tokens import Keyring
from farm.spec.locations import locate
from farm.spec.settings import ServerSettings, cores
from workers.pools.local import LocalPool
from workers.pools.ray.pool import RayPool
from workers.pools.ray.protocol import RayOptions
from workers.sandbox.fork_client import COMPILER, ForkServer

# The server's own compile processes parse sources to compute their keys. With two, a source that hangs one holds up
# nobody else.
_PARSERS = 2
_LISTEN_BACKLOG = 4096
_MAX_CLUSTER_WORKERS = 1024


def run_server(settings: ServerSettings, compiler: str = COMPILER) -> None:
    """Serve until a signal comes. `compiler` names the fork server's module, which a benchmark replaces."""
    configure_logs(settings)
    with contextlib.suppress(KeyboardInterrupt), public_errors(), contextlib.ExitStack() as running:
        _stop_on_signals()
        limiter = ConnectionLimiter(raise_descriptor_limit())
        cache = open_cache(locate(settings), is_durable=True)
        keyring = Keyring(cache.database)
        if not is_loopback(settings.host) and keyring.is_empty:
            advice = "run `farm token create NAME --scope admin` on the same index first"
            raise UsageError(f"--host {settings.host} is not a loopback address, and there are no tokens: {advice}")
        listener = running.enter_context(_listen(settings.host, settings.port))
        parser = running.enter_context(contextlib.closing(LocalPool(_PARSERS, settings.limits, ForkServer(compiler))))
        parser.start()
        options = RayOptions(
            address=settings.ray,
            workers=settings.workers or (_MAX_CLUSTER_WORKERS if settings.ray else cores()),
            idle_seconds=settings.worker_idle,
            limits=settings.limits,
            store=cache.store.url,
            store_id=store_id(cache.store) or "",
            compiler=compiler,
        )
        pool = running.enter_context(contextlib.closing(RayPool(options)))
        service = Service(cache, pool, parser, settings, metrics := Metrics())
        metrics.watch(service)
        running.enter_context(service.running())

        config = uvicorn.Config(
            create_app(service, keyring, metrics, limiter.max_streams),
            log_config=None,
            access_log=False,
            proxy_headers=False,
            ws="none",
            timeout_graceful_shutdown=5,
            # This must be longer than a proxy keeps an idle connection, or the proxy would send requests into one that
            # is closing.
            timeout_keep_alive=75,
        )
        # Garbage collection need not walk the imports again, nor run for each batch of rows that is about to be freed.
        gc.freeze()
        gc.set_threshold(50_000)
        address = f"[{settings.host}]" if ":" in settings.host else settings.host
        print(f"Serving at http://{address}:{listener.getsockname()[1]} with {pool.size} Ray workers", flush=True)
        blobs, grpc = create_blob_server(service, keyring, metrics), Gateway(service, keyring, metrics, limiter)
        _Server(config, service, blobs, grpc, limiter, listener).run(sockets=[])


class _Server(uvicorn.Server):
    """uvicorn's server without sockets of its own: the limiter accepts connections for it."""

    def __init__(
        self,
        config: uvicorn.Config,
        service: Service,
        blobs: BlobServer,
        grpc: Gateway,
        limiter: ConnectionLimiter,
        listener: socket.socket,
    ) -> None:
        super().__init__(config)
        self._service = service
        self._blobs = blobs
        self._limiter = limiter
        self._listener = listener
        self._grpc = grpc

    async def main_loop(self) -> None:
        def http() -> asyncio.Protocol:
            return Connection(self._blobs, self._limiter, self.config, self.server_state, self.lifespan.state)

        def connection() -> asyncio.Protocol:
            return ProtocolChooser(self._limiter, http, self._grpc.relay)

        async with contextlib.aclosing(self._grpc), asyncio.TaskGroup() as group:
            accepting = group.create_task(self._limiter.accept_forever(self._listener, connection))
            timing_out = group.create_task(self._limiter.time_out_forever())
            await super().main_loop()
            accepting.cancel()
            timing_out.cancel()
        self._listener.close()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        # uvicorn is about to wait for every response, and event streams end only when this is set.
        self._service.stopping.set()
        await super().shutdown(sockets)


def _stop_on_signals() -> None:
    """Turn the first stop signal into KeyboardInterrupt, and ignore later ones so that the clean-up finishes.

    While uvicorn serves, it handles SIGINT and SIGTERM itself, and raises the signal again once it has shut down.
    """
    stop_signals = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

    def stop(*_: object) -> None:
        for each in stop_signals:
            signal.signal(each, signal.SIG_IGN)
        raise KeyboardInterrupt

    signal.signal(signal.SIGINT, stop)
    signal.signal(signal.SIGTERM, stop)
    # An exception that broke into the event loop would cancel grpcio's tasks, and it could then never stop.
    signal.signal(signal.SIGHUP, lambda *_: signal.raise_signal(signal.SIGTERM))


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=_LISTEN_BACKLOG)
    except OSError as error:
        raise UsageError(f"cannot listen on {host}:{port}: {error.strerror}. Choose another --port.") from None
    # Accepted connections inherit this. Without it, each answer's body waits 40 ms behind its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # Without this limit, the kernel would buffer megabytes for each stalled download, and a slow reader would look
    # stalled.
    with contextlib.suppress(OSError):
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, 2**18)
    return listener
