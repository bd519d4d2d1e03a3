"""What flows between operators: rows with their times and keys, and rows that were rejected."""

import re
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import polars as pl

from streamjoin.data import columns, json_objects
from streamjoin.kernels.arrays import Flags, Ints, stable_order
from streamjoin.windows.durations import UNITS

# Names of ours in a table that also holds the user's columns. Saved state that has a KEY column
# can be split among tasks by it.
OURS = "__streamjoin_"
KEY, TIME, ORDER, FORM = (OURS + name for name in ("key", "time", "order", "form"))

# A source row's order is (partition << OFFSET_BITS | offset or line, place in its message).
SOURCE_ORDER_WIDTH = 2
OFFSET_BITS = 47
_NO_NUMBER = re.compile(r"^not (?:a number|float|int): (.+)|.*: (.+) is not a number$")


@dataclass(frozen=True)
class Origin:
    source: str
    is_topic: bool
    # Of an input that is several files. A position's partition says which.
    files: Sequence[str] = ()
    # The time column, which steps may not use and yet a reject should show.
    time: str = ""
    # Of a pattern of topics: the topic and the partition that a position's number stands for.
    partitions: Sequence[tuple[str, int]] = field(default=(), compare=False)


@dataclass(frozen=True)
class Rejects:
    """`reason` is a kind, such as `late`, perhaps followed by a colon and the particulars."""

    reason: str
    origin: Origin | None
    positions: Ints | None
    raw: pl.Series
    # For late rows: how much more lateness would have kept them all.
    late_by: int = 0
    # Particulars that differ from row to row, such as the name of a sensor.
    details: pl.Series | None = None
    # For rows that have text where a number is needed: that text.
    words: pl.Series | None = None
    # If other rows decide whether these are rejected: each one's KEY and TIME. A correction may
    # then retract them.
    judged_at: pl.DataFrame | None = None
    retracts: bool = False
    # The text of each one's key, in a stream that has one.
    keys: pl.Series | None = None

    def __len__(self) -> int:
        return len(self.raw)

    @staticmethod
    def empty() -> pl.DataFrame:
        """No rows, in the columns and types of the rejects of one file or DataFrame."""
        nothing = Rejects("", Origin("", False), np.empty(0, np.int64), pl.Series(dtype=pl.String))
        return nothing.rows("")

    def rows(self, operator: str) -> pl.DataFrame:
        def each(text: str | None) -> pl.Series:
            return columns.repeated(text, len(self), pl.String)

        position = columns.repeated(None, len(self))
        if self.origin and self.positions is not None:
            partition, offset = np.divmod(self.positions, 1 << OFFSET_BITS)
            position = pl.Series(offset)
            if self.origin.partitions:
                named = pl.DataFrame(
                    list(self.origin.partitions), ["topic", "partition"], orient="row"
                )
                position = named[partition].with_columns(offset=offset).to_struct()
            elif self.origin.is_topic:
                position = pl.DataFrame({"partition": partition, "offset": offset}).to_struct()
            elif self.origin.files:
                file = pl.Series(self.origin.files)[partition]
                position = pl.DataFrame({"file": file, "line": offset}).to_struct()
        raw = self.raw
        if raw.dtype == pl.Binary:
            texts = [
                text.decode(errors="backslashreplace").rstrip("\r\n") for text in raw.to_list()
            ]
            raw = pl.Series(texts, dtype=pl.String)
        reason = each(self.reason) if self.details is None else f"{self.reason}: " + self.details
        source = each(self.origin.source if self.origin else None)
        made = {"reason": reason, "operator": each(operator), "source": source}
        return pl.DataFrame(made | {"position": position, "raw": raw})


@dataclass(frozen=True)
class Unwritten:
    """Stands for the text of rows, until one of them is rejected."""

    # From some of the numbers to their texts.
    spell: Callable[[Ints], pl.Series]
    numbers: Ints

    @staticmethod
    def of(rows: pl.DataFrame) -> "Unwritten":
        return Unwritten(lambda some: json_objects.encode(rows[some]), np.arange(len(rows)))

    def __getitem__(self, which: Any) -> "Unwritten":
        return Unwritten(self.spell, self.numbers[which])


