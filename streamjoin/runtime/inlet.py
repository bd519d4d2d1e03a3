"""From what a reader fetched to a batch: decoding, event time, keys and future stamps."""

import asyncio
from collections import deque
from collections.abc import Collection, Generator, Mapping
from dataclasses import dataclass, field, replace
from itertools import accumulate

import numpy as np
import polars as pl

from streamjoin import columns
from streamjoin.batch import OFFSET_BITS, Batch, Origin, Rejects
from streamjoin.errors import JobError
from streamjoin.formats import json_rows, json_scan, times
from streamjoin.formats.source import Source
from streamjoin.job import Job
from streamjoin.joins.tables import MESSAGE_KEY
from streamjoin.runtime.trial import Trial, present
from streamjoin.topics.base import NO_STOP, Fetch, Reader
from streamjoin.windows.arrays import Flags, Ints
from streamjoin.windows.durations import END, START, nanoseconds

_CHUNKS_IN_HAND = 2


@dataclass
class Arrival:
    fetch: Fetch
    batch: Batch | None = None
    rejects: list[Rejects] = field(default_factory=list)
    # The rows and unreadable messages in it, and its tombstones.
    rows: int = 0
    skipped: int = 0
    # The columns met, and which of those that the source needs were among them.
    columns: Collection[str] = ()
    found: Collection[str] = ()
    # For each partition: the event time that it has reached, and with how many rows.
    reached: dict[int, tuple[int, int]] = field(default_factory=dict)

    @property
    def batches(self) -> list[Batch]:
        return [] if self.batch is None else [self.batch]


