"""A table as a destination: rows by COPY, retractions by DELETE, and the position with them."""

import asyncio
import io
import re
from collections import defaultdict
from collections.abc import Awaitable, Callable, Hashable
from contextlib import suppress

import numpy as np
import polars as pl
import psycopg
from psycopg import errors, sql

from streamjoin.connectors.destination import Destination, Layout, rejected
from streamjoin.connectors.outage import UnavailableError
from streamjoin.connectors.postgres.connection import Server, is_limit
from streamjoin.connectors.postgres.table import Table
from streamjoin.connectors.urls import Url
from streamjoin.data import columns, json_objects
from streamjoin.data.batch import Rejects
from streamjoin.kernels.arrays import Flags

_POSITIONS = "streamjoin_positions"
_ROWS_AT_ONCE = 8_192
# Of equal rows, one goes for each retraction. Columns that the retraction lacks may have been
# filled by the table's defaults, so they do not count, but the row with the fewest of them goes.
_DELETE = """
WITH given AS MATERIALIZED (SELECT * FROM json_populate_recordset(NULL::{table}, {rows})),
wanted AS (SELECT to_jsonb(ROW({given})) AS row, count(*) AS count FROM given GROUP BY 1),
found AS (
    SELECT t.tableoid AS part, t.ctid AS place, wanted.count,
           row_number() OVER (PARTITION BY wanted.row ORDER BY {others} t.ctid) AS number
    FROM {table} t JOIN wanted ON to_jsonb(ROW({own})) = wanted.row WHERE {near}
)
DELETE FROM {table} t WHERE {near}
AND t.ctid = ANY (ARRAY(SELECT place FROM found WHERE number <= count))
AND (t.tableoid, t.ctid) IN (SELECT part, place FROM found WHERE number <= count)
"""


def _is_the_rows_fault(error: psycopg.Error) -> bool:
    kinds = psycopg.DataError | psycopg.IntegrityError | errors.RaiseException
    return isinstance(error, kinds) or is_limit(error)


