"""Named JSON values that describe the index as a whole, such as the id of its store."""

from typing import Any

from sqlalchemy import Connection, select

from cache.index.bulk import insert_rows
from cache.index.schema import facts


def read_fact(connection: Connection, name: str) -> Any:
    """Return the value of this name, or None if it was never written."""
    return connection.scalar(select(facts.c.value).where(facts.c.name == name))


def write_fact(connection: Connection, name: str, value: Any) -> None:
    insert_rows(connection, facts, [{"name": name, "value": value}], present="replace")
