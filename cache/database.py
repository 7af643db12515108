"""The connection to the index, kept at the current schema."""

import contextlib
import fcntl
import sqlite3
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from sqlalchemy import URL, Connection, Table, create_engine, event, exc, inspect, text
from sqlalchemy.dialects import sqlite

from cache.errors import CacheError
from cache.schema import REVISION

_BUSY_SECONDS = 60
# Well under the number of parameters that any database takes in a statement.
_BATCH = 5000
Item = TypeVar("Item")


def batches(items: Iterable[Item]) -> Iterator[list[Item]]:
    everything = list(items)
    for start in range(0, len(everything), _BATCH):
        yield everything[start : start + _BATCH]


def insert_new(connection: Connection, table: Table, rows: Sequence[Mapping[str, Any]]) -> None:
    """Insert the rows that are not there yet."""
    if rows:
        connection.execute(sqlite.insert(table).on_conflict_do_nothing(), rows)


class Database:
    def __init__(self, path: Path) -> None:
        self._path = path
        url = URL.create("sqlite", database=str(path.absolute()))
        self._engine = create_engine(url, connect_args={"timeout": _BUSY_SECONDS, "isolation_level": None})
        event.listen(self._engine, "connect", _configure)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            # SQLite does not wait for another process when it changes its journal mode.
            with path.with_name(f"{path.name}.lock").open("a") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                self._upgrade()
        except OSError as error:
            raise CacheError(f"cannot open the index {path}: {error.strerror}") from error

    def reading(self) -> contextlib.AbstractContextManager[Connection]:
        return self._transaction("BEGIN")

    def writing(self) -> contextlib.AbstractContextManager[Connection]:
        """Takes the write lock at once: a reader that asks for it later is refused instead of made to wait."""
        return self._transaction("BEGIN IMMEDIATE")

    def close(self) -> None:
        self._engine.dispose()

    @contextlib.contextmanager
    def _transaction(self, opening: str) -> Iterator[Connection]:
        try:
            with self._engine.begin() as connection:
                connection.exec_driver_sql(opening)
                yield connection
        except exc.DatabaseError as error:
            raise CacheError(f"cannot use the index {self._path}: {error.orig}") from error

    def _upgrade(self) -> None:
        with self.reading() as connection:
            is_versioned = inspect(connection).has_table("alembic_version")
            if is_versioned and connection.scalar(text("SELECT version_num FROM alembic_version")) == REVISION:
                return
        # Importing Alembic takes longer than a whole warm build.
        from alembic import command, config, util

        with self._transaction("PRAGMA journal_mode = WAL"):
            pass
        settings = config.Config()
        settings.set_main_option("script_location", str(Path(__file__).with_name("migrations")).replace("%", "%%"))
        with self.writing() as settings.attributes["connection"]:
            try:
                command.upgrade(settings, REVISION)
            except util.CommandError:
                raise CacheError(f"the index {self._path} was written by a later kernel-farm: upgrade") from None


def _configure(connection: sqlite3.Connection, _: object) -> None:
    connection.execute("PRAGMA foreign_keys = ON")
    connection.execute("PRAGMA synchronous = NORMAL")
