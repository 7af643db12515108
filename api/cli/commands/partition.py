"""`farm partition`, which cuts a TensorFlow graph into clusters and writes them as a project for `farm build`."""

import contextlib
import shlex
from pathlib import Path
from typing import Annotated

import typer

from api.cli import flags
from api.cli.output import counted, print_json
from farm.errors import UsageError
from farm.project.partition_folder import RECORD, as_project
from farm.project.partitioner import TIERS, Partitioner, error_for, parse_partitioning
from farm.spec.kernels import Origin, check_name, read_source, resolve_targets, split_list, stem_of
from farm.spec.reports import printable
from workers.spec.messages import Cluster, Failure, Partition

_MAX_LISTED, _MAX_KINDS = 50, 8


def partition(
    file: Annotated[Path, typer.Argument(help="A graph in TensorFlow's dialect.")],
    output: Annotated[
        Path, typer.Option("--output", "-o", file_okay=False, help="Write the clusters, the rest and a manifest here.")
    ],
    tier: Annotated[str, typer.Option(help=f"Which ops may be clustered: {', '.join(TIERS)}.")] = "all",
    min_cluster_size: Annotated[int, typer.Option(min=1, help="The fewest ops in a cluster.")] = 1,
    max_cluster_size: Annotated[int | None, typer.Option(min=1, help="The most. Default: no limit.")] = None,
    targets: flags.Targets = None,
    as_json: flags.Json = False,
) -> None:
    """Cut a graph into the largest clusters that compile, and say why each other op stays out."""
    sizes = {"min_cluster_size": min_cluster_size, "max_cluster_size": max_cluster_size}
    settings, target_names = parse_partitioning({"tier": tier, **sizes}), _manifest_targets(targets or ["host"])
    source, name = read_source(file), check_name(stem_of(file))
    with contextlib.closing(Partitioner()) as partitioner:
        partitioned = partitioner.partition(name, source, settings)
    if isinstance(partitioned, Failure):
        raise error_for(partitioned, Origin(str(file), source))
    project = as_project(name, partitioned, printable(file.name).replace("\n", "?"), target_names)
    project.check_writable(output, file)
    project.write(output, {cluster.name for cluster in partitioned.clusters})
    if as_json:
        print_json(project.record)
    else:
        print(printable(_summary(partitioned, file, output)))


def _manifest_targets(given: list[str]) -> list[str]:
    """Resolve the targets' names, but leave `host` as it is, so that the manifest builds on any machine."""
    names = ["host" if name.lower() == "host" else resolve_targets(name)[0] for name in split_list(given)]
    if not names:
        raise UsageError("-t names no target. `farm targets` lists them.")
    return list(dict.fromkeys(names))


def _summary(partitioned: Partition, file: Path, output: Path) -> str:
    clusters = [
        f"{cluster.name}: {counted(cluster.size, 'op')} ({_op_names(cluster)})" for cluster in partitioned.clusters
    ]
    left_out = [
        f"{file}{f':{each.line}' if each.line else ''}: {each.op} stays out [{each.reason}]: it {each.message}"
        # Constants come last, since they say the least and a model has many.
        for each in sorted(partitioned.left_out, key=lambda each: each.reason == "constant")
    ]
    lines = []
    for listed in (clusters, left_out):
        lines += listed[:_MAX_LISTED]
        if len(listed) > _MAX_LISTED:
            lines.append(f"and {len(listed) - _MAX_LISTED:,} more: {output / RECORD} lists them all")
    inside = counted(sum(cluster.size for cluster in partitioned.clusters), "op")
    summary = f"{inside} in {counted(len(clusters), 'cluster')}, and {len(left_out):,} outside. Files are in {output}"
    ending = f": run `farm build {shlex.quote(str(output))}`." if clusters else ", with no manifest: nothing to build."
    return "\n".join([*lines, summary + ending])


def _op_names(cluster: Cluster) -> str:
    kinds = list(dict.fromkeys(each.op.removeprefix("tf.") for each in cluster.ops if each.op != "tf.Const"))
    return ", ".join(kinds[:_MAX_KINDS]) + (", …" if len(kinds) > _MAX_KINDS else "")
