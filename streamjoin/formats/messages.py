"""Messages in any format to rows. Every source of messages reads them through this."""

import json
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import polars as pl

from streamjoin.data import columns, slices
from streamjoin.errors import JobError
from streamjoin.formats import envelopes, framed, python_rows, senml
from streamjoin.formats.binary.fields import Schema
from streamjoin.formats.binary.tape import Tape
from streamjoin.formats.decoded import Decoded, merged
from streamjoin.formats.framed import Group, Name, Registered
from streamjoin.formats.json import json_rows
from streamjoin.formats.source import Decode, Reading
from streamjoin.kernels.arrays import Ints

_UNKNOWN = Registered(fault="unknown schema: the registry does not have its id")


@dataclass(frozen=True)
class Messages:
    """The values of some messages, or their keys."""

    # An Arrow array of bytes, null for a tombstone.
    content: Any
    # In milliseconds; negative where there is none.
    timestamps: Ints | None = None
    # If there is a registry: the messages of each subject, and any header that names a schema.
    subjects: Mapping[str | None, Ints] | None = None
    schema_headers: Any = None
    # Whether they are a file's lines, with their ends.
    are_lines: bool = False

    def groups(self) -> Iterator[Group]:
        subjects = self.subjects or {None: np.arange(len(self.content))}
        return framed.groups(self.content, self.schema_headers, subjects)


class MessageFormat:
    def __init__(self, name: str, reading: Reading) -> None:
        self._reading, self._format, self._decode = reading, reading.format, reading.decode
        self._given = _given_schema(name, reading)
        self._has_registry = bool(reading.registry)
        # What the registry has said. A source adds to it before it decodes.
        self.known: dict[Name, Registered] = {}
        if self._format in ("avro", "protobuf") and not (self._given or reading.registry):
            file = "--avro-schema" if self._format == "avro" else "--proto-descriptor"
            raise JobError(f"{name} is {self._format}, so it needs --schema-registry or {file}")

    @property
    def may_be_framed(self) -> bool:
        """Whether to look a value's first bytes up in the registry."""
        is_bare = self._given and self._given.kind == "Avro"
        return self._has_registry and not (is_bare or self._decode or self._format == "influx-line")

    def decode(self, messages: Messages, only: Collection[str] | None) -> Decoded:
        """Safe on any thread."""
        content, stamps = messages.content, messages.timestamps
        if self._decode:
            return _by_function(self._decode, messages, only)
        if self._format == "influx-line":
            from streamjoin.formats import influx_line

            return influx_line.decode(content, stamps, only)
        only = None if self._format in ("debezium", "senml") else only
        if self.may_be_framed or self._given:
            parts = [
                each
                for group in self._groups(messages)
                for each in self._parts(content, group, only)
            ]
        else:
            parts = [self._json(content, only)]
        if self._format == "debezium":
            parts = [each for part in parts for each in envelopes.changes(part)]
        decoded = merged(parts, self._type_matters)
        return senml.resolved(decoded, stamps) if self._format == "senml" else decoded

    def _type_matters(self, name: str, dtype: pl.DataType) -> bool:
        """Whether the job depends on a column's type.

        If not, messages of different schemas can share a batch.
        """
        reading = self._reading
        if reading.only is None:
            return True
        if name in reading.numbers:
            return dtype not in (pl.Int32, pl.Int64, pl.Float64)
        if name in reading.time or name in reading.texts - reading.undeclared:
            return dtype not in (pl.Int32, pl.Int64, pl.String)
        return bool(json_rows.roots([name], reading.only))

    def _groups(self, messages: Messages) -> Iterator[Group]:
        if self._given and self._given.kind == "Avro":
            return iter([Group(None, np.flatnonzero(columns.parts(messages.content)[2]))])
        return messages.groups()

    def _json(self, content: Any, only: Collection[str] | None) -> Decoded:
        if self._format not in ("connect", "debezium"):
            return json_rows.decode(*columns.buffers(content), only)
        payloads = envelopes.unwrapped(content)
        decoded = json_rows.decode(*columns.buffers(payloads), only)
        # An envelope around null is a tombstone.
        emptied = np.flatnonzero(columns.parts(content)[2] & ~columns.parts(payloads)[2])
        gone = replace(Decoded.failed({}), message=emptied)
        return replace(decoded, blank=np.setdiff1d(decoded.blank, emptied), deleted=[gone])

    def _parts(self, content: Any, group: Group, only: Collection[str] | None) -> Iterator[Decoded]:
        for read, which in self._read(content, group, self._given):
            if isinstance(read, Tape):
                yield from (part.renumbered(which) for part in read.rows())
            elif isinstance(read, str):
                yield Decoded.failed({read: which})
            else:
                yield self._json(read, only).renumbered(which)

    def _read(self, content: Any, group: Group, given: Schema | None) -> Iterator[tuple[Any, Ints]]:
        """Some of the messages, as a Tape, as JSON, or as the reason why they cannot be read."""
        (offsets, data), which = columns.buffers(content), group.which
        starts, ends = offsets[which], offsets[which + 1]
        found = Registered(schema=given)
        if group.name:
            starts += len(group.name.frame) * (group.header_rest is None)
            found = self.known.get(group.name, _UNKNOWN)
        # Without a registry, a framed message is taken for the one that the descriptor gives.
        if found.protobuf or (group.name and not self._has_registry):
            for indexes, own in framed.message_types(group, data, starts, ends):
                schema = indexes and (found.protobuf.at(indexes) if found.protobuf else given)
                reason = "not Protobuf: it names a message that its schema lacks"
                yield Tape(schema, data, starts[own], ends[own]) if schema else reason, which[own]
        elif found.schema:
            yield Tape(found.schema, data, starts, ends), which
        elif found.fault or group.name or len(which) < len(content):
            yield found.fault or slices.gathered(data, starts, ends - starts), which
        else:
            yield content, which

    def keys(self, keys: Messages) -> pl.Series:
        """Each key without a frame or an envelope: a text, or JSON."""
        content = keys.content
        plain = pl.Series(content)
        for group in keys.groups() if self._has_registry else ():
            # A number's bytes may only look like a frame, so a key that cannot be read stays.
            for read, which in self._read(content, group, None) if group.name else ():
                if not isinstance(read, str):
                    texts = _as_dumped(read.values()) if isinstance(read, Tape) else pl.Series(read)
                    kept = plain.gather(which)
                    plain.scatter(which, _unquoted(texts).fill_null(kept))
        if self._format in ("connect", "debezium"):
            return pl.Series(envelopes.unwrapped(plain.to_arrow()))
        return plain


