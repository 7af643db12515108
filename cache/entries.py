"""The artifact cache: blobs and entry records in a store, and their index."""

import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection, delete, select, update

from cache.database import Database, batches, insert_new
from cache.errors import MissingBlob
from cache.keys import canonical_json, digest_of, key_of
from cache.schema import blobs, entries, entry_blobs
from cache.store import Store, blob_name, entry_name

ENTRY_FORMAT = 1
# Eviction needs no finer order than this, and most hits then write nothing.
_USE_RESOLUTION_SECONDS = 60


@dataclass(frozen=True)
class Entry:
    """What is the same for a key wherever it was built."""

    parts: Mapping[str, str]
    # Name to digest, and digest to size.
    artifacts: Mapping[str, str]
    sizes: Mapping[str, int]
    metadata: Mapping[str, Any]

    @property
    def key(self) -> str:
        return key_of(self.parts)


@dataclass(frozen=True)
class Provenance:
    source: str
    worker: str
    stage_seconds: Mapping[str, float]
    peak_memory: int


class Cache:
    """Blobs are written first, then the entry record, then the rows. So the index never names what is not there."""

    def __init__(self, store: Store, database: Database, clock: Callable[[], float] = time.time) -> None:
        self.store = store
        self.database = database
        self.clock = clock

    def add_blobs(self, contents: Iterable[bytes]) -> None:
        by_digest = {digest_of(data): data for data in contents}
        for digest, data in by_digest.items():
            self.store.put(blob_name(digest), data)
        with self.database.writing() as connection:
            self._index_blobs(connection, {digest: len(data) for digest, data in by_digest.items()})

    def blob_sizes(self, digests: Collection[str]) -> dict[str, int]:
        """For those that exist."""
        sizes: dict[str, int] = {}
        with self.database.reading() as connection:
            for batch in batches(digests):
                sizes.update(
                    connection.execute(select(blobs.c.digest, blobs.c.size).where(blobs.c.digest.in_(batch))).all()
                )
        return {digest: sizes[digest] for digest in sizes.keys() - self._lacking(sizes)}

    def read(self, digest: str) -> bytes:
        data = self.store.get(blob_name(digest))
        if data is not None and digest_of(data) == digest:
            return data
        with self.database.writing() as connection:
            self._forget(connection, {digest})
        raise MissingBlob(f"the blob {digest} is {'not in the store' if data is None else 'damaged'}")

    def write(self, parts: Mapping[str, str], artifacts: Mapping[str, bytes], metadata: Mapping[str, Any]) -> Entry:
        """Put an entry into the store. It is a hit once `index` has recorded it."""
        digests = {name: digest_of(data) for name, data in artifacts.items()}
        for name, data in artifacts.items():
            self.store.put(blob_name(digests[name]), data)
        entry = Entry(parts, digests, {digests[name]: len(data) for name, data in artifacts.items()}, metadata)
        record = {"format": ENTRY_FORMAT, "key": entry.key, **vars(entry)}
        self.store.put(entry_name(entry.key), canonical_json(record).encode())
        return entry

    def index(self, connection: Connection, written: Sequence[tuple[Entry, Provenance]]) -> None:
        times = {"created_at": self.clock(), "last_used_at": self.clock()}
        rows, links = [], []
        sizes: dict[str, int] = {}
        for entry, provenance in written:
            key = entry.key
            fields = {"parts": entry.parts, "artifacts": entry.artifacts, "metadata": entry.metadata}
            rows.append({"key": key, **fields, **vars(provenance), **times})
            links += [{"key": key, "digest": digest} for digest in entry.sizes]
            sizes.update(entry.sizes)
        self._index_blobs(connection, sizes)
        insert_new(connection, entries, rows)
        insert_new(connection, entry_blobs, links)

    def hits(self, connection: Connection, keys: Collection[str]) -> set[str]:
        """Those keys that have an entry with all of its blobs. Marks them as used."""
        needs: list[Any] = []
        now = self.clock()
        for batch in batches(keys):
            query = select(entry_blobs.c.key, blobs.c.digest, blobs.c.size).join(blobs)
            needs += connection.execute(query.where(entry_blobs.c.key.in_(batch)))
            is_stale = entries.c.last_used_at < now - _USE_RESOLUTION_SECONDS
            connection.execute(update(entries).where(entries.c.key.in_(batch), is_stale).values(last_used_at=now))
        lacking = self._lacking({digest: size for _, digest, size in needs})
        self._forget(connection, lacking)
        return {key for key, _, _ in needs} - {key for key, digest, _ in needs if digest in lacking}

    def _lacking(self, sizes: Mapping[str, int]) -> set[str]:
        lacking = self.store.lacks({blob_name(digest): size for digest, size in sizes.items()})
        return {digest for digest in sizes if blob_name(digest) in lacking} if lacking else set()

    def _index_blobs(self, connection: Connection, sizes: Mapping[str, int]) -> None:
        now = self.clock()
        insert_new(
            connection, blobs, [{"digest": digest, "size": size, "created_at": now} for digest, size in sizes.items()]
        )

    def _forget(self, connection: Connection, digests: Collection[str]) -> None:
        """The next build of these entries compiles again, and overwrites what is damaged."""
        for batch in batches(digests):
            users = select(entry_blobs.c.key).where(entry_blobs.c.digest.in_(batch))
            connection.execute(delete(entries).where(entries.c.key.in_(users)))
            connection.execute(delete(blobs).where(blobs.c.digest.in_(batch)))
