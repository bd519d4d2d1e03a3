"""Rows to Avro."""

import io
import json
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import fastavro
import numpy as np
import polars as pl

from streamjoin.data import columns
from streamjoin.errors import JobError
from streamjoin.formats import python_rows, times
from streamjoin.formats.avro import avro_schema
from streamjoin.formats.binary.scan import ID_BYTES

# For each field, the types that it has had, as JSON text.
Fields = dict[str, list[str]]
# For each column, the kind of each row's value.
Kinds = dict[str, pl.Series]


class Version(NamedTuple):
    """A schema, parsed, with what its messages begin with."""

    schema: Any
    prefix: bytes


def frame(schema_id: int) -> bytes:
    """What a message begins with: a zero byte, and the id."""
    return schema_id.to_bytes(ID_BYTES)


def parse(schema: Any) -> Any:
    try:
        return fastavro.parse_schema(schema)
    # fastavro has no one error for a schema that is wrong.
    except Exception as error:
        raise ValueError(f"no Avro schema: {type(error).__name__}: {error}") from None


def load(path: str | Path) -> dict[str, Any]:
    """The schema of a record, from a file."""
    schema = avro_schema.read(path)
    try:
        parse(schema)
    except ValueError as error:
        raise JobError(f"{path}: {error}") from None
    if not isinstance(schema, dict) or schema["type"] != "record":
        raise JobError(f"{path} must be the schema of a record")
    return schema


def named_for_avro(rows: pl.DataFrame) -> pl.DataFrame:
    """Avro's names take only letters, digits and underscores, so `PM2.5` becomes `PM2_5`."""
    called = defaultdict(list)
    for name in rows.columns:
        called[re.sub(r"\W|^(?=\d|$)", "_", name, flags=re.ASCII)].append(name)
    for name, given in called.items():
        if len(given) > 1:
            raise JobError(
                f"{given[0]!r} and {given[1]!r} would both be {name} in Avro: rename one"
            )
    return rows.rename({given[0]: name for name, given in called.items()})


def _timestamp(unit: str) -> str:
    return json.dumps({"logicalType": f"timestamp-{unit}", "type": "long"})


# Beside the kinds of JSON's values.
_INSTANT = len(columns.KINDS)
_OF_KIND = {
    columns.WHOLE: '"long"',
    columns.FRACTION: '"double"',
    columns.BOOLEAN: '"boolean"',
    _INSTANT: _timestamp("micros"),
}


def _type_of(kind: int) -> str:
    return _OF_KIND.get(kind, '"string"')


def derived(rows: pl.DataFrame, timezone: str) -> tuple[Kinds, list[dict[str, Any]]]:
    """The kinds of the rows' values, and the rows for Avro. Nested values become JSON text."""
    found: Kinds = {}
    made = []
    for column in rows:
        if isinstance(column.dtype, pl.Datetime):
            found[column.name] = pl.repeat(_INSTANT, len(rows), eager=True)
            made.append(_instants(column, timezone))
            continue
        # JSON has just the types that a value can then have.
        values = columns.to_json(column)
        kinds = found[column.name] = pl.Series(columns.kinds(values))
        if (nested := kinds.is_in([columns.OBJECT, columns.ARRAY])).any():
            values = columns.to_json(values.cast(pl.String)).zip_with(nested, values)
        made.append(values)
    return found, python_rows.to_dicts(pl.DataFrame(made))


def needed(kinds: Kinds) -> Fields:
    return {
        name: list(dict.fromkeys(_type_of(k) for k in own.unique().sort() if k != columns.NULL))
        for name, own in kinds.items()
    }


def first_fits(kinds: Kinds, rows: int, versions: Sequence[Fields]) -> list[int]:
    """For each row, the first version that has its columns and its types. The last has all."""
    chosen = np.full(rows, len(versions) - 1)
    for number, fields in reversed(list(enumerate(versions[:-1]))):
        fits = np.full(rows, kinds.keys() <= fields.keys())
        for name, own in kinds.items() if fits.any() else ():
            allowed = [kind for kind in range(_INSTANT + 1) if _type_of(kind) in fields[name]]
            fits &= np.isin(own.to_numpy(), [columns.NULL, *allowed])
        chosen[fits] = number
    numbers: list[int] = chosen.tolist()
    return numbers


def _instants(column: pl.Series, timezone: str) -> pl.Series:
    """Null for what is no time."""
    read = times.read(column, timezone)
    instants = pl.Series(column.name, read.values // 1_000).cast(pl.Datetime("us", "UTC"))
    for flagged in read.faults.values():
        instants = instants.set(pl.Series(flagged), None)
    return instants


def fields_of(schema: Mapping[str, Any]) -> Fields:
    return {
        field["name"]: [
            json.dumps(each, sort_keys=True) for each in _branches(field) if each != "null"
        ]
        for field in schema.get("fields", ())
    }


def _branches(field: Mapping[str, Any]) -> list[Any]:
    return field["type"] if isinstance(field["type"], list) else [field["type"]]


def widened(known: Fields, needed: Fields) -> Fields:
    """Fields and types are only ever added, so each schema can read all that came before."""
    return {
        name: list(dict.fromkeys([*known.get(name, ()), *needed.get(name, ())]))
        for name in known | needed
    }


def schema_of(fields: Fields, name: str) -> dict[str, Any]:
    made = [
        {"name": field, "type": ["null", *map(json.loads, types)], "default": None}
        for field, types in fields.items()
    ]
    return {"type": "record", "name": name, "fields": made}


def fitted(rows: pl.DataFrame, schema: Mapping[str, Any], timezone: str) -> list[dict[str, Any]]:
    """The rows for a schema that the user gave. Its timestamps take times in any form."""
    records = python_rows.to_dicts(rows)
    for name, types in fields_of(schema).items():
        if name in rows.columns and any('"timestamp-' in each for each in types):
            for record, instant in zip(records, _instants(rows[name], timezone), strict=True):
                # As text, a value that is no time cannot pass for a count of ticks.
                record[name] = instant or (None if record[name] is None else str(record[name]))
    return records


def misfits(records: Sequence[Mapping[str, Any]], schema: Any) -> list[bool]:
    """Which rows do not fit the schema. fastavro's writer would silently cut 21.5 to fit a long."""
    return [not fastavro.validate(record, schema, raise_errors=False) for record in records]


def encode(records: Sequence[Mapping[str, Any]], versions: Sequence[Version]) -> pl.Series:
    out, ends = io.BytesIO(), [0]
    for record, (schema, prefix) in zip(records, versions, strict=True):
        out.write(prefix)
        fastavro.schemaless_writer(out, schema, record)
        ends.append(out.tell())
    data = out.getvalue()
    return pl.Series([data[start:end] for start, end in pairwise(ends)], dtype=pl.Binary)
