"""A temporary cache in front of a local one that cannot be written.

A build writes to the index even when it only hits, so it runs against a temporary index. Before each build, the entries
that it could hit are added to that index, from their records in the real store. No blob is copied.
"""

import contextlib
import threading
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from sqlalchemy import select

from cache.entries import Cache
from cache.errors import CacheError
from cache.index.bulk import among, batches, insert_rows
from cache.index.schema import canonical_forms, last_builds, toolchains
from cache.index.sqlite import SqliteDatabase, SqliteReader
from cache.indexing import WrittenEntry
from cache.places import locate
from cache.records import BadRecord, Entry
from cache.stores.overlay import OverlayStore
from cache.stores.packs import Places
from cache.stores.store import blob_name, entry_name
from cache.stores.unpacking import UnpackingStore
from cache.stores.urls import open_store
from farm.coordination.keying.canonical_forms import CanonicalForms
from farm.coordination.keying.keyed_shards import keys_of, program_keys_of
from farm.coordination.keying.lookup import key_specs
from farm.coordination.keying.parts import canonical_form_key
from farm.files.scratch import Scratch
from farm.spec.shards import ShardSpec
from workers.pools.local import LocalPool

_ENTRIES_AT_ONCE = 1000


class Overlay:
    """Its `cache` reads through to the real store, and writes to a scratch folder that `close` removes."""

    def __init__(self, store: str, index: Path, parser: LocalPool) -> None:
        self._scratch = Scratch()
        self._parser = parser
        self._real_index = SqliteReader(index)
        scratch_over_real = OverlayStore(open_store(str(self._scratch.path)), open_store(store))
        self._records = UnpackingStore(scratch_over_real, self._locate)
        self.cache = Cache(scratch_over_real, SqliteDatabase(self._scratch.path / "index.sqlite"))
        # Each record is adopted only once, so that an entry whose blob turns out damaged stays a miss.
        self._adopted: set[str] = set()
        self._adopting = threading.Lock()

    def prepare(self, specs: Sequence[ShardSpec], sources: Mapping[str, bytes]) -> None:
        """Make hits of those shards that the real cache holds."""
        # Without the real index, the sources are parsed again and `explain` knows of no earlier build.
        with contextlib.suppress(CacheError):
            self._copy_rows(specs)
        with contextlib.closing(CanonicalForms(self.cache, self._parser)) as forms:
            keyed = key_specs(forms, specs, sources)
        with self._adopting:
            for batch in batches((keys_of(keyed) | program_keys_of(keyed)) - self._adopted, _ENTRIES_AT_ONCE):
                self._adopt(batch)

    def close(self) -> None:
        self.cache.database.close()
        self._scratch.close()

    def _copy_rows(self, specs: Sequence[ShardSpec]) -> None:
        """Copy from the real index these sources' canonical forms, these kernels' last builds, and all toolchains."""
        forms = map(canonical_form_key, {spec.source for spec in specs})
        for table, query in {
            canonical_forms: select(canonical_forms).where(among(canonical_forms.c.source_key, forms)),
            last_builds: select(last_builds).where(among(last_builds.c.kernel, {spec.kernel for spec in specs})),
            toolchains: select(toolchains),
        }.items():
            with self._real_index.reading() as connection:
                rows = [row._asdict() for row in connection.execute(query)]
            with self.cache.database.writing() as connection:
                insert_rows(connection, table, rows, present="keep")

    def _adopt(self, keys: Collection[str]) -> None:
        """Index those of these keys that have a record in the store."""
        entries_to_index, now = [], self.cache.clock()
        for key in keys:
            # A record that cannot be read is a miss, as a missing one is.
            with contextlib.suppress(BadRecord, CacheError):
                record = self._records.get(entry_name(key)) or b""
                entries_to_index.append(WrittenEntry(Entry.from_record(record), len(record), now))
        places = self._locate([blob_name(digest) for each in entries_to_index for digest in each.entry.sizes])
        with self.cache.database.writing() as connection:
            self._adopted |= self.cache.index(connection, entries_to_index, [places])

    def _locate(self, names: Collection[str]) -> Places:
        """Only the real index knows what is in a bucket's packs."""
        with contextlib.suppress(CacheError):
            if self.cache.store.is_remote:
                return locate(self._real_index, names)
        return {}
