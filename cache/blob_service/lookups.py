"""Finds blobs by name or digest and reads small ones, with one query for all the requests that arrive together.

A thread costs more than a lookup that the page cache answers, because the two threads would pass Python's lock back and
forth at every system call. So with SQLite and a local folder, batches run on the event loop, until one has to read from
the disk. Threads then take over for a while. PostgreSQL, S3 and shared folders are only ever used from threads.
"""

import asyncio
import contextlib
import itertools
import resource
import time
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from sqlalchemy import bindparam, select, update

from cache.blob_service.threads import Batcher
from cache.entries import Cache
from cache.errors import CacheError
from cache.index.bulk import among_parameter, as_parameter
from cache.index.schema import blobs, entries
from cache.index.sqlite import SqliteDatabase
from cache.index.uses import USE_RESOLUTION_SECONDS, note_uses
from cache.keys import digest_of
from cache.namespaces import Blob, Namespace, key_of_name
from cache.stores.directory import DirectoryStore
from cache.stores.store import READ_BYTES, blob_name

_LANES = 4
_REMOTE_READING_LANES = 16
# Threads take over for this long for each sector of 512 bytes that came from the disk. So a stray miss of the page
# cache changes little, and a cold store stays with them.
_THREAD_SECONDS_A_SECTOR, _MAX_THREAD_SECONDS = 0.0001, 1
# A request for more names or bytes than this goes to a thread, so that it does not hold up the event loop.
_MAX_QUICK_NAMES, _MAX_QUICK_BYTES = 32, READ_BYTES
# The entries that downloads have used are marked together, this long after the first. So many get a note instead.
_MARK_SECONDS, _MIN_KEYS_TO_NOTE = 0.1, 250
# Each commit empties the page caches of SQLite's readers, so a busy server waits this much longer between notes.
_NOTE_SECONDS = 1
_BLOBS = select(blobs.c.digest, blobs.c.size).where(among_parameter(blobs.c.digest))
_ENTRIES = select(entries.c.key, entries.c.sizes, entries.c.last_used_at).where(among_parameter(entries.c.key))
_MARK_USED = update(entries).where(among_parameter(entries.c.key)).values(last_used_at=bindparam("now"))

# This is a name in a namespace, or with no namespace, a bare blob's digest.
Address = tuple[str | None, str]


class Fetched(NamedTuple):
    blob: Blob
    # These are the verified bytes of a blob of up to `READ_BYTES`. A larger one must be streamed.
    data: bytes | None


# This is a blob, and its entry's key if the mark of use is out of date. A named tuple takes five times as long to make.
_Row = tuple[Blob, str | None]


