"""The index in PostgreSQL, where the write lock is an advisory lock and the clock is the server's."""

import time
from typing import Any

from sqlalchemy import URL, Connection, create_engine, event, exc, make_url

from cache.errors import CacheError, DiskFull, Outage
from cache.index.database import LOCK_SECONDS, Database

# An advisory lock is named by an integer. Any would do, as long as all writers use the same.
_WRITERS_LOCK = int.from_bytes(b"farm", "big")
_DISK_FULL_SQLSTATE = "53100"
# The URL's own query overrides these connection parameters.
_DEFAULTS = {"connect_timeout": "5", "tcp_user_timeout": "30000", "keepalives_idle": "10", "application_name": "farm"}
_SESSION = {
    "lock_timeout": f"{LOCK_SECONDS}s",
    # A writer that froze, or whose machine vanished, loses the lock after this.
    "idle_in_transaction_session_timeout": "30s",
    # Every statement is written to use an index. The planner must not choose otherwise, since the queue's tables
    # outgrow their statistics within a second.
    **dict.fromkeys(("enable_seqscan", "enable_bitmapscan", "enable_hashjoin", "enable_mergejoin", "jit"), "off"),
}


class PostgresDatabase(Database):
    def __init__(self, address: str) -> None:
        url = _read_url(address)
        engine = create_engine(
            url.set(drivername="postgresql+psycopg", query={**_DEFAULTS, **url.query, "client_encoding": "utf8"}),
            # Statements are not prepared, since a prepared plan would suit the size that its tables had then.
            connect_args={"prepare_threshold": None},
            # A writer must see what was committed while it waited for the lock, whatever the server's default is.
            isolation_level="READ COMMITTED",
            pool_pre_ping=True,
            pool_size=8,
            max_overflow=12,
        )
        super().__init__(engine, f"postgresql://{url.host or ''}:{url.port or 5432}/{url.database or ''}")
        self._clock_offset = 0.0
        event.listen(engine, "connect", self._configure)
        if not self._is_current():
            self._upgrade()

    def clock(self) -> float:
        return time.time() + self._clock_offset

    def _configure(self, connection: Any, _: object) -> None:
        connection.execute("; ".join(f"SET {name} = '{value}'" for name, value in _SESSION.items()))
        self._set_clock(connection.execute("SELECT extract(epoch FROM clock_timestamp())").fetchone()[0])
        connection.commit()

    def _lock_for_writing(self, connection: Connection) -> None:
        waiting = f"SELECT extract(epoch FROM clock_timestamp()) FROM pg_advisory_xact_lock({_WRITERS_LOCK})"
        self._set_clock(connection.exec_driver_sql(waiting).scalar_one())

    def _set_clock(self, now: Any) -> None:
        self._clock_offset = float(now) - time.time()

    def _error_class(self, error: BaseException) -> type[CacheError]:
        """Count every error but a full disk as an outage, even a refused password."""
        return DiskFull if getattr(error, "sqlstate", None) == _DISK_FULL_SQLSTATE else Outage


def _read_url(address: str) -> URL:
    """Parse the URL. Refuse an unescaped `@`, with which part of a password would show in messages as the host."""
    try:
        url = make_url(address)
        if "@" not in f"{url.host}{url.database}":
            return url
    except (exc.ArgumentError, ValueError):
        pass
    raise CacheError(
        "the index's URL must look like postgresql://USER:PASSWORD@HOST:PORT/NAME, with %40 for an @ in it"
    )
