"""Adds the rows for blobs and entries that have been written to the store, which is what makes them hits.

Each function runs in the caller's transaction, which must hold the write lock. It leaves out whatever was removed while
it was being written: see `removal.py`.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection, delete

from cache.index.bulk import among_parameter, as_parameter, insert_rows
from cache.index.schema import blobs, entries, entry_blobs, entry_details
from cache.places import index_packs, mark_stale, packs_of_records, place_columns
from cache.records import TOOL_NAMESPACES, Entry
from cache.removal import removal_times
from cache.stores.packs import Places, is_record
from cache.stores.store import blob_name, digest_in, entry_name

_DELETE = delete(entries).where(among_parameter(entries.c.key))


@dataclass(frozen=True)
class Provenance:
    """Who built an entry and at what cost. This differs between builds of one key, so only the index holds it."""

    # This is the digest of the source's blob.
    source: str | None = None
    worker: str | None = None
    stage_seconds: Mapping[str, float] | None = None
    peak_memory: int | None = None
    seconds: float | None = None
    kernels: Sequence[Mapping[str, Any]] | None = None
    pieces: Mapping[str, str | None] | None = None


@dataclass(frozen=True)
class WrittenEntry:
    """An entry whose blobs and record are in the store, and which is ready to be indexed."""

    entry: Entry
    record_size: int
    # Writing began after this time. A removal of the same objects since then may have deleted them again.
    since: float
    provenance: Provenance = Provenance()


def index_entries(
    connection: Connection, written: Sequence[WrittenEntry], packed: Sequence[Places], now: float
) -> set[str]:
    """Index entries and their blobs, replacing whatever their keys held. Return the keys that were indexed."""
    places = index_packed_blobs(connection, packed, now)
    in_deleted_packs = {name for each in packed for name in each.keys() - places.keys()}
    surviving = _surviving(connection, written, in_deleted_packs)
    if places:
        replaced = [key for key, each in surviving.items() if each.entry.namespace in TOOL_NAMESPACES]
        # A record that is refused may have been purged, or may be the older of two values for one name.
        refused = [entry_name(each.entry.key) for each in written if each.entry.key not in surviving]
        with_refused = {places[name].pack for name in refused if name in places}
        mark_stale(connection, packs_of_records(connection, replaced) | with_refused)
    sizes: dict[str, int] = {}
    rows, details, references = [], [], []
    for key, each in surviving.items():
        entry, record_size, provenance = each.entry, each.record_size, each.provenance
        sizes.update(entry.sizes)
        contents: dict[str, Any] = {"artifacts": entry.artifacts, "sizes": entry.sizes, "record_size": record_size}
        contents |= place_columns(places.get(entry_name(key)))
        rows.append({"key": key, "namespace": entry.namespace, **contents, "last_used_at": now})
        described = {"parts": entry.parts, "metadata": entry.metadata, "toolchain": entry.parts.get("toolchain")}
        details.append({"key": key, **described, **vars(provenance), "created_at": now})
        references += [{"key": key, "digest": digest} for digest in entry.sizes]
    # The delete cascades to the details, the names and the blob references of whatever these keys held.
    connection.execute(_DELETE, as_parameter(surviving))
    # A blob that this writer did not pack keeps whatever place it has.
    others = (digest for digest in sizes if not places or blob_name(digest) not in places)
    blob_rows = [{"digest": digest, "size": sizes[digest], "last_used_at": now} for digest in others]
    insert_rows(connection, blobs, blob_rows, present="replace")
    insert_rows(connection, entries, rows)
    insert_rows(connection, entry_details, details)
    insert_rows(connection, entry_blobs, references)
    return set(surviving)


def index_loose_blobs(connection: Connection, sizes: Mapping[str, int], since: float, now: float) -> set[str]:
    """Index blobs that were written after `since` as objects of their own. Return the digests that were indexed."""
    if not sizes:
        return set()
    removed = removal_times(connection, [blob_name(digest) for digest in sizes])
    surviving = {digest for digest in sizes if removed.get(blob_name(digest), -math.inf) < since}
    rows = [{"digest": digest, "size": sizes[digest], "last_used_at": now} for digest in surviving]
    insert_rows(connection, blobs, rows, present="replace")
    return surviving


def index_packed_blobs(connection: Connection, packed: Sequence[Places], now: float) -> Places:
    """Index new packs and all their blobs. Return the places, less those whose packs were deleted meanwhile."""
    kept = index_packs(connection, packed)
    rows = [
        {"digest": digest_in(name), "size": place.size, "last_used_at": now, **place_columns(place)}
        for name, place in kept.items()
        if not is_record(name)
    ]
    insert_rows(connection, blobs, rows, present="replace")
    return kept


def _surviving(connection: Connection, written: Sequence[WrittenEntry], gone: set[str]) -> dict[str, WrittenEntry]:
    """Return, by key, the entries of which no object is `gone`, or has been removed since its writing began."""
    names = {each.entry.key: [entry_name(each.entry.key), *map(blob_name, each.entry.sizes)] for each in written}
    removed = removal_times(connection, {name for of_entry in names.values() for name in of_entry})
    removed |= dict.fromkeys(gone, math.inf)
    return {
        each.entry.key: each
        for each in written
        if not removed or all(removed.get(name, -math.inf) < each.since for name in names[each.entry.key])
    }
