"""Lists a namespace's entries, or finds some by a kernel's name, a digest, or the name that another tool gave."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from sqlalchemy import Connection, Select, Text, func, literal, select, type_coerce, union

from cache.index.bulk import among
from cache.index.database import Database
from cache.index.schema import entries, entry_blobs, entry_details, entry_names
from cache.keys import key_of
from cache.namespaces import parts_of_name
from cache.records import FARM, INTERMEDIATE, TOOL_NAMESPACES
from farm.inspection.builds import NAME_TABLES
from workers.spec.links import LINK, LINK_FILES

PAGE_ENTRIES = 200
# The start of a digest needs this many digits to be searched for.
MIN_DIGITS = 6
# A digest may come with a path or `sha256:` before it, and Bazel prints a size after it. The first group is a
# digest with such a size. The second is the start of a hexadecimal digest, or a tool's long one in another base.
_DIGEST = re.compile(rf"(?:.*?[/:])??(?:([0-9a-f]{{64}})/\d+|([0-9a-f]{{{MIN_DIGITS},64}}|[0-9a-z]{{30,}}))")
# These match the name of a link's symbol or of one of its files, and capture the kernel's identifier.
_LINKED = [re.compile(re.escape(each).replace(r"\{\}", r"(\w+)")) for each in (*LINK_FILES.values(), "farm_{}")]
_ENTRIES = select(entries, entry_details.c.parts, entry_details.c.created_at).select_from(entries.join(entry_details))
_NO_NAME = literal("", Text).label("kernel")


@dataclass(frozen=True)
class SearchHit:
    key: str
    namespace: str
    name: str | None
    target: str | None
    size: int
    created_at: datetime
    last_used_at: datetime
    # This is true if the kernel has been built from something else since.
    is_earlier: bool


@dataclass(frozen=True)
class SearchPage:
    entries: list[SearchHit]
    has_more: bool


def search(database: Database, text: str, namespace: str = "", page: int = 1) -> SearchPage:
    """Return one page, counting from 1, of the entries that match `text`, ordered by name and then newest first.

    Without `text`, it lists all entries, with the last used first.
    """
    if text:
        matches = union(*_by_name(text), *_by_digest(text)).subquery()
        query = _ENTRIES.join(matches, matches.c.key == entries.c.key).add_columns(matches.c.kernel)
        query = query.order_by(matches.c.kernel, entry_details.c.created_at.desc(), entries.c.key)
    else:
        query = _ENTRIES.add_columns(_NO_NAME).order_by(entries.c.last_used_at.desc(), entries.c.key)
    if namespace:
        query = query.where(entries.c.namespace == namespace)
    with database.reading() as connection:
        # One row more than the page is read, to tell whether another page follows.
        rows = connection.execute(query.offset((page - 1) * PAGE_ENTRIES).limit(PAGE_ENTRIES + 1)).all()
        keys = {row.key for row in rows if row.namespace == FARM}
        named, latest = (_names_in(connection, table, keys) for table in NAME_TABLES)
    # An entry that was found by a digest goes by a name that still leads to it, if it has one. The last pair for a
    # key wins, so a name from `last_builds` outranks one from `entry_names`.
    names = dict(sorted(named) + sorted(latest))
    hits = {}
    for row in rows[:PAGE_ENTRIES]:
        kernel, target = row.kernel or names.get(row.key), row.parts.get("target")
        hits[row.key, kernel] = SearchHit(
            row.key,
            row.namespace,
            kernel or row.parts.get("name") or (piece_name(row.parts) if row.namespace == INTERMEDIATE else None),
            target,
            sum(row.sizes.values()),
            datetime.fromtimestamp(row.created_at, UTC),
            datetime.fromtimestamp(row.last_used_at, UTC),
            is_earlier=bool(kernel) and target != LINK and (row.key, kernel) not in latest,
        )
    return SearchPage(list(hits.values()), len(rows) > PAGE_ENTRIES)


def piece_name(parts: Mapping[str, str]) -> str:
    """Name an entry of the namespace `intermediate`. A kernel's symbol holds the same digits."""
    if "kernel" in parts:
        return f"A model's kernel {parts['kernel'][:16]}"
    return "A model's host code" if "host" in parts else "A model's plan"


def _names_in(connection: Connection, table: Any, keys: Collection[str]) -> set[tuple[str, str]]:
    query = select(table.c.key, table.c.kernel).where(among(table.c.key, keys))
    return {(key, kernel) for key, kernel in connection.execute(query)} if keys else set()


def _by_name(text: str) -> list[Select[Any]]:
    """Build queries for entries by name. Each selects keys, and the kernel's name that matched or an empty one."""
    queries = [
        select(table.c.key, table.c.kernel).where(table.c.kernel.icontains(text, autoescape=True))
        for table in NAME_TABLES
    ]
    if linked := next(filter(None, (pattern.fullmatch(text) for pattern in _LINKED)), None):
        # An identifier has an underscore for any other sign in the kernel's name, which is just what LIKE makes of one.
        is_link = type_coerce(entry_details.c.parts, Text).contains(f'"{LINK}"')
        links = select(entry_names).join(entry_details, entry_details.c.key == entry_names.c.key)
        queries.append(links.where(entry_names.c.kernel.ilike(linked[1]), is_link))
    # Another tool's entry is found only by its whole name, which is hashed into its key.
    exact = [key_of(parts_of_name(namespace, text.strip("/"))) for namespace in TOOL_NAMESPACES]
    return [*queries, select(entries.c.key, _NO_NAME).where(among(entries.c.key, exact))]


def _by_digest(text: str) -> list[Select[Any]]:
    """Build queries like those of `_by_name`, for entries whose key, blob, source or tool's name has this digest."""
    if not (match := _DIGEST.fullmatch(text.lower())):
        return []
    digits = match[1] or match[2]
    # Tools put folders before their own digests, and some make folders of the first digits.
    tools_name = func.replace(type_coerce(entry_details.c.parts, Text), "/", "", type_=Text)
    in_name = select(entries.c.key, _NO_NAME).join(entry_details).where(entries.c.namespace != FARM)
    digests = [(entries, "key"), (entry_blobs, "digest"), (entry_details, "source")]
    return [
        in_name.where(tools_name.icontains(digits)),
        *(
            select(table.c.key, _NO_NAME).where(table.c[column] >= digits, table.c[column] < f"{digits}g")
            for table, column in digests
        ),
    ]
