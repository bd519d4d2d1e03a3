"""Protobuf's descriptors as fields to read by.

They are followed here and not in a `DescriptorPool`, which refuses a file unless it has all that
the file imports, even if only for options, as those of a registry do.
"""

import base64
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from streamjoin.errors import JobError
from streamjoin.formats.binary import scan
from streamjoin.formats.binary.fields import Field, Schema

try:
    from google.protobuf import (
        descriptor_pb2,
        duration_pb2,
        struct_pb2,
        timestamp_pb2,
        wrappers_pb2,
    )
    from google.protobuf.message import DecodeError
except ImportError:
    raise JobError("Protobuf needs an extra: pip install 'streamjoin[protobuf]'") from None

_Field = descriptor_pb2.FieldDescriptorProto
# Each with its encoding, its meaning and its zero.
_SCALARS: dict[int, tuple[int, str, Any]] = {
    _Field.TYPE_DOUBLE: (scan.WORD64, "float64", 0.0),
    _Field.TYPE_FLOAT: (scan.WORD32, "float32", 0.0),
    _Field.TYPE_INT64: (scan.VARINT, "int64", 0),
    _Field.TYPE_UINT64: (scan.VARINT, "uint64", 0),
    _Field.TYPE_INT32: (scan.VARINT, "int32", 0),
    _Field.TYPE_UINT32: (scan.VARINT, "uint32", 0),
    _Field.TYPE_SINT64: (scan.ZIGZAG, "int64", 0),
    _Field.TYPE_SINT32: (scan.ZIGZAG, "int32", 0),
    _Field.TYPE_FIXED64: (scan.WORD64, "uint64", 0),
    _Field.TYPE_FIXED32: (scan.WORD32, "uint32", 0),
    _Field.TYPE_SFIXED64: (scan.WORD64, "int64", 0),
    _Field.TYPE_SFIXED32: (scan.WORD32, "int32", 0),
    _Field.TYPE_BOOL: (scan.VARINT, "bool", False),
    _Field.TYPE_STRING: (scan.TEXT, "str", ""),
    _Field.TYPE_BYTES: (scan.BYTES, "bytes", ""),
}
_STANDARD = (duration_pb2, struct_pb2, timestamp_pb2, wrappers_pb2)
# The messages of google.protobuf that stand for one value.
_MEANINGS = {
    "Timestamp": "seconds and nanos",
    "Duration": "duration",
    **dict.fromkeys(["Struct", "Value", "ListValue"], "one"),
    **dict.fromkeys(wrappers_pb2.DESCRIPTOR.message_types_by_name, "one"),
}


