"""A table's columns: making and widening them, and spelling values for them."""

import hashlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from psycopg import errors, sql

from streamjoin.connectors import column_types
from streamjoin.connectors.column_types import EXACT, INSTANT
from streamjoin.connectors.destination import Layout
from streamjoin.connectors.postgres.connection import Connection
from streamjoin.data import columns, numbers
from streamjoin.formats import times
from streamjoin.kernels.arrays import Flags

# Comments on the columns that we made, and may change. The second is text until a value comes.
_OURS, _UNDECIDED = "Typed by streamjoin", "To be typed by streamjoin"
# In such a comment, before the name in the results, if the column has another.
_FROM = ", from "
_LONGEST_NAME = 63
_SYSTEM_COLUMNS = {"tableoid", "xmin", "xmax", "cmin", "cmax", "ctid"}
_NAMES: dict[pl.DataType, str] = {
    pl.Int64(): "bigint",
    pl.Float64(): "double precision",
    EXACT: "numeric",
    pl.Boolean(): "boolean",
    pl.String(): "text",
    INSTANT: "timestamp with time zone",
    columns.JSON(): "jsonb",
}
_DTYPES = {name: dtype for dtype, name in _NAMES.items()} | {
    "integer": pl.Int64(),
    "smallint": pl.Int64(),
    "real": pl.Float64(),
    "json": columns.JSON(),
}


class Column(NamedTuple):
    type: str
    comment: str | None
    # Of one that we made: its name in the results, in quotes.
    origin: str | None

    @staticmethod
    def of(name: str, kind: str, comment: str | None) -> "Column":
        note, _, origin = (comment or "").partition(_FROM)
        return Column(kind, note, (origin or repr(name)) if note in (_OURS, _UNDECIDED) else None)


def _allowed(name: str, length: int = _LONGEST_NAME) -> str:
    """A valid column name: at most 63 bytes, without NUL, not empty, and no system column's."""
    short = name.replace("\0", "_").encode()[:length].decode(errors="ignore")
    return short + "_" * (not short or short in _SYSTEM_COLUMNS)


def _type_name(dtype: pl.DataType) -> str:
    if dtype in _NAMES:
        return _NAMES[dtype]
    if dtype.is_decimal() or dtype in (pl.UInt64, pl.Int128, pl.UInt128):
        return "numeric"
    if isinstance(dtype, pl.Datetime):
        return _NAMES[INSTANT]
    if dtype.is_numeric():
        return "bigint" if dtype.is_integer() else "double precision"
    others: dict[Any, str] = {pl.Date: "date", pl.Time: "time", pl.Duration: "interval"}
    return "jsonb" if dtype.is_nested() else others.get(dtype.base_type(), "text")


