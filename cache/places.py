"""The index's side of packs: it records where each packed blob and entry record is, and finds them again."""

from collections import defaultdict
from collections.abc import Collection, Sequence

from sqlalchemy import Connection, select, update

from cache.index.bulk import among, among_parameter, as_parameter, insert_rows, update_rows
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
    by_pack = defaultdict[str, list[Place]](list)
    for places in written:
        for place in places.values():
            by_pack[place.pack].append(place)
    deleted = set(map(digest_in, removal_times(connection, list(map(pack_name, by_pack))))) if by_pack else set()
    rows = [
        {"id": pack, "members": len(members), "size": sum(each.size for each in members), "length": max(members).end}
        for pack, members in by_pack.items()
        if pack not in deleted
    ]
    insert_rows(connection, packs, rows, present="keep")
    return {name: place for places in written for name, place in places.items() if place.pack not in deleted}


def move_members(connection: Connection, places: Places) -> None:
    """Point the rows of these blobs and entries at new places."""
    for table, key, of_records in ((blobs, "digest", False), (entries, "key", True)):
        chosen = (name for name in places if is_record(name) == of_records)
        update_rows(connection, table, [{key: digest_in(name), **place_columns(places[name])} for name in chosen])


def packs_of_records(connection: Connection, keys: Collection[str]) -> set[str]:
    return {row.pack for row in connection.execute(_RECORDS_AMONG, as_parameter(keys))} if keys else set()


def mark_stale(connection: Connection, ids: Collection[str]) -> None:
    """Have these packs rewritten at the first chance. See `maintenance/repack.py`."""
    if ids:
        connection.execute(update(packs).where(among(packs.c.id, ids)).values(is_stale=True))
