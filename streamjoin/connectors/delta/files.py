"""A table's Parquet files: each holds rows of one day, in the order of their key and time."""

import io
import json
import os
import time
import uuid
from collections.abc import Iterator, Sequence
from datetime import date, datetime, timedelta
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from deltalake import DeltaTable
from deltalake.fs import DeltaStorageHandler
from deltalake.transaction import AddAction, RemoveAction

from streamjoin.connectors.delta.table import Location
from streamjoin.connectors.folder import sync
from streamjoin.data import columns
from streamjoin.data.keys import Keys

FILE_ROWS = 1 << 20
_GROUP_ROWS = 1 << 17


class DataFile(NamedTuple):
    path: str
    day: date | None
    size: int
    rows: int
    # Of the columns that order it, where the log has them.
    lowest: dict[str, Any]
    highest: dict[str, Any]
    # None once it is in the table.
    stats: str | None = None

    def may_hold(self, rows: pl.DataFrame) -> bool:
        """Whether any of these rows could be in it."""
        possible = pl.Series([True])
        for name, low in self.lowest.items():
            if low is not None and (high := self.highest[name]) is not None:
                possible &= ((rows[name] >= low) & (rows[name] <= _above(high))).fill_null(True)
        return possible.any()


def _above(highest: Any) -> Any:
    """A safe upper bound from a file's highest value.

    Other writers may cut that to milliseconds, or shorten long text.
    """
    if isinstance(highest, datetime):
        return highest + timedelta(milliseconds=1)
    return highest + "\U0010ffff" if isinstance(highest, str) else highest


class Files:
    def __init__(self, location: Location, day: str | None, order: Sequence[str]) -> None:
        self._location, self.day, self._order = location, day, order
        if location.folder:
            location.folder.mkdir(parents=True, exist_ok=True)
        self._store = DeltaStorageHandler(location.uri, location.options)

    def listed(self, table: DeltaTable, days: Sequence[date | None] | None) -> list[DataFile]:
        """The table's files of these days, or of all; the latest first."""
        actions = pl.DataFrame(table.get_add_actions(flatten=True))
        if actions.is_empty():
            return []
        day = f"partition.{self.day}"
        if self.day and days is not None:
            wanted = pl.Series(days, dtype=pl.Date).implode()
            actions = actions.filter(pl.col(day).is_in(wanted, nulls_equal=True))
        return [
            DataFile(
                each["path"],
                each.get(day),
                each["size_bytes"],
                each["num_records"] or FILE_ROWS,
                {name: each[f"min.{name}"] for name in self._order if f"min.{name}" in each},
                {name: each[f"max.{name}"] for name in self._order if f"min.{name}" in each},
            )
            for each in actions.sort("modification_time", descending=True).iter_rows(named=True)
        ]

    def read(self, file: DataFile) -> pl.DataFrame:
        with self._store.open_input_file(file.path) as opened:
            return pl.read_parquet(opened.read())

    def write(self, rows: pl.DataFrame, day: date | None) -> Iterator[DataFile]:
        order = [name for name in self._order if name in rows]
        if order and len(rows) > 1:
            rows = _sorted(rows, order)
        count = -(-len(rows) // FILE_ROWS)
        for some in rows.iter_slices(-(-len(rows) // count)) if count else ():
            folder = f"{self.day}={day or '__HIVE_DEFAULT_PARTITION__'}/" if self.day else ""
            path, content = f"{folder}part-{uuid.uuid4()}.parquet", io.BytesIO()
            some.write_parquet(content, compression="snappy", row_group_size=_GROUP_ROWS)
            self._put(path, content.getvalue())
            lowest = {name: some[name].min() for name in order}
            highest = {name: some[name].max() for name in order}
            stats = _stats(some, lowest, highest)
            yield DataFile(path, day, content.tell(), len(some), lowest, highest, stats)

    def _put(self, path: str, content: bytes) -> None:
        if not self._location.folder:
            # The public stream hands this one Arrow buffers, and it takes only bytes.
            upload: Any = self._store._handler.open_output_stream(path, None)
            upload.write(content)
            upload.close()
            return
        target = self._location.folder / path
        target.parent.mkdir(exist_ok=True)
        with target.open("wb") as out:
            out.write(content)
            out.flush()
            os.fsync(out.fileno())
        sync(target.parent)

    def discard(self, file: DataFile) -> None:
        """Delete a file that no commit has named."""
        self._store.delete_file(file.path)

    def added(self, file: DataFile, *, changes: bool) -> AddAction:
        assert file.stats
        return AddAction(file.path, file.size, self._values(file), _now(), changes, file.stats)

    def removed(self, file: DataFile, *, changes: bool) -> RemoveAction:
        return RemoveAction(file.path, changes, _now(), file.size, self._values(file))

    def _values(self, file: DataFile) -> dict[str, str | None]:
        return {self.day: file.day.isoformat() if file.day else None} if self.day else {}


def _now() -> int:
    return time.time_ns() // 1_000_000


def _sorted(rows: pl.DataFrame, order: Sequence[str]) -> pl.DataFrame:
    rows = columns.rechunked(rows)
    by = [rows[name] for name in order]
    if by[-1].is_sorted():
        # As results are, by their time: the sort is stable, and keeps that.
        by.pop()
    return columns.take(rows, columns.index(np.lexsort([*map(_ranks, by[::-1])]))) if by else rows


def _ranks(column: pl.Series) -> Any:
    """Keys as small ranks, since text is slow to compare and NumPy sorts 16 bits in one pass."""
    if column.dtype == pl.String:
        keys = Keys()
        numbers = keys.number(column.fill_null(""))
        ranks = keys.texts(np.arange(keys.count)).rank("ordinal").to_numpy()
        return ranks.astype(np.min_scalar_type(keys.count))[numbers]
    ranks = column.rank("dense").fill_null(0).to_numpy()
    return ranks.astype(np.min_scalar_type(ranks.max()))


def _stats(rows: pl.DataFrame, lowest: dict[str, Any], highest: dict[str, Any]) -> str:
    def spelt(values: dict[str, Any], slack: int) -> dict[str, Any]:
        def one(value: Any) -> Any:
            if isinstance(value, datetime):
                moved = value + timedelta(microseconds=slack)
                return moved.isoformat(timespec="milliseconds").replace("+00:00", "Z")
            return value.isoformat() if isinstance(value, date) else value

        kinds = str | int | date
        return {name: one(value) for name, value in values.items() if isinstance(value, kinds)}

    nulls = {column.name: column.null_count() for column in rows if not column.dtype.is_nested()}
    return json.dumps(
        {
            "numRecords": len(rows),
            "minValues": spelt(lowest, 0),
            "maxValues": spelt(highest, 999),
            "nullCount": nulls,
        }
    )
