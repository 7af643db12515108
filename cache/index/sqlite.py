"""The index in SQLite: `SqliteDatabase` for normal use, and `SqliteReader` for a file that cannot be written."""

import contextlib
import fcntl
import os
import sqlite3
import time
from collections.abc import Iterator
from pathlib import Path

from sqlalchemy import URL, Connection, Engine, NullPool, create_engine, event, exc

from cache.errors import CacheError, DiskFull, Locked, Unwritable, error_for
from cache.index.database import LOCK_SECONDS, Database
from cache.index.fork_guard import FORK_GUARD
from cache.index.turns import Turns

_ERROR_CLASSES: dict[int, type[CacheError]] = {
    **dict.fromkeys((sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_SHMSIZE), DiskFull),
    **dict.fromkeys((sqlite3.SQLITE_BUSY, sqlite3.SQLITE_PROTOCOL), Locked),
    **dict.fromkeys((sqlite3.SQLITE_READONLY, sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_IOERR), Unwritable),
}

# Keys are hashes, so a batch of rows changes pages all over each index. With SQLite's small defaults, a page would be
# read, and copied from the log to the main file, again for nearly every transaction.
_WRITER_SETTINGS = {
    # A negative size is in KiB.
    "cache_size": -32 * 2**10,
    # This is in pages of 4 KiB.
    "wal_autocheckpoint": 10_000,
    "temp_store": "MEMORY",
}


class _Sqlite(Database):
    """What both share: no connection crosses a fork, and SQLite's result codes become kinds of `CacheError`."""

    def __init__(self, engine: Engine, path: Path, writer: Engine | None = None) -> None:
        super().__init__(engine, str(path), writer)
        self._path = path.absolute()
        FORK_GUARD.watch(self._engine)
        FORK_GUARD.watch(self._writer)

    def close(self) -> None:
        with FORK_GUARD.no_fork():
            super().close()

    @contextlib.contextmanager
    def _connection(self, engine: Engine) -> Iterator[Connection]:
        with FORK_GUARD.no_fork(), super()._connection(engine) as connection:
            yield connection

    def _error_class(self, error: BaseException) -> type[CacheError]:
        code = getattr(error, "sqlite_errorcode", 0)
        # The low byte of an extended result code is its primary code.
        return _ERROR_CLASSES.get(code) or _ERROR_CLASSES.get(code & 0xFF, CacheError)


