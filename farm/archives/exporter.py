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
from cache.stores.store import PIECE_BYTES, blob_name, entry_name
from cache.streams import Spool, verified_pieces
from farm.archives.contents import CONTENTS, MAX_CONTENTS_BYTES, Archived, Builds, Contents, Exported
from farm.errors import UsageError
from farm.files.atomic_file import replacing
from farm.spec.projects import NO_PROJECT


def export_archive(
    cache: Cache, path: Path, keys: Collection[str] | None = None, *, with_sources: bool = False
) -> Exported:
    """Write these keys, or every entry. Whatever was at `path` stays until the new archive is whole."""
    if path.exists() and not path.is_file():
        raise UsageError(f"{path} is not a file")
    with cache.database.reading() as connection:
        wanted = sorted(connection.scalars(select(entries.c.key)) if keys is None else set(keys))
        builds: dict[str, dict[str, Builds]] = {}
        for row in connection.execute(select(last_builds).order_by(last_builds.c.kernel, last_builds.c.project)):
            builds.setdefault(row.key, {}).setdefault(row.project, {})[row.kernel] = row.built_at
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        writer = _Writer(cache, archive, with_sources)
        for batch in batches(wanted, BATCH):
            writer.add(batch, builds)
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
            if all(self._add_blob(*blob) for blob in sorted(entry.sizes.items())):
                self.write(entry_name(entry.key), record := entry.record(), len(record))
                source = sources.get(entry.key)
                has_source = source in source_sizes and self._add_blob(source, source_sizes[source])
                projects = dict(builds.get(entry.key, {}))
                kernels = projects.pop(NO_PROJECT, {})
                archived = Archived(source=source if has_source else None, kernels=kernels, projects=projects)
                archived.names = sorted(names[entry.key] - archived.all_names)
                self.contents.entries[entry.key] = archived

    def write(self, name: str, contents: bytes | BinaryIO, size: int) -> None:
        # The member gets no timestamp, so that exporting twice gives the same bytes.
        member = zipfile.ZipInfo(name)
        member.compress_type = zipfile.ZIP_DEFLATED
        # `zipfile` needs the size in advance, to decide whether the member needs ZIP64.
        member.file_size = size
        # The high 16 bits hold the Unix mode.
        member.external_attr = 0o644 << 16
        with self._archive.open(member, "w") as written:
            shutil.copyfileobj(io.BytesIO(contents) if isinstance(contents, bytes) else contents, written, PIECE_BYTES)

    def _add_blob(self, digest: str, size: int) -> bool:
        """Write a blob unless that was tried before, and return whether it is in the archive."""
        if digest not in self._is_whole:
            self._is_whole[digest] = False
            # A member cannot be taken back, so the blob is checked before it is begun.
            with contextlib.closing(Spool(self._cache.store)) as spool, contextlib.suppress(MissingBlob):
                for piece in verified_pieces(self._cache, digest, size):
                    spool.write(piece)
                self.write(blob_name(digest), spool.contents(), size)
                self._is_whole[digest] = True
        return self._is_whole[digest]
