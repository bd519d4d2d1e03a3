"""An input's latest rows, read without running a job on it. Nothing is stored or committed."""

from collections import Counter
from collections.abc import Mapping
from contextlib import AsyncExitStack
from dataclasses import dataclass, field, replace

import numpy as np
import polars as pl

from streamjoin.connectors.base import Fetch, Reader
from streamjoin.connectors.headers import header_names
from streamjoin.connectors.inbox import InboxSource
from streamjoin.connectors.source import Request, Source
from streamjoin.data import columns
from streamjoin.plan.plan import Plan
from streamjoin.runtime.context import Context
from streamjoin.runtime.options import Options

# More than are shown, so that a sparse column is met too.
_ROWS_SAMPLED = 1_000
_SECONDS_TO_LISTEN = 5
_STAMP = "_timestamp"


@dataclass
class Sample:
    # The latest last. Columns of what a message has besides its value begin with `_`.
    rows: pl.DataFrame = field(default_factory=pl.DataFrame)
    # How many messages could not be read, by the reason; and the last of them.
    unreadable: Counter[str] = field(default_factory=Counter)
    example: bytes = b""


async def sample(plan: Plan, options: Options, count: int) -> Sample:
    """Read the latest rows of a plan's one input, for `peek`."""
    context = Context.of(plan, replace(options, until_end=True))
    [bound] = context.binding.inputs.values()
    source, found, count = bound.source, Sample(), max(count, _ROWS_SAMPLED)
    if isinstance(source, InboxSource):
        source.listen_seconds = _SECONDS_TO_LISTEN
    async with AsyncExitStack() as stack:
        await source.open(stack)
        await source.discover(may_restart=False)
        if source.unbounded:
            # Any header's name has the headers fetched.
            source.metadata = ["_key", _STAMP, "_topic", "_headers. "]
        reader = await source.reader()
        stack.push_async_callback(reader.close)
        reach = count
        while True:
            spans = {
                number: (max(each.first, each.stable_end - reach), each.stable_end)
                for number, each in source.splits.items()
            }
            found = await _read(source, bound.request, reader, spans, count)
            whole = all(spans[number][0] == each.first for number, each in source.splits.items())
            # Offsets have gaps, where transactions ended and where compaction has been.
            if whole or len(found.rows) or found.unreadable:
                return found
            reach *= 10


async def _read(
    source: Source,
    request: Request,
    reader: Reader,
    spans: Mapping[int, tuple[int, int]],
    count: int,
) -> Sample:
    found = Sample()
    while wanted := {number: span for number, span in spans.items() if span[0] < span[1]}:
        fetch = await reader.fetch(wanted, 0.05)
        spans = wanted | {n: (mark.next, wanted[n][1]) for n, mark in fetch.marks.items()}
        if chunk := source.chunk(fetch):
            decoded = request.decoded(chunk)
            for reason, which in decoded.unreadable.items():
                found.unreadable[reason] += len(which)
                found.example = b"" if chunk.raw is None else chunk.raw[which[-1]].as_py() or b""
            start = 0 if source.unbounded else max(len(decoded) - count, 0)
            rows = decoded.take(decoded.names_of(start, len(decoded)), start, len(decoded))
            extras = (each[decoded.message[start:]] for each in _extras(source, fetch))
            rows = rows.with_columns(each for each in extras if each.name not in rows)
            rows = columns.concat([found.rows, rows]) if len(found.rows) else rows
            if source.unbounded:
                rows = rows[np.argsort(rows[_STAMP].to_numpy(), kind="stable")]
            found.rows = rows.tail(count)
    return found


def _extras(source: Source, fetch: Fetch) -> list[pl.Series]:
    if source.unbounded:
        headers = (f"_headers.{name}" for name in header_names(fetch.headers))
        source.metadata = list(dict.fromkeys([*source.metadata, *headers]))
    extras = source.extras(fetch)
    return [each for each in extras if each.null_count() < len(each) or each.name == _STAMP]
