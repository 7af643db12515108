"""What is remembered under keys over a source's exact bytes: its canonical form, and diagnostics."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection, Table, select

from cache import schema
from cache.database import batches, insert_new


@dataclass(frozen=True)
class Memo:
    table: Table
    column: str

    def recall(self, connection: Connection, keys: Collection[str]) -> dict[str, Any]:
        key = self.table.c.source_key
        query = select(key, self.table.c[self.column])
        return {
            found: value for batch in batches(keys) for found, value in connection.execute(query.where(key.in_(batch)))
        }

    def remember(self, connection: Connection, values: Mapping[str, Any], now: float) -> None:
        rows = [{"source_key": key, self.column: value, "created_at": now} for key, value in values.items()]
        insert_new(connection, self.table, rows)


CANONICAL_FORMS = Memo(schema.canonical_forms, "ir")
DIAGNOSTICS = Memo(schema.diagnostics, "failure")
