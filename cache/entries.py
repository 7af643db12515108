"""`Cache`, which writes, finds and reads entries and their blobs, and keeps the store and the index in step."""

import contextlib
import functools
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import BinaryIO, NoReturn, Protocol, cast

from sqlalchemy import Connection, bindparam, select, update

from cache.errors import BeingEvicted, CacheError, MissingBlob
from cache.index.bulk import among, among_parameter, as_parameter, batches
from cache.index.database import Database
from cache.index.schema import blobs, entries, entry_details
from cache.index.uses import MIN_KEYS_TO_NOTE, USE_RESOLUTION_SECONDS, note_uses
from cache.indexing import Provenance, WrittenEntry, index_entries, index_loose_blobs, index_packed_blobs
from cache.keys import digest_of
from cache.places import locate
from cache.records import FARM, Entry
from cache.relocation import Relocator
from cache.removal import Removal, Removed, removing
from cache.stores.packs import Places, write_objects
from cache.stores.store import Store, blob_name, digest_in, entry_name, is_intact
from cache.stores.unpacking import UnpackingStore

_BLOBS_AT_ONCE = 2000
_CHECKED_AT_ONCE = 128
_WRITE_ATTEMPTS = 5
# These statements are built once, because for a single key, building one takes longer than running it.
_SIZES = select(blobs.c.digest, blobs.c.size).where(among_parameter(blobs.c.digest))
_ENTRIES = select(entries.c.key, entries.c.artifacts, entries.c.sizes, entries.c.last_used_at).where(
    among_parameter(entries.c.key), entries.c.namespace == bindparam("namespace")
)
_WITH_DETAILS = select(
    entries.c.key, entry_details.c.parts, entries.c.artifacts, entries.c.sizes, entry_details.c.metadata
).join(entry_details)
_MARK_USED = (
    update(entries).where(among_parameter(entries.c.key)).values(last_used_at=bindparam("now")).returning(entries.c.key)
)


_COSTS = [entry_details.c[each.name] for each in fields(Provenance)]
_WITH_COSTS = _WITH_DETAILS.add_columns(*_COSTS).where(among_parameter(entries.c.key))


@dataclass(frozen=True)
class IndexedEntry:
    entry: Entry
    provenance: Provenance


class EntryRow(Protocol):
    """What a lookup reads of an entry. It stays a database row, since a large lookup has no time to copy each."""

    key: str
    artifacts: dict[str, str]
    sizes: dict[str, int]
    last_used_at: float


