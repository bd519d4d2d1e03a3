"""From what a reader fetched to a batch: decoding, event time, keys and future stamps."""

from collections.abc import Collection, Generator, Iterable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import polars as pl

from streamjoin.connectors.base import Fetch
from streamjoin.connectors.source import Request, Source
from streamjoin.data import columns
from streamjoin.data.batch import OFFSET_BITS, Batch, Rejects
from streamjoin.formats import declared
from streamjoin.formats.chunks import Chunk
from streamjoin.formats.decoded import Decoded
from streamjoin.formats.json import json_rows
from streamjoin.kernels.arrays import Ints
from streamjoin.operators.join.tables import MESSAGE_KEY
from streamjoin.runtime.column_check import ColumnCheck, present
from streamjoin.windows.durations import START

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
    # The event times of the rows that were not rejected.
    times: Ints = field(default_factory=lambda: np.empty(0, np.int64))


class Decoder:
    """`decode` changes nothing, so several fetches may be in it at once."""

    def __init__(
        self, source: Source, request: Request, check: ColumnCheck, max_ahead: int, *, as_text: bool
    ) -> None:
        """Results may be written `as_text`."""
        self._source, self._request, self._check = source, request, check
        self._max_ahead, self._as_text = max_ahead, as_text
        self._has_updates = request.declared.is_table and source.unbounded

    def decode(self, fetch: Fetch) -> Arrival:
        arrival = Arrival(fetch, rejects=list(fetch.rejects), rows=sum(map(len, fetch.rejects)))
        if chunk := self._source.chunk(fetch):
            self._decode(chunk, arrival)
        return arrival

    def _decode(self, chunk: Chunk, arrival: Arrival) -> None:
        source, request, fetch = self._source, self._request, arrival.fetch
        decoded = request.decoded(chunk)
        raw = None if chunk.raw is None else pl.Series(chunk.raw)
        if raw is None and decoded.unreadable:
            raw = json_rows.encode(chunk.decode().rows).cast(pl.Binary)
        if raw is not None:
            self._reject_unreadable(decoded, raw, arrival)
        names, order = source.columns or decoded.names, self._order(decoded.message, fetch)
        step = MOST_CELLS // (len(names) + 1)

        def batch(names: Sequence[str], start: int, stop: int, tell: Arrival) -> Batch:
            message, rows = decoded.message[start:stop], decoded.take(names, start, stop)
            own = None if raw is None else _raw_of(rows, message, raw)
            rows, time = self._with_extras(rows, fetch, message), np.zeros(len(rows), np.int64)
            made = Batch(rows, time, order[start:stop], origin=source.origin, raw=own)
            return _gathering(self._checked(made, message, tell), tell.rejects)

        arrival.rows += len(decoded)
        arrival.columns = [*decoded.names, *source.metadata]
        if len(decoded) <= step or self._has_updates or raw is None:
            arrival.batches = [batch(names, 0, len(decoded), arrival)]
            return
        # Validate only the key, time and declared columns first: the others cannot reject a row.
        validated = json_rows.roots(names, [*request.needed, *request.declared.columns])
        batch(validated, 0, len(decoded), arrival)
        arrival.batches = (
            batch(names, start, min(start + step, len(decoded)), Arrival(fetch))
            for start in range(0, len(decoded), step)
        )

    def _reject_unreadable(self, decoded: Decoded, raw: pl.Series, arrival: Arrival) -> None:
        arrival.skipped = 0 if self._has_updates else raw.null_count()
        for reason, which in decoded.unreadable.items():
            positions = arrival.fetch.positions[which]
            arrival.rejects.append(Rejects(reason, self._source.origin, positions, raw[which]))
            arrival.rows += len(which)

    def _order(self, message: Ints, fetch: Fetch) -> Ints:
        order = np.zeros((len(message), 2), np.int64)
        order[:, 0] = fetch.positions[message]
        if not self._source.unbounded:
            # A message of a bounded source, such as an array on one line, may fill many chunks.
            order[:, 1] = np.arange(len(message)) + (fetch.marks[0].start << 32)
        elif (np.diff(message) == 0).any():
            order[:, 1] = np.arange(len(message)) - np.searchsorted(message, message)
        return order

    def _with_extras(self, rows: pl.DataFrame, fetch: Fetch, message: Ints) -> pl.DataFrame:
        if "_key" in self._source.metadata:
            rows = rows.with_columns(_key=_texts(pl.Series(fetch.keys)[message]))
        if "_timestamp" in self._source.metadata and fetch.timestamps is not None:
            rows = rows.with_columns(_timestamp=fetch.timestamps[message])
        return rows

    def _checked(
        self, batch: Batch, message: Ints, arrival: Arrival
    ) -> Generator[Rejects, None, Batch]:
        source, fetch, needed = self._request.declared, arrival.fetch, self._request.needed
        arrival.found = present(batch.rows, needed) if self._check.missing else needed
        rows, faults = declared.apply(batch.rows, source.columns)
        if source.time:
            # As it came, since a time that is declared a float would lose digits.
            read = self._request.times(batch.rows)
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
        if batch.raw is None and source.columns and any(map(np.any, faults.values())):
            # A reject must show the value that did not fit, not the null that took its place.
            batch = replace(batch, raw=json_rows.encode(batch.rows))
        batch = yield from replace(batch, rows=rows).keyed(source.key, faults)
        arrival.times = batch.time
        return _as_updates(batch, fetch) if self._has_updates else batch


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
