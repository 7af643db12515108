"""Opens a cache, and turns what goes wrong below this layer into public errors."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from cache.database import Database
from cache.entries import Cache
from cache.errors import CacheError, MissingBlob
from cache.pairing import pair
from cache.postgres_database import PostgresDatabase
from cache.sqlite_database import SqliteDatabase
from cache.stores import open_store
from farm.errors import ArtifactError, FarmUnavailable
from farm.locations import Locations
from workers.faults import PoolFault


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
        if isinstance(locations.index, Path):
            return SqliteDatabase(locations.index, is_durable=is_durable)
        return PostgresDatabase(locations.index)


def open_cache(locations: Locations, *, is_durable: bool = False, pair_anew: bool = False) -> Cache:
    database = open_database(locations, is_durable=is_durable)
    with public_errors(), contextlib.ExitStack() as on_error:
        on_error.callback(database.close)
        pair(store := open_store(locations.store), database, anew=pair_anew)
        on_error.pop_all()
    return Cache(store, database)
