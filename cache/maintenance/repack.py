"""Frees the dead members of packs, by copying the live ones to new packs and deleting the old.

Removing a packed blob or entry only deletes its row. A member that no row points to is dead: it is never served, but it
takes room, and an index that is rebuilt from the store would take it back. For an evicted member that does no harm, so
its pack is rewritten only when the room is worth it. A pack with a record that was purged, deleted or replaced is
*stale*, and is rewritten at the first chance.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from sqlalchemy import Connection, func, select, true

from cache.entries import Cache
from cache.errors import CacheError, DiskFull
from cache.index.bulk import among, batches
from cache.index.schema import blobs, entries, packs
from cache.places import PACKED_BLOBS, PACKED_RECORDS, index_packs, mark_stale, move_members
from cache.removal import Removed
from cache.stores.packs import Place, Places, pack_name, write_pack
from cache.stores.store import Store, blob_name, entry_name

_PACKS_AT_ONCE, _THREADS = 200, 8
# A pack that changes while it is being copied, or whose copy finds no room, is tried up to this many times in all.
_ATTEMPTS = 5


@dataclass(frozen=True)
class _Waste:
    pack: str
    dead_bytes: int
    # This is the share of its bytes that are dead.
    share: float
    is_stale: bool


def repack(cache: Cache, tolerated_bytes: float) -> None:
    """Rewrite each pack that is stale or half dead, and then the emptiest others until the dead bytes are tolerable."""

    def choose(connection: Connection) -> list[str]:
        wasteful = _wasteful_packs(connection)
        chosen, dead_bytes = [], sum(each.dead_bytes for each in wasteful if not each.is_stale)
        for each in wasteful:
            if each.is_stale or each.share >= 0.5 or dead_bytes > tolerated_bytes:
                chosen.append(each.pack)
                dead_bytes -= 0 if each.is_stale else each.dead_bytes
        return chosen

    _rewrite_chosen(cache, choose)


def repack_stale(cache: Cache) -> None:
    """Rewrite only the stale packs. Unlike `repack`, this does not count the members of the others."""
    _rewrite_chosen(cache, lambda connection: [each.pack for each in _wasteful_packs(connection, only_stale=True)])


def repack_all_dead(cache: Cache) -> None:
    """Rewrite every pack that has a dead member. If this is cut short, the next collection finishes it."""
    with cache.database.reading() as connection:
        wasteful = [each.pack for each in _wasteful_packs(connection)]
    if wasteful:
        with cache.database.writing() as connection:
            mark_stale(connection, wasteful)
        repack_stale(cache)


def _wasteful_packs(connection: Connection, *, only_stale: bool = False) -> list[_Waste]:
    """Return the packs that are stale or have a dead member. The emptiest come first, since they free most room."""
    # The packs are read first. One that is indexed after that then does not look as if it had no live member.
    if not (indexed := connection.execute(select(packs).where(packs.c.is_stale if only_stale else true())).all()):
        return []
    live_members, live_bytes = Counter[str](), Counter[str]()
    for column, size in ((blobs.c.pack, blobs.c.size), (entries.c.pack, entries.c.record_size)):
        is_counted = among(column, (row.id for row in indexed)) if only_stale else column.is_not(None)
        counting = select(column, func.count(), func.sum(size)).where(is_counted).group_by(column)
        for pack, members, total in connection.execute(counting):
            live_members[pack] += members
            live_bytes[pack] += int(total)
    wasteful = (
        _Waste(row.id, row.size - live_bytes[row.id], 1 - live_bytes[row.id] / max(row.size, 1), row.is_stale)
        for row in indexed
        if row.is_stale or live_members[row.id] < row.members
    )
    return sorted(wasteful, key=lambda each: -each.share)


def _live_members(connection: Connection, chosen: Collection[str]) -> defaultdict[str, dict[str, Place]]:
    by_pack: defaultdict[str, dict[str, Place]] = defaultdict(dict)
    for name_of, query, table in ((blob_name, PACKED_BLOBS, blobs), (entry_name, PACKED_RECORDS, entries)):
        for digest, pack, offset, size in connection.execute(query.where(among(table.c.pack, chosen))):
            by_pack[pack][name_of(digest)] = Place(pack, offset, size)
    return by_pack


def _rewrite_chosen(cache: Cache, choose: Callable[[Connection], list[str]]) -> None:
    if not cache.store.is_remote:
        return
    for attempts_left in reversed(range(_ATTEMPTS)):
        with cache.database.reading() as connection:
            chosen = choose(connection)
        try:
            if not sum(_rewrite(cache, batch) for batch in batches(chosen, _PACKS_AT_ONCE)):
                return
        except DiskFull:
            # The packs that needed no copy have been deleted, which may have made room for the others.
            if not attempts_left:
                raise


def _rewrite(cache: Cache, chosen: Collection[str]) -> int:
    """Replace these packs. Return how many had to be left, because their live members changed meanwhile.

    If a copy fails, its error is raised once the packs that are ready have been replaced.
    """
    with cache.database.reading() as connection:
        live = _live_members(connection, chosen)
    copies: dict[str, Places] = {pack: {} for pack in chosen if not live[pack]}
    errors: list[CacheError] = []

    def copy(pack: str) -> None:
        try:
            # The members of an absent pack may be in one that this index does not know, so it is left to a sweep.
            if not errors and (places := _copy(cache.store, pack, live[pack])) is not None:
                copies[pack] = places
        except CacheError as error:
            errors.append(error)

    with ThreadPoolExecutor(_THREADS) as threads:
        list(threads.map(copy, [pack for pack in chosen if live[pack]]))
    with cache.removing(Removed()) as removal:
        live_now = _live_members(removal.connection, copies)
        usable = set(index_packs(removal.connection, list(copies.values())).values())
        # A copy that holds a member which has just been purged must not take its pack's place.
        replaced = {
            pack for pack in copies if live_now[pack] == live[pack] and usable.issuperset(copies[pack].values())
        }
        move_members(removal.connection, {name: at for pack in replaced for name, at in copies[pack].items()})
        unused = {place.pack for pack in copies.keys() - replaced for place in copies[pack].values()}
        removal.packs(replaced | unused)
    if errors:
        raise errors[0]
    return len(copies) - len(replaced)


def _copy(store: Store, pack: str, live: Places) -> Places | None:
    """Write the live members to a new pack, except any that are cut off. Return None if the pack is absent."""
    if (data := store.get_range(pack_name(pack), 0, max(place.end for place in live.values()))) is None:
        return None
    members = {name: data[place.offset : place.end] for name, place in live.items() if place.end <= len(data)}
    return write_pack(store, members, copy_of=pack) if members else {}
