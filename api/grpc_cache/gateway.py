"""`Gateway`, the server's handle on gRPC: it makes the relays, and starts and stops the grpcio server behind them."""

import asyncio
import contextlib
import logging
import os
import tempfile

from api.grpc_cache.call_limits import CallLimiter
from api.grpc_cache.relay import Relay
from api.metrics import Metrics
from api.rest.connection_limits import ConnectionLimiter
from farm.serving.service import Service
from farm.serving.tokens import Keyring

_log = logging.getLogger(__name__)


class Gateway:
    """grpcio takes 16 MB and seven threads, so it starts with the first connection that needs it."""

    def __init__(self, service: Service, keyring: Keyring, metrics: Metrics, limiter: ConnectionLimiter) -> None:
        # The server's children run other programs at once, so they need none of grpcio's handlers for a fork, which can
        # hang while calls are under way.
        os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"
        # grpcio would write lines that are not JSON into the log, for mere mistakes of a client.
        os.environ.setdefault("GRPC_VERBOSITY", "NONE")
        self._service = service
        self._keyring = keyring
        self._metrics = metrics
        self._limiter = limiter
        self._calls = CallLimiter(limiter)
        self._starting = asyncio.Lock()
        self._running = contextlib.AsyncExitStack()
        self._path = ""
        self._is_closed = False

    def relay(self) -> Relay:
        # Only a server without tokens cares which host a request names.
        return Relay(self._limiter, self._calls, self._socket_path, needs_host=not self._keyring.is_locked)

    async def aclose(self) -> None:
        async with self._starting:
            self._is_closed = True
            await self._running.aclose()

    async def _socket_path(self) -> str:
        async with self._starting:
            if self._is_closed:
                raise ConnectionRefusedError
            if not self._path:
                try:
                    self._path = await self._start()
                except Exception as error:
                    await self._running.aclose()
                    _log.exception("gRPC cannot start", extra={"reason": str(error)})
                    raise ConnectionRefusedError from error
            return self._path

    async def _start(self) -> str:
        from api.grpc_cache.server import CacheServer

        server = CacheServer(self._service, self._keyring, self._metrics, self._calls)
        # Only this user may enter the folder, and it lasts only until the socket is bound. From then on the socket is
        # reached through a descriptor, so a killed server leaves nothing, and a cleaner of old files can take nothing.
        with tempfile.TemporaryDirectory(prefix="farm-grpc-") as folder:
            path = f"{self._pinned(folder)}/socket"
            await self._running.enter_async_context(server.listening(path))
            return self._pinned(path)

    def _pinned(self, path: str) -> str:
        """Return a path to the same file that outlasts its name, and is short enough for a socket's address."""
        descriptor = os.open(path, os.O_PATH)
        self._running.callback(os.close, descriptor)
        return f"/proc/self/fd/{descriptor}"
