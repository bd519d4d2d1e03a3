"""An Avro schema as fields to read by. Defaults play no part in that, so none is checked."""

import json
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from streamjoin.errors import JobError
from streamjoin.formats.binary import scan
from streamjoin.formats.binary.fields import Field, Schema
from streamjoin.formats.binary.tape import DECIMAL_BYTES

_PRIMITIVES = {
    "null": (scan.NULL, "null"),
    "boolean": (scan.BOOLEAN, "bool"),
    "int": (scan.ZIGZAG, "int64"),
    "long": (scan.ZIGZAG, "int64"),
    "float": (scan.WORD32, "float32"),
    "double": (scan.WORD64, "float64"),
    "bytes": (scan.BYTES, "bytes"),
    "string": (scan.TEXT, "str"),
}
_TICKS = {"millis": 10**3, "micros": 10**6, "nanos": 10**9}
_MOST_PLACES = 76


def parse(schema: Any, references: Iterable[Any] = ()) -> Schema:
    """`references` define the types that it names, each after those that it names itself."""
    named: dict[str, Field] = {}
    try:
        for each in references:
            _field(each, "", named)
        return Schema("Avro", _field(schema, "", named), scan.avro)
    except (KeyError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        lack = f"it has no {error}" if isinstance(error, KeyError) else "it is malformed"
        raise ValueError(f"no Avro schema: {lack}") from None


def load(path: str | Path) -> Schema:
    try:
        return parse(read(path))
    except ValueError as error:
        raise JobError(f"{path}: {error}") from None


def read(path: str | Path) -> Any:
    try:
        return json.loads(Path(path).read_bytes())
    except OSError as error:
        raise JobError(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise JobError(f"{path} is no Avro schema: {error}") from None


def _field(schema: Any, namespace: str, named: dict[str, Field]) -> Field:
    if isinstance(schema, list):
        branches = [_field(each, namespace, named) for each in schema]
        if not branches or any(each.encoding == scan.UNION for each in branches):
            raise ValueError("no Avro schema: a union is empty, or holds another")
        return Field(scan.UNION, "one", children=branches)
    if isinstance(schema, str):
        if schema in _PRIMITIVES:
            return Field(*_PRIMITIVES[schema])
        if not (known := named.get(f"{namespace}.{schema}") or named.get(schema)):
            raise ValueError(f"no Avro schema: the type {schema} is not defined")
        return replace(known)
    kind = schema["type"]
    if kind in ("record", "error", "enum", "fixed"):
        return _defined(schema, namespace, named)
    if kind == "array":
        item = _field(schema["items"], namespace, named)
    elif kind == "map":
        pair = [Field(scan.TEXT, "str"), _field(schema["values"], namespace, named)]
        item = Field(scan.RECORD, "entry", children=pair)
    else:
        return _logical(_field(kind, namespace, named), schema)
    return Field(scan.ARRAY, "one", children=[replace(item, repeated=True)])


def _defined(schema: Any, namespace: str, named: dict[str, Field]) -> Field:
    namespace, name = schema.get("namespace", namespace), schema["name"]
    name = name if "." in name or not namespace else f"{namespace}.{name}"
    if schema["type"] == "enum":
        symbols = dict(enumerate(schema["symbols"]))
        named[name] = Field(scan.ZIGZAG, "enum", size=len(symbols), symbols=symbols)
    elif schema["type"] == "fixed":
        named[name] = _logical(Field(scan.FIXED, "bytes", size=int(schema["size"])), schema)
    else:
        record = named[name] = Field(scan.RECORD, "record")
        for each in schema["fields"]:
            field = _field(each["type"], name.rpartition(".")[0], named)
            record.children.append(replace(field, name=str(each["name"])))
    return replace(named[name])


def _logical(field: Field, schema: Any) -> Field:
    """Apply a logical type.

    One that is unknown or unsuitable is ignored, as the specification says.
    """
    logical, scale = str(schema.get("logicalType")), schema.get("scale", 0)
    meaning, _, unit = logical.rpartition("-")
    if field.meaning == "int64":
        if meaning in ("timestamp", "local-timestamp", "time") and unit in _TICKS:
            return replace(field, meaning=meaning, scale=_TICKS[unit])
        return replace(field, meaning="date") if logical == "date" else field
    if field.meaning != "bytes" or field.size > DECIMAL_BYTES:
        return field
    if logical == "decimal" and scale in range(_MOST_PLACES + 1):
        return replace(field, meaning="decimal", scale=int(scale), size=field.size or DECIMAL_BYTES)
    return replace(field, meaning="uuid") if logical == "uuid" and field.size == 16 else field
