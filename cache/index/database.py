"""`Database`, which hands out transactions on the index and keeps it at the current schema."""

import abc
import contextlib
import time
from collections.abc import Iterator
from pathlib import Path

from sqlalchemy import Connection, Engine, exc, inspect, text

from cache.errors import CacheError
from cache.index.schema import REVISION, metadata

# A writer waits this long for the write lock.
LOCK_SECONDS = 60


class Database(abc.ABC):
    """An index, in which one write lock covers everything, in PostgreSQL as in SQLite.

    Writers work in batches, so the lock costs little, and no two can race. Readers never wait for it. The database's
    errors come out as `CacheError`.
    """

    def __init__(self, engine: Engine, name: str, writer: Engine | None = None) -> None:
        """Write transactions take their connections from `writer`, if there is one."""
        self.name = name
        self._engine = engine
        self._writer = writer or engine

    def clock(self) -> float:
        """Return the time by a clock that all who share the index agree on."""
        return time.time()

    @contextlib.contextmanager
    def reading(self) -> Iterator[Connection]:
        """Open a connection that takes no lock. It is no snapshot: each statement sees the latest commits."""
        with self._connection(self._engine) as connection:
            yield connection

    @contextlib.contextmanager
    def writing(self) -> Iterator[Connection]:
        """Open a transaction that holds the write lock. It commits at the end, or rolls back on an exception."""
        with self._connection(self._writer) as connection:
            self._lock_for_writing(connection)
            yield connection

    def close(self) -> None:
        self._engine.dispose()
        self._writer.dispose()

    @abc.abstractmethod
    def _lock_for_writing(self, connection: Connection) -> None:
        """Wait for the other writers, and keep them out until this transaction ends."""

    @abc.abstractmethod
    def _error_class(self, error: BaseException) -> type[CacheError]:
        """Choose the kind of `CacheError` for an exception of sqlite3's or psycopg's."""

    @contextlib.contextmanager
    def _connection(self, engine: Engine) -> Iterator[Connection]:
        try:
            with engine.begin() as connection:
                yield connection
        except (exc.DBAPIError, exc.TimeoutError) as error:
            # SQLAlchemy's own message would quote the statement and its values.
            cause = getattr(error, "orig", error)
            reason = str(cause).strip().partition("\n")[0]
            raise self._error_class(cause)(f"cannot use the index {self.name}: {reason}") from None

    def _is_current(self) -> bool:
        with self.reading() as connection:
            is_versioned = inspect(connection).has_table("alembic_version")
            return is_versioned and connection.scalar(text("SELECT version_num FROM alembic_version")) == REVISION

    def _upgrade(self) -> None:
        if not self._create():
            self._migrate()

    def _create(self) -> bool:
        """Create all tables if the index is empty, and return whether it was.

        This avoids Alembic, whose import takes longer than a whole warm build.
        """
        with self.writing() as connection:
            if inspect(connection).get_table_names():
                return False
            metadata.create_all(connection, checkfirst=False)
            connection.execute(text("CREATE TABLE alembic_version (version_num VARCHAR(32) NOT NULL PRIMARY KEY)"))
            connection.execute(text("INSERT INTO alembic_version VALUES (:revision)"), {"revision": REVISION})
        return True

    def _migrate(self) -> None:
        from alembic import command, config, util

        settings = config.Config()
        settings.set_main_option("script_location", str(Path(__file__).with_name("migrations")).replace("%", "%%"))
        with self.writing() as settings.attributes["connection"]:
            try:
                command.upgrade(settings, REVISION)
            except util.CommandError:
                raise CacheError(f"the index {self.name} was written by a later kernel-farm: upgrade") from None
