"""`--check`: verifies a build by compiling it again, on this machine and with an empty cache."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence

from farm.build.embedded_farm import EmbeddedFarm
from farm.build.farm_protocol import Farm
from farm.files.scratch import Scratch
from farm.inspection.differences import tool_changes
from farm.spec.kernels import Kernel
from farm.spec.locations import Locations
from farm.spec.status import JobStatus, ShardResult
from workers.pools.local import LocalPool
from workers.spec.messages import Failure


def check_by_recompiling(
    farm: Farm, kernels: Sequence[Kernel], status: JobStatus, pool: LocalPool, on_progress: Callable[[JobStatus], None]
) -> None:
    """Compile each built shard again, and fail it in `status` if its key, metadata or bytes differ.

    A shard that was built with other tools than this machine's fails too, since it cannot be checked.
    """
    built = {(result.kernel, result.target): result for result in status.results if result.is_built}
    # Reading checks the bytes against their digests, so from here on a digest stands for the bytes.
    farm.fetch(list(built.values()))
    for digest in {digest for result in built.values() for digest in result.artifacts.values()}:
        farm.open_blob(digest).close()
    built_kernels = [
        dataclasses.replace(
            kernel, shards={target: each for target, each in kernel.shards.items() if (kernel.name, target) in built}
        )
        for kernel in kernels
    ]
    with (
        contextlib.closing(Scratch()) as scratch,
        contextlib.closing(EmbeddedFarm(Locations(str(scratch.path), scratch.path / "index.sqlite"), pool)) as empty,
    ):
        rebuilt = empty.build(built_kernels, on_progress)
    for result in rebuilt.results:
        if failure := _mismatch(cached := built[result.kernel, result.target], result):
            status.fail(cached, failure)


def _mismatch(cached: ShardResult, rebuilt: ShardResult) -> Failure | None:
    if rebuilt.failure or not rebuilt.metadata:
        reason = rebuilt.failure.message if rebuilt.failure else rebuilt.state
        return _failure(f"it did not compile a second time: {reason}", "Build it without a cache to see more.")
    if changes := tool_changes((cached.metadata or {}).get("toolchain", {}), rebuilt.metadata["toolchain"]):
        differences = "; ".join(change.message for change in changes)
        return _failure(f"it cannot be checked with other tools: {differences}", "Install the server's release here.")
    names = sorted(cached.artifacts.keys() | rebuilt.artifacts.keys())
    differing = [name for name in names if cached.artifacts.get(name) != rebuilt.artifacts.get(name)]
    differing += [name for name in ("key", "metadata") if getattr(cached, name) != getattr(rebuilt, name)]
    if differing:
        message = f"compiling it again gives another {' and '.join(differing)} than the cache holds"
        return _failure(message, f"Remove it with `farm cache purge --key {cached.key}`, and find out who wrote it.")
    return None


def _failure(message: str, hint: str) -> Failure:
    return Failure(kind="mismatch", stage="check", message=message, hint=hint)
