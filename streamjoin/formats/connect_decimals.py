"""Kafka Connect's decimals, which by default it writes in JSON as Base64 of their digits."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import polars as pl

from streamjoin.data import columns, nesting

NAME = "org.apache.kafka.connect.data.Decimal"
# More may not fit 128 bits with their sign, and stay as they are.
_MOST_BYTES = 15


def as_numbers(payloads: pl.Series, schemas: pl.Series) -> pl.Series:
    """Each payload, with a number for each field that its schema calls a decimal."""
    for (schema,), own in schemas.to_frame("schema").with_row_index().group_by("schema"):
        if scales := _scales(schema):
            payloads.scatter(own["index"], _converted(payloads.gather(own["index"]), scales))
    return payloads


def _scales(schema: bytes | None) -> dict[str, int]:
    """By a field's name and colon, as JSON spells them. A name with several types is left out."""
    found: dict[str, set[int | None]] = defaultdict(set)
    with suppress(ValueError, TypeError, AttributeError, KeyError):
        for field in _fields(json.loads(schema or b"{}")):
            scale = int(field["parameters"]["scale"]) if field.get("name") == NAME else None
            found[json.dumps(field["field"], ensure_ascii=False) + ":"].add(scale)
    return {name: s for name, (s, *others) in found.items() if s is not None and not others}


def _fields(struct: Any) -> Iterator[Any]:
    for field in struct.get("items", struct).get("fields", ()):
        # What Debezium says of a change's origin is no part of the row.
        if not re.fullmatch(r"io\.debezium\..*\.Source", field.get("name") or ""):
            yield field
            yield from _fields(field)


def _converted(payloads: pl.Series, scales: dict[str, int]) -> pl.Series:
    tokens, offsets = nesting.tokens(payloads)
    scale = tokens.shift(1).replace_strict(scales, default=None, return_dtype=pl.Int64)
    where = (scale.is_not_null() & tokens.str.starts_with('"')).arg_true()
    given, scale = tokens.gather(where), scale.gather(where)
    raw = columns.text(given.cast(columns.JSON)).str.decode("base64", strict=False)
    hexes = raw.bin.encode("hex").set((raw.bin.size() > _MOST_BYTES).fill_null(True), None)
    # In two's complement, a negative number is its bytes less 256 to the power of their count.
    span = ("1" + hexes.str.replace_all(".", "0")).str.to_integer(base=16, dtype=pl.Int128)
    units = hexes.str.to_integer(base=16, dtype=pl.Int128, strict=False)
    units = units.zip_with((units < span // 2).fill_null(True), units - span)
    tokens.scatter(where, _spelt(units, scale).fill_null(given))
    return nesting.untokenised(tokens, offsets).set(payloads.is_null(), None)


def _spelt(units: pl.Series, scale: pl.Series) -> pl.Series:
    text, places = pl.col("units").cast(pl.String), pl.col("scale")
    digits = text.str.strip_prefix("-").str.zfill(places.clip(0, 99) + 1)
    sign = pl.when(pl.col("units") < 0).then(pl.lit("-")).otherwise(pl.lit(""))
    spelt = (
        pl.when(places == 0)
        .then(text)
        .when(places.is_between(1, 99))
        .then(sign + digits.str.head(-places) + "." + digits.str.tail(places))
        .otherwise(text + "e" + (-places).cast(pl.String))
    )
    return pl.DataFrame({"units": units, "scale": scale}).select(spelt).to_series()
