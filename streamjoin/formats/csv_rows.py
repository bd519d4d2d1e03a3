"""Reading CSV. A column is numbers if all its cells are, so the file is first read for that."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.csv

from streamjoin import columns
from streamjoin.batch import Origin, Rejects
from streamjoin.formats.chunks import CHUNK_BYTES, Chunk

# Text that a number would not give back: leading zeros, a plus sign, more digits than fit.
_NOT_A_NUMBER = r"^(-?0\d|\+|-?\d{19,}$)"


class CsvFile:
    def __init__(self, path: Path, origin: Origin, keys: Collection[str]) -> None:
        """Columns in `keys` stay text, `NA` too."""
        self._path, self._origin, self._keys = path, origin, keys
        self._types: dict[str, type[pl.DataType]] | None = None

    def chunks(self) -> Iterator[Chunk]:
        if self._types is None:
            self._types = self._infer()
        for chunk in self._texts():
            rows = chunk.content.select(
                self._cells(name).cast(t) for name, t in self._types.items()
            )
            yield Chunk(rows, chunk.lines, chunk.rejects)

    def _cells(self, name: str) -> pl.Expr:
        cells = pl.selectors.by_name(name).as_expr()
        return cells if name in self._keys else pl.when(~cells.is_in(columns.MISSING)).then(cells)

    def _infer(self) -> dict[str, type[pl.DataType]]:
        types: dict[str, type[pl.DataType]] = {}
        for chunk in self._texts():
            for name in chunk.content.columns:
                dtype = types.get(name, pl.String if name in self._keys else pl.Int64)
                if dtype != pl.String:
                    cells = chunk.content.select(self._cells(name)).to_series().drop_nulls()
                    if dtype == pl.Int64 and cells.cast(pl.Int64, strict=False).has_nulls():
                        dtype = pl.Float64
                    finite = cells.cast(pl.Float64, strict=False).is_finite().fill_null(False)
                    if not finite.all() or cells.str.contains(_NOT_A_NUMBER).any():
                        dtype = pl.String
                types[name] = dtype
        return types

    def _texts(self) -> Iterator[Chunk]:
        ragged: dict[int, str] = {}

        def set_aside(row: Any) -> str:
            ragged[row.number] = row.text
            return "skip"

        reading = pyarrow.csv.ReadOptions(block_size=CHUNK_BYTES, use_threads=False)
        parsing = pyarrow.csv.ParseOptions(newlines_in_values=True, invalid_row_handler=set_aside)
        converting = pyarrow.csv.ConvertOptions(default_column_type=pa.string())
        with pyarrow.csv.open_csv(self._path, reading, parsing, converting) as reader:
            yield Chunk(pl.DataFrame(reader.schema.empty_table()), np.empty(0, np.int64))
            line = 2
            for batch in reader:
                lines = np.arange(line, line + len(batch) + len(ragged))
                lines = lines[~np.isin(lines, list(ragged))][: len(batch)]
                line = int(lines[-1]) + 1 if len(lines) else line
                yield Chunk(pl.DataFrame(batch), lines)
            if ragged:
                raw = pl.Series(list(ragged.values()))
                rejects = Rejects(
                    "wrong number of fields", self._origin, np.array(list(ragged)), raw
                )
                yield Chunk(
                    pl.DataFrame(reader.schema.empty_table()), np.empty(0, np.int64), [rejects]
                )
