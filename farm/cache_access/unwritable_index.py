"""Maintenance of a local cache whose index cannot be written, done on a temporary copy of that index."""

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from cache.entries import Cache
from cache.errors import Locked, Unwritable
from cache.index.sqlite import SqliteReader
from cache.stores.urls import open_store
from farm.cache_access.connections import connect_cache
from farm.files.scratch import Scratch
from farm.spec.locations import Locations

Outcome = TypeVar("Outcome")


def inspect_cache(locations: Locations, work: Callable[[Cache], Outcome]) -> Outcome:
    """Runs work whose changes to the index may be lost, such as statistics or an export."""
    try:
        return _in_place(locations, work)
    except Unwritable:
        if not (isinstance(locations.index, Path) and locations.index.is_file()):
            raise
    with _on_a_copy(locations) as cache:
        return work(cache)


def make_room(locations: Locations, collect: Callable[[Cache], Outcome]) -> Outcome:
    """Runs a garbage collection, even on a disk that is too full for SQLite to write down what is being removed.

    The files are then removed first. Their rows do no harm meanwhile, since an entry without its blobs is a miss.
    """
    try:
        return _in_place(locations, collect)
    except Unwritable as error:
        is_ours = isinstance(locations.index, Path) and os.access(locations.index, os.W_OK)
        if isinstance(error, Locked) or not is_ours or open_store(locations.store).is_remote:
            raise
    with _on_a_copy(locations) as cache:
        outcome = collect(cache)
    with contextlib.suppress(Unwritable):
        _in_place(locations, collect)
    return outcome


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
