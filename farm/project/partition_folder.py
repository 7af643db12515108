"""Writes the files of a partitioned graph: what remains of the graph, a JSON record, and perhaps the clusters.

The record lists the files that were written, with their digests, by which `check_writable` tells them from the user's.
`write` does not repeat that check.
"""

import contextlib
import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cache.keys import digest_of
from farm.errors import UsageError
from farm.files.artifact_folder import write_folder
from farm.files.atomic_folder import Changes, differing, update_folder
from farm.spec.kernels import check_name
from workers.spec.messages import Cluster, Partition

RECORD_FORMAT = 1
RECORD, MANIFEST = "partition.json", "farm.toml"
_ADVICE = "move it away, or give another folder"


@dataclass(frozen=True)
class PartitionFiles:
    """The files of one graph, by name, ready to be written into a folder."""

    record_name: str
    # Without a record there is nothing to write, and what an earlier run wrote is removed.
    record: Mapping[str, Any] | None = None
    files: Mapping[str, bytes] = field(default_factory=dict)

    def check_writable(self, folder: Path, source: Path | None = None) -> None:
        """Raise if `write` would replace or remove the graph's `source`, or a file that the user made or edited."""
        earlier, _ = _read_record(folder / self.record_name)
        for name in sorted({*self.files, *earlier}):
            if not (path := folder / name).exists():
                continue
            if source and path.samefile(source):
                raise UsageError(f"{path} is the graph being partitioned, so it is not replaced: give another folder")
            on_disk = path.read_bytes()
            if on_disk != self.files.get(name) and digest_of(on_disk) != earlier.get(name):
                why = "was edited" if name in earlier else "was not written by kernel-farm"
                raise UsageError(f"{path} {why}, so it is not overwritten: {_ADVICE}")

    def write(self, folder: Path, kernels_in_use: Collection[str]) -> None:
        """Write the files, after `check_writable` has passed.

        The built folders of earlier clusters are removed too, except those of `kernels_in_use`.
        """
        _, earlier_clusters = _read_record(folder / self.record_name)
        # These go first, while the record still names them.
        for name in earlier_clusters.difference(kernels_in_use):
            # Writing no targets removes all the built files and leaves the user's. There is nothing to fetch.
            write_folder(folder / name, {}, dict[str, bytes]().__getitem__)
            with contextlib.suppress(OSError):
                (folder / name).rmdir()
        update_folder(folder, lambda: self._changes(folder))

    def _changes(self, folder: Path) -> Changes:
        earlier, _ = _read_record(folder / self.record_name)
        record = None if self.record is None else json.dumps(self.record, indent=1).encode() + b"\n"
        return differing(folder, {**dict.fromkeys(earlier), **self.files, self.record_name: record})


def as_project(name: str, partition: Partition, label: str, targets: Sequence[str]) -> PartitionFiles:
    """Make the output of `farm partition`: sources, and a manifest that builds them. `label` names the graph's file."""
    files = {f"{cluster.name}.mlir": _annotated(cluster, label) for cluster in partition.clusters}
    if files:
        tables = "".join(f"\n[[kernel]]\nsource = {json.dumps(file, ensure_ascii=False)}\n" for file in files)
        files[MANIFEST] = f"targets = {json.dumps(list(targets))}\n{tables}"
    return _with_graph(RECORD, name, partition, files)


def beside_kernels(name: str, partition: Partition | None) -> PartitionFiles:
    """Make the files for a build's output folder, which several graphs may share.

    A graph that did not parse has no `partition`, and its earlier files are then removed.
    """
    return _with_graph(f"{name}.{RECORD}", name, partition, {}) if partition else PartitionFiles(f"{name}.{RECORD}")


def _with_graph(record_name: str, name: str, partition: Partition, others: Mapping[str, str]) -> PartitionFiles:
    remaining = f"{name}.remaining.mlir"
    files = {file: text.encode() for file, text in {remaining: partition.remaining, **others}.items()}
    record = {
        "format": RECORD_FORMAT,
        **partition.model_dump(exclude={"clusters": {"__all__": {"source"}}}),
        "remaining": remaining,
        "files": {file: digest_of(data) for file, data in files.items()},
    }
    return PartitionFiles(record_name, record, files)


def _annotated(cluster: Cluster, label: str) -> str:
    """Return a cluster's source with each op's line in the graph as a comment. Comments do not change its key."""
    lines = cluster.source.split("\n")
    # The first line is the signature, and each op has one line after it.
    for index, op in enumerate(cluster.ops, 1):
        lines[index] += f"  // {label}:{op.line}" if op.line else ""
    return "\n".join(lines)


def _read_record(path: Path) -> tuple[dict[str, str], set[str]]:
    """Return a record's files with their digests, and its clusters' names."""
    try:
        record = json.loads(path.read_bytes())
        files, clusters = record["files"], record["clusters"]
        if record["format"] == RECORD_FORMAT:
            return {check_name(name): files[name] for name in files}, {check_name(each["name"]) for each in clusters}
    except FileNotFoundError:
        return {}, set()
    except (ValueError, KeyError, TypeError, RecursionError):
        raise UsageError(f"{path} is not the record of a partition, so it is not overwritten: {_ADVICE}") from None
    raise UsageError(f"{path} has format {record['format']}, and this kernel-farm reads {RECORD_FORMAT}: upgrade it")
