"""A client of the server's gRPC cache, for tests and benchmarks."""

import grpc

from api.protocols import reapi
from tests.support import sha256

_SERVICES = {
    "build.bazel.remote.execution.v2.Capabilities": ["GetCapabilities"],
    "build.bazel.remote.execution.v2.ActionCache": ["GetActionResult", "UpdateActionResult"],
    "build.bazel.remote.execution.v2.ContentAddressableStorage": [
        "FindMissingBlobs",
        "BatchUpdateBlobs",
        "BatchReadBlobs",
        "GetTree",
    ],
    "build.bazel.remote.execution.v2.Execution": ["Execute"],
    "google.bytestream.ByteStream": ["Read", "Write", "QueryWriteStatus"],
}
PATHS = {method: f"/{service}/{method}" for service, methods in _SERVICES.items() for method in methods}


def digest(data):
    return reapi.Digest(hash=sha256(data), size_bytes=len(data))


def resource(data, *, zstd=False):
    return f"{'compressed-blobs/zstd' if zstd else 'blobs'}/{sha256(data)}/{len(data)}"


def pieces(name, data, *, offset=0, size=2**16, finish=True):
    """Yield the requests of a Write. Only the first has the name."""
    for start in range(0, len(data) or 1, size):
        yield reapi.WriteRequest(
            resource_name="" if start else name,
            write_offset=offset + start,
            data=data[start : start + size],
            finish_write=finish and start + size >= len(data),
        )


def status_of(function, *arguments, **options):
    try:
        function(*arguments, **options)
    except grpc.RpcError as error:
        return error.code().name
    return "OK"


def _serialized(request):
    return request if isinstance(request, bytes) else request.SerializeToString()


class GrpcClient:
    """It has a connection of its own. `options` are gRPC's, without their prefix."""

    def __init__(self, url, token=None, **options):
        options = {"enable_http_proxy": 0, "use_local_subchannel_pool": 1, **options}
        address = f"ipv4:{url.partition('//')[2]}"
        self.channel = grpc.insecure_channel(address, [(f"grpc.{name}", value) for name, value in options.items()])
        self._options = {"metadata": [("authorization", f"Bearer {token}")] if token else [], "timeout": 60}

    def close(self):
        self.channel.close()

    def call(self, method, request):
        """Call a method that has one request and one response, and return the bytes of that."""
        return self.channel.unary_unary(PATHS[method], _serialized)(request, **self._options)

    def ask(self, method, **fields):
        response = self.call(method, getattr(reapi, f"{method}Request")(**fields))
        return getattr(reapi, f"{method}Response", reapi.ServerCapabilities).FromString(response)

    def stream(self, method, **fields):
        call = self.channel.unary_stream(PATHS[method], _serialized, getattr(reapi, f"{method}Response").FromString)
        return call(getattr(reapi, f"{method}Request")(**fields), **self._options)

    def read(self, name, offset=0, limit=0):
        return b"".join(
            each.data for each in self.stream("Read", resource_name=name, read_offset=offset, read_limit=limit)
        )

    def start_write(self, requests):
        call = self.channel.stream_unary(PATHS["Write"], _serialized, reapi.WriteResponse.FromString)
        return call.future(iter(requests), **self._options)

    def write(self, requests):
        return self.start_write(requests).result().committed_size

    def put(self, *blobs):
        answers = self.ask("BatchUpdateBlobs", requests=[{"digest": digest(data), "data": data} for data in blobs])
        assert [each.status.code for each in answers.responses] == [0] * len(blobs)

    def has(self, data):
        return not self.ask("FindMissingBlobs", blob_digests=[digest(data)]).missing_blob_digests

    def get_result(self, action, **fields):
        return self.call("GetActionResult", reapi.GetActionResultRequest(action_digest=digest(action), **fields))

    def put_result(self, action, result, **fields):
        fields |= {"action_digest": digest(action), "action_result": _serialized(result)}
        return self.call("UpdateActionResult", reapi.UpdateActionResultRequest(**fields))
