"""From what a reader fetched to a batch: decoding, event time, keys and future stamps."""

from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from streamjoin.connectors.base import Fetch
from streamjoin.connectors.source import Request, Source
from streamjoin.data import columns, json_objects
from streamjoin.data.batch import Batch, Rejects, Unwritten
from streamjoin.data.keys import murmur2
from streamjoin.formats import declared
from streamjoin.formats.chunks import Chunk
from streamjoin.formats.decoded import Decoded
from streamjoin.formats.json import json_rows
from streamjoin.kernels.arrays import Ints
from streamjoin.operators.join.tables import MESSAGE_KEY
from streamjoin.operators.keying import keyed
from streamjoin.operators.projection import Projection
from streamjoin.runtime.column_check import ColumnCheck, present
from streamjoin.runtime.devices import Sightings
from streamjoin.windows.durations import LATEST

_LAST_MS = LATEST // 1_000_000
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
    # In a backfill, the rows that it skips because the files stand for them.
    overlap: int = 0
    # The columns met, and which of those that the source needs were among them.
    columns: Collection[str] = ()
    found: set[str] = field(default_factory=set)
    sightings: Sightings = field(default_factory=Sightings)


class Decoder:
    """`decode` changes nothing, so several fetches may be in it at once."""

    def __init__(
        self,
        source: Source,
        request: Request,
        check: ColumnCheck,
        max_ahead: int,
        *,
        as_text: bool,
        alike: bool = False,
    ) -> None:
        """Results may be written `as_text`. If `alike`, a batch's rows have the same columns."""
        self._source, self._request, self._check = source, request, check
        self._max_ahead, self._as_text, self._alike = max_ahead, as_text, alike
        self._projection = Projection(request.demand)
        self._has_updates = request.declared.is_table and source.unbounded

    def decode(self, fetch: Fetch) -> Arrival:
        arrival = Arrival(fetch, rejects=list(fetch.rejects), rows=sum(map(len, fetch.rejects)))
        if chunk := self._source.chunk(fetch):
            self._decode(chunk, arrival)
        return arrival

    def _decode(self, chunk: Chunk, arrival: Arrival) -> None:
        source, request, fetch = self._source, self._request, arrival.fetch
        decoded = request.decoded(chunk)
        raw = chunk.raw
        if raw is None and decoded.unreadable:
            raw = json_objects.encode(chunk.decode(None).rows).cast(pl.Binary).to_arrow()
        if raw is not None:
            self._reject_unreadable(decoded, raw, arrival)
        order = self._order(decoded.message, fetch)
        extras = source.extras(fetch)
        deletions = self._deletions(decoded, fetch) if self._has_updates else None
        arrival.rows += len(decoded)
        arrival.columns = [*decoded.names, *source.metadata]
        text = None if decoded.is_binary or raw is None else cache(lambda: pl.Series(raw))
        seen: list[Sightings] = []

        def batch(names: Sequence[str], start: int, stop: int, *, first: bool = True) -> Batch:
            """Make a batch of decoded rows.

            Rejects and counts go in the arrival only the `first` time.
            """
            message, rows = decoded.message[start:stop], decoded.take(names, start, stop)
            own = Unwritten.of(rows) if text is None else _raw_of(rows, message, text)
            rows, time = _with_extras(rows, extras, message), np.zeros(len(rows), np.int64)
            if first:
                missing = self._check.missing
                arrival.found |= {*(present(rows, request.needed) if missing else request.needed)}
            made = Batch(rows, time, order[start:stop], origin=source.origin, raw=own)
            made = _gathering(self._checked(made, fetch), arrival.rejects if first else [])
            if first and request.declared.time and not request.declared.is_table:
                seen.append(self._sightings(made, fetch, message))
            if deletions is None:
                return made
            # With the tombstones that lie before the next batch's messages.
            messages = np.concatenate([[0], decoded.message[1:], [len(fetch.positions)]])
            return _as_updates(made, fetch, deletions, messages[start], messages[stop or -1])

        known = source.columns
        if raw is not None and (only := request.reading.only) is not None:
            # Without its text, a rejected row is shown by its columns, which cost nothing to take.
            known = json_rows.roots(known or decoded.names, only)
        spans = list(_spans(decoded, known, bounded_size=raw is not None))
        if self._alike and decoded.stretches and len(decoded) and not known:
            spans = list(decoded.stretches())
        if len(spans) == 1:
            arrival.batches = [batch(*spans[0])]
        else:
            # Validate only the key, time and declared columns first: no other can reject a row.
            validated = [*request.needed, *request.declared.columns]
            for start, stop in _runs(decoded):
                batch(json_rows.roots(decoded.names, validated), start, stop)
            arrival.batches = (batch(*span, first=False) for span in spans)
        if seen:
            parts = zip(*seen, strict=True)
            arrival.sightings = Sightings(*map(np.concatenate, parts)) if seen[1:] else seen[0]

    def _reject_unreadable(self, decoded: Decoded, raw: Any, arrival: Arrival) -> None:
        deleted = raw.null_count + sum(map(len, decoded.deleted))
        arrival.skipped = 0 if self._has_updates else deleted
        for reason, which in decoded.unreadable.items():
            positions, texts = arrival.fetch.positions[which], pl.Series(raw)[which]
            arrival.rejects.append(Rejects(reason, self._source.origin, positions, texts))
            arrival.rows += len(which)

    def _order(self, message: Ints, fetch: Fetch) -> Ints:
        order = np.zeros((len(message), 2), np.int64)
        order[:, 0] = fetch.positions[message]
        if not self._source.unbounded:
            # A message of a bounded source, such as an array on one line, may fill many chunks.
            order[:, 1] = np.arange(len(message)) + (fetch.marks[0].start << 32)
        elif (message[1:] == message[:-1]).any():
            order[:, 1] = np.arange(len(message)) - np.searchsorted(message, message)
        return order

    def _deletions(self, decoded: Decoded, fetch: Fetch) -> "_Deletions":
        """A tombstone or a deletion takes the row of its key; without one, that of its join key."""
        keys = self._source.keys(fetch).bin.encode("hex").alias(MESSAGE_KEY)
        deletes = pl.Series(fetch.content).is_null().to_numpy(writable=True)
        for gone in filter(len, decoded.deleted):
            deletes[gone.message], rows = True, gone.rows
            parts = [json_rows.column(rows, name) for name in self._request.declared.key]
            own = self._request.key_text(parts).cast(pl.Binary).bin.encode("hex")
            keys.scatter(gone.message, keys[gone.message].fill_null(own))
        return _Deletions(keys, np.flatnonzero(deletes & keys.is_not_null().to_numpy()))

    def _checked(self, batch: Batch, fetch: Fetch) -> Generator[Rejects, None, Batch]:
        source = self._request.declared
        rows, faults = declared.apply(batch.rows, source.columns, source.time)
        if source.time:
            # As it came, since a time that is declared a float would lose digits.
            read = self._request.times(batch.rows)
            # A column of times has no offsets unless it has a zone, but text must.
            form = "iso" if self._as_text and str(read.form).startswith("datetime") else read.form
            batch, faults = replace(batch, time=read.values, form=form), read.faults | faults
        if source.time and self._source.unbounded and not source.is_table:
            # By the clock that the step records: a message's timestamp may be what is wrong.
            faults["future"] = batch.time > fetch.at + self._max_ahead
        batch = replace(batch, rows=rows)
        batch = yield from keyed(batch, source.key, self._request.key_text, faults)
        return replace(batch, rows=self._projection.typed(batch.rows))

    def _sightings(self, batch: Batch, fetch: Fetch, message: Ints) -> Sightings:
        """Which devices were heard, and when.

        `message` is for all rows, including the rejected ones.
        """
        if not self._source.unbounded:
            return Sightings(times=batch.time)
        message = message if len(message) == len(batch) else _messages(batch, fetch)
        stamps = np.full(len(batch), -1) if fetch.timestamps is None else fetch.timestamps[message]
        if batch.key is not None:
            # Should an upgrade change this hash, a stored device is at worst taken for a second.
            devices = batch.key.hash().to_numpy().astype(np.int64)
        elif fetch.keys is not None:
            devices = murmur2(fetch.keys)[message]
        else:
            devices = np.zeros(len(batch), np.int64)
        times = np.require(batch.time, requirements=["C", "W"])
        return Sightings(batch.order[:, 0], times, stamps, devices)


