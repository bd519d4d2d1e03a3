"""Avro's container files. fastavro finds and unpacks their blocks."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import fastavro
import numpy as np

from streamjoin.formats.avro import avro_schema
from streamjoin.formats.binary.fields import Schema
from streamjoin.formats.binary.tape import Tape
from streamjoin.formats.chunks import CHUNK_BYTES, Chunk
from streamjoin.formats.decoded import merged


def chunks(path: Path) -> Iterator[Chunk]:
    """Raises OSError for a file that is damaged."""
    held: list[Any] = []
    first, size = 1, 0
    with path.open("rb") as file:
        try:
            reader: Any = fastavro.block_reader(file)
            schema = avro_schema.parse(json.loads(reader.metadata["avro.schema"]))
            for block in reader:
                held += [block] if block.num_records else []
                if (size := size + block.bytes_.getbuffer().nbytes) >= CHUNK_BYTES:
                    yield (chunk := _chunk(schema, held, first))
                    held, first, size = [], first + len(chunk.lines), 0
        # fastavro and its codecs have no one error for damage.
        except Exception as error:
            raise OSError(f"no whole Avro file: {error}") from None
    yield _chunk(schema, held, first)


def _chunk(schema: Schema, blocks: Sequence[Any], first: int) -> Chunk:
    contents = [block.bytes_.getvalue() for block in blocks]
    sizes = np.array([len(each) for each in contents], np.int64)
    counts = np.array([block.num_records for block in blocks], np.int64)
    starts = np.full(counts.sum(), -1)
    starts[np.cumsum(counts) - counts] = np.cumsum(sizes) - sizes
    data = np.frombuffer(b"".join(contents), np.uint8)
    tape = Tape(schema, data, starts, np.repeat(np.cumsum(sizes), counts))
    if len(damaged := np.flatnonzero(tape.tops < 0)):
        # Nothing tells where the next row begins.
        raise OSError(f"row {first + damaged[0]} does not fit the file's schema")
    decoded = merged(list(tape.rows()))
    return Chunk(np.arange(len(starts)) + first, None, lambda _: decoded)
