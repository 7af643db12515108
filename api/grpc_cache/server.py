"""The grpcio server and its table of methods. It admits each call, runs its method, and counts how it ended."""

import asyncio
import contextlib
import functools
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import NamedTuple

import grpc
from grpc import StatusCode
from starlette.exceptions import HTTPException

from api.grpc_cache.action_cache import ActionCache
from api.grpc_cache.bytestream import ByteStream
from api.grpc_cache.call_limits import CallLimiter, Channel
from api.grpc_cache.calls import Call, Refusal, invalid
from api.grpc_cache.capabilities import get_capabilities
from api.grpc_cache.cas import ContentAddressableStorage
from api.grpc_cache.flow_control import MAX_FRAME_BYTES, MAX_STREAMS, WINDOW_BYTES
from api.grpc_cache.resources import MAX_REQUEST_BYTES
from api.metrics import Metrics
from api.protocols.action_results import Malformed
from api.protocols.bazel_cache import NAMESPACE, BazelCache
from api.rest import access
from cache.blob_service.uploads import Mismatch
from cache.errors import CacheError, DiskFull, MissingBlob
from farm.serving.service import Service
from farm.serving.tokens import Caller, Keyring

_log = logging.getLogger(__name__)
_REAPI = "build.bazel.remote.execution.v2"
_STOP_SECONDS = 2
_OPTIONS = {
    "grpc.max_receive_message_length": MAX_REQUEST_BYTES,
    "grpc.max_concurrent_streams": MAX_STREAMS,
    "grpc.http2.max_frame_size": MAX_FRAME_BYTES,
    # This is how much a client may send that no method has asked for yet. Probing would raise it to many megabytes for
    # each call.
    "grpc.http2.lookahead_bytes": WINDOW_BYTES,
    "grpc.http2.bdp_probe": 0,
    # This leaves only the identity. The limits count a request's bytes on the wire, so gRPC itself must not expand any.
    "grpc.compression_enabled_algorithms_bitset": 1,
    # grpcio varies this by a tenth. It must outlast the minute for which a proxy keeps an idle connection.
    "grpc.max_connection_idle_ms": 67_000,
    # By default, a client that sends keepalive pings more often than every five minutes is disconnected.
    "grpc.http2.min_ping_interval_without_data_ms": 1000,
    "grpc.keepalive_permit_without_calls": 1,
    "grpc.enable_channelz": 0,
}
# Any other status is a fault of the server's or a refused caller, and is logged by default, as it is for HTTP.
_ROUTINE = (
    StatusCode.OK,
    StatusCode.CANCELLED,
    StatusCode.DEADLINE_EXCEEDED,
    StatusCode.INVALID_ARGUMENT,
    StatusCode.NOT_FOUND,
    StatusCode.OUT_OF_RANGE,
)


class _Method(NamedTuple):
    name: str
    run: Callable[[Call], Awaitable[None]]
    # A caller needs the same rights as for this method of Bazel's HTTP cache.
    like: str = "GET"


