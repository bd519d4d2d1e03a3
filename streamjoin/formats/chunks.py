"""A bounded input is read a chunk at a time, as often as the runtime needs, in the same chunks."""

import codecs
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from streamjoin.data import columns
from streamjoin.formats.decoded import Decoded
from streamjoin.formats.json import json_rows, json_split
from streamjoin.formats.messages import MessageFormat, Messages
from streamjoin.formats.source import Reading
from streamjoin.formats.suffixes import is_compressed
from streamjoin.kernels.arrays import PADDING, Bytes, Ints

CHUNK_BYTES = 3 << 20
CHUNK_ROWS = 65_536
LONGEST_MESSAGE = 16 << 20
_TOO_LONG = f"longer than {LONGEST_MESSAGE >> 20} MiB"
_BYTES_SHOWN = 1_000
_SHORT_LINE, _LONGEST_SPAN = 40, 6


@dataclass(frozen=True)
class Chunk:
    # For each message: its line, or its row, from 1; and its bytes, if it is text.
    lines: Ints
    raw: Any
    # Safe on any thread. If it is given columns or paths, the values of all others may be null.
    decode: Callable[[Collection[str] | None], Decoded]
    # For how many chunks of the usual size it stands.
    span: int = 1


@contextmanager
def open_text(path: Path, encoding: str | None) -> Iterator[Any]:
    """A stream of the file's text as UTF-8."""
    with pa.input_stream(path, "gzip" if is_compressed(path) else None) as stream:
        yield pa.transcoding_input_stream(stream, encoding or "utf-8", "utf-8")


# Given text, whether it is the last, and its first line: the messages that are whole in it, the
# bytes that they take, and the line after them.
Cut = Callable[[Any, Bytes, bool, int], tuple[Chunk, int, int]]


def text_chunks(
    path: Path, encoding: str | None, cut: Cut, skip: int = 0, line: int = 1, span: int = 1
) -> Iterator[Chunk]:
    """Starts `skip` bytes into the text, which is on that line. Chunks are `span` times as long."""
    with open_text(path, encoding) as stream:
        rest = stream.read(skip + len(codecs.BOM_UTF8)).removeprefix(codecs.BOM_UTF8)[skip:]
        used = 0
        while True:
            # Room that doubles keeps the cost of a very long line in proportion to it.
            room = len(rest) if used else min(2 * len(rest), LONGEST_MESSAGE + 1)
            room = max(room, span * CHUNK_BYTES)
            buffer, data = columns.allocate(room + PADDING, np.uint8)
            data[: len(rest)] = np.frombuffer(rest, np.uint8)
            read = stream.readinto(data[len(rest) : room]) if len(rest) < room else 0
            size = len(rest) + read
            last = not read and size < room
            chunk, used, after = cut(buffer, data[:size], last, line)
            rest = data[used:size].tobytes()
            if len(rest) > LONGEST_MESSAGE:
                chunk, after = _too_long(rest, line), line + 1
                while not (end := re.search(b"\r\n?|\n", rest)) and rest:
                    rest = stream.read(CHUNK_BYTES)
                rest = rest[end.end() :] if end else b""
            yield replace(chunk, span=span)
            line = after
            # A cut may stop early, as at the end of one table of several.
            if last and not rest:
                return


def _too_long(text: bytes, line: int) -> Chunk:
    raw = pa.array([text[:_BYTES_SHOWN].partition(b"\n")[0] + "…".encode()], pa.large_binary())
    reason = _TOO_LONG + ": a quote or bracket is not closed" * (b"\n" in text[:-1])
    decoded = Decoded.failed({reason: np.zeros(1, np.int64)})
    return Chunk(np.array([line]), raw, lambda _: decoded)


def messages(buffer: Any, offsets: Ints) -> Any:
    """An Arrow array of the bytes between these offsets."""
    starts, copy = columns.allocate(len(offsets), np.int64)
    copy[:] = offsets
    return pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, [None, starts, buffer])


