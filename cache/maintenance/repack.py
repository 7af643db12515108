"""Frees the dead members of packs, by copying the live ones to new packs and deleting the old.

Removing a packed blob or entry only deletes its row. A member that no row points to is dead: it is never served, but it
takes room, and an index that is rebuilt from the store would take it back.
"""

from collections import Counter, defaultdict
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from sqlalchemy import Connection, delete, func, select

from cache.entries import Cache
from cache.index.bulk import among, batches, update_rows
from cache.index.schema import blobs, entries, packs
from cache.places import PACKED_BLOBS, PACKED_RECORDS, index_packs, place_columns
from cache.removal import Removal, Removed
from cache.stores.packs import Place, Places, is_record, pack_name, write_pack
from cache.stores.store import blob_name, digest_in, entry_name

_PACKS_AT_ONCE, _THREADS = 200, 8
# A pack that changes while it is being copied is tried again, up to this many times in all.
_ATTEMPTS = 5


@dataclass(frozen=True)
class _Waste:
    pack: str
    dead_bytes: int
    # This is the share of its bytes that are dead.
    share: float


def repack(cache: Cache, tolerated_bytes: float = -1) -> None:
    """Rewrite every pack that is half dead, and then the emptiest others, until the dead bytes are tolerable.

    By default no dead member is tolerated, not even an empty one.
    """
    if not cache.store.is_remote:
        return
    for _ in range(_ATTEMPTS):
        with cache.database.reading() as connection:
            wasteful = sorted(_wasteful_packs(connection), key=lambda each: -each.share)
        chosen, dead_bytes = [], sum(each.dead_bytes for each in wasteful)
        for each in wasteful:
            if each.share >= 0.5 or dead_bytes > tolerated_bytes:
                chosen.append(each.pack)
                dead_bytes -= each.dead_bytes
        if not sum(_rewrite(cache, batch) for batch in batches(chosen, _PACKS_AT_ONCE)):
            return


def drop_packs(removal: Removal, lost: Collection[str]) -> None:
    """Remove packs, with whatever still lives in them."""
    digests = removal.connection.scalars(select(blobs.c.digest).where(among(blobs.c.pack, lost))).all()
    removal.blobs_and_their_entries(digests)
    removal.entries(among(entries.c.pack, lost))
    removal.connection.execute(delete(packs).where(among(packs.c.id, lost)))
    removal.names += map(pack_name, lost)


def _wasteful_packs(connection: Connection) -> list[_Waste]:
    # The packs are read first. One that is indexed after that then does not look as if it had no live member.
    indexed = connection.execute(select(packs)).all()
    live_members, live_bytes = Counter[str](), Counter[str]()
    for column, size in ((blobs.c.pack, blobs.c.size), (entries.c.pack, entries.c.record_size)):
        counting = select(column, func.count(), func.sum(size)).where(column.is_not(None)).group_by(column)
        for pack, members, total in connection.execute(counting):
            live_members[pack] += members
            live_bytes[pack] += int(total)
    return [
        _Waste(pack, size - live_bytes[pack], 1 - live_bytes[pack] / max(size, 1))
        for pack, members, size in indexed
        if live_members[pack] < members
    ]


def _live_members(connection: Connection, chosen: Collection[str]) -> defaultdict[str, dict[str, Place]]:
    by_pack: defaultdict[str, dict[str, Place]] = defaultdict(dict)
    for name_of, query, table in ((blob_name, PACKED_BLOBS, blobs), (entry_name, PACKED_RECORDS, entries)):
        for digest, pack, offset, size in connection.execute(query.where(among(table.c.pack, chosen))):
            by_pack[pack][name_of(digest)] = Place(pack, offset, size)
    return by_pack


def _rewrite(cache: Cache, chosen: Collection[str]) -> int:
    """Replace these packs. Return how many had to be left, because their live members changed meanwhile."""
    with cache.database.reading() as connection:
        live = _live_members(connection, chosen)

    def copy(pack: str) -> Places:
        data = (cache.store.get_range(pack_name(pack), 0, _end_of(live[pack])) or b"") if live[pack] else b""
        # What a lost or truncated pack no longer has stays behind, and `drop_packs` removes it.
        members = {name: data[at.offset : at.end] for name, at in live[pack].items() if at.end <= len(data)}
        return write_pack(cache.store, members) if members else {}

    with ThreadPoolExecutor(_THREADS) as threads:
        copies = dict(zip(chosen, threads.map(copy, chosen), strict=True))
    with cache.removing(Removed()) as removal:
        live_now = _live_members(removal.connection, chosen)
        # A copy that holds a member which has just been purged must not take its pack's place.
        replaced = [pack for pack in chosen if live_now[pack] == live[pack]]
        moved = index_packs(removal.connection, [copies[pack] for pack in replaced])
        replaced = [pack for pack in replaced if copies[pack].keys() <= moved.keys()]
        move_members(removal.connection, moved)
        unused = {place.pack for pack in set(chosen).difference(replaced) for place in copies[pack].values()}
        drop_packs(removal, [*replaced, *unused])
    return len(chosen) - len(replaced)


def move_members(connection: Connection, places: Places) -> None:
    """Point the rows of these blobs and entries at new places."""
    for table, key, of_records in ((blobs, "digest", False), (entries, "key", True)):
        chosen = (name for name in places if is_record(name) == of_records)
        update_rows(connection, table, [{key: digest_in(name), **place_columns(places[name])} for name in chosen])


def _end_of(members: Places) -> int:
    return max(place.end for place in members.values())
