"""Memo tables, which are keyed by a source's exact bytes: its canonical form, and the compiler's diagnostics."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection, Table, select

from cache.index import schema
from cache.index.bulk import among, insert_rows


@dataclass(frozen=True)
class Memo:
    """A table that maps a `source_key` to the value in one column."""

    table: Table
    column: str

    def recall(self, connection: Connection, keys: Collection[str]) -> dict[str, Any]:
        """Return the value of each of these keys that has one."""
        key = self.table.c.source_key
        query = select(key, self.table.c[self.column]).where(among(key, keys))
        return dict(connection.execute(query).all()) if keys else {}

    def remember(self, connection: Connection, values: Mapping[str, Any], now: float) -> None:
        """Store values by key. A key that has a value already keeps it."""
        rows = [{"source_key": key, self.column: value, "created_at": now} for key, value in values.items()]
        insert_rows(connection, self.table, rows, present="keep")


CANONICAL_FORMS = Memo(schema.canonical_forms, "ir")
DIAGNOSTICS = Memo(schema.diagnostics, "failure")
