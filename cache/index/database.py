"""The connection to the index, kept at the current schema."""

import abc
import contextlib
import time
from collections.abc import Iterator
from pathlib import Path

from sqlalchemy import Connection, Engine, exc, inspect, text

from cache.errors import CacheError
from cache.index.schema import REVISION, metadata

# How long a writer waits for its turn.
LOCK_SECONDS = 60


class Database(abc.ABC):
    """Writers take turns, in either database. They work in batches, so that costs little, and no two can race."""

    def __init__(self, engine: Engine, name: str) -> None:
        self.name = name
        self._engine = engine

    def clock(self) -> float:
        """The same for everyone who shares the index."""
        return time.time()

    @contextlib.contextmanager
    def reading(self) -> Iterator[Connection]:
        with self._connection() as connection:
            yield connection

    @contextlib.contextmanager
    def writing(self) -> Iterator[Connection]:
        with self._connection() as connection:
            self._take_turn(connection)
            yield connection

    def close(self) -> None:
        self._engine.dispose()

    @abc.abstractmethod
    def _take_turn(self, connection: Connection) -> None:
        """Wait for the other writers, and keep them out until this transaction ends."""

    @abc.abstractmethod
    def _kind_of(self, error: BaseException) -> type[CacheError]: ...

    @contextlib.contextmanager
    def _connection(self) -> Iterator[Connection]:
        try:
            with self._engine.begin() as connection:
                yield connection
        except (exc.DBAPIError, exc.TimeoutError) as error:
            # SQLAlchemy's own message would quote the statement and its values.
            cause = getattr(error, "orig", error)
            reason = str(cause).strip().partition("\n")[0]
            raise self._kind_of(cause)(f"cannot use the index {self.name}: {reason}") from None

    def _is_current(self) -> bool:
        with self.reading() as connection:
            is_versioned = inspect(connection).has_table("alembic_version")
            return is_versioned and connection.scalar(text("SELECT version_num FROM alembic_version")) == REVISION

    def _upgrade(self) -> None:
        if not self._create():
            self._migrate()

    def _create(self) -> bool:
        """A new index needs no migration, and importing Alembic takes longer than a whole warm build."""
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
