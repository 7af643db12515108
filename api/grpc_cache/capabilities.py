"""The service Capabilities, which tells a client what this cache can do, and whether the client may write to it."""

from api.grpc_cache.calls import Call
from api.grpc_cache.resources import MAX_BATCH_BYTES
from api.protocols import reapi
from api.protocols.bazel_cache import NAMESPACE


async def get_capabilities(call: Call) -> None:
    await call.request(reapi.GetCapabilitiesRequest)
    cache = reapi.CacheCapabilities(
        digest_functions=[reapi.SHA256],
        action_cache_update_capabilities={"update_enabled": call.caller.may(f"cache-write:{NAMESPACE}")},
        max_batch_total_size_bytes=MAX_BATCH_BYTES,
        # The server never follows a link, so its target is the client's business.
        symlink_absolute_path_strategy=reapi.CacheCapabilities.ALLOWED,
        supported_compressors=[reapi.ZSTD],
        supported_batch_update_compressors=[reapi.ZSTD],
    )
    low, high = {"major": 2, "minor": 0}, {"major": 2, "minor": 3}
    await call.send(reapi.ServerCapabilities(cache_capabilities=cache, low_api_version=low, high_api_version=high))
