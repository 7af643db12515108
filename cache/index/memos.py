"""What is remembered under keys over a source's exact bytes: its canonical form, and diagnostics."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection, Table, select

from cache.index import schema
from cache.index.bulk import among, insert_rows


@dataclass(frozen=True)
class Memo:
    table: Table
    column: str

    def recall(self, connection: Connection, keys: Collection[str]) -> dict[str, Any]:
        key = self.table.c.source_key
        query = select(key, self.table.c[self.column]).where(among(key, keys))
        return dict(connection.execute(query).all()) if keys else {}

    def remember(self, connection: Connection, values: Mapping[str, Any], now: float) -> None:
        rows = [{"source_key": key, self.column: value, "created_at": now} for key, value in values.items()]
        insert_rows(connection, self.table, rows, present="keep")


CANONICAL_FORMS = Memo(schema.canonical_forms, "ir")
DIAGNOSTICS = Memo(schema.diagnostics, "failure")
