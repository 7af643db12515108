"""Removes entries that must not be served, however recently they were used."""

from collections.abc import Collection

from sqlalchemy import ColumnElement, delete, false, or_, select

from cache.entries import Cache
from cache.index.bulk import among, batches
from cache.index.schema import blobs, diagnostics, entries, entry_details
from cache.maintenance.copies import with_copies
from cache.maintenance.garbage_collection import is_orphan
from cache.maintenance.reindex import BATCH
from cache.maintenance.repack import repack
from cache.records import FARM, INTERMEDIATE
from cache.removal import Removed
from cache.stores.store import entry_name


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
    total = remove_entries(cache, chosen)
    if workers or toolchains or FARM in namespaces:
        # All diagnostics go, since they are not filed by who made them, and are cheap to get again.
        with cache.database.writing() as connection:
            connection.execute(delete(diagnostics))
    # Any pack may hold a dead copy of this code from an earlier eviction, which a rebuilt index would serve again.
    repack(cache)
    return total


def remove_entries(cache: Cache, keys: Collection[str]) -> Removed:
    """Remove exactly these entries, in order, and the blobs that only they held."""
    total = Removed()
    for batch in batches(keys, BATCH):
        # The records go first, because one that outlived its rows would be indexed again by the next sweep.
        cache.store.delete([entry_name(key) for key in batch])
        with cache.removing(total) as removal:
            released = removal.entries(among(entries.c.key, batch))
            removal.blobs(among(blobs.c.digest, released) & is_orphan(cache.clock()))
    return total
