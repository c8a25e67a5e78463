"""Inserts many rows at once."""

from collections.abc import Sequence
from typing import Any

import sqlalchemy as sql


def _converted(column: sql.Column[Any], values: Sequence[Any], dialect: sql.Dialect) -> Sequence[Any]:
    """The values as the column's type hands them to the driver. Most repeat, so each is converted once."""
    convert = column.type.dialect_impl(dialect).bind_processor(dialect)
    if convert is None:
        return values
    keys = list(map(repr, values)) if hasattr(values[0], "items") else values
    known = {key: convert(value) for key, value in dict(zip(keys, values, strict=True)).items()}
    return [known[key] for key in keys]


def insert_many(
    connection: sql.Connection, table: sql.Table, names: Sequence[str], rows: Sequence[Sequence[Any]]
) -> None:
    if connection.dialect.name != "sqlite":
        connection.execute(table.insert(), [dict(zip(names, row, strict=True)) for row in rows])
        return
    # SQLite is so quick that most of the time would go on SQLAlchemy's handling of each cell.
    cells = dict(zip(names, zip(*rows, strict=True), strict=True))
    columns = [_converted(column, cells[column.name], connection.dialect) for column in table.columns]
    connection.exec_driver_sql(str(table.insert().compile(connection)), list(zip(*columns, strict=True)))
