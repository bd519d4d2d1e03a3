"""Commits to a Delta table. Its calls block, and only one thread may make them at a time.

A commit adds the files of new rows, replaces the files that hold retracted ones, and records the
position under the log's name. Delta refuses it if another writer has since used that name.
"""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import date
from math import inf

import numpy as np
import polars as pl
from deltalake import CommitProperties, DeltaTable, Schema, Transaction
from deltalake.transaction import AddAction, RemoveAction, create_table_with_add_actions

from streamjoin.connectors.delta import types
from streamjoin.connectors.delta.files import FILE_ROWS, DataFile, Files
from streamjoin.connectors.delta.table import DAYS, OURS, Location, day_column, schema_of
from streamjoin.connectors.destination import Layout, rejected
from streamjoin.connectors.folder import sync
from streamjoin.connectors.outage import UnavailableError
from streamjoin.data import columns
from streamjoin.data.batch import Rejects
from streamjoin.errors import JobError

# Corrections and merges replace files all the time, and the defaults keep those for a week.
_SETTINGS = {
    "delta.deletedFileRetentionDuration": "interval 1 hours",
    "delta.logRetentionDuration": "interval 1 days",
    "delta.dataSkippingNumIndexedCols": "-1",
}
# The table features that a writer of plain Parquet files cannot violate.
_HARMLESS_FEATURES = {"timestampntz", "timestampwithouttimezone", "appendonly", "invariants"}
_MOST_BYTES_HELD = 256 << 20
_FILES_TO_MERGE, _MOST_CELLS_MERGED = 8, 100_000_000
_SECONDS_BETWEEN_VACUUMS = 600

Day = date | None


