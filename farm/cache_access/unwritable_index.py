"""Maintains a local cache whose SQLite index cannot be written, by working on a temporary copy of that index.

Each function first tries the index itself. On a full disk, work on the copy still deletes files from the real store.
The real index then keeps rows that do no harm, since an entry without its blobs is a miss.
"""

import contextlib
import logging
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from sqlalchemy import select

from cache.entries import Cache
from cache.errors import Locked, Unwritable
from cache.index.schema import entries
from cache.index.sqlite import SqliteReader
from cache.records import NAMESPACES
from cache.stores.urls import open_store
from farm.cache_access.connections import connect_cache
from farm.files.scratch import Scratch
from farm.spec.locations import Locations

Outcome = TypeVar("Outcome")
_log = logging.getLogger(__name__)


def inspect_cache(locations: Locations, work: Callable[[Cache], Outcome]) -> Outcome:
    """Run work whose changes to the index may be lost, such as statistics or an export."""
    try:
        return _in_place(locations, work)
    except Unwritable:
        if not (isinstance(locations.index, Path) and locations.index.is_file()):
            raise
    with _on_a_copy(locations) as cache:
        return work(cache)


def make_room(locations: Locations, collect: Callable[[Cache], Outcome]) -> Outcome:
    """Run a garbage collection, even on a disk that is too full for SQLite to record what is being removed."""
    try:
        return _in_place(locations, collect)
    except Unwritable as error:
        if not _deleting_may_help(locations, error):
            raise
    with _on_a_copy(locations) as cache:
        outcome = collect(cache)
    # The deletions may have made room for SQLite, in which case a second run brings the real index up to date.
    with contextlib.suppress(Unwritable):
        _in_place(locations, collect)
    return outcome


def purge_even_if_full(locations: Locations, purge: Callable[[Cache], Outcome]) -> Outcome:
    """Run a purge as `make_room` runs a collection, but raise if a purged entry can still hit afterwards.

    That happens if the purge frees too little for SQLite, and all the blobs of a purged entry belong to others too.
    """
    try:
        return _in_place(locations, purge)
    except Unwritable as error:
        if not _deleting_may_help(locations, error):
            raise
    with _on_a_copy(locations) as cache:
        before = _all_keys(cache)
        outcome = purge(cache)
        purged = before - _all_keys(cache)
    try:
        _in_place(locations, purge)
    except Unwritable as error:
        advice = "make room, and purge again"
        with _on_a_copy(locations) as cache:
            if any(cache.use(purged, namespace) for namespace in NAMESPACES):
                raise Unwritable(f"{error}, so a purged entry would still hit: {advice}") from None
        _log.warning("The entries are misses now, but the index is too full to forget them: %s.", advice)
    return outcome


def _deleting_may_help(locations: Locations, error: Unwritable) -> bool:
    """Tell a full disk from a held lock, a read-only index, and a store that is not on this machine."""
    is_writable_file = isinstance(locations.index, Path) and os.access(locations.index, os.W_OK)
    return is_writable_file and not isinstance(error, Locked) and not open_store(locations.store).is_remote


def _all_keys(cache: Cache) -> set[str]:
    with cache.database.reading() as connection:
        return set(connection.scalars(select(entries.c.key)))


def _in_place(locations: Locations, work: Callable[[Cache], Outcome]) -> Outcome:
    cache = connect_cache(locations)
    with contextlib.closing(cache.database):
        return work(cache)


@contextlib.contextmanager
def _on_a_copy(locations: Locations) -> Iterator[Cache]:
    with contextlib.closing(Scratch()) as scratch:
        SqliteReader(Path(locations.index)).copy_to(copy := scratch.path / "index.sqlite")
        cache = connect_cache(Locations(locations.store, copy))
        with contextlib.closing(cache.database):
            yield cache
