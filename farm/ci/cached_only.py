"""`--cached-only`: a build that is only a lookup. It starts no job, so a token that may only read is enough."""

from collections.abc import Callable, Sequence
from datetime import UTC, datetime

from farm.build.farm_protocol import Farm
from farm.spec.kernels import Kernel
from farm.spec.status import JobStatus, LookupResult, ShardResult
from workers.spec.messages import Failure

_MISS = Failure(kind="miss", stage="lookup", message="it is not in the cache", hint="`farm explain` says why.")


def build_from_cache(farm: Farm, kernels: Sequence[Kernel], on_progress: Callable[[JobStatus], None]) -> JobStatus:
    """Stand in for `Farm.build`, with a status in which every miss is a failure.

    A hit must be deliverable even if nobody reads it, so the lookup checks that a bucket still has its blobs.
    """
    started = datetime.now(UTC)
    lookup = farm.look_up(kernels, with_metadata=True, check_blobs="always")
    results = [_as_shard_result(each) for each in lookup.results]
    hits = sum(result.is_built for result in results)
    return JobStatus(
        id="",
        state="succeeded" if hits == len(results) else "failed",
        shards=len(results),
        hits=hits,
        compiled=0,
        failed=len(results) - hits,
        cancelled=0,
        submitter="",
        priority=0,
        created_at=started,
        finished_at=datetime.now(UTC),
        results=results,
    )


def _as_shard_result(looked_up: LookupResult) -> ShardResult:
    # The metadata decides, and not the state, since a hit that is evicted during the lookup has none.
    if looked_up.metadata:
        return ShardResult.model_validate(vars(looked_up))
    failed = {"state": "failed", "failure": looked_up.failure or _MISS, "artifacts": {}}
    return ShardResult.model_validate(vars(looked_up) | failed)
