"""Selects, inserts and updates any number of rows in one call, in both SQLite and PostgreSQL.

A list of values travels as one JSON parameter, so there is no limit on its length and the statement's text is constant.
Rows travel to PostgreSQL in the same way, in one round trip.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, Literal, TypeVar

from sqlalchemy import Boolean, ColumnElement, Connection, Table, Text, bindparam, literal
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler
from sqlalchemy.sql.functions import FunctionElement

from cache.index.schema import Json, as_json

Item = TypeVar("Item")
# All rows of one statement have the same columns.
Rows = Sequence[Mapping[str, Any]]


def batches(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    """Split items into lists of at most `size`."""
    rest = iter(items)
    while batch := list(islice(rest, size)):
        yield batch


class _Among(FunctionElement[bool]):
    inherit_cache = True
    type = Boolean()


@compiles(_Among, "sqlite")
def _among_in_sqlite(element: _Among, compiler: SQLCompiler, **options: Any) -> str:
    column, values = (compiler.process(clause, **options) for clause in element.clauses)
    return f"({column} IN (SELECT value FROM json_each({values})))"


@compiles(_Among, "postgresql")
def _among_in_postgresql(element: _Among, compiler: SQLCompiler, **options: Any) -> str:
    column, values = (compiler.process(clause, **options) for clause in element.clauses)
    return f"({column} = ANY (ARRAY(SELECT json_array_elements_text(CAST({values} AS json)))))"


def _among(column: ColumnElement[str], json_list: ColumnElement[str]) -> ColumnElement[bool]:
    # SQLite's dialect appends "= 1" to a boolean that is not a comparison, which hides the index from its planner.
    return _Among(column, json_list).as_comparison(1, 2)


def among(column: ColumnElement[str], values: Iterable[str]) -> ColumnElement[bool]:
    """Build the condition `column IN values`, for any number of values."""
    return _among(column, literal(as_json(list(values)), Text))


def among_parameter(column: ColumnElement[str]) -> ColumnElement[bool]:
    """Build `among` for a statement that is made once, and is given its values later by `as_parameter`."""
    return _among(column, bindparam("among", type_=Text))


def as_parameter(values: Iterable[str]) -> dict[str, str]:
    return {"among": as_json(list(values))}


def starts_with(column: ColumnElement[str], digits: str) -> ColumnElement[bool]:
    """Build the condition that a column of digests starts with these digits, in a form that can use an index."""
    # "g" sorts after every hexadecimal digit.
    return (column >= digits) & (column < f"{digits}g")


def insert_rows(
    connection: Connection, table: Table, rows: Rows, present: Literal["error", "keep", "replace"] = "error"
) -> None:
    """Insert rows. `present` says what becomes of an existing row with the same primary key."""
    if not rows:
        return
    names = ", ".join(f'"{name}"' for name in rows[0])
    keys = ", ".join(f'"{column.name}"' for column in table.primary_key)
    conflict = {
        "error": "",
        "keep": "ON CONFLICT DO NOTHING",
        "replace": f"ON CONFLICT ({keys}) DO UPDATE SET {_assignments(table, rows, 'excluded')}",
    }[present]
    # Without a WHERE clause, SQLite would parse the ON of ON CONFLICT as part of a join.
    _run(connection, table, rows, f"INSERT INTO {table.name} ({names}) SELECT {names} FROM {{}} WHERE true {conflict}")


def update_rows(connection: Connection, table: Table, rows: Rows) -> None:
    """Update rows. Each holds its primary key and the columns to set."""
    if rows:
        is_same = " AND ".join(f'{table.name}."{key.name}" = given."{key.name}"' for key in table.primary_key)
        assignments = _assignments(table, rows, "given")
        _run(connection, table, rows, f"UPDATE {table.name} SET {assignments} FROM {{}} WHERE {is_same}")


def _assignments(table: Table, rows: Rows, origin: str) -> str:
    return ", ".join(f'"{name}" = {origin}."{name}"' for name in rows[0] if not table.c[name].primary_key)


def _run(connection: Connection, table: Table, rows: Rows, statement: str) -> None:
    """Execute `statement` with its `{}` replaced by a table, named `given`, that holds the rows."""
    if json_columns := [name for name in rows[0] if isinstance(table.c[name].type, Json)]:
        # Raw SQL bypasses the column's type, which would have serialized these values.
        rows = [{**row, **{name: as_json(row[name]) for name in json_columns if row[name] is not None}} for row in rows]
    if connection.dialect.name == "postgresql":
        given = f"json_populate_recordset(NULL::{table.name}, %s::json) AS given"
        connection.exec_driver_sql(statement.format(given), (as_json(rows),))
    else:
        # SQLite is in this process, so a statement for each row costs no round trip.
        given = f"""(SELECT {", ".join(f':{name} AS "{name}"' for name in rows[0])}) AS given"""
        connection.exec_driver_sql(statement.format(given), list(rows))