class Writer:
    def __init__(self, location: Location, layout: Layout, log: str) -> None:
        self._location, self._layout, self._log = location, layout, log
        self._table, self._vacuumed_at = location.load(), -inf
        self._files: Files | None = None
        # The latest day that has been committed.
        self._today: Day = None
        if self._table:
            _check(self._table, location)
        self.position = self._table.transaction_version(log) if self._table else None
        self._begin()

    def _begin(self) -> None:
        table = self._table
        day = table and day_column(table)
        self._stored = {n: t for n, t in schema_of(table).items() if n != day} if table else {}
        self._schema = dict(self._stored)
        self._required = [f.name for f in table.schema().fields if not f.nullable] if table else []
        self._is_ours = not table or table.metadata().description == OURS
        self._rows: dict[Day, list[pl.DataFrame]] = defaultdict(list)
        self._retractions: dict[Day, list[pl.DataFrame]] = defaultdict(list)
        self._bytes, self._has_widened = 0, False
        # Files that the next commit adds, and columns that have had no value yet.
        self._written: list[DataFile] = []
        self._undecided: dict[str, None] = {}

    def _files_for(self, rows: pl.DataFrame) -> Files:
        layout = self._layout
        if not self._files:
            day = DAYS[DAYS[0] in map(str.lower, rows.columns)] if layout.time else None
            day = day_column(self._table) if self._table else day
            order = [*layout.key, *filter(None, [layout.time])]
            self._files = Files(self._location, day, list(dict.fromkeys(order)))
        return self._files

    def write(self, rows: pl.DataFrame, *, retracts: bool) -> list[Rejects]:
        files, layout, faults = self._files_for(rows), self._layout, {}
        made = []
        for column in _apart(rows, files.day):
            if not retracts:
                self._add_column(column)
            if (dtype := self._schema.get(column.name)) is None:
                faults[f"two columns differ only in case: {column.name}"] = columns.flags(
                    column.is_not_null()
                )
                continue
            values, unfit = types.fitted(column, dtype, layout)
            if unfit.any() and not retracts and self._widen(column):
                values, unfit = types.fitted(column, self._schema[column.name], layout)
            made.append(values)
            faults[f"not {self._schema[column.name].base_type()}: {column.name}"] = unfit
        typed = self._conformed(columns.frame(made, len(rows)))
        faults |= {
            f"no value: {n}": typed[n].is_null().to_numpy() for n in self._required if n in typed
        }
        rejects, left = rejected(rows, {why: own for why, own in faults.items() if own.any()})
        typed = typed.filter(left) if rejects else typed
        for day, some in self._by_day(typed, files):
            (self._retractions if retracts else self._rows)[day].append(some)
            self._bytes += int(some.estimated_size())
        if self._bytes > _MOST_BYTES_HELD:
            self._flush(files)
        return rejects

    def _add_column(self, column: pl.Series) -> None:
        name = column.name
        if name not in self._schema and name.lower() not in map(str.lower, self._schema):
            if (dtype := types.natural(column, self._layout)) == pl.Null:
                self._undecided[name] = None
            else:
                self._schema[name] = dtype

    def _widen(self, column: pl.Series) -> bool:
        name, files = column.name, self._files
        dtype = self._schema[name]
        wider = types.widened(dtype, column, self._layout)
        if wider == dtype or not (self._is_ours and files):
            return False
        if wider == pl.Float64:
            held = (rows for frames in self._rows.values() for rows in frames)
            stored = map(files.read, self._listed(files, None) + self._written)
            if any(
                types.would_round(r[name]) for each in (held, stored) for r in each if name in r
            ):
                return False
        self._schema[name], self._has_widened = wider, True
        return True

    def _conformed(self, rows: pl.DataFrame) -> pl.DataFrame:
        """The rows, cast to the table's present schema."""
        absent = columns.repeated(None, len(rows))
        made = (
            rows.get_column(n, default=absent).cast(t).alias(n) for n, t in self._schema.items()
        )
        return columns.frame(made, len(rows))

    def _by_day(self, rows: pl.DataFrame, files: Files) -> list[tuple[Day, pl.DataFrame]]:
        name = self._layout.time
        if not (files.day and name and name in rows and len(rows)):
            return [(None, rows)] * bool(len(rows))
        instants = rows[name]
        if getattr(instants.dtype, "time_zone", None):
            instants = instants.dt.convert_time_zone(self._layout.timezone)
        ends = instants[[instants.arg_min() or 0, instants.arg_max() or 0]].dt.date()
        if ends[0] == ends[1] and not instants.has_nulls():
            return [(ends[0], rows)]
        groups = instants.dt.date().to_frame("day").with_row_index("row").group_by("day")
        return [(day, columns.take(rows, own["row"])) for (day,), own in groups]

    def _listed(self, files: Files, days: Sequence[Day] | None) -> list[DataFile]:
        return files.listed(self._table, days) if self._table else []

    def _gathered(self, frames: Sequence[pl.DataFrame]) -> pl.DataFrame:
        return pl.concat(map(self._conformed, frames or [pl.DataFrame()]))

    def _flush(self, files: Files) -> None:
        for day in list(self._rows):
            rows = self._gathered(self._rows.pop(day))
            if day in self._retractions:
                rows, rest = _less(rows, self._gathered(self._retractions[day]))
                self._retractions[day] = [rest]
            self._written += files.write(rows, day)
        self._bytes = 0

    def commit(self, position: int) -> None:
        files = self._files
        assert files
        if not self._table and not self._rows and not self._written:
            # Of a result with no rows. Otherwise such a column waits for its first value.
            self._schema |= {n: pl.String() for n in self._undecided if n not in self._schema}
        if not self._schema:
            self.position = position
            return
        widens = any(self._schema[name] != dtype for name, dtype in self._stored.items())
        earlier, self._written = self._written, []
        self._flush(files)
        replaced = self._rewrite(files, earlier, widens=widens)
        days = {file.day for file in self._written}
        self._publish(files, position, replaced, widens=widens)
        self._begin()
        self._tidy(files, days)

    def _rewrite(self, files: Files, earlier: list[DataFile], *, widens: bool) -> list[DataFile]:
        """Rewrite the files that lose rows or change types.

        Returns the committed ones among them.
        """
        retractions = {day: self._gathered(frames) for day, frames in self._retractions.items()}
        days, replaced = [day for day, rows in retractions.items() if len(rows)], []
        stored = self._listed(files, None if widens else days) if widens or days else []
        for file in earlier + stored:
            gone = retractions.get(file.day, pl.DataFrame())
            is_stale = widens or (self._has_widened and bool(file.stats))
            if is_stale or (len(gone) and file.may_hold(gone)):
                rows = self._conformed(files.read(file))
                if len(gone):
                    rows, retractions[file.day] = _less(rows, gone)
                if is_stale or len(retractions[file.day]) < len(gone):
                    self._written += files.write(rows, file.day)
                    if file.stats:
                        files.discard(file)
                    else:
                        replaced.append(file)
                    continue
            self._written += [file] * bool(file.stats)
        return replaced

    def _delta_schema(self, files: Files, names: Sequence[str] = ()) -> Schema:
        whole = self._schema | ({files.day: pl.Date()} if files.day else {})
        empty = pl.DataFrame(schema={name: whole[name] for name in names or whole})
        return Schema.from_arrow(empty.to_arrow().schema)

    def _publish(
        self, files: Files, position: int, replaced: Sequence[DataFile], *, widens: bool
    ) -> None:
        table, days = self._table, [files.day] if files.day else []
        added = [files.added(file, changes=True) for file in self._written]
        marked = CommitProperties(app_transactions=[Transaction(self._log, position)])
        if not table:
            create_table_with_add_actions(
                self._location.uri,
                self._delta_schema(files),
                added,
                partition_by=days,
                description=OURS,
                configuration=_SETTINGS,
                storage_options=self._location.options,
                commit_properties=marked,
            )
        elif widens:
            table.create_write_transaction(
                [*added], "overwrite", self._delta_schema(files), days, commit_properties=marked
            )
        else:
            if new := [name for name in self._schema if name not in self._stored]:
                table.alter.add_columns(self._delta_schema(files, new).fields)
                self._reload()
            removed = [files.removed(file, changes=True) for file in replaced]
            table.create_write_transaction(
                [*added, *removed], "append", table.schema(), days, commit_properties=marked
            )
        self.position = position
        self._reload()

    def _reload(self) -> None:
        if self._table:
            self._table.update_incremental()
        self._table = table = self._table or self._location.load()
        if not table or table.transaction_version(self._log) != self.position:
            raise UnavailableError("another worker has delivered these rows")
        if folder := self._location.folder:
            sync(folder / "_delta_log" / f"{table.version():020}.json")
            sync(folder / "_delta_log")

    def _tidy(self, files: Files, days: set[Day]) -> None:
        """Merge small files. Once a later day has begun, merge and sort all of a day's files."""
        table, before = self._table, self._today
        assert table
        self._today = today = max(filter(None, [before, *days]), default=None)
        days |= {before} if before and before != today else set()
        by_day = defaultdict(list)
        for file in files.listed(table, list(days)):
            by_day[file.day].append(file)
        for day, own in by_day.items():
            has_ended = bool(day and today and (before or day) <= day < today)
            if merged := _to_merge(own, len(self._schema), whole=has_ended):
                made = files.write(self._gathered([files.read(file) for file in merged]), day)
                actions: list[AddAction | RemoveAction] = [
                    *(files.added(file, changes=False) for file in made),
                    *(files.removed(file, changes=False) for file in merged),
                ]
                table.create_write_transaction(
                    actions, "append", table.schema(), table.metadata().partition_columns
                )
                self._reload()
        if self._is_ours and time.monotonic() - self._vacuumed_at > _SECONDS_BETWEEN_VACUUMS:
            self._vacuumed_at = time.monotonic()
            if table.vacuum(dry_run=True):
                table.vacuum(dry_run=False)
                self._reload()