class Cache:
    """A store and its index.

    Blobs are written first, then the entry record, then the rows, so a crash leaves no row without its objects. A blob
    can still be lost later. A lookup sees that in a folder, but trusts the index about a remote store: see `drop_lost`.

    A method that takes a `connection` runs in the caller's transaction, which must hold the write lock. Nobody
    may read from the store while holding it, since a read that finds a blob lost or moved writes to the index.
    """

    def __init__(self, store: Store, database: Database, clock: Callable[[], float] | None = None) -> None:
        self.store = store
        if store.is_remote:
            self.store = UnpackingStore(store, functools.partial(locate, database), Relocator(store, database).search)
        self.database = database
        self.clock = clock or database.clock
        # This counts the removals by this process, so that whoever keeps copies of blobs knows when to drop them.
        self.removals = 0

    def add_blobs(self, contents: Iterable[bytes]) -> list[str]:
        """Store blobs that belong to no entry, such as sources. Return the digests of those that were new."""
        written: list[str] = []
        for batch in batches(contents, _BLOBS_AT_ONCE):
            written += self.add_digested({digest_of(data): (data, len(data)) for data in batch})
        return written

    def add_digested(self, given: Mapping[str, tuple[bytes | BinaryIO, int]]) -> list[str]:
        """Do what `add_blobs` does, given each blob and its size under a digest that the caller has checked."""
        with self.database.writing() as connection:
            touching = update(blobs).where(among(blobs.c.digest, given)).values(last_used_at=self.clock())
            indexed = connection.execute(touching.returning(blobs.c.digest, blobs.c.size)).all()
            stored = self._whole_blobs(dict(indexed))
        new_sizes = {digest: size for digest, (_, size) in given.items() if stored.get(digest) != size}

        def index(connection: Connection, since: float, places: Places) -> bool:
            loose = {digest: size for digest, size in new_sizes.items() if blob_name(digest) not in places}
            are_packs_kept = len(index_packed_blobs(connection, [places], self.clock())) == len(places)
            return index_loose_blobs(connection, loose, since, self.clock()) == loose.keys() and are_packs_kept

        if new_sizes:
            self._write_and_index({blob_name(digest): given[digest][0] for digest in new_sizes}, {}, index)
        return list(new_sizes)

    def add_entries(
        self,
        given: Sequence[Entry],
        contents: Mapping[str, bytes | BinaryIO],
        provenance: Callable[[Entry], Provenance] = lambda entry: Provenance(),
    ) -> None:
        """Store and index entries that none of this cache's workers made, such as downloads and imports.

        `contents` holds their blobs, under digests that the caller has checked. It may leave out one that has just been
        stored.
        """
        records = {entry.key: entry.record() for entry in given}

        def index(connection: Connection, since: float, places: Places) -> bool:
            written = [WrittenEntry(entry, len(records[entry.key]), since, provenance(entry)) for entry in given]
            return self.index(connection, written, [places]) == records.keys()

        blob_objects = {
            blob_name(digest): contents[digest] for entry in given for digest in entry.sizes if digest in contents
        }
        if given:
            self._write_and_index(blob_objects, {entry_name(key): record for key, record in records.items()}, index)

    def blob_sizes(self, digests: Collection[str]) -> dict[str, int]:
        """Return the size of each of these blobs that is indexed and is not known to be missing."""
        with self.database.reading() as connection:
            return self._whole_blobs(dict(connection.execute(_SIZES, as_parameter(digests)).all()))

    def keep_blobs(self, digests: Collection[str]) -> dict[str, int]:
        """Do what `blob_sizes` does, and mark the blobs as used, for a caller that is about to name them in a job."""
        with self.database.writing() as connection:
            touching = update(blobs).where(among(blobs.c.digest, digests)).values(last_used_at=self.clock())
            return self._whole_blobs(dict(connection.execute(touching.returning(blobs.c.digest, blobs.c.size)).all()))

    def read(self, digest: str) -> bytes:
        """Return a blob's verified bytes. If it is absent or damaged, drop its entries and raise `MissingBlob`."""
        data = self.store.get(blob_name(digest))
        if data is None or digest_of(data) != digest:
            self.reject(digest, is_absent=data is None)
        return data

    def locate(self, names: Collection[str]) -> Places:
        """Return the places of those of these objects that are in packs, for a reader that has no index."""
        return locate(self.database, names) if self.store.is_remote else {}

    def check(self, digest: str) -> None:
        """Verify a blob as `read` does, without holding it in memory."""
        if not is_intact(self.store, digest):
            self.forget([digest])
            raise MissingBlob(f"the blob {digest} is damaged or not in the store")

    def drop_lost(self, keys: Collection[str]) -> set[str]:
        """Ask the store for the blobs of these compile results. Drop those that have lost one, and return their keys.

        A bucket's lifecycle rule, or a sweep by another index, deletes blobs without telling this index. Finding that
        out costs a request for each pack or large blob, so an ordinary lookup does not do it. It raises `CacheError`
        if the store does not answer.
        """
        with self.database.reading() as connection:
            rows = connection.execute(_ENTRIES, {**as_parameter(keys), "namespace": FARM}).all()
        sizes = {digest: size for row in rows for digest, size in row.sizes.items()}
        missing = self.store.find_missing({blob_name(digest): size for digest, size in sizes.items()})
        if lost := {digest for digest in sizes if blob_name(digest) in missing}:
            self.forget(lost)
        return {row.key for row in rows if not lost.isdisjoint(row.sizes)}

    def reject(self, digest: str, *, is_absent: bool) -> NoReturn:
        """Drop the entries of a blob that a reader found absent or damaged, and raise `MissingBlob`."""
        self.forget([digest])
        raise MissingBlob(f"the blob {digest} is {'not in the store' if is_absent else 'damaged'}")

    def forget(self, digests: Collection[str]) -> None:
        """Remove these lost or damaged blobs, so that the entries which hold them become misses."""
        with self.database.reading() as connection:
            indexed = connection.scalars(select(blobs.c.digest).where(among(blobs.c.digest, digests))).all()
        # Each is read again, because it may have been rewritten since the caller looked.
        if bad := self.damaged(indexed):
            # A process that may not delete from the store must still get a miss, not an error.
            with contextlib.suppress(CacheError), self.removing(Removed()) as removal:
                removal.blobs_and_their_entries(bad)

    def damaged(self, digests: Collection[str]) -> list[str]:
        """Read these blobs, and return those that are absent or do not match their digests."""
        bad = []
        for batch in batches(digests, _CHECKED_AT_ONCE):
            # Packed blobs are small, and are read together. Any other may be too large for memory.
            packed = self.locate(list(map(blob_name, batch)))
            found = self.store.get_many(packed) if packed else {}
            bad += [
                digest_in(name) for name in packed if name not in found or name != blob_name(digest_of(found[name]))
            ]
            bad += [each for each in batch if blob_name(each) not in packed and not is_intact(self.store, each)]
        return bad

    @contextlib.contextmanager
    def removing(self, total: Removed) -> Iterator[Removal]:
        """Open a write transaction for removals, and add what they remove to `total`. See `removal.removing`."""
        with removing(self.store, self.database, self.clock, total) as removal:
            yield removal
        self.removals += bool(removal.names)

    def index(
        self,
        connection: Connection,
        written: Sequence[WrittenEntry],
        packed: Sequence[Places] = (),
        used_at: float | None = None,
    ) -> set[str]:
        """Make these entries hits, replacing whatever their keys held. `packed` has what `write_objects` returned.

        Return their keys, less any whose objects were removed while they were being written.
        """
        return index_entries(connection, written, packed, self.clock() if used_at is None else used_at)

    def hits(self, connection: Connection, keys: Collection[str], namespace: str = FARM) -> set[str]:
        """Return the keys that have an entry with all of its blobs, and mark those as used."""
        rows = self._whole_entries(connection, keys, namespace)
        self._mark_used(connection, self._with_stale_marks(rows))
        return {row.key for row in rows}

    def indexed(self, connection: Connection, keys: Collection[str], namespace: str) -> dict[str, IndexedEntry]:
        """Return all that the index knows of the `hits` among these keys."""
        if not keys:
            return {}
        rows = connection.execute(_WITH_COSTS, as_parameter(self.hits(connection, keys, namespace)))
        return {row.key: IndexedEntry(Entry(*row[: -len(_COSTS)]), Provenance(*row[-len(_COSTS) :])) for row in rows}

    def find(self, keys: Collection[str]) -> dict[str, dict[str, str]]:
        """Return the artifacts, from name to digest, of each key that has a compile result, and mark it as used."""
        return {row.key: row.artifacts for row in self.use(keys, FARM)}

    def use(self, keys: Collection[str], namespace: str) -> Sequence[EntryRow]:
        """Return each of these keys' entries that is in the namespace and has all its blobs, and mark it as used.

        A small lookup takes the write lock only if an entry's mark is out of date. A large one leaves a note: see
        `uses.py`.
        """
        if is_noted := len(keys) >= MIN_KEYS_TO_NOTE:
            note_uses(self.database, keys, self.clock())
        with self.database.reading() as connection:
            rows = self._whole_entries(connection, keys, namespace)
        evicted: set[str] = set()
        if not is_noted and (stale := self._with_stale_marks(rows)):
            with self.database.writing() as connection:
                # An entry that is no longer there to be marked has been removed since it was read.
                evicted = stale - self._mark_used(connection, stale)
        return [row for row in rows if row.key not in evicted] if evicted else rows

    def entry(self, key: str) -> Entry | None:
        """Return the compile result with this key, if there is one, and mark it as used."""
        return next(iter(self.entries(self.find([key]))), None)

    def entries(self, keys: Collection[str]) -> list[Entry]:
        """Return these entries as the index has them, without checking their blobs or marking them as used."""
        with self.database.reading() as connection:
            return [Entry(*row) for row in connection.execute(_WITH_DETAILS.where(among(entries.c.key, keys)))]

    def _write_and_index(
        self,
        blob_objects: Mapping[str, bytes | BinaryIO],
        records: Mapping[str, bytes],
        index: Callable[[Connection, float, Places], bool],
    ) -> None:
        """Write the objects and call `index`. Start again if that says a removal got in between."""
        for attempt in range(_WRITE_ATTEMPTS):
            time.sleep(0.2 * attempt)
            since = self.clock()
            for contents in blob_objects.values():
                if not isinstance(contents, bytes):
                    contents.seek(0)
            places = write_objects(self.store, blob_objects, records)
            with self.database.writing() as connection:
                if index(connection, since, places):
                    return
        raise BeingEvicted(f"cannot write to the store {self.store.url} while these same bytes are being evicted")

    def _whole_entries(self, connection: Connection, keys: Collection[str], namespace: str) -> Sequence[EntryRow]:
        """Return the rows of those entries whose blobs are not known to be missing."""
        rows = cast(list[EntryRow], connection.execute(_ENTRIES, {**as_parameter(keys), "namespace": namespace}).all())
        sizes = {digest: size for row in rows for digest, size in row.sizes.items()}
        whole = self._whole_blobs(sizes)
        return rows if len(whole) == len(sizes) else [row for row in rows if row.sizes.keys() <= whole.keys()]

    def _whole_blobs(self, sizes: dict[str, int]) -> dict[str, int]:
        """Leave out the blobs that are known to be absent or of another size. Their bytes are not read."""
        missing = self.store.known_missing({blob_name(digest): size for digest, size in sizes.items()})
        return (
            {digest: size for digest, size in sizes.items() if blob_name(digest) not in missing} if missing else sizes
        )

    def _with_stale_marks(self, rows: Sequence[EntryRow]) -> set[str]:
        recently = self.clock() - USE_RESOLUTION_SECONDS
        return {row.key for row in rows if row.last_used_at < recently}

    def _mark_used(self, connection: Connection, keys: Collection[str]) -> set[str]:
        """Mark these entries as used now, and return the keys of those that exist."""
        return set(connection.scalars(_MARK_USED, {**as_parameter(keys), "now": self.clock()})) if keys else set()
