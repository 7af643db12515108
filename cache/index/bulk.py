"""Selects, inserts and updates any number of rows in one call, in both SQLite and PostgreSQL.

A list of values travels as one JSON parameter, so there is no limit on its length and the statement's text is constant.
Rows travel to PostgreSQL in the same way, in one round trip, and to SQLite as the parameters of a VALUES list.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import Any, Literal, TypeVar

from sqlalchemy import Boolean, ColumnElement, Connection, Table, Text, bindparam, literal
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler
from sqlalchemy.sql.functions import FunctionElement

from cache.index.schema import Json, as_json

Item = TypeVar("Item")
# All rows of one statement have the same columns.
Rows = Sequence[Mapping[str, Any]]
# SQLite sets up temporary tables for each run of a statement, and Python gives up its global lock for each. So a
# statement has many rows. It is compiled once for each of these counts.
_ROWS_IN_A_STATEMENT = (128, 16, 1)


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
    names = list(rows[0])
    columns = [[row[name] for row in rows] for name in names]
    for position, name in enumerate(names):
        # Raw SQL bypasses the column's type, which would have serialized these values.
        if isinstance(table.c[name].type, Json):
            columns[position] = [None if value is None else as_json(value) for value in columns[position]]
    if connection.dialect.name == "postgresql":
        given = f"json_populate_recordset(NULL::{table.name}, %s::json) AS given"
        objects = [dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True)]
        connection.exec_driver_sql(statement.format(given), (as_json(objects),))
        return
    renamed = ", ".join(f'column{number} AS "{name}"' for number, name in enumerate(names, 1))
    values, left = chain.from_iterable(zip(*columns, strict=True)), len(rows)
    for count in _ROWS_IN_A_STATEMENT:
        runs, left = divmod(left, count)
        if runs:
            listed = ", ".join([f"({', '.join('?' * len(names))})"] * count)
            given = f"(SELECT {renamed} FROM (VALUES {listed})) AS given"
            parameters = [tuple(islice(values, count * len(names))) for _ in range(runs)]
            connection.exec_driver_sql(statement.format(given), parameters)
