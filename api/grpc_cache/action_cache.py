"""The service ActionCache, which maps an action's digest to its ActionResult."""

import asyncio
from collections.abc import Collection

from grpc import StatusCode

from api.grpc_cache.calls import USUAL_MESSAGE_BYTES, Call, Refusal, invalid
from api.grpc_cache.resources import MAX_REQUEST_BYTES, check_digest_function, check_size, result_name
from api.protocols import reapi
from api.protocols.action_results import parse_result
from api.protocols.bazel_cache import NAMESPACE, BazelCache, file_name
from cache.keys import digest_of
from cache.namespaces import Blob
from farm.coordination.observer import Observer
from farm.serving.deliveries import DeliveryTracker

_MAX_INLINED_BYTES = 2**20


class _Output:
    """A file or an output stream of a result, which has a digest, and a field in which its bytes may be inlined."""

    def __init__(self, owner: reapi.ActionResult | reapi.OutputFile, field: str, digest: reapi.Digest) -> None:
        self._owner = owner
        self._field = field
        self.blob = Blob(digest.hash, digest.size_bytes)

    @property
    def inlined(self) -> bytes:
        return bytes(getattr(self._owner, self._field))

    def inline(self, contents: bytes) -> None:
        setattr(self._owner, self._field, contents)


class ActionCache:
    def __init__(self, cache: BazelCache, deliveries: DeliveryTracker, observer: Observer, max_blob_size: int) -> None:
        self._cache = cache
        self._deliveries = deliveries
        self._observer = observer
        self._max_blob_size = max_blob_size

    async def get(self, call: Call) -> None:
        request = await call.request(reapi.GetActionResultRequest)
        check_digest_function(request.digest_function)
        result = None
        if blob := await self._cache.find_result(result_name(request.instance_name, request.action_digest)):
            await call.reserve(2 * blob.size)
            result = await self._cache.read_result(blob)
        if result and (request.inline_stdout or request.inline_stderr or request.inline_output_files):
            result = await self._with_inlined(call, result, request)
        self._observer.looked_up(NAMESPACE, int(result is not None), int(result is None))
        if result is None:
            raise Refusal(StatusCode.NOT_FOUND, "the cache has no result for that action")
        self._deliveries.extend_eviction_grace()
        await call.send(result)

    async def update(self, call: Call) -> None:
        request = await call.request(reapi.UpdateActionResultRequest, MAX_REQUEST_BYTES)
        check_digest_function(request.digest_function)
        name, result = result_name(request.instance_name, request.action_digest), request.action_result
        check_size(len(result), self._max_blob_size)
        await call.reserve(4 * len(result))
        # A result is a hit only while its outputs are cached, so those that came inside it are stored beside it.
        inlined = await asyncio.to_thread(_inlined_files, result) if len(result) > 2**14 else _inlined_files(result)
        await self._cache.put_result(name, result)
        if inlined:
            await self._cache.blobs.put(NAMESPACE, inlined)
        await call.send(result)

    async def _with_inlined(self, call: Call, data: bytes, request: reapi.GetActionResultRequest) -> bytes | None:
        """Inline as many of the outputs that were asked for as fit. Return None if one of them turns out to be lost."""
        # With its tag and its length, a single byte can take several. The response must still fit a usual client.
        if (room := min(_MAX_INLINED_BYTES, (USUAL_MESSAGE_BYTES - len(data)) // 8)) <= 0:
            return data
        result, chosen = parse_result(data), []
        for output in _outputs(result, request.inline_stdout, request.inline_stderr, set(request.inline_output_files)):
            if 0 < output.blob.size <= room and not output.inlined:
                room -= output.blob.size
                chosen.append(output)
        if not chosen:
            return data
        await call.reserve(3 * (len(data) + sum(output.blob.size for output in chosen)))
        contents = await self._cache.read([output.blob for output in chosen])
        for output in chosen:
            if output.blob not in contents:
                return None
            output.inline(contents[output.blob])
        return result.SerializeToString()


def _outputs(result: reapi.ActionResult, stdout: bool, stderr: bool, paths: Collection[bytes]) -> list[_Output]:
    return [
        *([_Output(result, "stdout_raw", result.stdout_digest)] if stdout else []),
        *([_Output(result, "stderr_raw", result.stderr_digest)] if stderr else []),
        *(_Output(file, "contents", file.digest) for file in result.output_files if file.path in paths),
    ]


def _inlined_files(data: bytes) -> dict[str, bytes]:
    """Return, by their names in the cache, the outputs for which a result has both the bytes and a digest."""
    result, files = parse_result(data), {}
    for output in _outputs(result, True, True, {file.path for file in result.output_files if file.contents}):
        if output.blob.digest and (contents := output.inlined):
            if output.blob != Blob(digest_of(contents), len(contents)):
                raise invalid("an output that is inlined in the result does not match its digest")
            files[file_name(output.blob.digest)] = contents
    return files