class CacheServer:
    def __init__(self, service: Service, keyring: Keyring, metrics: Metrics, limiter: CallLimiter) -> None:
        self._keyring = keyring
        self._metrics = metrics
        self._limiter = limiter
        cache, deliveries, max_blob_size = BazelCache(service.blobs), service.deliveries, service.settings.max_blob_size
        actions = ActionCache(cache, deliveries, metrics, max_blob_size)
        storage = ContentAddressableStorage(cache, deliveries, max_blob_size)
        self._streams = streams = ByteStream(cache, deliveries, max_blob_size)
        self._services = {
            f"{_REAPI}.Capabilities": [_Method("GetCapabilities", get_capabilities)],
            f"{_REAPI}.ActionCache": [
                _Method("GetActionResult", actions.get),
                _Method("UpdateActionResult", actions.update, like="PUT"),
            ],
            f"{_REAPI}.ContentAddressableStorage": [
                _Method("FindMissingBlobs", storage.find_missing),
                _Method("BatchUpdateBlobs", storage.batch_update, like="PUT"),
                _Method("BatchReadBlobs", storage.batch_read),
                _Method("GetTree", storage.get_tree),
            ],
            "google.bytestream.ByteStream": [
                _Method("Read", streams.read),
                _Method("Write", streams.write, like="PUT"),
                _Method("QueryWriteStatus", streams.query_write_status),
            ],
        }

    @contextlib.asynccontextmanager
    async def listening(self, socket_path: str) -> AsyncIterator[None]:
        server = grpc.aio.server(options=list(_OPTIONS.items()))
        for service, methods in self._services.items():
            # On the wire, a single message is a stream of one. Declaring every method as streaming both ways lets a
            # call be admitted before its request is read, and shows when its response has left.
            handlers: dict[str, grpc.RpcMethodHandler[bytes, bytes]] = {
                method.name: grpc.stream_stream_rpc_method_handler(functools.partial(self._serve, method))
                for method in methods
            }
            server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service, handlers)])
        server.add_insecure_port(f"unix:{socket_path}")
        await server.start()
        sweeping = asyncio.create_task(self._limiter.end_stalled_forever())
        try:
            yield
        finally:
            sweeping.cancel()
            await server.stop(_STOP_SECONDS)
            self._streams.close()

    async def _serve(self, method: _Method, _: object, context: "grpc.aio.ServicerContext[bytes, bytes]") -> None:
        if not (channel := self._limiter.channels.get(context.peer())):
            await context.abort(StatusCode.UNAVAILABLE, "the connection has closed")
        call, caller, status = Call(context, channel, self._limiter), None, StatusCode.CANCELLED
        try:
            if not self._limiter.add(call, channel):
                raise Refusal(StatusCode.UNAVAILABLE, "the server has as many calls as it has room for: try again")
            call.caller = caller = await self._admit(method, channel, context)
            await method.run(call)
            status = StatusCode.OK
        except Exception as error:
            refusal = _refusal_for(error)
            status = refusal.status
            # The error and its traceback refer to each other, and would keep the call's buffers until a collection.
            error.__traceback__ = None
            await call.refuse(refusal)
            # grpcio takes a handler that returns for one that has yet to send its status.
            raise asyncio.CancelledError from None
        finally:
            self._limiter.remove(call, channel)
            self._count(method, status, caller)

    async def _admit(
        self, method: _Method, channel: Channel, context: "grpc.aio.ServicerContext[bytes, bytes]"
    ) -> Caller:
        if not self._keyring.is_fresh:
            try:
                await asyncio.to_thread(self._keyring.refresh)
            except CacheError:
                # The caller has not been admitted, so the message must not say where the index is.
                raise Refusal(StatusCode.UNAVAILABLE, "the index cannot be used") from None
        metadata = context.invocation_metadata() or ()
        headers = {name.encode(): value.encode(errors="replace") for name, value in metadata if isinstance(value, str)}
        try:
            caller = access.admit(self._keyring, method.like, f"/{NAMESPACE}/", headers | {b"host": channel.host})
        except HTTPException as error:
            status = StatusCode.UNAUTHENTICATED if error.status_code == 401 else StatusCode.PERMISSION_DENIED
            raise Refusal(status, error.detail) from None
        assert caller, "only the health check and the dashboard admit a caller without a name"
        return caller

    def _count(self, method: _Method, status: StatusCode, caller: Caller | None) -> None:
        self._metrics.answered_call(method.name, status.name)
        level = logging.DEBUG if status in _ROUTINE else logging.INFO
        if _log.isEnabledFor(level):
            fields = {"method": method.name, "status": status.name, "caller": caller.name if caller else None}
            _log.log(level, "a call was answered", extra=fields)


def _refusal_for(error: Exception) -> Refusal:
    match error:
        case Refusal():
            return error
        case Malformed() | Mismatch():
            return invalid(str(error))
        case MissingBlob():
            return Refusal(StatusCode.NOT_FOUND, str(error))
        case DiskFull():
            return Refusal(StatusCode.RESOURCE_EXHAUSTED, str(error))
        case CacheError():
            return Refusal(StatusCode.UNAVAILABLE, str(error))
    _log.error("a call has failed", exc_info=error)
    return Refusal(StatusCode.INTERNAL, "the server has failed, and its log says why")