def _runs(decoded: Decoded) -> Iterable[tuple[int, int]]:
    """The stretches of rows whose columns have the same types."""
    cuts = np.searchsorted(decoded.message, decoded.cuts).tolist() if decoded.cuts else []
    return list(pairwise(dict.fromkeys([0, *cuts, len(decoded)]))) or [(0, 0)]


def _spans(
    decoded: Decoded, known: Sequence[str], *, bounded_size: bool
) -> Iterator[tuple[Sequence[str], int, int]]:
    """Each batch's columns and rows. All have the `known` columns, if there are any."""
    spans = list(_runs(decoded))[::-1]
    while spans:
        start, stop = spans.pop()
        names, most = known or decoded.names, MOST_CELLS // max(stop - start, 1)
        if len(names) >= most and not known:
            names = decoded.names_of(start, stop)
        if len(names) >= most and bounded_size and stop - start > 1:
            spans += [((start + stop) // 2, stop), (start, (start + stop) // 2)]
        else:
            yield names, start, stop


def _messages(batch: Batch, fetch: Fetch) -> Ints:
    """Which of the fetch's messages each row came from."""
    by_position = np.argsort(fetch.positions, kind="stable")
    return by_position[np.searchsorted(fetch.positions[by_position], batch.order[:, 0])]


def _raw_of(
    rows: pl.DataFrame, message: Ints, texts: Callable[[], pl.Series]
) -> pl.Series | Unwritten:
    """Each row's message. A long one of many rows is not repeated for each: it has its own text."""
    if not (message[1:] == message[:-1]).any():
        return Unwritten(lambda some: texts()[some], message)
    raw = texts()
    shared = (np.bincount(message) > 1)[message]
    long = (raw.bin.size()[message] > _LONGEST_REPEATED) & pl.Series(shared)
    own = raw[message]
    return json_objects.encode(rows).cast(pl.Binary).zip_with(long, own) if long.any() else own


def _gathering(steps: Generator[Rejects, None, Batch], rejects: list[Rejects]) -> Batch:
    try:
        while True:
            rejects.append(next(steps))
    except StopIteration as done:
        batch: Batch = done.value
        return batch


def _with_extras(rows: pl.DataFrame, extras: Sequence[pl.Series], message: Ints) -> pl.DataFrame:
    for column in (each[message] for each in extras):
        own = None if column.name in ("_key", "_timestamp") else json_rows.find(rows, column.name)
        # A message's own field of such a name, as in another job's results, comes first.
        rows = rows.with_columns(column if own is None else json_rows.either(own, column))
    return rows


class _Deletions(NamedTuple):
    # Each message's key, and the messages that delete theirs.
    keys: pl.Series
    messages: Ints


def _as_updates(batch: Batch, fetch: Fetch, deletions: _Deletions, first: int, last: int) -> Batch:
    """A table's rows, and the tombstones among messages [first, last), in their order.

    Each has the key of its message.
    """
    keys, deleted = deletions
    message = _messages(batch, fetch)
    # A message without a key stands for its row's join key.
    owners = keys[message].fill_null(batch.key_texts().cast(pl.Binary).bin.encode("hex"))
    deleted = deleted[(first <= deleted) & (deleted < last)]
    rows = columns.concat([batch.rows.with_columns(owners), keys[deleted].to_frame()])
    # A version without a time of its own dates from its message, or failing that from now.
    assert fetch.timestamps is not None
    stamps = np.where(
        fetch.timestamps < 0, fetch.at, fetch.timestamps.clip(max=_LAST_MS) * 1_000_000
    )
    time = np.concatenate([batch.time if batch.form else stamps[message], stamps[deleted]])
    order = np.zeros((len(rows), 2), np.int64)
    key = batch.key_texts().extend_constant(None, len(deleted))
    updates = Batch(rows, time, order, key)
    return updates.take(np.argsort(np.concatenate([message, deleted]), kind="stable"))
