"""Avro and Protobuf messages to columns, by way of the tape that `scan` writes.

A column's type follows from the schema alone. Numbers, text, Booleans, and records and lists of
those have Polars' types. Times, decimals, maps, unions of several types, records that hold
themselves, and whatever holds one of these, are JSON.
"""

from collections.abc import Iterator, Sequence
from functools import partial, reduce

import numpy as np
import polars as pl
import pyarrow as pa

from streamjoin.data import columns, json_objects, nesting, slices
from streamjoin.formats import iso
from streamjoin.formats.binary import scan
from streamjoin.formats.binary.fields import Field, Schema
from streamjoin.formats.decoded import Decoded
from streamjoin.formats.json import json_rows
from streamjoin.formats.json.json_grammar import DEEPEST
from streamjoin.kernels.arrays import Bytes, Flags, Ints, grown

DECIMAL_BYTES = 32
_TIMES = {
    "date": iso.QUOTES | iso.DATE,
    "timestamp": iso.QUOTES | iso.DATE | iso.CLOCK | iso.OFFSET,
    "local-timestamp": iso.QUOTES | iso.DATE | iso.CLOCK,
    "time": iso.QUOTES | iso.CLOCK,
}
_AS_JSON = {*_TIMES, "decimal", "entry", "seconds and nanos"}


