"""A table's messages, as the journal keeps them.

A table's topic is compacted, so its offsets may not give the same messages again.
"""

import io
from collections.abc import Sequence
from dataclasses import replace

import polars as pl

from streamjoin.connectors.base import Fetch, Mark


def pack(fetches: Sequence[Fetch]) -> bytes:
    frames = [
        pl.DataFrame(
            {
                "position": fetch.positions,
                "timestamp": pl.Series(fetch.timestamps, dtype=pl.Int64),
                "key": pl.Series(fetch.keys),
                "value": pl.Series(fetch.content),
                "headers": pl.Series(fetch.headers, dtype=pl.Binary).extend_constant(
                    b"\0", len(fetch.positions) if fetch.headers is None else 0
                ),
            }
        )
        for fetch in fetches
        if len(fetch.positions)
    ]
    content = io.BytesIO()
    if frames:
        pl.concat(frames).write_ipc(content, compression="lz4")
    return content.getvalue()


class Updates:
    """The messages of one checkpoint's steps, to be taken in their order."""

    def __init__(self, packed: bytes) -> None:
        self._rows = pl.read_ipc(packed) if packed else pl.DataFrame()

    def take(self, count: int, ranges: dict[int, tuple[int, int]], at: int) -> Fetch:
        rows, self._rows = self._rows[:count], self._rows[count:]
        marks = {number: Mark(start, end, end) for number, (start, end) in ranges.items()}
        if not count:
            return Fetch(marks, at=at)
        positions, timestamps = (rows[n].to_numpy(writable=True) for n in ("position", "timestamp"))
        content, keys = rows["value"].to_arrow(), rows["key"].to_arrow()
        fetch = Fetch(marks, content, positions, timestamps, keys, at)
        if "headers" in rows:
            return replace(fetch, headers=rows["headers"].to_arrow())
        # Format 1 kept no headers, and Avro as JSON.
        return replace(fetch, is_json=True)