class Lookups:
    def __init__(self, cache: Cache, namespace: Callable[[str], Namespace]) -> None:
        self._cache = cache
        self._namespace = namespace
        store = cache.store
        self._folder = store if isinstance(store, DirectoryStore) and not store.is_shared else None
        self._is_local = bool(self._folder) and isinstance(cache.database, SqliteDatabase)
        self._threads_until = 0.0
        self._peeking = Batcher(self._peek_batch, _LANES, self._is_quick)
        self._fetching = Batcher(self._fetch_batch, _LANES, self._is_quick)
        self._reading = Batcher(self._read_batch, _REMOTE_READING_LANES)
        # A bucket may keep these waiting for minutes. The loop's own threads stay free for those who need no store.
        self._store_threads = ThreadPoolExecutor(_REMOTE_READING_LANES, "kernel-farm-read")
        self._using = Batcher(self._use_batch, _LANES)
        self._unmarked: set[str] = set()
        self._marking: asyncio.Task[None] | None = None

    async def find(self, namespace: str | None, names: Collection[str]) -> dict[str, Blob]:
        """Return the blobs at these addresses. Their entries are marked as used before this returns."""
        if len(names) <= _MAX_QUICK_NAMES and (self._is_quick() or not namespace):
            rows = await self._peeking.submit([(namespace, name) for name in names])
            if not any(row and row[1] for row in rows):
                return {name: row[0] for name, row in zip(names, rows, strict=True) if row}
        if namespace:
            return await self._using.submit((namespace, names))
        sizes = await asyncio.to_thread(self._cache.blob_sizes, names)
        return {digest: Blob(digest, size) for digest, size in sizes.items()}

    async def fetch(self, namespace: str | None, name: str) -> Fetched | None:
        """Find a blob, and read it if it is small. Its entry is marked as used soon afterwards."""
        row, data = await self._fetching.submit((namespace, name))
        if not row:
            return None
        blob, stale_key = row
        if stale_key:
            self._unmarked.add(stale_key)
            self._marking = self._marking or asyncio.create_task(self._mark())
        if data is None and blob.size <= READ_BYTES and (data := (await self.read([blob])).get(blob.digest)) is None:
            return None
        return Fetched(blob, data)

    async def read(self, wanted: Collection[Blob]) -> dict[str, bytes]:
        """Return verified bytes by digest. Blobs that are lost or damaged are left out, and leave the cache."""
        found: dict[str, bytes] = {}
        is_small = len(wanted) <= _MAX_QUICK_NAMES and sum(blob.size for blob in wanted) <= _MAX_QUICK_BYTES
        if is_small and self._is_quick():
            with self._watching_the_disk():
                found = {blob.digest: data for blob in wanted if (data := self._read_small(blob)) is not None}
        if not (rest := {blob.digest for blob in wanted} - found.keys()):
            return found
        loop = asyncio.get_running_loop()
        if self._cache.store.is_remote and is_small:
            found |= await self._reading.submit(rest)
        else:
            found |= (await loop.run_in_executor(self._store_threads, self._read_batch, [rest]))[0]
        if lost := rest - found.keys():
            await loop.run_in_executor(self._store_threads, self._cache.forget, lost)
        return found

    def _is_quick(self) -> bool:
        return self._is_local and time.monotonic() >= self._threads_until

    @contextlib.contextmanager
    def _watching_the_disk(self) -> Iterator[None]:
        before = resource.getrusage(resource.RUSAGE_THREAD).ru_inblock
        yield
        if sectors := resource.getrusage(resource.RUSAGE_THREAD).ru_inblock - before:
            seconds = min(sectors * _THREAD_SECONDS_A_SECTOR, _MAX_THREAD_SECONDS)
            self._threads_until = max(self._threads_until, time.monotonic() + seconds)

    def _rows(self, addresses: list[Address]) -> list[_Row | None]:
        """Look addresses up in the index alone. A key covers its namespace, so one query serves all of them."""
        # A bare blob's digest could equal a key, so the two kinds are kept apart.
        keys = [key_of_name(namespace, name) if namespace else None for namespace, name in addresses]
        named: dict[str, _Row] = {}
        bare: dict[str, _Row] = {}
        with self._cache.database.reading() as connection:
            if digests := [name for namespace, name in addresses if not namespace]:
                for digest, size in connection.execute(_BLOBS, as_parameter(digests)).all():
                    bare[digest] = Blob(digest, size), None
            if len(digests) < len(addresses):
                recently = self._cache.clock() - USE_RESOLUTION_SECONDS
                for key, sizes, used_at in connection.execute(_ENTRIES, as_parameter(filter(None, keys))).all():
                    named[key] = Blob._make(sizes.popitem()), key if used_at < recently else None
        return [named.get(key) if key else bare.get(name) for key, (_, name) in zip(keys, addresses, strict=True)]

    def _peek_batch(self, requests: list[list[Address]]) -> list[list[_Row | None]]:
        with self._watching_the_disk():
            rows = self._rows([address for request in requests for address in request])
            lost = self._cache.store.known_missing(
                {blob_name(blob.digest): blob.size for blob, _ in filter(None, rows)}
            )
        whole = (row if row and blob_name(row[0].digest) not in lost else None for row in rows)
        return [list(itertools.islice(whole, len(request))) for request in requests]

    def _fetch_batch(self, addresses: list[Address]) -> list[tuple[_Row | None, bytes | None]]:
        with self._watching_the_disk():
            return [(row, self._read_small(row[0]) if row else None) for row in self._rows(addresses)]

    def _read_small(self, blob: Blob) -> bytes | None:
        """Read and verify a small blob of a local folder. On None, `_read_batch` finds out what the matter is."""
        if not self._folder or blob.size > READ_BYTES:
            return None
        # The extra byte makes a file that is too long fail its digest.
        data = self._folder.get_small(blob_name(blob.digest), blob.size + 1)
        return data if data is not None and digest_of(data) == blob.digest else None

    def _read_batch(self, requests: list[set[str]]) -> list[dict[str, bytes]]:
        names = {blob_name(digest): digest for request in requests for digest in request}
        stored = self._cache.store.get_many(names)
        sound = {names[name]: data for name, data in stored.items() if digest_of(data) == names[name]}
        return [{digest: sound[digest] for digest in request if digest in sound} for request in requests]

    def _use_batch(self, requests: list[tuple[str, Collection[str]]]) -> list[dict[str, Blob]]:
        wanted: dict[str, set[str]] = {}
        for namespace, names in requests:
            wanted.setdefault(namespace, set()).update(names)
        with self._watching_the_disk():
            found = {namespace: self._namespace(namespace).find(names) for namespace, names in wanted.items()}
        return [{name: found[each][name] for name in names if name in found[each]} for each, names in requests]

    async def _mark(self) -> None:
        def write(keys: set[str]) -> None:
            # A mark only orders eviction, so one that cannot be written is left to the entry's next use.
            with contextlib.suppress(CacheError):
                if len(keys) >= _MIN_KEYS_TO_NOTE:
                    note_uses(self._cache.database, keys, self._cache.clock())
                    return
                with self._cache.database.writing() as connection:
                    connection.execute(_MARK_USED, {**as_parameter(keys), "now": self._cache.clock()})

        try:
            while self._unmarked:
                await asyncio.sleep(_MARK_SECONDS)
                keys, self._unmarked = self._unmarked, set()
                await asyncio.to_thread(write, keys)
                if len(keys) >= _MIN_KEYS_TO_NOTE:
                    await asyncio.sleep(_NOTE_SECONDS)
        finally:
            self._marking = None