def message_file(
    path: Path, encoding: str | None, form: Reading, *, in_bulk: bool = False
) -> Iterator[Chunk]:
    """JSON, or whatever else the format or the function in `form` reads.

    Each step spends some Python on a chunk. So `in_bulk`, long lines come in larger ones.
    """
    split = partial(json_split.split, whole_arrays=form.format == "senml")
    by_line = form.decode or form.format == "influx-line"
    cut = partial(_cut, _lines if by_line else split, MessageFormat(str(path), form))
    with open_text(path, encoding) as stream:
        head = stream.read(1 << 16)
    ends_in_returns = b"\r" in head[:-1] and b"\n" not in head.rstrip()
    cut = partial(_with_line_feeds, cut) if ends_in_returns else cut
    span = len(head) // (head.count(b"\n") + 1) // _SHORT_LINE if in_bulk else 1
    return text_chunks(path, encoding, cut, 0, 1, min(max(span, 1), _LONGEST_SPAN))


def _cut(
    split: Callable[[Bytes, bool], tuple[Ints, Ints]],
    form: MessageFormat,
    buffer: Any,
    data: Bytes,
    last: bool,
    line: int,
) -> tuple[Chunk, int, int]:
    """A `Cut`, given what finds the offsets of the whole messages, and the line at each."""
    offsets, numbers = split(data, last)
    raw = messages(buffer, offsets)
    chunk = Chunk(numbers[:-1] + line, raw, partial(form.decode, Messages(raw, are_lines=True)))
    return chunk, int(offsets[-1]), line + int(numbers[-1])


def _with_line_feeds(
    cut: Cut, buffer: Any, data: Bytes, last: bool, line: int
) -> tuple[Chunk, int, int]:
    returns = np.flatnonzero(data[:-1] == ord("\r"))
    data[returns[data[returns + 1] != ord("\n")]] = ord("\n")
    return cut(buffer, data, last, line)


def _lines(data: Bytes, last: bool) -> tuple[Ints, Ints]:
    offsets = np.concatenate([[0], json_split.line_ends(data)[:-1] + 1])
    offsets = np.append(offsets, len(data)) if last and offsets[-1] < len(data) else offsets
    return offsets, np.arange(len(offsets))


def frame_rows(frame: pl.DataFrame, first: int = 1) -> Iterator[Chunk]:
    for start in range(0, max(len(frame), 1), CHUNK_ROWS):
        yield _frame_chunk(frame.slice(start, CHUNK_ROWS), first + start)


def _frame_chunk(rows: pl.DataFrame, first: int) -> Chunk:
    return Chunk(np.arange(len(rows)) + first, None, lambda _: Decoded.of(rows))


def parquet_rows(path: Path, only: Collection[str] | None) -> Iterator[Chunk]:
    """With `only`, the other columns are named but not read."""
    import pyarrow.parquet

    with pyarrow.parquet.ParquetFile(path) as file:
        yield from frame_rows(_from_arrow(pa.Table.from_batches([], file.schema_arrow)))
        names = file.schema_arrow.names
        wanted = None if only is None else json_rows.roots(names, only) or names[:1]
        held: list[pl.DataFrame] = []
        first = 1
        for batch in file.iter_batches(CHUNK_ROWS, columns=wanted, use_threads=False):
            # Where Arrow ends a batch depends on the columns read, and a chunk's end must not.
            held.append(_from_arrow(batch))
            if sum(map(len, held)) >= CHUNK_ROWS:
                rows = pl.concat(held)
                yield from frame_rows(rows[:CHUNK_ROWS], first)
                held, first = [rows[CHUNK_ROWS:]], first + CHUNK_ROWS
        if held:
            yield from frame_rows(pl.concat(held), first)


def _from_arrow(table: Any) -> pl.DataFrame:
    rows = pl.DataFrame(table)
    ids = (rows[field.name] for field in table.schema if field.type == pa.uuid())
    return columns.foreign(rows.with_columns(map(columns.uuids, ids)))
