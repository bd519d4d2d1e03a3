"""The words and numbers, such as `n/a` or -9999, that a user says stand for no value."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from streamjoin.data import columns, nesting, numbers
from streamjoin.formats.decoded import Decoded
from streamjoin.kernels.arrays import Flags


def among(column: pl.Series, words: Sequence[str]) -> Flags:
    """A word is met in any letter case, and a number however it is spelt."""
    listed = pl.Series([word.strip().lower() for word in words])
    sentinels = listed.cast(pl.Float64, strict=False).drop_nulls()
    if column.dtype.is_numeric() or column.dtype == numbers.NUMBER:
        floats = numbers.floats(column) if column.dtype == numbers.NUMBER else column
        floats = floats if floats.dtype.is_float() else floats.cast(pl.Float64)
        return columns.flags(floats.is_in(sentinels.cast(floats.dtype).implode()))
    if column.dtype not in (columns.JSON, pl.String):
        return np.zeros(len(column), np.bool_)
    texts = columns.text(column).str.strip_chars()
    is_sentinel = texts.cast(pl.Float64, strict=False).is_in(sentinels.implode())
    return columns.flags(texts.str.to_lowercase().is_in(listed.implode()) | is_sentinel)


def nulled(decoded: Decoded, words: Sequence[str], kept: Collection[str]) -> Decoded:
    """With null for those values, at any depth, in all columns and paths but the `kept`."""

    def make(names: Sequence[str], start: int, stop: int) -> list[pl.Series]:
        return [
            _nulled(each, each.name, words, kept) for each in decoded.columns(names, start, stop)
        ]

    return replace(decoded, columns=make)


def _nulled(column: pl.Series, path: str, words: Sequence[str], kept: Collection[str]) -> pl.Series:
    if path in kept:
        return column
    if isinstance(column.dtype, pl.Struct) and column.dtype != numbers.NUMBER:
        fields = (_nulled(f, f"{path}.{f.name}", words, kept) for f in column.struct.unnest())
        made = columns.frame(fields, len(column)).to_struct(column.name)
        return columns.without(made, column.is_null().to_numpy())
    if isinstance(column.dtype, pl.List):
        items, offsets = nesting.members(column)
        made = nesting.lists(_nulled(items, f"{path}.", words, kept), offsets).alias(column.name)
        return columns.without(made, column.is_null().to_numpy())
    if column.dtype == columns.JSON:
        nested = (column.bin.starts_with(b"{") | column.bin.starts_with(b"[")).fill_null(False)
        if nested.any():
            names = [
                f'"{each.rpartition(".")[2]}":' for each in kept if each.startswith(f"{path}.")
            ]
            column = _within(column, words, names).zip_with(nested, column)
    return columns.without(column, among(column, words))


def _within(column: pl.Series, words: Sequence[str], kept: Sequence[str]) -> pl.Series:
    """`kept` are the names of fields that stay, as JSON spells them."""
    tokens, offsets = nesting.tokens(column)
    stays = tokens.str.ends_with('":') | tokens.shift(1, fill_value="").is_in(kept)
    gone = among(tokens.cast(columns.JSON), words) & ~stays.to_numpy()
    return nesting.untokenised(tokens.set(pl.Series(gone), "null"), offsets).alias(column.name)
