"""Opens a cache, and turns what goes wrong below this layer into public errors."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from cache.entries import Cache
from cache.errors import CacheError, MissingBlob
from cache.index.database import LOCK_SECONDS, Database
from cache.index.postgres import PostgresDatabase
from cache.index.sqlite import SqliteDatabase
from cache.pairing import pair
from cache.stores.urls import open_store
from farm.errors import ArtifactError, FarmUnavailable
from farm.spec.locations import Locations
from workers.spec.faults import PoolFault

# A build can do without writing to a local cache, so it waits only this long for a writer that has stopped.
BUILD_PATIENCE_SECONDS = 5


@contextlib.contextmanager
def public_errors() -> Iterator[None]:
    try:
        yield
    except (CacheError, PoolFault) as error:
        raise FarmUnavailable(str(error)) from None
    except MissingBlob as error:
        raise ArtifactError(str(error)) from None


def open_database(locations: Locations, *, is_durable: bool = False) -> Database:
    with public_errors():
        return _connect_database(locations, is_durable, LOCK_SECONDS)


def open_cache(locations: Locations, *, is_durable: bool = False, pair_anew: bool = False) -> Cache:
    with public_errors():
        return connect_cache(locations, is_durable=is_durable, pair_anew=pair_anew)


def connect_cache(
    locations: Locations, *, is_durable: bool = False, pair_anew: bool = False, patience: float = LOCK_SECONDS
) -> Cache:
    """Like `open_cache`, for a caller that tells the kinds of `CacheError` apart."""
    database = _connect_database(locations, is_durable, patience)
    with contextlib.ExitStack() as on_error:
        on_error.callback(database.close)
        pair(store := open_store(locations.store), database, anew=pair_anew)
        on_error.pop_all()
    return Cache(store, database)


def _connect_database(locations: Locations, is_durable: bool, patience: float) -> Database:
    if isinstance(locations.index, Path):
        return SqliteDatabase(locations.index, is_durable=is_durable, patience=patience)
    return PostgresDatabase(locations.index)