class PostgresDestination(Destination):
    def __init__(self, url: Url) -> None:
        self._url, self._server = url, Server(url, ["table"])
        self._positions = sql.Identifier(*self._server.schema, _POSITIONS)
        self._is_open = False
        self._position: int | None = None

    def __str__(self) -> str:
        return str(self._url)

    def describe(self) -> str:
        return f"table {self._url.options['table']}"

    def identity(self) -> Hashable:
        return str(self._url)

    async def open(self, layout: Layout, log: str) -> int | None:
        self._connection = connection = await self._server.connect()
        self._is_open, self._has_begun, self._is_indexed = True, False, False
        self._table, self._layout = Table(connection, self._server.table, layout), layout
        self._log = log
        with self._server.explained("write"):
            found = await connection.execute(
                "SELECT to_regclass(%s)", [self._positions.as_string()]
            )
            if await found.fetchone() == (None,):
                # A job's outputs all open at once, and would race to create the table of positions.
                await connection.execute("SELECT pg_advisory_xact_lock(hashtext(%s))", [_POSITIONS])
                await self._run(
                    "CREATE TABLE IF NOT EXISTS {} "
                    "(log text PRIMARY KEY, target text NOT NULL, position bigint)"
                )
            await self._run(
                "INSERT INTO {} VALUES ({}, {}) ON CONFLICT DO NOTHING", log, self.describe()
            )
            # The lock waits for a commit that was on its way when the last connection broke.
            found = await self._run("SELECT position FROM {} WHERE log = {} FOR UPDATE", log)
            [(position,)] = await found.fetchall()
            await connection.commit()
        self._position = None if position is None else int(position)
        return self._position

    async def _run(self, template: str, *values: object) -> psycopg.AsyncCursor:
        query = sql.SQL(template).format(self._positions, *map(sql.Literal, values))
        return await self._connection.execute(query)

    async def _begin(self) -> None:
        if not self._has_begun:
            # The job's store deletes the rows after our commit, so that must reach the server's
            # disk.
            await self._connection.execute(
                "SELECT set_config('synchronous_commit', 'local', true) "
                "WHERE current_setting('synchronous_commit') = 'off'"
            )
            # A constraint that was checked at the commit would fail all rows for the sake of one.
            await self._connection.execute("SET LOCAL jit = off; SET CONSTRAINTS ALL IMMEDIATE")
            await self._table.load()
            self._has_begun = True

    async def write(self, rows: pl.DataFrame, *, retracts: bool) -> list[Rejects]:
        with self._server.explained("write"):
            await self._begin()
            if not rows.width:
                return []
            return await (self._retract(rows) if retracts else self._insert(rows))

    async def _insert(self, rows: pl.DataFrame) -> list[Rejects]:
        table = self._table
        await table.extend(rows)
        cells, unfit = await asyncio.to_thread(table.spelt, rows)
        while any([await table.widen(rows[name]) for name in unfit]):
            cells, unfit = await asyncio.to_thread(table.spelt, rows)
        faults: dict[str, Flags] = {}
        for name, flagged in unfit.items():
            reason = table.reason(name)
            faults[reason] = faults.get(reason, flagged) | flagged
        rejects, left = rejected(rows, faults)
        if unfit:
            rows, cells = rows.filter(left), cells.filter(left)
        for cause, which in (await self._sifted(self._copy, cells)).items():
            reason = f"refused by the table: {cause}"
            rejects.append(Rejects(reason, None, None, json_objects.encode(rows[which])))
        return rejects

    async def _sifted(
        self, send: Callable[[pl.DataFrame], Awaitable[None]], cells: pl.DataFrame
    ) -> dict[str, list[int]]:
        """Send all that the server takes, in order. Returns the other rows' numbers, by cause."""
        refused, start, size = defaultdict(list), 0, len(cells)
        while start < len(cells):
            some = cells.slice(start, size)
            try:
                async with self._connection.transaction():
                    await send(some)
                start, size = start + len(some), 2 * size
            except psycopg.Error as error:
                if not _is_the_rows_fault(error):
                    raise
                if len(some) == 1:
                    # Without the value, so that like faults have one reason.
                    cause = re.sub(r': ".*"$', "", error.diag.message_primary or "", flags=re.S)
                    refused[cause].append(start)
                    start += 1
                line = re.search(r"^COPY .*?, line (\d+)", error.diag.context or "", re.M)
                before = int(line[1]) - 1 if line else len(some) // 2
                size = max(1, before if before < len(some) else len(some) // 2)
        return refused

    async def _copy(self, cells: pl.DataFrame) -> None:
        names = sql.SQL(", ").join(map(sql.Identifier, cells.columns))
        command = sql.SQL("COPY {} ({}) FROM STDIN (FORMAT csv)").format(self._table.name, names)
        async with self._connection.cursor().copy(command) as copy:
            # The server reads each part while the next is being made.
            for some in cells.iter_slices(_ROWS_AT_ONCE):
                await copy.write(await asyncio.to_thread(_as_csv, some))

    async def _retract(self, rows: pl.DataFrame) -> list[Rejects]:
        known = self._table.columns or {}
        rows = columns.frame((c for c in rows if self._table.stored(c.name) in known), len(rows))
        if rows.width:
            cells, unfit = await asyncio.to_thread(self._table.spelt, rows)
            # A row that does not fit was never written.
            cells = cells.filter(~np.logical_or.reduce([*unfit.values()])) if unfit else cells
            await self._sifted(self._delete, cells)
        return []

    async def _delete(self, cells: pl.DataFrame) -> None:
        def listed(table: str, names: list[str]) -> sql.Composable:
            return sql.SQL(", ").join(sql.Identifier(table, name) for name in names)

        # The time and the key narrow the search, and the first of them has an index.
        clues = map(self._table.stored, filter(None, [self._layout.time, *self._layout.key]))
        usable = (c.name for c in cells if not c.has_nulls() and c.dtype != columns.JSON)
        names = [*filter({*usable}.__contains__, clues)]
        await self._index(names[:1])
        indexed = sql.SQL("t.{0} = ANY (ARRAY(SELECT DISTINCT {0} FROM given))")
        hashed = sql.SQL("t.{0} IN (SELECT {0} FROM given)")
        tests = ((hashed if i else indexed).format(sql.Identifier(n)) for i, n in enumerate(names))
        near = sql.SQL(" AND ").join([sql.SQL("true"), *tests])
        # A function takes at most 100 arguments.
        others = [name for name in self._table.columns or () if name not in cells][:100]
        texts = await asyncio.to_thread(_as_json, cells)
        query = sql.SQL(_DELETE).format(
            table=self._table.name,
            rows=sql.Literal(texts),
            given=listed("given", cells.columns),
            own=listed("t", cells.columns),
            others=sql.SQL("num_nonnulls({})," if others else "").format(listed("t", others)),
            near=near,
        )
        await self._connection.execute(query)

    async def _index(self, names: list[str]) -> None:
        """Create an index for deletes. It waits for the first retraction, since it slows writes."""
        if self._is_indexed or not names:
            return
        found = await self._connection.execute(
            """SELECT FROM pg_index JOIN pg_attribute ON attrelid = indrelid AND attnum = indkey[0]
               WHERE indrelid = to_regclass(%s) AND attname = %s""",
            [self._table.name.as_string(), names[0]],
        )
        if not found.rowcount:
            with suppress(errors.InsufficientPrivilege, errors.WrongObjectType):
                async with self._connection.transaction():
                    create = sql.SQL("CREATE INDEX ON {} ({})")
                    await self._connection.execute(
                        create.format(self._table.name, sql.Identifier(names[0]))
                    )
        self._is_indexed = True

    async def commit(self, position: int) -> None:
        with self._server.explained("write"):
            moved = await self._run(
                "UPDATE {} SET position = {} WHERE log = {} AND position IS NOT DISTINCT FROM {}",
                position,
                self._log,
                self._position,
            )
            if not moved.rowcount:
                raise UnavailableError("another worker has delivered these rows")
            await self._connection.commit()
        self._position, self._has_begun = position, False

    async def forget(self) -> None:
        with suppress(psycopg.Error):
            await self._run("DELETE FROM {} WHERE log = {}", self._log)
            await self._connection.commit()

    async def close(self) -> None:
        if self._is_open:
            self._is_open = False
            await self._connection.close()


def _as_json(cells: pl.DataFrame) -> str:
    # JSON has no infinity.
    texts = (c.cast(pl.String) if c.dtype.is_float() else c for c in cells)
    return f"[{json_objects.encode(columns.frame(texts, len(cells))).str.join(',').item()}]"


def _as_csv(cells: pl.DataFrame) -> memoryview:
    texts = (c.cast(pl.String) if c.dtype == columns.JSON else c for c in cells)
    out = io.BytesIO()
    # Unquoted, a row that is only `\.` would end the data.
    columns.frame(texts, len(cells)).write_csv(
        out, include_header=False, quote_style="necessary" if cells.width > 1 else "non_numeric"
    )
    return out.getbuffer()
