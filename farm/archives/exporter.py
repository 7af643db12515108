"""Writes a cache's entries, their blobs and optionally their sources into an archive."""

import contextlib
import io
import shutil
import zipfile
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path
from typing import BinaryIO

from sqlalchemy import select

from cache.entries import Cache
from cache.errors import MissingBlob
from cache.index.bulk import among, batches
from cache.index.schema import entries, entry_details, entry_names, last_builds
from cache.maintenance.reindex import BATCH
from cache.records import INTERMEDIATE, Entry
from cache.stores.store import PIECE_BYTES, blob_name, entry_name
from cache.streams import Spool, open_verified, verified_pieces
from farm.archives.contents import (
    CONTENTS,
    FORMAT_WITH_WEIGHTS,
    MAX_CONTENTS_BYTES,
    Archived,
    Builds,
    Contents,
    Exported,
)
from farm.cache_access.program_entries import program_entry
from farm.errors import UsageError
from farm.files.atomic_file import replacing
from farm.runtime.artifact_folder import weights_among
from farm.spec.projects import NO_PROJECT


def export_archive(
    cache: Cache, path: Path, keys: Collection[str] | None = None, *, with_sources: bool = False
) -> Exported:
    """Write these keys, or every entry. Whatever was at `path` stays until the new archive is whole.

    A shard with weights brings its program's entry along. The pieces of models stay behind, since a plan has its
    source's locations.
    """
    if path.exists() and not path.is_file():
        raise UsageError(f"{path} is not a file")
    with cache.database.reading() as connection:
        every_key = select(entries.c.key).where(entries.c.namespace != INTERMEDIATE)
        wanted = sorted(connection.scalars(every_key) if keys is None else set(keys))
        builds: dict[str, dict[str, Builds]] = {}
        for row in connection.execute(select(last_builds).order_by(last_builds.c.kernel, last_builds.c.project)):
            builds.setdefault(row.key, {}).setdefault(row.project, {})[row.kernel] = row.built_at
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        writer = _Writer(cache, archive, with_sources)
        for batch in batches(wanted, BATCH):
            writer.add(batch, builds)
        writer.add_programs()
        if len(contents := writer.contents.model_dump_json().encode()) > MAX_CONTENTS_BYTES:
            raise UsageError("the cache has too many entries for one archive: export a manifest's, with --manifest")
        writer.write(CONTENTS, contents, len(contents))
    written = writer.contents.entries
    return Exported(len(written), path.stat().st_size, [key for key in wanted if key not in written])


class _Writer:
    def __init__(self, cache: Cache, archive: zipfile.ZipFile, with_sources: bool) -> None:
        self._with_sources = with_sources
        self._cache = cache
        self._archive = archive
        # This has each blob that was tried, and says whether it was intact and so was written.
        self._is_whole: dict[str, bool] = {}
        self._programs: dict[str, Entry] = {}
        self.contents = Contents(entries={})

    def add(self, keys: Collection[str], builds: dict[str, dict[str, Builds]]) -> None:
        """Write those of these entries whose blobs are intact. `builds` has the last builds by key and project."""
        with self._cache.database.reading() as connection:
            query = select(entry_details.c.key, entry_details.c.source).where(among(entry_details.c.key, keys))
            sources = dict(connection.execute(query).all()) if self._with_sources else {}
            names = defaultdict[str, set[str]](set)
            for key, name in connection.execute(select(entry_names).where(among(entry_names.c.key, keys))):
                names[key].add(name)
        source_sizes = self._cache.blob_sizes(set(filter(None, sources.values())))
        for entry in sorted(self._cache.entries(keys), key=lambda entry: entry.key):
            weights = set(weights_among(entry.artifacts).values())
            if all(self._add_blob(digest, size, digest in weights) for digest, size in sorted(entry.sizes.items())):
                self.write(entry_name(entry.key), record := entry.record(), len(record))
                source = sources.get(entry.key)
                has_source = source in source_sizes and self._add_blob(source, source_sizes[source])
                projects = dict(builds.get(entry.key, {}))
                kernels = projects.pop(NO_PROJECT, {})
                archived = Archived(source=source if has_source else None, kernels=kernels, projects=projects)
                archived.names = sorted(names[entry.key] - archived.all_names)
                self.contents.entries[entry.key] = archived
                if weights:
                    self.contents.format = FORMAT_WITH_WEIGHTS
                if program := program_entry(entry):
                    self._programs[program.key] = program

    def add_programs(self) -> None:
        """Write the programs of the shards so far, unless they are there. Their blobs are among those of the shards."""
        for key in sorted(self._programs.keys() - self.contents.entries.keys()):
            self.write(entry_name(key), record := self._programs[key].record(), len(record))
            self.contents.entries[key] = Archived()

    def write(self, name: str, contents: bytes | BinaryIO, size: int, method: int = zipfile.ZIP_DEFLATED) -> None:
        # The member gets no timestamp, so that exporting twice gives the same bytes.
        member = zipfile.ZipInfo(name)
        member.compress_type = method
        # `zipfile` needs the size in advance, to decide whether the member needs ZIP64.
        member.file_size = size
        # The high 16 bits hold the Unix mode.
        member.external_attr = 0o644 << 16
        with self._archive.open(member, "w") as written:
            shutil.copyfileobj(io.BytesIO(contents) if isinstance(contents, bytes) else contents, written, PIECE_BYTES)

    def _add_blob(self, digest: str, size: int, is_weight: bool = False) -> bool:
        """Write a blob unless that was tried before, and return whether it is in the archive."""
        if digest not in self._is_whole:
            self._is_whole[digest] = False
            # A member cannot be taken back, so the blob is checked before it is begun.
            with contextlib.suppress(MissingBlob):
                (self._write_weight if is_weight else self._write_blob)(digest, size)
                self._is_whole[digest] = True
        return self._is_whole[digest]

    def _write_blob(self, digest: str, size: int) -> None:
        with contextlib.closing(Spool(self._cache.store)) as spool:
            for piece in verified_pieces(self._cache, digest, size):
                spool.write(piece)
            self.write(blob_name(digest), spool.contents(), size)

    def _write_weight(self, digest: str, size: int) -> None:
        # Trained values hardly compress, and deflate is far slower than a disk.
        with open_verified(self._cache, digest) as file:
            self.write(blob_name(digest), file, size, zipfile.ZIP_STORED)