class Tape:
    """Its methods take entries of one field, with -1 where a row has none."""

    def __init__(self, schema: Schema, data: Bytes, starts: Ints, ends: Ints) -> None:
        self._schema, self._data = schema, data
        # Each message's entry, or its fault.
        self.tops = np.empty(len(starts), np.int64)
        # A damaged message may be short, so the fields alone would overestimate.
        room = min(len(starts) * (len(schema.root.children) + 1), len(data) + len(starts)) + 2
        tape = np.empty((room, len(scan.TAPE_COLUMNS)), np.int64)
        stack = np.empty((DEEPEST, len(scan.STACK_COLUMNS)), np.int64)
        done = count = 0
        while True:
            given = (data, starts, ends, done, schema.table, stack, tape[:-1], count, self.tops)
            done, count = schema.kernel(*given)
            if done == len(starts):
                break
            tape = grown(tape, len(tape) + 1)
        # So that the entry -1 is of no field, and reads as zero.
        tape[count] = -1, 0, 0
        self._tape = tape[: count + 1]

    def rows(self) -> Iterator[Decoded]:
        """Those of each type of message that the schema allows."""
        schema, tops = self._schema, self.tops
        reasons = {
            scan.DAMAGED: f"not {schema.kind}: it does not fit its schema",
            scan.TOO_DEEP: f"nested deeper than {DEEPEST}",
        }
        if (tops < 0).any():
            yield Decoded.failed({why: np.flatnonzero(tops == n) for n, why in reasons.items()})
        for branch in schema.branches(schema.root):
            own = tops >= 0 if branch is schema.root else self._are(branch, tops.clip(-1))
            which = np.flatnonzero(own)
            if len(which) and branch.meaning == "record":
                make = partial(self._rows, branch, tops[which])
                yield Decoded([each.name for each in branch.children], which, make, is_binary=True)
            elif len(which):
                texts = columns.to_json(self.column(branch, tops[which])).fill_null(b"null")
                yield json_rows.decode(*columns.buffers(texts)).renumbered(which)

    def values(self) -> pl.Series:
        """Each message as JSON; null if it could not be read."""
        return columns.to_json(self.column(self._schema.root, self.tops.clip(-1)))

    def _rows(
        self, record: Field, entries: Ints, names: Sequence[str], start: int, stop: int
    ) -> list[pl.Series]:
        named = {each.name: each for each in record.children}
        return self._fields([named[name] for name in names], entries[start:stop])

    def _are(self, field: Field, entries: Ints) -> Flags:
        return np.asarray(self._tape[entries, scan.FIELD] == self._schema.ids[field])

    def _slots(self, fields: Sequence[Field]) -> Ints:
        slot_of = np.full(len(self._schema.ids), -1)
        for slot, field in enumerate(fields):
            slot_of[[self._schema.ids[each] for each in self._schema.branches(field)]] = slot
        return slot_of

    def _fields(self, fields: Sequence[Field], parents: Ints) -> list[pl.Series]:
        found = np.full((len(fields), len(parents)), -1)
        scan.children(self._tape, parents, self._slots(fields), found)
        made = (
            self._repeated(field, parents) if field.repeated else self.column(field, entries)
            for field, entries in zip(fields, found, strict=True)
        )
        return [column.alias(field.name) for column, field in zip(made, fields, strict=True)]

    def _repeated(self, field: Field, parents: Ints) -> pl.Series:
        found = np.empty(-self._tape[parents, scan.LENGTH].sum(), np.int64)
        offsets = np.empty(len(parents) + 1, np.int64)
        scan.items(self._tape, parents, self._slots([field]), found, offsets)
        values = self.column(field, found[: offsets[-1]])
        if values.dtype != columns.JSON:
            return nesting.lists(values, offsets)
        return nesting.joined(values, offsets, "{}" if field.meaning == "entry" else "[]")

    def column(self, field: Field, entries: Ints) -> pl.Series:
        absent = entries < 0
        if field.children and absent.all() and _is_json(field):
            # Which also ends a record that holds itself.
            return columns.repeated(None, len(entries), columns.JSON)
        made = self._nested(field, entries) if field.children else self._plain(field, entries)
        if made.dtype == pl.Null or not absent.any():
            return made
        return made.zip_with(pl.Series(~absent), pl.Series([field.default], dtype=made.dtype))

    def _nested(self, field: Field, entries: Ints) -> pl.Series:
        if field.encoding == scan.UNION:
            parts = [
                self.column(each, np.where(self._are(each, entries), entries, -1))
                for each in field.children
            ]
        else:
            parts = self._fields(field.children, entries)
        match field.meaning:
            case "one":
                parts = [each for each in parts if each.dtype != pl.Null] or parts
                if len(parts) > 1:
                    parts = list(map(columns.to_json, parts))
                return reduce(lambda a, b: a.zip_with(a.is_not_null(), b), parts)
            case "entry":
                key, value = columns.to_json(columns.text(parts[0])), columns.to_json(parts[1])
                pair = key.cast(pl.String) + ":" + value.cast(pl.String).fill_null("null")
                return pair.cast(columns.JSON)
            case "seconds and nanos":
                more, nanos = np.divmod(parts[1].to_numpy(), 10**9)
                return iso.texts(parts[0].to_numpy() + more, nanos, _TIMES["timestamp"])
            case "duration":
                return parts[0] + parts[1] / 1e9
        rows = columns.frame(parts, len(entries))
        return json_objects.encode(rows).cast(columns.JSON) if _is_json(field) else rows.to_struct()

    def _plain(self, field: Field, entries: Ints) -> pl.Series:
        values = self._tape[entries, scan.VALUE]
        match field.meaning:
            case "null":
                return columns.repeated(None, len(entries))
            case "record":
                return columns.repeated(b"{}", len(entries))
            case "int64" | "uint64" | "float64":
                return pl.Series(values.view(field.meaning))
            case "int32" | "uint32":
                return pl.Series(values.astype(field.meaning).astype(np.int64))
            case "float32":
                return pl.Series(values.astype(np.uint32).view(np.float32)).cast(pl.Float64)
            case "bool":
                return pl.Series(values != 0)
            case "enum":
                numbers = pl.Series(values.astype(np.int32))
                # Protobuf allows numbers that the schema has no name for.
                return numbers.replace_strict(field.symbols, default=numbers.cast(pl.String))
            case "date":
                return iso.texts(values * 86_400, np.zeros_like(values), _TIMES["date"])
            case "timestamp" | "local-timestamp" | "time":
                seconds, ticks = np.divmod(values, field.scale)
                return iso.texts(seconds, ticks * (10**9 // field.scale), _TIMES[field.meaning])
        lengths = self._tape[entries, scan.LENGTH]
        if field.meaning == "decimal":
            return _decimals(self._data, values, lengths, field.scale)
        made = pl.Series(
            slices.gathered(self._data, values, lengths, as_text=field.meaning == "str")
        )
        if field.meaning == "uuid":
            return columns.uuids(made)
        return made.bin.encode("base64") if field.meaning == "bytes" else made


def _is_json(field: Field, within: tuple[Field, ...] = ()) -> bool:
    if field.meaning in _AS_JSON or any(field.children is each.children for each in within):
        return True
    if field.meaning == "record" and not field.children:
        return True
    if field.meaning == "one" and sum(each.meaning != "null" for each in field.children) > 1:
        return True
    return any(_is_json(each, (*within, field)) for each in field.children)


def _decimals(data: Bytes, starts: Ints, lengths: Ints, scale: int) -> pl.Series:
    """Big-endian integers of any length up to DECIMAL_BYTES, as numbers in quotes."""
    wide = np.zeros((len(starts), DECIMAL_BYTES), np.uint8)
    rows = np.flatnonzero(lengths)
    wide[rows[data[starts[rows]] >= 0x80]] = 0xFF
    for place in range(lengths.max(initial=0)):
        rows = rows[lengths[rows] > place]
        wide[rows, place] = data[starts[rows] + lengths[rows] - 1 - place]
    numbers = pa.Array.from_buffers(pa.decimal256(76, scale), len(wide), [None, pa.py_buffer(wide)])
    return columns.to_json(pl.Series(numbers.cast(pa.large_string())))