class SqliteDatabase(_Sqlite):
    def __init__(self, path: Path, *, is_durable: bool = False, patience: float = LOCK_SECONDS) -> None:
        """Open the index, creating or migrating it if need be.

        Unless it `is_durable`, a power cut may lose the last commits, though it damages nothing. A writer raises
        `Locked` once the holder of the lock has written nothing for `patience` seconds. Behind a holder that goes on
        writing, it gives up after about `LOCK_SECONDS`.
        """
        url = URL.create("sqlite", database=str(path.absolute()))
        # With no isolation level, sqlite3 begins no transaction of its own, and `_lock_for_writing` begins each one.
        options = {"timeout": patience, "isolation_level": None}
        # The pool keeps a connection for each of a server's threads, since opening one reads the schema again.
        readers = create_engine(url, connect_args=options, pool_size=48, max_overflow=-1, pool_use_lifo=True)
        # This process's writers take turns with one connection. They would otherwise poll for SQLite's lock, with
        # sleeps of up to 0.1 s, and each would empty the others' page caches.
        writer = create_engine(url, connect_args=options, pool_size=1, max_overflow=-1)
        super().__init__(readers, path, writer)
        self._patience = patience
        self._writers = Turns(self.name, LOCK_SECONDS)

        @event.listens_for(writer, "connect")
        def configure(connection: sqlite3.Connection, _: object) -> None:
            connection.execute("PRAGMA foreign_keys = ON")
            connection.execute(f"PRAGMA synchronous = {'FULL' if is_durable else 'NORMAL'}")
            for name, value in _WRITER_SETTINGS.items():
                connection.execute(f"PRAGMA {name} = {value}")

        with contextlib.ExitStack() as on_error:
            on_error.callback(self.close)
            try:
                self._prepare(path)
            except OSError as error:
                raise error_for(error)(f"cannot open the index {path}: {error.strerror}") from error
            on_error.pop_all()

    @contextlib.contextmanager
    def writing(self) -> Iterator[Connection]:
        # A fork waits for the whole line, since the child would have none of the threads that stand in it.
        with FORK_GUARD.no_fork(), self._writers.turn(), super().writing() as connection:
            yield connection

    def _prepare(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.exists() and not os.access(path, os.W_OK, effective_ids=True):
            # SQLite would open it for reading, and leave log files of this user's that shut the index's owner out.
            raise Unwritable(f"cannot open the index {path}: it is read-only")
        if path.exists() and path.stat().st_size and self._is_current():
            return
        with FORK_GUARD.no_fork(), self._creating():
            if not path.exists():
                # SQLite's own mode for a new file is 644, whatever the umask allows. Its log files copy this one's.
                path.touch()
            if not self._is_current():
                with self.reading() as connection:
                    connection.exec_driver_sql("PRAGMA journal_mode = WAL")
                self._upgrade()

    @contextlib.contextmanager
    def _creating(self) -> Iterator[None]:
        """Hold a lock file, since SQLite does not wait for another process when it changes its journal mode."""
        with Path(f"{self._path}.lock").open("a") as lock:
            last_write, deadline = self._last_write(), time.monotonic() + self._patience
            while True:
                with contextlib.suppress(BlockingIOError):
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                if (latest := self._last_write()) != last_write:
                    last_write, deadline = latest, time.monotonic() + self._patience
                if time.monotonic() > deadline:
                    raise Locked(f"cannot open the index {self.name}: another process has locked it")
                time.sleep(0.01)
            yield

    def _lock_for_writing(self, connection: Connection) -> None:
        deadline = time.monotonic() + LOCK_SECONDS
        while True:
            last_write = self._last_write()
            try:
                connection.exec_driver_sql("BEGIN IMMEDIATE")
            except exc.OperationalError as error:
                # SQLite has already waited for `patience` seconds, so only a holder that made progress gets longer.
                if self._error_class(error.orig or error) is not Locked:
                    raise
                if self._last_write() == last_write or time.monotonic() > deadline:
                    self._writers.dismiss()
                    raise
            else:
                return

    def _last_write(self) -> int | None:
        """Return when the write-ahead log last changed, which tells a busy writer from a suspended one.

        Even one long transaction spills into the log as it goes.
        """
        try:
            return Path(f"{self._path}-wal").stat().st_mtime_ns
        except OSError:
            return None


class SqliteReader(_Sqlite):
    """Reads an index without creating a file or waiting for a lock. It may miss recent commits."""

    def __init__(self, path: Path) -> None:
        super().__init__(create_engine("sqlite://", creator=self._connect, poolclass=NullPool), path)

    def copy_to(self, path: Path) -> None:
        with self.reading() as connection:
            original = connection.connection.driver_connection
            assert original
            try:
                with contextlib.closing(sqlite3.connect(path)) as copy:
                    original.backup(copy)
            except sqlite3.Error as error:
                raise self._error_class(error)(f"cannot copy the index {self.name} to {path}: {error}") from None

    def _connect(self) -> sqlite3.Connection:
        """Read through the write-ahead log if its files can be used, or else read the main file alone."""
        uri = self._path.as_uri()
        if all(os.access(f"{self._path}-{log}", os.R_OK) for log in ("wal", "shm")):
            with contextlib.suppress(sqlite3.Error), contextlib.ExitStack() as on_error:
                on_error.callback((connection := sqlite3.connect(f"{uri}?mode=ro", timeout=0, uri=True)).close)
                # Connecting does not open the log, so this read is what shows whether the log can be used.
                connection.execute("PRAGMA schema_version").fetchall()
                on_error.pop_all()
                return connection
        return sqlite3.connect(f"{uri}?mode=ro&immutable=1", uri=True)

    def _lock_for_writing(self, connection: Connection) -> None:
        raise Unwritable(f"cannot write to the index {self.name}: it is read-only")