@dataclass(frozen=True)
class Batch:
    rows: pl.DataFrame
    # Event time; zero in a stream that has none.
    time: Ints
    # A row of numbers for each row, which breaks ties in time. Has no columns where none needs it.
    order: Ints
    # The text of the stream's key, if it has one.
    key: pl.Series | None = None
    # How times are written: see `formats.times`.
    form: str | None = None
    # Set until the rows pass an operator that keeps state.
    origin: Origin | None = None
    raw: pl.Series | Unwritten | None = None
    # Results of open windows, which no operator may keep.
    early: bool = False
    # Rows that were emitted earlier, and no longer hold.
    retracts: bool = False
    # Rows of a correction: those that it retracts, or those that it adds.
    corrects: bool = False
    # The states behind a window's results, for a rollup to merge.
    states: Mapping[str, pl.DataFrame] | None = None

    def __len__(self) -> int:
        return len(self.time)

    def take(self, rows: Ints) -> "Batch":
        index = columns.index(rows)
        return replace(
            self,
            rows=columns.take(self.rows, index),
            time=self.time[rows],
            order=self.order.take(rows, 0),
            key=None if self.key is None else self.key[index],
            raw=None
            if self.raw is None
            else self.raw[rows if isinstance(self.raw, Unwritten) else index],
        )

    def slice(self, start: int, end: int) -> "Batch":
        key = None if self.key is None else self.key[start:end]
        raw = None if self.raw is None else self.raw[start:end]
        time, order = self.time[start:end], self.order[start:end]
        # By subscript, rows without columns would lose their count.
        rows = self.rows.slice(start, len(time))
        return replace(self, rows=rows, time=time, order=order, key=key, raw=raw)

    def with_order_width(self, width: int) -> "Batch":
        """With `order` padded or cut to this width. Rows stored before an edit may have another."""
        if self.order.shape[1] == width:
            return self
        missing = max(width - self.order.shape[1], 0)
        return replace(self, order=np.pad(self.order[:, :width], ((0, 0), (0, missing))))

    def key_texts(self) -> pl.Series:
        """A stream without a key is one with a single key."""
        return columns.repeated("", len(self)) if self.key is None else self.key

    def rejected(
        self, faults: Mapping[str, Flags], late_by: int = 0
    ) -> Generator[Rejects, None, Flags]:
        """Yield the flagged rows, each for its first reason, and return which they are."""
        dropped = np.zeros(len(self), np.bool_)
        for reason, flagged in faults.items():
            if flagged.any() and len(rows := np.flatnonzero(flagged & ~dropped)):
                raw = (Unwritten.of(self._with_time()) if self.raw is None else self.raw)[rows]
                if isinstance(raw, Unwritten):
                    raw = raw.spell(raw.numbers)
                positions = self.order[rows, 0] if self.origin else None
                unfit = _NO_NUMBER.search(reason)
                words = self.rows.get_column(unfit[1] or unfit[2], default=None) if unfit else None
                words = None if words is None else columns.text(words[rows])
                keys = None if self.key is None else self.key[rows]
                yield Rejects(reason, self.origin, positions, raw, late_by, words=words, keys=keys)
                dropped |= flagged
        return dropped

    def _with_time(self) -> pl.DataFrame:
        if not (self.origin and self.origin.time) or self.origin.time in self.rows:
            return self.rows
        unit = UNITS.get(self.form or "")
        time = pl.Series(self.origin.time, self.time // (unit or 1))
        return self.rows.with_columns(time if unit else time.cast(pl.Datetime("ns", "UTC")))

    def without(
        self, faults: Mapping[str, Flags], late_by: int = 0
    ) -> Generator[Rejects, None, "Batch"]:
        """As `rejected`, but returns the rows that are left."""
        dropped = yield from self.rejected(faults, late_by)
        return self.take(np.flatnonzero(~dropped)) if dropped.any() else self

    def on_time(self, deadlines: Ints, watermark: int) -> Generator[Rejects, None, "Batch"]:
        """Reject the rows whose deadline the watermark has passed."""
        earliest = int(deadlines.min(initial=watermark))
        if earliest >= watermark:
            return self
        return (yield from self.without({"late": deadlines < watermark}, watermark - earliest))

    def to_table(self) -> pl.DataFrame:
        ours: dict[str, Any] = {KEY: self.key_texts(), TIME: self.time}
        ours |= {f"{ORDER}{i}": np.array(column) for i, column in enumerate(self.order.T)}
        ours[FORM] = columns.repeated(self.form, len(self), pl.String)
        return self.rows.hstack([pl.Series(name, column) for name, column in ours.items()])

    @staticmethod
    def from_table(table: pl.DataFrame) -> "Batch":
        ours = [name for name in table.columns if name.startswith(OURS)]
        order = [table[name].fill_null(0).to_numpy() for name in ours if name.startswith(ORDER)]
        return Batch(
            columns.frame((column for column in table if column.name not in ours), len(table)),
            table[TIME].to_numpy(writable=True),
            np.column_stack(order) if order else no_order(len(table)),
            None if table[KEY].first() == "" else table[KEY],
            next(iter(table[FORM].drop_nulls().head(1)), None),
        )

    @staticmethod
    def concat(batches: Sequence["Batch"]) -> "Batch":
        """Join batches of one stream.

        The result has no `origin`, so it cannot name its rows' messages.
        """
        if len(batches) == 1:
            return replace(batches[0], raw=None)
        keys = [batch.key_texts() for batch in batches]
        return Batch(
            columns.concat([batch.rows for batch in batches]),
            np.concatenate([batch.time for batch in batches]),
            np.concatenate([batch.order for batch in batches]),
            None if all(batch.key is None for batch in batches) else pl.concat(keys),
            next((batch.form for batch in batches if batch.form), None),
            batches[0].origin,
        )


def no_order(rows: int) -> Ints:
    return np.empty((rows, 0), np.int64)


def sorting(time: Ints, order: Ints) -> Ints | None:
    """The permutation that puts rows in order, or None if they are."""
    if not order.shape[1]:
        return stable_order(time)
    ranks = [time, *order.T]
    tied = np.ones(max(len(time) - 1, 0), np.bool_)
    for rank in ranks:
        if (tied & (rank[1:] < rank[:-1])).any():
            frame = pl.DataFrame([np.ascontiguousarray(each) for each in ranks], orient="col")
            sorter = frame.select(pl.arg_sort_by(frame.columns, maintain_order=True))
            return sorter.to_series().to_numpy().astype(np.int64)
        tied &= rank[1:] == rank[:-1]
    return None
