"""One version of a Delta table as a bounded input. Only files that may matter are opened."""

import asyncio
import operator
from collections.abc import Collection, Hashable, Iterator
from contextlib import AsyncExitStack, contextmanager, suppress
from functools import cached_property, reduce
from typing import Any

import polars as pl
import pyarrow as pa
from deltalake import DeltaTable
from pyarrow import dataset

from streamjoin.connectors.delta.table import OURS, Location, day_column, explained
from streamjoin.connectors.files.opening import Files
from streamjoin.connectors.files.source import ChunkedSource
from streamjoin.connectors.outage import RefusedError, UnavailableError
from streamjoin.connectors.source import Request
from streamjoin.connectors.urls import Url
from streamjoin.data import columns
from streamjoin.errors import JobError, RunError
from streamjoin.formats import chunks, times
from streamjoin.formats.chunks import Chunk
from streamjoin.formats.json import json_rows
from streamjoin.plan.bounds import Bound

_COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


class DeltaSource(ChunkedSource):
    def __init__(self, url: Url, request: Request) -> None:
        super().__init__(request)
        url.check_options(["from", "to", "version"])
        self._url, self._location = url, Location(url)
        if not url.options.get("version", "0").isdigit():
            raise JobError(f"the version of {url} is a number, not {url.options['version']!r}")
        given = {"from": request.start} | dict(url.options)
        self._span = {
            comparison: times.instant(f"{name}=", text, request.timezone)
            for name, comparison in (("from", ">="), ("to", "<"))
            if (text := given.get(name))
        }

    def identities(self) -> Collection[Hashable]:
        return [self._location.identity()]

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            with explained():
                yield
        except UnavailableError as error:
            kind = JobError if isinstance(error, RefusedError) else RunError
            raise kind(f"cannot read {self._url}: {error}") from None

    @cached_property
    def _table(self) -> DeltaTable:
        version = self._url.options.get("version")
        with self._explained():
            if table := self._location.load(None if version is None else int(version)):
                return table
        raise JobError(f"there is no Delta table at {self._url.path}")

    def describe(self) -> str:
        if self._request.declared.is_table:
            return super().describe()
        # A stream is resumed by position, which means nothing in another version.
        return f"version {self._table.version()} of a Delta table"

    async def open(self, stack: AsyncExitStack) -> None:
        await asyncio.to_thread(self._open)
        self._files = Files(self._read)

    def _open(self) -> None:
        table, time = self._table, self._request.declared.time
        with self._explained():
            self._dataset = found = table.to_pyarrow_dataset()
        added = day_column(table) if table.metadata().description == OURS else None
        self._names = [
            n for n in found.schema.names if n != added or n in self._request.reading.named
        ]
        is_timed = len(time) == 1 and time[0] in self._names
        kind = found.schema.field(time[0]).type if is_timed else pa.null()
        if self._span and not pa.types.is_timestamp(kind):
            raise JobError(
                f"{self._url} is read from or to a time, so --time must name a timestamp"
            )
        self._within = dataset.scalar(True)
        for comparison, instant in self._span.items():
            form = f"datetime {kind.unit} {kind.tz or ''}"
            edge = times.write("", pl.Series([instant]).to_numpy(), form, self._request.timezone)
            self._within &= _COMPARISONS[comparison](dataset.field(time[0]), edge.to_arrow()[0])
        spans = _spans(table, time[0] if is_timed else "")
        fragments = {each.path: each for each in found.get_fragments(self._within)}
        tests = (_test(bound, found.schema) for bound in self._request.bounds)
        wanted = reduce(operator.and_, (each for each in tests if each is not None), self._within)
        paths = {each.path for each in found.get_fragments(wanted)}
        spans = spans.filter(pl.col("path").is_in(list(fragments)))
        # Where the input ends must not depend on the job's filters.
        paths.update(spans.sort("last", "path")["path"].tail(1) if is_timed else ())
        order = {path: at for at, path in enumerate(spans.sort("first", "path")["path"])}
        self._fragments = [fragments[p] for p in sorted(paths, key=lambda p: (order.get(p, 0), p))]

    def _read(self, only: Collection[str] | None) -> Iterator[Chunk]:
        """With `only`, the other columns are named but not read."""
        schema, first = self._dataset.schema, 1
        only = self._request.reading.only if only is None else only
        names = self._names
        wanted = names if only is None else json_rows.roots(names, only) or names[:1]
        yield from chunks.frame_rows(_frame(pa.Table.from_batches([], schema).select(names)))
        with self._explained():
            for fragment in self._fragments:
                for group in fragment.split_by_row_group(self._within, schema):
                    rows = _frame(group.to_table(schema, wanted, self._within, use_threads=False))
                    yield from chunks.frame_rows(rows, first) if len(rows) else ()
                    first += len(rows)


def _frame(table: Any) -> pl.DataFrame:
    return columns.foreign(pl.DataFrame(table))


def _spans(table: DeltaTable, time: str) -> pl.DataFrame:
    """Each file's first and last time, or else when it was written."""
    actions = pl.DataFrame(table.get_add_actions(flatten=True))
    if actions.is_empty():
        return pl.DataFrame(schema={"path": pl.String, "first": pl.Int64, "last": pl.Int64})
    written = actions["modification_time"]
    first, last = (actions.get_column(f"{end}.{time}", default=written) for end in ("min", "max"))
    return pl.DataFrame({"path": actions["path"], "first": first, "last": last})


def _test(bound: Bound, schema: Any) -> Any:
    """A filter by which Arrow can skip files.

    None if Arrow might compare otherwise than the job.
    """
    if bound.column not in schema.names:
        return None
    field, kind = dataset.field(bound.column), schema.field(bound.column).type
    values = pl.Series(bound.values, strict=False)
    stored = pl.Series(pa.nulls(0, kind)).dtype
    is_alike = values.dtype == stored or (values.dtype.is_integer() and stored.is_integer())
    if isinstance(values.dtype, pl.Datetime) and isinstance(stored, pl.Datetime):
        is_alike = bool(values.dtype.time_zone) == bool(stored.time_zone)
    if is_alike and not stored.is_float() and not values.has_nulls():
        with suppress(pa.ArrowException):
            compare = _COMPARISONS.get(bound.comparison, operator.eq)
            return reduce(operator.or_, (compare(field, v) for v in values.to_arrow().cast(kind)))
    return None
