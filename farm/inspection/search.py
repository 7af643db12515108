"""Finds entries by a kernel's name, by the start of any digest of theirs, or by the name that another tool gave."""

import re
from dataclasses import dataclass
from datetime import UTC, datetime

from sqlalchemy import ColumnElement, Connection, select

from cache.bulk import among
from cache.database import Database
from cache.keys import key_of
from cache.namespaces import parts_of_name
from cache.records import FARM, NAMESPACES
from cache.schema import entries, entry_blobs, entry_details, last_builds

MAX_RESULTS = 200
MIN_DIGITS = 6


@dataclass(frozen=True)
class Found:
    key: str
    namespace: str
    name: str | None
    target: str | None
    size: int
    last_used_at: datetime


def search(database: Database, text: str) -> list[Found]:
    """One more than `MAX_RESULTS` means that there are others."""
    cached = select(last_builds.c.key, last_builds.c.kernel).join(entries, entries.c.key == last_builds.c.key)
    # Several projects may have built the same entry under the same name.
    columns = (last_builds.c.kernel, last_builds.c.target, last_builds.c.key)
    by_name = cached.where(last_builds.c.kernel.icontains(text, autoescape=True)).group_by(*columns)
    with database.reading() as connection:
        named = connection.execute(by_name.order_by(*columns).limit(MAX_RESULTS + 1))
        wanted: list[tuple[str, str | None]] = list(named.tuples())
        exact = [key_of(parts_of_name(namespace, text.strip("/"))) for namespace in NAMESPACES if namespace != FARM]
        others = sorted(_keys_by_digest(connection, text) | set(exact))
        query = select(entries, entry_details.c.parts).join(entry_details)
        rows = {row.key: row for row in connection.execute(query.where(among(entries.c.key, [*others, *dict(wanted)])))}
        if others := [key for key in others if key in rows and key not in dict(wanted)]:
            names = dict(connection.execute(cached.where(among(last_builds.c.key, others))).all())
            wanted = [(key, names.get(key)) for key in others] + wanted
    return [
        Found(
            key,
            row.namespace,
            name or row.parts.get("name"),
            row.parts.get("target"),
            sum(row.sizes.values()),
            datetime.fromtimestamp(row.last_used_at, UTC),
        )
        for key, name in wanted[: MAX_RESULTS + 1]
        if (row := rows.get(key))
    ]


def _keys_by_digest(connection: Connection, text: str) -> set[str]:
    if not (match := re.fullmatch(rf"(?:sha256:)?([0-9a-f]{{{MIN_DIGITS},64}})", text.lower())):
        return set()

    def starting(key: ColumnElement[str], digest: ColumnElement[str]) -> set[str]:
        return set(
            connection.scalars(select(key).where(digest >= match[1], digest < f"{match[1]}g").limit(MAX_RESULTS + 1))
        )

    return (
        starting(entries.c.key, entries.c.key)
        | starting(entry_blobs.c.key, entry_blobs.c.digest)
        | starting(entry_details.c.key, entry_details.c.source)
    )