def _apart(rows: pl.DataFrame, day: str | None) -> Iterator[pl.Series]:
    """The columns, with `_` after a name that is empty or the partition column's."""
    for column in rows:
        name = column.name
        while name.lower() in ("", day) or (name != column.name and name in rows):
            name += "_"
        yield column.alias(name)


def _to_merge(files: list[DataFile], width: int, *, whole: bool) -> list[DataFile]:
    """The files to merge next: of similar size, so that a row is rewritten only a few times."""
    files = sorted(files, key=lambda file: file.rows)
    sizes = np.array([file.rows for file in files])
    if whole and sizes.sum() * width <= _MOST_CELLS_MERGED:
        return files if len(files) > -(-sizes.sum() // FILE_ROWS) else []
    before = np.cumsum(sizes) - sizes
    fitting = np.flatnonzero((sizes <= before) & (sizes < FILE_ROWS // 2) & (before < FILE_ROWS))
    count = int(fitting.max(initial=0)) + 1
    return files[:count] if count >= _FILES_TO_MERGE else []


def _less(rows: pl.DataFrame, gone: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Cancel equal rows in pairs. Returns what is left of `rows`, and of `gone`."""
    # Polars takes some names, such as `*`, for patterns.
    names = [str(at) for at in range(rows.width)]
    near, wanted = (
        columns.frame(map(pl.Series.alias, each, names), len(each)).with_row_index("row")
        for each in (rows, gone)
    )
    near = near.join(wanted, names, "semi", nulls_equal=True)
    near, wanted = (e.with_columns(nth=pl.int_range(pl.len()).over(names)) for e in (near, wanted))
    met = near.join(wanted, [*names, "nth"], nulls_equal=True)

    def without(frame: pl.DataFrame, numbers: pl.Series) -> pl.DataFrame:
        return columns.take(frame, columns.index(np.delete(np.arange(len(frame)), numbers)))

    return without(rows, met["row"]), without(gone, met["row_right"])


def _check(table: DeltaTable, location: Location) -> None:
    protocol = table.protocol()
    features = {each.lower() for each in protocol.writer_features or ()}
    if 2 < protocol.min_writer_version < 7 or features - _HARMLESS_FEATURES:
        raise JobError(
            f"delta:{location.uri} uses features that streamjoin does not write, such as "
            "constraints, column mapping or deletion vectors: write to a table of its own"
        )
    if (names := table.metadata().partition_columns) and not day_column(table):
        raise JobError(
            f"delta:{location.uri} is partitioned by {', '.join(names)}, and streamjoin "
            "partitions by a date called day, or not at all: write to a table of its own"
        )