class Descriptors:
    """Some .proto files, of which the last is the one that a frame's indexes are into."""

    def __init__(self, files: Sequence[Any]) -> None:
        self._files = files
        standard = (_file(each.DESCRIPTOR.serialized_pb) for each in _STANDARD)
        self._types = {
            name: (found, file)
            for file in (*standard, *files)
            for name, found in _types(file.package, file.message_type, file.enum_type)
        }
        self._schemas: dict[str, Schema] = {}

    @staticmethod
    def parse(texts: Iterable[str]) -> "Descriptors":
        """Each file's descriptor is in Base64."""
        try:
            return Descriptors([_file(base64.b64decode(each, validate=True)) for each in texts])
        except (DecodeError, ValueError):
            raise ValueError("the registry gave no Protobuf descriptor for it") from None

    def at(self, indexes: Sequence[int]) -> Schema | None:
        name, within = self._files[-1].package, self._files[-1].message_type
        for index in indexes:
            if index >= len(within):
                return None
            name, within = _joined(name, within[index].name), within[index].nested_type
        return self.schema(name)

    def schema(self, name: str) -> Schema:
        if name not in self._schemas:
            self._schemas[name] = Schema("Protobuf", self._message(name, {}), scan.protobuf)
        return self._schemas[name]

    def _message(self, name: str, made: dict[str, Field]) -> Field:
        if name not in made:
            message, file = self._types[name]
            meaning = _MEANINGS.get(name.removeprefix("google.protobuf.")) if "." in name else None
            meaning = "entry" if message.options.map_entry else meaning or "record"
            made[name] = Field(scan.RECORD, meaning)
            for each in message.field:
                field, repeated = self._typed(each, name, made), each.label == _Field.LABEL_REPEATED
                has_zero = meaning == "entry" or not _has_presence(each, file)
                made[name].children.append(
                    replace(
                        field,
                        name=each.name,
                        number=each.number,
                        repeated=repeated,
                        default=field.default if has_zero else _declared_default(each, field),
                    )
                )
        return replace(made[name])

    def _typed(self, field: Any, scope: str, made: dict[str, Field]) -> Field:
        if not field.type_name:
            encoding, meaning, zero = _SCALARS[field.type]
            return Field(encoding, meaning, default=zero)
        name = self._resolved(field.type_name, scope)
        if name is None:
            # Of a file that we were not given: its number, or its bytes.
            is_enum = field.HasField("type") and field.type == _Field.TYPE_ENUM
            return Field(scan.VARINT, "int32") if is_enum else Field(scan.BYTES, "bytes")
        if name == "google.protobuf.NullValue":
            return Field(scan.VARINT, "null")
        found = self._types[name][0]
        if isinstance(found, descriptor_pb2.EnumDescriptorProto):
            symbols = {each.number: each.name for each in reversed(found.value)}
            return Field(scan.VARINT, "enum", symbols=symbols, default=symbols.get(0))
        return self._message(name, made)

    def _resolved(self, name: str, scope: str) -> str | None:
        """A name without a leading dot is looked for from the innermost scope out."""
        parts = [] if name.startswith(".") else scope.split(".")
        tried = (".".join([*parts[:n], name.lstrip(".")]) for n in range(len(parts), -1, -1))
        return next((each for each in tried if each in self._types), None)


def load(path: str, message: str | None) -> Schema:
    """A message in what `protoc --include_imports -o FILE` wrote."""
    try:
        files = descriptor_pb2.FileDescriptorSet.FromString(Path(path).read_bytes()).file
    except OSError as error:
        raise JobError(f"cannot read {path}: {error.strerror}") from None
    except DecodeError:
        files = descriptor_pb2.FileDescriptorSet().file
    names = [
        name
        for file in files
        for name, found in _types(file.package, file.message_type, ())
        if isinstance(found, descriptor_pb2.DescriptorProto) and not found.options.map_entry
        if not name.startswith("google.protobuf.")
    ]
    if not names:
        raise JobError(
            f"{path} describes no message: make it with `protoc --include_imports -o FILE "
            "NAME.proto`"
        )
    meant = [name for name in names if not message or f".{name}".endswith(f".{message}")]
    if len(meant) != 1 and message not in meant:
        raise JobError(f"give --proto-message, as one of those in {path}: {', '.join(names)}")
    return Descriptors(files).schema(message if message in meant else meant[0])


def _file(serialized: bytes) -> Any:
    return descriptor_pb2.FileDescriptorProto.FromString(serialized)


def _joined(scope: str, name: str) -> str:
    return f"{scope}.{name}" if scope else name


def _types(scope: str, messages: Iterable[Any], enums: Iterable[Any]) -> Iterator[tuple[str, Any]]:
    yield from ((_joined(scope, each.name), each) for each in enums)
    for each in messages:
        yield (name := _joined(scope, each.name)), each
        yield from _types(name, each.nested_type, each.enum_type)


def _has_presence(field: Any, file: Any) -> bool:
    """Whether a field tells absent from zero. If it does not, a message leaves a zero out."""
    if field.HasField("oneof_index") or field.proto3_optional:
        return True
    presence = field.options.features.field_presence or file.options.features.field_presence
    return bool(file.syntax != "proto3" and presence != descriptor_pb2.FeatureSet.IMPLICIT)


def _declared_default(described: Any, field: Field) -> Any:
    if not described.HasField("default_value") or field.meaning == "bytes":
        return None
    text = described.default_value
    if field.meaning in ("str", "enum"):
        return text
    if field.meaning == "bool":
        return text == "true"
    return float(text) if "float" in field.meaning else int(text) if text[-1].isdigit() else None