class Table:
    def __init__(self, connection: Connection, name: sql.Identifier, layout: Layout) -> None:
        self._connection, self.name, self._layout = connection, name, layout
        # None while there is no such table.
        self.columns: dict[str, Column] | None = None

    async def load(self) -> None:
        found = await self._connection.execute(
            """SELECT nspname, relname, attname, format_type(atttypid, NULL),
                      col_description(attrelid, attnum)
               FROM pg_attribute JOIN pg_class c ON c.oid = attrelid
               JOIN pg_namespace n ON n.oid = relnamespace
               WHERE attrelid = to_regclass(%s) AND NOT attisdropped
               AND (attnum > 0 OR attname = 'tableoid') ORDER BY attnum""",
            [self.name.as_string()],
        )
        self.columns = None
        if rows := await found.fetchall():
            # Without its schema, a table called `point` would be taken for the type.
            self.name = sql.Identifier(*rows[0][:2])
            self.columns = {row[2]: Column.of(*row[2:]) for row in rows if row[2] != "tableoid"}

    def stored(self, name: str) -> str:
        """The table's column for a column of results. If two names would clash, one gets a hash."""
        own = (self.columns or {}).get(allowed := _allowed(name))
        if not own or own.origin is None or (own.origin == repr(name)):
            return allowed
        mark = hashlib.sha256(name.encode()).hexdigest()[:8]
        return f"{_allowed(name, _LONGEST_NAME - len(mark) - 1)}_{mark}"

    async def _run(self, template: str, *parts: sql.Composable) -> Any:
        return await self._connection.execute(sql.SQL(template).format(*parts))

    async def extend(self, rows: pl.DataFrame) -> None:
        """Make the table and the columns that these rows need."""
        if self.columns is None:
            await self._run("CREATE TABLE {} ()", self.name)
            await self.load()
        assert self.columns is not None
        for column in rows:
            own = self.columns.get(name := self.stored(column.name))
            if own and (own.comment != _UNDECIDED or column.null_count() == len(column)):
                continue
            dtype = column_types.natural(column, self._layout)
            kind = _type_name(dtype)
            if own:
                kind = kind if await self._retype(name, kind) else own.type
            elif not await self._add(name, kind):
                continue
            note = _UNDECIDED if dtype == pl.Null else _OURS
            note += f"{_FROM}{column.name!r}" * (name != column.name)
            await self._run(
                "COMMENT ON COLUMN {}.{} IS {}", self.name, sql.Identifier(name), sql.Literal(note)
            )
            self.columns[name] = Column.of(name, kind, note)

    async def _add(self, name: str, kind: str) -> bool:
        try:
            async with self._connection.transaction():
                await self._run(
                    "ALTER TABLE {} ADD {} {}", self.name, sql.Identifier(name), sql.SQL(kind)
                )
        except errors.TooManyColumns:
            return False
        return True

    async def widen(self, column: pl.Series) -> bool:
        """Widen a column's type for values that do not fit it. Returns whether it did."""
        assert self.columns is not None
        own = self.columns.get(name := self.stored(column.name))
        if not own or own.comment != _OURS or not (dtype := _DTYPES.get(own.type)):
            return False
        wider = column_types.widened(dtype, column, self._layout)
        if dtype == pl.Int64 and wider == pl.Float64:
            large = await self._run(
                "SELECT FROM {} WHERE abs({}::numeric) > {} LIMIT 1",
                self.name,
                sql.Identifier(name),
                sql.Literal(numbers.EXACT_FLOATS),
            )
            wider = EXACT if large.rowcount else wider
        if wider == dtype or not await self._retype(name, _NAMES[wider]):
            return False
        await self.load()
        return True

    async def _retype(self, name: str, kind: str) -> bool:
        """Change a column's type. Returns False if it cannot, as when a view depends on it."""
        try:
            async with self._connection.transaction():
                await self._run(
                    "ALTER TABLE {0} ALTER {1} TYPE {2} USING {1}::text::{2}",
                    self.name,
                    sql.Identifier(name),
                    sql.SQL(kind),
                )
        except (errors.FeatureNotSupported, errors.InsufficientPrivilege, errors.DataError):
            return False
        return True

    def spelt(self, rows: pl.DataFrame) -> tuple[pl.DataFrame, Mapping[str, Flags]]:
        """Values as the server reads them, and by column, those that it would change or refuse."""
        assert self.columns is not None
        made, unfit = dict[str, pl.Series](), dict[str, Flags]()
        for column in rows:
            if (own := self.columns.get(name := self.stored(column.name))) and name not in made:
                values, flagged = _spelt(column, own.type, self._layout)
                made[name] = values.alias(name)
            else:
                flagged = columns.flags(column.is_not_null())
            unfit |= {column.name: flagged} if flagged.any() else {}
        return columns.frame(made.values(), len(rows)), unfit

    def reason(self, name: str) -> str:
        assert self.columns is not None
        if own := self.columns.get(self.stored(name)):
            return f"not {own.type}: {name}"
        return "refused by the table: it has room for no more columns"


def _spelt(column: pl.Series, kind: str, layout: Layout) -> tuple[pl.Series, Flags]:
    none, dtype = np.zeros(len(column), np.bool_), _DTYPES.get(kind, pl.String())
    if column.name in layout.times and kind.startswith(("timestamp", "date")):
        instants, unfit = column_types.fitted(column, INSTANT, layout)
        values = instants.to_physical().fill_null(0).to_numpy() * 1_000
        texts = times.write(column.name, values, "iso", layout.timezone)
        return columns.without(texts, instants.is_null().to_numpy()), unfit
    if column.dtype == pl.Duration:
        return column.dt.total_microseconds().cast(pl.String) + " microseconds", none
    if dtype in (pl.String, INSTANT) or (dtype == EXACT and column.dtype.is_numeric()):
        return columns.text(column.fill_nan(None) if column.dtype.is_float() else column), none
    return column_types.fitted(column, dtype, layout)
