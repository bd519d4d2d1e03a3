"""From what a reader fetched to a batch: decoding, event time, keys and future stamps."""

from collections.abc import Collection, Generator, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import polars as pl

from streamjoin.connectors.base import Fetch
from streamjoin.connectors.files import FileReader, Read
from streamjoin.data import columns
from streamjoin.data.batch import OFFSET_BITS, Batch, Origin, Rejects
from streamjoin.errors import JobError, WrongGuessError
from streamjoin.formats import chunks, declared, times
from streamjoin.formats.chunks import Chunk
from streamjoin.formats.decoded import Decoded
from streamjoin.formats.json import json_rows, json_scan
from streamjoin.formats.source import Source
from streamjoin.kernels.arrays import Ints
from streamjoin.operators.join.tables import MESSAGE_KEY
from streamjoin.plan.plan import Plan
from streamjoin.runtime.column_check import ColumnCheck, present
from streamjoin.runtime.survey import Sighting, Survey, look_through
from streamjoin.windows.durations import END, START, nanoseconds

_LONGEST_REPEATED = 2_000
# A batch has a cell for every row and column, however few fields each message had.
MOST_CELLS = 4 << 20


@dataclass
class Arrival:
    fetch: Fetch
    # To be gone through once. Many columns come a few rows at a time, made as they are taken.
    batches: Iterable[Batch] = ()
    rejects: list[Rejects] = field(default_factory=list)
    # The rows and unreadable messages in it, and its tombstones.
    rows: int = 0
    skipped: int = 0
    # The columns met, and which of those that the source needs were among them.
    columns: Collection[str] = ()
    found: Collection[str] = ()
    # For each partition: the event time that it has reached, and with how many rows.
    reached: dict[int, tuple[int, int]] = field(default_factory=dict)
    # Of a file whose order is only guessed: the time of its earliest row.
    earliest: int = END


