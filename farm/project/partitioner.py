"""Has a compile process cut a graph into clusters, unless the answer is cached, and makes kernels of them."""

import contextlib
import functools
from collections.abc import Mapping
from typing import Any, get_args

from pydantic import ValidationError

from farm.errors import CompileError, CompilerCrashed, FarmUnavailable
from farm.project.partition_cache import PartitionCache
from farm.spec.kernels import BadOption, Kernel, Origin, check_name, describe_option_error
from farm.spec.locations import anchored
from farm.spec.reports import report
from farm.spec.settings import Settings
from workers.pools.local import LocalPool
from workers.spec.faults import PoolFault
from workers.spec.messages import Cluster, Failure, Partition, Partitioning, SourceRequest, Tier
from workers.spec.spelling import suggest

TIERS: tuple[str, ...] = get_args(Tier)
SIZE_KEYS = ("min_cluster_size", "max_cluster_size")


def parse_partitioning(values: Mapping[str, Any]) -> Partitioning:
    """Check `tier` and the two cluster sizes, as the user gave them."""
    tier = str(values["tier"]).strip().lower()
    if tier not in TIERS:
        advice = f"{suggest(tier, TIERS)} The tiers are {', '.join(TIERS)}.".strip()
        raise BadOption(f"unknown tier {tier[:80]!r}. {advice}", ("tier",))
    try:
        settings = Partitioning.model_validate({**values, "tier": tier}, strict=True)
    except ValidationError as error:
        problem = error.errors()[0]
        path = (str(problem["loc"][0]),)
        raise BadOption(describe_option_error(path, problem["type"], problem["msg"]), path) from None
    if (largest := settings.max_cluster_size) and largest < (smallest := settings.min_cluster_size):
        path = ("max_cluster_size",)
        raise BadOption(f"the largest cluster size, {largest}, is below the smallest, {smallest}", path)
    return settings


class Partitioner:
    """Partitions graphs. It starts a compile process, on this machine, only for one that is not in the cache."""

    def __init__(self) -> None:
        self._opened = contextlib.ExitStack()

    def partition(self, name: str, source: bytes, settings: Partitioning) -> Partition | Failure:
        request = SourceRequest(source=source, partitioning=settings.model_copy(update={"name": name}))
        cache = PartitionCache(anchored(self._settings.home))
        if cached := cache.recall(request):
            return cached
        try:
            (outcome,) = self._pool.run(request).outcomes
        except PoolFault as error:
            raise FarmUnavailable(str(error)) from None
        if outcome.failure:
            return outcome.failure
        assert outcome.partition
        for cluster in outcome.partition.clusters:
            check_name(cluster.name)
        cache.remember(request, outcome.partition)
        return outcome.partition

    def close(self) -> None:
        self._opened.close()

    @functools.cached_property
    def _settings(self) -> Settings:
        return Settings.read()

    @functools.cached_property
    def _pool(self) -> LocalPool:
        return self._opened.enter_context(contextlib.closing(LocalPool(1, self._settings.limits)))


def error_for(failure: Failure, origin: Origin) -> CompileError:
    """Make the exception for a failure, with its message pointing into the user's file."""
    return (CompilerCrashed if failure.kind == "crash" else CompileError)(report(failure, origin))


def kernels_of(graph: Kernel, partition: Partition) -> list[Kernel]:
    """Make a kernel of each cluster, with the graph's targets and options, and errors that point into its file."""
    # `entry` names a function of the graph, which a cluster does not have.
    shards = {target: options.model_copy(update={"entry": None}) for target, options in graph.shards.items()}
    return [
        Kernel(cluster.name, cluster.source.encode(), shards, _origin_of(cluster, graph.origin))
        for cluster in partition.clusters
    ]


def _origin_of(cluster: Cluster, graph: Origin) -> Origin:
    if cluster.ops[0].line is None:
        # Bytecode has no lines to lead to.
        return Origin(f"{graph.label} ({cluster.name})", cluster.source.encode())

    def locate(line: int, _column: int) -> tuple[int, int]:
        # The first op is on line 2. The signature and the return count as the ops next to them.
        op = cluster.ops[min(max(line - 2, 0), len(cluster.ops) - 1)]
        return graph.locate(op.line or 1, op.column or 1)

    return Origin(graph.label, graph.text, locate)
