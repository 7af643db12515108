"""Adds an archive's entries to a cache."""

import contextlib
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import BinaryIO

from sqlalchemy import select

from cache.entries import Cache
from cache.index import schema
from cache.index.bulk import among, batches, insert_rows
from cache.indexing import Provenance
from cache.keys import canonical_json
from cache.maintenance.reindex import BATCH
from cache.records import FARM, NAMESPACES, Entry
from cache.streams import Spool
from farm.archives.contents import Archived, Imported
from farm.archives.reader import Archive
from farm.runtime.artifact_folder import weights_among
from farm.spec.projects import NO_PROJECT

# `farm cache stats` shows imports under this worker, and `purge --worker import` removes them.
_WORKER = "import:0"
_BYTES_AT_ONCE = 32 * 2**20


def import_archive(cache: Cache, archive: Archive) -> Imported:
    """Add the entries that the cache lacks. One that it has stays as it is, even if the archive's differs."""
    outcome = Imported()
    for keys in batches(archive.contents.entries, BATCH):
        present = {row.key for namespace in NAMESPACES for row in cache.use(keys, namespace)}
        for group in _groups(archive, (archive.entry(key) for key in keys if key not in present)):
            _add(cache, archive, group)
            _record_history(cache, archive, [entry for entry in group if entry.namespace == FARM])
            outcome.added += len(group)
        outcome.present += len(present)
    return outcome


def _groups(archive: Archive, entries: Iterable[Entry]) -> Iterator[list[Entry]]:
    """Split entries into groups of about `_BYTES_AT_ONCE` of blobs, which bounds how much is buffered at once."""
    group: list[Entry] = []
    size = 0
    for entry in entries:
        group.append(entry)
        source = archive.contents.entries[entry.key].source
        size += sum(entry.sizes.values()) + (archive.size_of(source) if source else 0)
        if size > _BYTES_AT_ONCE:
            yield group
            group, size = [], 0
    if group:
        yield group


def _add(cache: Cache, archive: Archive, entries: Sequence[Entry]) -> None:
    source_of = {entry.key: archive.contents.entries[entry.key].source for entry in entries}
    sources = set(filter(None, source_of.values()))
    weights = {digest for entry in entries for digest in weights_among(entry.artifacts).values()}
    # Weights go in one at a time, and only if they are lacking, since all of a model's targets have the same.
    for digest in weights - cache.blob_sizes(weights).keys():
        with _unpacked(cache, archive, digest) as weight:
            cache.add_digested({digest: (weight, archive.size_of(digest))})
    with contextlib.ExitStack() as spools:
        others = sources | {digest for entry in entries for digest in entry.sizes if digest not in weights}
        contents = {digest: spools.enter_context(_unpacked(cache, archive, digest)) for digest in others}
        cache.add_digested({digest: (contents[digest], archive.size_of(digest)) for digest in sources})
        cache.add_entries(entries, contents, lambda entry: Provenance(source_of[entry.key], _WORKER))


@contextlib.contextmanager
def _unpacked(cache: Cache, archive: Archive, digest: str) -> Iterator[bytes | BinaryIO]:
    with contextlib.closing(Spool(cache.store)) as spool:
        for piece in archive.blob(digest):
            spool.write(piece)
        yield spool.contents()


def _names_of(entry: Entry, archived: Archived) -> set[str]:
    """Return the kernel names of an entry. A link that an older archive does not name goes by its C identifier."""
    identifier = entry.metadata["options"].get("identifier")
    is_usable = isinstance(identifier, str) and re.fullmatch(r"\w{1,200}", identifier)
    return archived.all_names or ({identifier} if is_usable else set())


def _record_history(cache: Cache, archive: Archive, entries: Sequence[Entry]) -> None:
    """Record the kernel names, last builds and toolchains of imported entries, for search and `farm explain`.

    A kernel that already has a last build in this cache keeps it, even if the archive's is newer.
    """
    builds = [
        {"kernel": kernel, "target": entry.parts["target"], "key": entry.key, "parts": entry.parts}
        | {"source": archived.source, "options": canonical_json(entry.metadata["options"]), "built_at": built_at}
        | {"project": project}
        for entry in entries
        for archived in [archive.contents.entries[entry.key]]
        for project, kernels in {NO_PROJECT: archived.kernels, **archived.projects}.items()
        for kernel, built_at in kernels.items()
    ]
    tools = {entry.parts["toolchain"]: entry.metadata["toolchain"] for entry in entries}
    names = {entry.key: _names_of(entry, archive.contents.entries[entry.key]) for entry in entries}
    with cache.database.writing() as connection:
        # An entry may have been evicted since it was added, and a name cannot outlive its entry.
        kept = connection.scalars(select(schema.entries.c.key).where(among(schema.entries.c.key, names)))
        rows = [{"key": key, "kernel": name} for key in kept for name in names[key]]
        insert_rows(connection, schema.entry_names, rows, present="keep")
        insert_rows(connection, schema.last_builds, builds, present="keep")
        insert_rows(
            connection, schema.toolchains, [{"digest": key, "tools": tools[key]} for key in tools], present="keep"
        )