def _unquoted(values: pl.Series) -> pl.Series:
    return values.zip_with(~values.bin.starts_with(b'"'), columns.text(values).cast(pl.Binary))


def _as_dumped(values: pl.Series) -> pl.Series:
    """A table's stored rows are found by keys whose objects have escapes for all but ASCII."""
    texts = values.cast(pl.String)
    odd = texts.filter(texts.str.contains(r"^[\[{].*[^\x00-\x7F]")).unique()
    dumped = {each: python_rows.dumps(json.loads(each)) for each in odd}
    return texts.replace(dumped).cast(pl.Binary) if dumped else values


def _given_schema(name: str, reading: Reading) -> Schema | None:
    given = {"avro": reading.avro_schema, "protobuf": reading.proto_descriptor}
    for kind, path in given.items():
        if path and (reading.decode or reading.format not in (None, kind, "debezium", "connect")):
            raise JobError(f"{name} has a schema of {kind}, so it cannot also have another format")
    if all(given.values()):
        raise JobError(f"give {name} an --avro-schema or a --proto-descriptor, not both")
    if reading.avro_schema:
        from streamjoin.formats.avro import avro_schema

        return avro_schema.load(reading.avro_schema)
    if reading.proto_descriptor:
        from streamjoin.formats.protobuf import proto_schema

        return proto_schema.load(reading.proto_descriptor, reading.proto_message)
    return None


def _by_function(decode: Decode, messages: Messages, only: Collection[str] | None) -> Decoded:
    texts: list[str] = []
    faults: dict[str, list[int]] = {}
    for number, message in enumerate(messages.content.to_pylist()):
        text, message = "[]", message.rstrip(b"\r\n") or None if messages.are_lines else message
        try:
            if message is not None and (rows := decode(message)) is not None:
                text = python_rows.dumps(_listed(rows))
        # Whatever the user's function raises, it is about this message.
        except Exception as error:
            faults.setdefault(f"cannot decode: {type(error).__name__}", []).append(number)
        texts.append(text)
    decoded = json_rows.decode(*columns.buffers(pl.Series(texts, dtype=pl.String)), only)
    unreadable = {why: np.array(which) for why, which in faults.items()}
    for why, which in decoded.unreadable.items():
        is_other = why == "not a JSON object"
        unreadable["cannot decode: it gave no dict, or list of them" if is_other else why] = which
    return replace(decoded, unreadable=unreadable)


def _listed(rows: Any) -> Any:
    """A generator's rows as a list, and any other mapping as a dict."""
    if isinstance(rows, Mapping):
        return dict(rows)
    return list(rows) if isinstance(rows, Iterator) else rows
