"""Opening an input's files, and telling their formats."""

import codecs
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import polars as pl
import pyarrow as pa

from streamjoin.connectors.files.blocking import unbuffered
from streamjoin.connectors.locations import STANDARD
from streamjoin.data.batch import OFFSET_BITS
from streamjoin.errors import JobError, RunError
from streamjoin.formats import chunks
from streamjoin.formats.chunks import Chunk
from streamjoin.formats.csv import csv_header
from streamjoin.formats.csv.csv_census import Census
from streamjoin.formats.csv.csv_rows import Table, csv_chunks, not_utf8
from streamjoin.formats.source import Reading
from streamjoin.formats.suffixes import input_format

# Reads an input from its start. The first pass, the survey, says which columns it will look at.
Read = Callable[[Collection[str] | None], Iterator[Chunk]]

_MOST_FILES = 1 << 63 - OFFSET_BITS
_NAMES_SHOWN = 40


@dataclass(frozen=True)
class Files:
    read: Read
    # About how many chunks there are, if all is text. The survey of anything else costs little.
    text_chunks: int | None = None
    # The same in larger chunks, which no survey or stored position knows of.
    read_in_bulk: Read | None = None


def is_device(path: Path) -> bool:
    """Such as /dev/null or a pipe, which must be written to and never replaced."""
    return path.exists() and not path.is_file() and not path.is_dir()


def identity(path: Path, *, reading: bool = False) -> Hashable:
    """The same for every name of one file. None for a device."""
    if path == STANDARD and reading:
        # As in `streamjoin reduce - -o a.jsonl < a.jsonl`.
        with suppress(OSError, ValueError):
            status = os.fstat(sys.stdin.fileno())
            return status.st_dev, status.st_ino
    if path == STANDARD or is_device(path):
        return None
    return (path.stat().st_dev, path.stat().st_ino) if path.exists() else path.resolve()


def open_files(source: Sequence[Path], reading: Reading, cleanup: ExitStack) -> Files:
    if len(source) > _MOST_FILES:
        raise JobError(f"an input is at most {_MOST_FILES:,} files, not {len(source):,}")
    census, opened = Census(reading), []
    for path in source:
        with _explained(path, reading):
            opened.append(_open(_on_disk(path, cleanup), _label(path), census))

    def read(only: Collection[str] | None, *, in_bulk: bool = False) -> Iterator[Chunk]:
        if only is not None:
            census.clear()
        for number, (path, each) in enumerate(zip(source, opened, strict=True)):
            with _explained(path, reading):
                for chunk in ((in_bulk and each.read_in_bulk) or each.read)(only):
                    first = number << OFFSET_BITS
                    yield replace(chunk, lines=chunk.lines | first) if first else chunk
        if only is not None:
            census.settle()

    lengths = [each.text_chunks or 0 for each in opened]
    return Files(read, sum(lengths) if all(lengths) else None, partial(read, in_bulk=True))


def _label(path: Path) -> str:
    return "standard input" if path == STANDARD else str(path)


@contextmanager
def _explained(path: Path, reading: Reading) -> Iterator[None]:
    try:
        yield
    except UnicodeError:
        raise JobError(f"{_label(path)} is not {reading.encoding}: give its --encoding") from None
    except (OSError, pa.ArrowException, pl.exceptions.PolarsError) as error:
        cause = str(error).partition("\n")[0]
        raise RunError(f"cannot read {_label(path)}: {cause}") from None


def _on_disk(path: Path, cleanup: ExitStack) -> Path:
    """Copy a pipe to a temporary file, since input may be read twice."""
    if path != STANDARD:
        if path.is_dir():
            raise JobError(f"{path} is a folder: name its files, as in '{path / '*.csv'}'")
        if not path.exists():
            raise JobError(f"there is no file {path}")
        if path.is_file():
            return path
    copy = Path(cleanup.enter_context(tempfile.TemporaryDirectory()), path.name)
    pipe = unbuffered(sys.stdin.buffer) if path == STANDARD else path.open("rb", 0)
    with pipe, copy.open("wb") as out:
        shutil.copyfileobj(pipe, out, 1 << 20)
    return copy


def _open(path: Path, label: str, census: Census) -> Files:
    kind, reading = input_format(path, census.reading), census.reading
    if kind == "parquet":
        return Files(lambda only: chunks.parquet_rows(path, reading.only if only is None else only))
    if kind == "avro":
        from streamjoin.connectors.files import avro

        return Files(lambda _: avro.chunks(path))
    with chunks.open_text(path, reading.encoding) as stream:
        head = stream.read(csv_header.HEAD_BYTES)
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise not_utf8(label)
    length = path.stat().st_size // chunks.CHUNK_BYTES + 2
    opens_as_json = head.removeprefix(codecs.BOM_UTF8).lstrip().startswith((b"{", b"["))
    if kind == "csv" or (kind is None and (reading.header or not opens_as_json)):
        header = csv_header.find(head, reading)
        if header is None:
            return Files(lambda _: iter(()))
        # Without a header, text that has objects in it is JSON whose first line is damaged.
        if kind == "csv" or not (header.missing and b"\n{" in head):
            _check(header, label, reading)
            # Made now, so that the first file's header spells the columns, and is checked.
            Table(label, header, census)
            read = partial(csv_chunks, path, label, header, census)
            return Files(lambda only: read(surveying=only is not None), length)
    form = Reading(format=kind, decode=reading.decode)
    messages = partial(chunks.message_file, path, reading.encoding, form)
    return Files(lambda _: messages(), length, lambda _: messages(in_bulk=True))


def _check(header: csv_header.Header, label: str, reading: Reading) -> None:
    if not reading.encoding and header.text != header.text.decode(errors="ignore").encode():
        raise not_utf8(label)
    if reading.header and not (header.sample and header.fits):
        raise JobError(
            f"--header names {len(reading.header)} columns, and most rows of {label} have another "
            "number"
        )
    if header.missing:
        found = [repr(cell[:80]) for cell in header.cells if cell]
        has_no_header = sum(cell[:1].isdigit() for cell in header.cells) * 2 >= len(header.cells)
        raise JobError(
            f"{label} has no column {' or '.join(map(repr, header.missing))}; its columns are "
            f"{', '.join(found[:_NAMES_SHOWN])}{', …' if len(found) > _NAMES_SHOWN else ''}"
            + ". If it has no header, give --header"
            * has_no_header
        )
