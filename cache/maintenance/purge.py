"""Removes entries that must not be served, however recently they were used."""

import contextlib
import threading
from collections.abc import Collection

from sqlalchemy import ColumnElement, delete, false, or_, select

from cache.entries import Cache
from cache.errors import CacheError
from cache.index.bulk import among, batches
from cache.index.schema import blobs, diagnostics, entries, entry_details
from cache.maintenance.copies import with_copies
from cache.maintenance.garbage_collection import is_orphan
from cache.maintenance.reindex import BATCH, reindex
from cache.maintenance.repack import repack_all_dead, repack_stale
from cache.places import mark_stale, packs_of_records
from cache.records import FARM, INTERMEDIATE
from cache.relocation import compare_packs, tables_of
from cache.removal import Removed
from cache.stores.store import entry_name

# Deletions that come together would otherwise each copy the same stale packs.
_REPACKING = threading.Lock()


def purge(
    cache: Cache,
    keys: Collection[str] = (),
    workers: Collection[str] = (),
    toolchains: Collection[str] = (),
    namespaces: Collection[str] = (),
) -> Removed:
    """Remove the entries that match any of these, the other copies of their code, and the blobs that only they held.

    A worker is `HOST:PID`, or a `HOST` for all of its workers. A toolchain is the start of its digest. Purging
    workers, toolchains or the namespace `farm` also forgets every cached diagnostic.
    """
    worker = entry_details.c.worker
    # A build would assemble a purged model again from its pieces, so they go with the namespace of the models.
    wholly = {*namespaces, *([INTERMEDIATE] if FARM in namespaces else [])}
    matches: list[ColumnElement[bool]] = [
        *([among(entry_details.c.key, keys)] if keys else []),
        *((worker == name) | worker.startswith(f"{name}:", autoescape=True) for name in workers),
        *(entry_details.c.toolchain.startswith(digits, autoescape=True) for digits in toolchains),
        *(entries.c.namespace == name for name in wholly),
    ]
    with cache.database.reading() as connection:
        # With nothing to match, `false()` makes the query choose no entry instead of all.
        matched = connection.scalars(select(entries.c.key).join(entry_details).where(or_(false(), *matches))).all()
        chosen = with_copies(connection, matched, keys, workers)
    total = _remove(cache, chosen)
    if workers or toolchains or FARM in namespaces:
        # All diagnostics go, since they are not filed by who made them, and are cheap to get again.
        with cache.database.writing() as connection:
            connection.execute(delete(diagnostics))
    if cache.store.is_remote:
        # A worker that was lost may have left a copy in a pack that the index does not know. Reindexing marks it dead.
        if chosen and _are_in_unknown_packs(cache, chosen):
            reindex(cache)
        # Any pack may hold a dead copy of this code from an earlier eviction, which a rebuilt index would serve again.
        repack_all_dead(cache)
    return total


def remove_entries(cache: Cache, keys: Collection[str]) -> Removed:
    """Remove exactly these entries, in order, and the blobs that only they held."""
    total = _remove(cache, keys)
    if total.entries and cache.store.is_remote:
        # The entries are misses already, and the next collection rewrites whatever this cannot.
        with _REPACKING, contextlib.suppress(CacheError):
            repack_stale(cache)
    return total


def _are_in_unknown_packs(cache: Cache, keys: Collection[str]) -> bool:
    names, unknown = set(map(entry_name, keys)), compare_packs(cache.store, cache.database).unknown
    return any(names.intersection(places or ()) for each in tables_of(cache.store, unknown) for places in each.values())


def _remove(cache: Cache, keys: Collection[str]) -> Removed:
    total = Removed()
    for batch in batches(keys, BATCH):
        # A record that is an object of its own goes first, or the next sweep could index it again after a crash.
        cache.store.delete([entry_name(key) for key in batch])
        with cache.removing(total) as removal:
            mark_stale(removal.connection, packs_of_records(removal.connection, batch))
            released = removal.entries(among(entries.c.key, batch))
            removal.blobs(among(blobs.c.digest, released) & is_orphan(cache.clock()))
    return total