class Inlet:
    """`decode` changes nothing, so several fetches may be in it at once."""

    def __init__(self, source: Source, job: Job, used: Collection[str], *, is_topic: bool) -> None:
        """`used` has the names that the job's operators use."""
        self.source, self.origin = source, Origin(source.name, is_topic)
        self._timezone, self._max_ahead = job.timezone, nanoseconds(job.max_ahead, "max_ahead")
        self._needed = [*source.key, *filter(None, [source.time])]
        self._extras = {"_key", "_timestamp"} & {*used, *self._needed} if is_topic else set()
        self.wants_keys = source.is_table or "_key" in self._extras
        self.trial = Trial(source.name, self._needed)
        # Of a file: all its columns, and for each chunk the earliest time in it or after it.
        self._columns: list[str] = []
        self.floors: list[int] = []

    async def survey(self, reader: Reader) -> None:
        """Read a file for its columns and times, so that its watermarks are exact."""
        working: deque[asyncio.Future[tuple[list[str], list[str], int]]] = deque()
        surveyed, position = [], 0
        while (fetch := await reader.fetch({0: (position, NO_STOP)}, 0)).marks[0].next > position:
            position += 1
            working.append(asyncio.ensure_future(asyncio.to_thread(self._survey, fetch)))
            if len(working) > _CHUNKS_IN_HAND:
                surveyed.append(await working.popleft())
        surveyed += [await each for each in working]
        for names, found, _ in surveyed:
            self.trial.see(names, found, 0)
        self.trial.conclude()
        self._columns = list({name: None for names, _, _ in surveyed for name in names})
        if len(self._columns) > json_scan.MOST_COLUMNS:
            raise JobError(f"{self.source.name} has more than {json_scan.MOST_COLUMNS} columns")
        self.floors = list(accumulate([END, *(time for _, _, time in surveyed[::-1])], min))[::-1]

    def _survey(self, fetch: Fetch) -> tuple[list[str], list[str], int]:
        rows, source = fetch.content, self.source
        if isinstance(rows, pl.DataFrame):
            names = rows.columns
        else:
            paths = [name for name in self._needed if name == source.time or "." in name]
            roots = {name[:dot] for name in paths for dot in range(len(name) + 1)}
            decoded = json_rows.decode(*columns.buffers(rows), roots)
            rows, names = decoded.rows, decoded.names
        found = [*names, *present(rows, self._needed)]
        if source.time is None:
            return names, found, START
        read = times.read(json_rows.column(rows, source.time), self._timezone, source.time_unit)
        readable = ~np.any(list(read.faults.values()), axis=0) if read.faults else True
        return names, found, int(read.values.min(initial=END, where=readable))

    def decode(self, fetch: Fetch) -> Arrival:
        arrival = Arrival(fetch, rejects=list(fetch.rejects))
        if len(fetch.positions) or isinstance(fetch.content, pl.DataFrame):
            steps = self._decode(fetch, arrival)
            try:
                while True:
                    arrival.rejects.append(next(steps))
            except StopIteration as done:
                arrival.batch = done.value
        arrival.rows = sum(map(len, arrival.rejects)) + len(arrival.batch or ())
        if self.floors and fetch.marks[0].next < len(self.floors):
            arrival.reached = {0: (self.floors[fetch.marks[0].next], arrival.rows)}
        return arrival

    def _decode(self, fetch: Fetch, arrival: Arrival) -> Generator[Rejects, None, Batch]:
        source = self.source
        rows, message, raw = yield from self._rows(fetch, arrival)
        arrival.columns, arrival.found = rows.columns, present(rows, self._needed)
        order = np.zeros((len(rows), 2), np.int64)
        order[:, 0] = fetch.positions[message]
        if len(rows) and (np.diff(message) == 0).any():
            order[:, 1] = np.arange(len(rows)) - np.searchsorted(message, message)
        rows, faults = _declared(rows, source.columns)
        batch = Batch(rows, np.zeros(len(rows), np.int64), order, origin=self.origin, raw=raw)
        if source.time:
            read = times.read(json_rows.column(rows, source.time), self._timezone, source.time_unit)
            batch, faults = replace(batch, time=read.values, form=read.form), faults | read.faults
        if source.time and fetch.timestamps is not None:
            stamps = fetch.timestamps[message].clip(max=fetch.at // 1_000_000 + 1)
            limits = np.where(stamps < 0, fetch.at, np.minimum(stamps * 1_000_000, fetch.at))
            faults["future"] = batch.time > limits + self._max_ahead
            moved = np.where(
                np.any(list(faults.values()), axis=0), START, np.minimum(batch.time, limits)
            )
            arrival.reached = _highest(order[:, 0] >> OFFSET_BITS, moved)
        batch = yield from batch.without(faults)
        batch = yield from batch.keyed(source.key)
        return _as_updates(batch, fetch) if source.is_table and self.origin.is_topic else batch

    def _rows(
        self, fetch: Fetch, arrival: Arrival
    ) -> Generator[Rejects, None, tuple[pl.DataFrame, Ints, pl.Series | None]]:
        """The rows, the message of each, and that message's bytes."""
        if isinstance(fetch.content, pl.DataFrame):
            return fetch.content, np.arange(len(fetch.content)), None
        decoded = json_rows.decode(*columns.buffers(fetch.content))
        rows, message, raw = decoded.rows, decoded.message, pl.Series(fetch.content)
        unreadable = dict(decoded.unreadable)
        if self.origin.is_topic:
            arrival.skipped = 0 if self.source.is_table else raw.null_count()
            blank = decoded.blank[raw.is_not_null().to_numpy()[decoded.blank]]
            unreadable |= {"empty message": blank} if len(blank) else {}
        for reason, which in unreadable.items():
            yield Rejects(reason, self.origin, fetch.positions[which], raw[which])
        if self._columns and rows.columns != self._columns:
            absent = pl.Series(dtype=columns.JSON).clear(len(rows))
            rows = pl.DataFrame(
                {name: rows.get_column(name, default=absent) for name in self._columns}
            )
        if "_key" in self._extras:
            rows = rows.with_columns(_key=_texts(pl.Series(fetch.keys)[message]))
        if "_timestamp" in self._extras and fetch.timestamps is not None:
            rows = rows.with_columns(_timestamp=fetch.timestamps[message])
        one_each = len(message) == len(raw) and not (np.diff(message) == 0).any()
        return rows, message, raw if one_each else raw[message]


def _texts(keys: pl.Series) -> pl.Series:
    try:
        return keys.cast(pl.String)
    except pl.exceptions.ComputeError:
        return pl.Series(
            [key and key.decode(errors="backslashreplace") for key in keys], dtype=pl.String
        )


def _highest(partitions: Ints, times: Ints) -> dict[int, tuple[int, int]]:
    if not len(times):
        return {}
    starts = np.flatnonzero(np.diff(partitions, prepend=-1))
    counts, highest = np.diff(starts, append=len(times)), np.maximum.reduceat(times, starts)
    return dict(
        zip(
            partitions[starts].tolist(),
            zip(highest.tolist(), counts.tolist(), strict=True),
            strict=True,
        )
    )


def _declared(
    rows: pl.DataFrame, types: Mapping[str, type]
) -> tuple[pl.DataFrame, dict[str, Flags]]:
    faults = {}
    for name, kind in types.items():
        column = json_rows.column(rows, name)
        typed = columns.text(column)
        if kind is bool:
            words = {"true": True, "false": False, "1": True, "0": False}
            typed = typed.str.to_lowercase().replace_strict(
                words, default=None, return_dtype=pl.Boolean
            )
        elif kind is not str:
            values, bad = columns.numbers(column)
            numbers = pl.Series(name, np.where(bad, np.nan, values), nan_to_null=True)
            whole = numbers.set(numbers.ne_missing(numbers.floor()), None).cast(
                pl.Int64, strict=False
            )
            typed = (
                numbers if kind is float else typed.cast(pl.Int64, strict=False).fill_null(whole)
            )
        faults[f"not {kind.__name__}: {name}"] = typed.is_null().to_numpy() & ~columns.is_missing(
            column
        )
        rows = rows.with_columns(typed)
    return rows, faults


def _as_updates(batch: Batch, fetch: Fetch) -> Batch:
    """A table's rows and tombstones in their order, each with the key of its message."""
    keys = pl.Series(fetch.keys).bin.encode("hex").alias(MESSAGE_KEY)
    by_position = np.argsort(fetch.positions)
    message = by_position[np.searchsorted(fetch.positions[by_position], batch.order[:, 0])]
    # A message without a key stands for its row's join key.
    owners = keys[message].fill_null(batch.key_texts().cast(pl.Binary).bin.encode("hex"))
    deleted = np.flatnonzero((pl.Series(fetch.content).is_null() & keys.is_not_null()).to_numpy())
    rows = columns.concat([batch.rows.with_columns(owners), keys[deleted].to_frame()])
    order = np.zeros((len(rows), 2), np.int64)
    key = batch.key_texts().extend_constant(None, len(deleted))
    updates = Batch(rows, order[:, 0], order, key)
    return updates.take(np.argsort(np.concatenate([message, deleted]), kind="stable"))
