"""The index's side of packs: it records where each packed blob and entry record is, and finds them again."""

from collections.abc import Collection, Sequence

from sqlalchemy import Connection, select

from cache.index.bulk import among_parameter, as_parameter, insert_rows
from cache.index.database import Database
from cache.index.schema import blobs, entries, packs
from cache.removal import removal_times
from cache.stores.packs import Place, Places, is_record, pack_name
from cache.stores.store import blob_name, digest_in, entry_name

# Each of these selects a packed object's digest or key, and then its place.
PACKED_BLOBS = select(blobs.c.digest, blobs.c.pack, blobs.c.pack_offset, blobs.c.size).where(blobs.c.pack.is_not(None))
PACKED_RECORDS = select(entries.c.key, entries.c.pack, entries.c.pack_offset, entries.c.record_size).where(
    entries.c.pack.is_not(None)
)
_BLOBS_AMONG = PACKED_BLOBS.where(among_parameter(blobs.c.digest))
_RECORDS_AMONG = PACKED_RECORDS.where(among_parameter(entries.c.key))


def locate(database: Database, names: Collection[str]) -> Places:
    """Return the places of those of these objects that are in packs."""
    if not names:
        return {}
    keys = [digest_in(name) for name in names if is_record(name)]
    digests = [digest_in(name) for name in names if not is_record(name)]
    with database.reading() as connection:
        return {
            name_of(digest): Place(*place)
            for name_of, query, wanted in ((blob_name, _BLOBS_AMONG, digests), (entry_name, _RECORDS_AMONG, keys))
            if wanted
            for digest, *place in connection.execute(query, as_parameter(wanted)).all()
        }


def place_columns(place: Place | None) -> dict[str, str | int | None]:
    return {"pack": place and place.pack, "pack_offset": place and place.offset}


def index_packs(connection: Connection, written: Sequence[Places]) -> Places:
    """Record new packs, given all their members. Return one place for each name, unless its packs have been deleted.

    A sweep can come upon a pack before its writer has indexed it, and delete it.
    """
    rows: dict[str, dict[str, int]] = {}
    for place in (place for places in written for place in places.values()):
        row = rows.setdefault(place.pack, {"members": 0, "size": 0})
        row["members"] += 1
        row["size"] += place.size
    deleted = set(map(digest_in, removal_times(connection, list(map(pack_name, rows))))) if rows else set()
    insert_rows(connection, packs, [{"id": pack, **row} for pack, row in rows.items() if pack not in deleted], "keep")
    return {name: place for places in written for name, place in places.items() if place.pack not in deleted}
