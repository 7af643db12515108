"""The index in SQLite."""

import fcntl
import sqlite3
from pathlib import Path

from sqlalchemy import URL, Connection, create_engine, event

from cache.database import LOCK_SECONDS, Database
from cache.errors import CacheError, DiskFull, Outage

_KINDS = {sqlite3.SQLITE_FULL: DiskFull, sqlite3.SQLITE_BUSY: Outage}


class SqliteDatabase(Database):
    def __init__(self, path: Path, *, is_durable: bool = False) -> None:
        """Unless it `is_durable`, a power cut may lose the last commits, though it damages nothing."""
        url = URL.create("sqlite", database=str(path.absolute()))
        options = {"timeout": LOCK_SECONDS, "isolation_level": None}
        # One for each of a server's threads: opening one means reading the schema again.
        super().__init__(create_engine(url, connect_args=options, pool_size=48, max_overflow=-1), str(path))

        @event.listens_for(self._engine, "connect")
        def configure(connection: sqlite3.Connection, _: object) -> None:
            connection.execute("PRAGMA foreign_keys = ON")
            connection.execute(f"PRAGMA synchronous = {'FULL' if is_durable else 'NORMAL'}")

        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            # SQLite does not wait for another process when it changes its journal mode.
            with path.with_name(f"{path.name}.lock").open("a") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                if not self._is_current():
                    with self.reading() as connection:
                        connection.exec_driver_sql("PRAGMA journal_mode = WAL")
                    self._upgrade()
        except OSError as error:
            raise CacheError(f"cannot open the index {path}: {error.strerror}") from error

    def _take_turn(self, connection: Connection) -> None:
        connection.exec_driver_sql("BEGIN IMMEDIATE")

    def _kind_of(self, error: BaseException) -> type[CacheError]:
        return _KINDS.get(getattr(error, "sqlite_errorcode", 0), CacheError)