class Decoder:
    """`decode` changes nothing, so several fetches may be in it at once."""

    def __init__(
        self, source: Source, job: Plan, used: Collection[str], origin: Origin, *, as_text: bool
    ) -> None:
        """`used` has the names that the job's operators use. Results may be written `as_text`."""
        self.source, self.origin, self._as_text = source, origin, as_text
        self._timezone, self._max_ahead = job.timezone, nanoseconds(job.max_ahead, "max_ahead")
        self.needed = [*source.key, *source.time]
        self._extras = {"_key", "_timestamp"} & {*used, *self.needed} if origin.is_topic else set()
        self.wants_keys = source.is_table or "_key" in self._extras
        self.column_check = ColumnCheck(source.name, self.needed)
        self.surveyed = Survey()

    async def survey(self, read: Read, *, may_guess: bool) -> None:
        """Read a file for its columns and times, so that none of its rows is late."""
        # A key is only looked for, so its values are not needed unless it is nested.
        paths = [*self.source.time, *(name for name in self.source.key if "." in name)]
        outer = [*paths, *filter(None, [self.source.readings])]
        sightings, whole = await look_through(
            FileReader(read, {n[:end] for n in outer for end in range(len(n) + 1)}),
            partial(self._look, paths),
            lambda first: may_guess and first.in_order and {*self.needed} <= {*first.found},
        )
        for each in sightings:
            self.column_check.see(each.columns, each.found, 0)
        self.column_check.conclude()
        self.surveyed = Survey.of(sightings, whole=whole)
        if len(self.surveyed.columns) > json_scan.MOST_COLUMNS:
            raise JobError(f"{self.source.name} has more than {json_scan.MOST_COLUMNS} columns")

    def _look(self, paths: Sequence[str], fetch: Fetch) -> Sighting:
        decoded = self._decoded(fetch.content)
        rows = decoded.take(json_rows.roots(decoded.names, paths), 0, len(decoded))
        found = [*decoded.names, *present(rows, paths)]
        if not self.source.time:
            return Sighting(decoded.names, found, START, in_order=True)
        read = self._times(rows).values
        read = read[read < END]
        in_order = not (read[1:] < read[:-1]).any()
        return Sighting(decoded.names, found, int(read.min(initial=END)), in_order)

    def _decoded(self, chunk: Chunk) -> Decoded:
        decoded, readings = chunk.decode(), self.source.readings
        return json_rows.spread(decoded, readings) if readings else decoded

    def _times(self, rows: pl.DataFrame) -> times.Times:
        source = self.source
        parts = [json_rows.column(rows, name) for name in source.time]
        column = times.joined(parts, source.time_format)
        return times.read(column, self._timezone, source.time_unit, source.time_format)

    def decode(self, fetch: Fetch) -> Arrival:
        arrival = Arrival(fetch, rejects=list(fetch.rejects), rows=sum(map(len, fetch.rejects)))
        if isinstance(fetch.content, Chunk):
            self._decode(fetch.content, arrival)
        elif len(fetch.positions):
            self._decode(chunks.json_messages(fetch.content, fetch.positions), arrival)
        floors = self.surveyed.floors
        if floors and fetch.marks[0].next < len(floors):
            arrival.reached = {0: (floors[fetch.marks[0].next], arrival.rows)}
        return arrival

    def _decode(self, chunk: Chunk, arrival: Arrival) -> None:
        decoded, fetch = self._decoded(chunk), arrival.fetch
        raw = None if chunk.raw is None else pl.Series(chunk.raw)
        if raw is None and decoded.unreadable:
            raw = json_rows.encode(chunk.decode().rows).cast(pl.Binary)
        if raw is not None:
            self._reject_unreadable(decoded, raw, arrival)
        names, order = self.surveyed.columns or decoded.names, self._order(decoded.message, fetch)
        if self.surveyed.is_guess and not {*decoded.names} <= {*self.surveyed.columns}:
            raise WrongGuessError
        step = MOST_CELLS // (len(names) + 1)

        def batch(names: Sequence[str], start: int, stop: int, tell: Arrival) -> Batch:
            message, rows = decoded.message[start:stop], decoded.take(names, start, stop)
            own = None if raw is None else _raw_of(rows, message, raw)
            rows, time = self._with_extras(rows, fetch, message), np.zeros(len(rows), np.int64)
            made = Batch(rows, time, order[start:stop], origin=self.origin, raw=own)
            return _gathering(self._checked(made, message, tell), tell.rejects)

        arrival.rows += len(decoded)
        arrival.columns = [*names, *self._extras]
        held_whole = self.source.is_table and self.origin.is_topic
        if len(decoded) <= step or held_whole or raw is None:
            arrival.batches = [batch(names, 0, len(decoded), arrival)]
            return
        # The few columns that can cost a row tell what is rejected and which times were reached.
        batch(
            json_rows.roots(names, [*self.needed, *self.source.columns]), 0, len(decoded), arrival
        )
        arrival.batches = (
            batch(names, start, min(start + step, len(decoded)), Arrival(fetch))
            for start in range(0, len(decoded), step)
        )

    def _reject_unreadable(self, decoded: Decoded, raw: pl.Series, arrival: Arrival) -> None:
        unreadable = dict(decoded.unreadable)
        if self.origin.is_topic:
            arrival.skipped = 0 if self.source.is_table else raw.null_count()
            blank = decoded.blank
            blank = blank[raw.is_not_null().to_numpy()[blank]] if len(blank) else blank
            unreadable |= {"empty message": blank} if len(blank) else {}
        for reason, which in unreadable.items():
            positions = arrival.fetch.positions[which]
            arrival.rejects.append(Rejects(reason, self.origin, positions, raw[which]))
            arrival.rows += len(which)

    def _order(self, message: Ints, fetch: Fetch) -> Ints:
        order = np.zeros((len(message), 2), np.int64)
        order[:, 0] = fetch.positions[message]
        if not self.origin.is_topic:
            # An array on one line may go on for many chunks.
            order[:, 1] = np.arange(len(message)) + (fetch.marks[0].start << 32)
        elif (np.diff(message) == 0).any():
            order[:, 1] = np.arange(len(message)) - np.searchsorted(message, message)
        return order

    def _with_extras(self, rows: pl.DataFrame, fetch: Fetch, message: Ints) -> pl.DataFrame:
        if "_key" in self._extras:
            rows = rows.with_columns(_key=_texts(pl.Series(fetch.keys)[message]))
        if "_timestamp" in self._extras and fetch.timestamps is not None:
            rows = rows.with_columns(_timestamp=fetch.timestamps[message])
        return rows

    def _checked(
        self, batch: Batch, message: Ints, arrival: Arrival
    ) -> Generator[Rejects, None, Batch]:
        source, fetch = self.source, arrival.fetch
        arrival.found = (
            present(batch.rows, self.needed) if self.column_check.missing else self.needed
        )
        rows, faults = declared.apply(batch.rows, source.columns)
        if source.time:
            # As it came, since a time that is declared a float would lose digits.
            read = self._times(batch.rows)
            # A column of times has no offsets unless it has a zone, but text must.
            form = "iso" if self._as_text and str(read.form).startswith("datetime") else read.form
            batch, faults = replace(batch, time=read.values, form=form), read.faults | faults
        if source.time and fetch.timestamps is not None:
            stamps = fetch.timestamps[message].clip(max=fetch.at // 1_000_000 + 1)
            limits = np.where(stamps < 0, fetch.at, np.minimum(stamps * 1_000_000, fetch.at))
            faults["future"] = batch.time > limits + self._max_ahead
            moved = np.where(
                np.any(list(faults.values()), axis=0), START, np.minimum(batch.time, limits)
            )
            arrival.reached = _highest(batch.order[:, 0] >> OFFSET_BITS, moved)
        elif source.time and self.surveyed.is_guess:
            arrival.earliest = int(batch.time.min(initial=END))
            latest = int(batch.time.max(initial=START, where=batch.time < END))
            arrival.reached = {0: (latest, len(batch))}
        if batch.raw is None and source.columns and any(map(np.any, faults.values())):
            # A reject must show the value that did not fit, not the null that took its place.
            batch = replace(batch, raw=json_rows.encode(batch.rows))
        batch = yield from replace(batch, rows=rows).keyed(source.key, faults)
        return _as_updates(batch, fetch) if source.is_table and self.origin.is_topic else batch


def _raw_of(rows: pl.DataFrame, message: Ints, raw: pl.Series) -> pl.Series:
    """Each row's message. A long one of many rows is not repeated for each: it has its own text."""
    if not (np.diff(message) == 0).any():
        return raw if len(message) == len(raw) else raw[message]
    shared = (np.bincount(message) > 1)[message]
    long = (raw.bin.size()[message] > _LONGEST_REPEATED) & pl.Series(shared)
    own = raw[message]
    return json_rows.encode(rows).cast(pl.Binary).zip_with(long, own) if long.any() else own


def _gathering(steps: Generator[Rejects, None, Batch], rejects: list[Rejects]) -> Batch:
    try:
        while True:
            rejects.append(next(steps))
    except StopIteration as done:
        batch: Batch = done.value
        return batch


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
