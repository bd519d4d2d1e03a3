"""Kafka Connect's envelope around JSON, and Debezium's change events."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from streamjoin.data import columns
from streamjoin.formats import connect_decimals
from streamjoin.formats.decoded import Decoded
from streamjoin.formats.json import json_rows
from streamjoin.kernels.arrays import Ints

_PAYLOAD = "payload"
# Create, read in a snapshot, and update.
_UPSERTS = ["c", "r", "u"]


def unwrapped(messages: Any) -> Any:
    """`{"schema": …, "payload": …}` as its payload, which may be a tombstone. Others stay."""
    given = pl.Series(messages)
    opens = given.bin.head(32).bin
    wrapped = columns.flags(opens.contains(b'"schema"') | opens.contains(b'"payload"'))
    if not wrapped.any():
        return messages
    decoded = json_rows.decode(*columns.buffers(messages))
    rows, others = (
        decoded.take([_PAYLOAD], 0, len(decoded)),
        {*decoded.names} - {"schema", _PAYLOAD},
    )
    alone = np.bincount(decoded.message)[decoded.message] == 1
    for name in others:
        alone &= decoded.take([name], 0, len(decoded))[name].is_null().to_numpy()
    envelopes = np.flatnonzero(alone & wrapped[decoded.message])
    sources = np.arange(len(given))
    sources[decoded.message[envelopes]] = len(given) + envelopes
    payloads = columns.to_json(rows[_PAYLOAD])
    if given.bin.contains(connect_decimals.NAME.encode()).any():
        schemas = columns.to_json(decoded.take(["schema"], 0, len(decoded))["schema"])
        payloads = connect_decimals.as_numbers(payloads, schemas)
    return pl.concat([given, payloads]).gather(sources).to_arrow()


def changes(events: Decoded) -> Iterator[Decoded]:
    """The rows as they are after each change. A message that is no change event is a row."""
    rows = events.take(["op", "before", "after", "source", "__deleted"], 0, len(events))
    op, has_row = columns.text(rows["op"]), columns.flags(rows["after"].is_not_null())
    is_event = has_row | columns.flags(rows["before"].is_not_null() | rows["source"].is_not_null())
    is_event &= columns.flags(op.is_not_null())
    upserts = is_event & has_row & columns.flags(op.is_in(_UPSERTS))
    deletes = is_event & columns.flags(op == "d")
    # Debezium's own transform that flattens events marks a delete so.
    marked = ~is_event & columns.flags(columns.text(rows["__deleted"]) == "true")
    reason = "not a change to a row: its op is not c, r, u or d, or it has no after"
    yield Decoded.failed({reason: events.message[is_event & ~upserts & ~deletes]})
    gone = [_inside(events, rows["before"], np.flatnonzero(deletes))]
    gone.append(events.only(np.flatnonzero(marked)))
    yield replace(Decoded.failed(events.unreadable), blank=events.blank, deleted=gone)
    yield _inside(events, rows["after"], np.flatnonzero(upserts))
    yield events.only(np.flatnonzero(~is_event & ~marked))


def _inside(events: Decoded, field: pl.Series, rows: Ints) -> Decoded:
    """A row for each of these rows' records."""
    records = field.gather(rows)
    if isinstance(records.dtype, pl.Struct):
        inner = Decoded.of(records.struct.unnest())
    else:
        inner = json_rows.decode(*columns.buffers(columns.to_json(records).fill_null(b"{}")))
    return replace(inner.renumbered(events.message[rows]), is_binary=events.is_binary)
