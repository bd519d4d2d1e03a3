"""Our Avro and Protobuf readers against fastavro and Google's library."""

import base64
import importlib.util
import io
import json
import random
import struct
from datetime import UTC, date, datetime, time
from decimal import Decimal
from pathlib import Path
from uuid import UUID

import fastavro
import grpc_tools.protoc
import polars as pl
import pytest
from confluent_kafka.schema_registry import header_schema_id_serializer
from confluent_kafka.schema_registry.protobuf import ProtobufSerializer
from confluent_kafka.serialization import MessageField, SerializationContext
from google.protobuf.message import DecodeError

import streamjoin as sj
from streamjoin.data import json_objects
from streamjoin.formats.messages import MessageFormat, Messages
from streamjoin.formats.source import Reading
from tests.reading import read, write
from tests.registry import Registry
from tests.test_avro import NAMING, confluent, record


def decoded(messages, **reading):
    """For each message its row, or None; and the columns' types."""
    content = pl.Series(messages, dtype=pl.Binary).to_arrow()
    found = MessageFormat("in", Reading(**reading)).decode(Messages(content), None)
    rows = map(json.loads, json_objects.encode(found.rows))
    by_message = dict(zip(found.message.tolist(), rows, strict=True))
    assert len(by_message) + sum(map(len, found.unreadable.values())) == len(messages)
    return [by_message.get(i) for i in range(len(messages))], found.rows.schema


def plain(value):
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return value.isoformat() if isinstance(value, date | time) else str(value)


def as_json(value):
    return json.loads(json.dumps(value, default=plain), parse_constant=lambda _: None)


def damaged(rng, message):
    at = rng.randrange(len(message) or 1)
    changed = message[:at] + bytes([rng.randrange(256)]) + message[at + 1 :]
    return rng.choice([message[:at], message + b"\x07", changed])


def logical(kind, name, **more):
    return {"type": kind, "logicalType": name, **more}


def text(rng):
    return "".join(rng.choices('aé"\\\n€😀 NA', k=rng.randrange(20)))


LEAVES = [
    ("null", lambda rng: None),
    ("boolean", lambda rng: rng.random() < 0.5),
    ("int", lambda rng: rng.randint(-(2**31), 2**31 - 1)),
    ("long", lambda rng: rng.choice([-(2**63), 2**63 - 1, rng.randint(-99, 99)])),
    ("float", lambda rng: rng.choice([0.1, -2.5, float("nan")])),
    ("double", lambda rng: rng.uniform(-1e9, 1e9)),
    ("string", text),
    ("bytes", lambda rng: rng.randbytes(rng.randrange(5))),
    (logical("long", "timestamp-millis"), lambda rng: rng.randint(-(10**13), 10**13)),
    (logical("long", "local-timestamp-micros"), lambda rng: rng.randint(0, 10**16)),
    (logical("int", "date"), lambda rng: rng.randint(-700_000, 2_000_000)),
    (logical("int", "time-millis"), lambda rng: rng.randrange(86_400_000)),
    (
        logical("bytes", "decimal", precision=28, scale=2),
        lambda rng: Decimal(rng.randint(-(10 ** rng.randrange(27)), 10**6)).scaleb(-2),
    ),
]


def random_type(rng, depth):
    """A schema, and what makes its values."""
    kind, name = rng.randrange(9 if depth else 4), f"N{rng.getrandbits(40)}"
    if kind < 3:
        return rng.choice(LEAVES)
    if kind == 3:
        return {"type": "enum", "name": name, "symbols": ["A", "B"]}, lambda rng: rng.choice("AB")
    if kind == 4:
        return random_record(rng, depth - 1)
    schema, make = random_type(rng, depth - 1)
    if kind == 5:
        return {"type": "array", "items": schema}, lambda r: [
            make(r) for _ in range(r.randrange(4))
        ]
    if kind == 6:
        return {"type": "map", "values": schema}, lambda r: {
            text(r): make(r) for _ in range(r.randrange(3))
        }
    if schema == "null" or isinstance(schema, list):
        return ["long", "null", "string"], lambda rng: rng.choice([1, None, "1"])
    return ["null", schema], lambda rng: make(rng) if rng.random() < 0.6 else None


def random_record(rng, depth):
    fields = {f"f{i}": random_type(rng, depth) for i in range(rng.randint(1, 4))}
    schema = record(f"R{rng.getrandbits(40)}", **{name: each[0] for name, each in fields.items()})
    return schema, lambda rng: {name: make(rng) for name, (_, make) in fields.items()}


def avro(schema, value):
    fastavro.schemaless_writer(out := io.BytesIO(), schema, value)
    return out.getvalue()


@pytest.mark.parametrize("seed", range(40))
def test_avro_is_read_as_fastavro_reads_it_whatever_lies_between(seed, tmp_path):
    rng = random.Random(seed)
    schema, make = random_record(rng, 3)
    path = str(write(tmp_path / "s.avsc", json.dumps(schema)))
    good = [avro(schema, make(rng)) for _ in range(30)]
    expected = [as_json(fastavro.schemaless_reader(io.BytesIO(each), schema)) for each in good]
    rows, types = decoded(
        [m for each in good for m in (damaged(rng, each), each)], avro_schema=path
    )
    assert rows[1::2] == expected
    assert decoded(good[:1], avro_schema=path) == (expected[:1], types)
    assert decoded([each + b"\0" for each in good], avro_schema=path)[0] == [None] * 30


def test_avros_corners(tmp_path):
    schema = record(
        s={"type": "string", "default": None},
        id=logical("string", "uuid"),
        at=logical("long", "timestamp-millis"),
        raw={"type": "fixed", "name": "Raw", "size": 16, "logicalType": "uuid"},
        nulls={"type": "array", "items": "null"},
        next=["null", "Reading"],
    )
    path, id = str(write(tmp_path / "s.avsc", json.dumps(schema))), UUID(int=2**100)
    start = b"\2a\0" + avro("long", 2**63 - 1) + id.bytes
    # A block with a negative count also gives its size.
    messages = [start + b"\3\0\0\2" + start + b"\0\0", start + avro("long", 2**60) + b"\0\0"]
    messages += [(start + b"\0\2") * 70 + start + b"\0\0", b"\2\xff" + start[2:] + b"\0\0"]
    # As Java's Instant.ofEpochMilli(Long.MAX_VALUE) is.
    row = {"s": "a", "id": "", "at": "+292278994-08-17T07:12:55.807000+00:00", "raw": str(id)}
    first = row | {"nulls": [None, None], "next": row | {"nulls": [], "next": None}}
    assert decoded(messages, avro_schema=path)[0] == [first, None, None, None]


def test_an_avro_file(tmp_path):
    rows = [{"room": f"r{i}", "place": {"floor": i}, "v": [None, 0.5][i % 2]} for i in range(999)]
    schema = record(room="string", place=record("Place", floor="int"), v=["null", "double"])
    with (path := tmp_path / "in.avro").open("wb") as file:
        fastavro.writer(file, schema, rows, codec="deflate", sync_interval=500)
    assert read(path, tmp_path) == (rows, [])
    with pytest.raises(sj.RunError, match=r"cannot read .*in\.avro"):
        read(write(path, path.read_bytes()[:-30]), tmp_path)


PROTO = """
syntax = "proto3";
package plant;
import "google/protobuf/timestamp.proto";
import "google/protobuf/wrappers.proto";
import "google/protobuf/struct.proto";
import "place.proto";
message Other { message Inner { string note = 1; } }
message Reading {
  enum State { OFF = 0; ON = 1; }
  string room = 1; int64 ts = 2; double value = 3; optional float spare = 4; sint32 delta = 5;
  uint64 big = 6; int32 small = 7; sfixed32 word = 8; bool on = 9; bytes raw = 10; State state = 11;
  repeated double samples = 12; repeated string tags = 13; map<int32, string> names = 14;
  Place place = 15; repeated Place route = 16; google.protobuf.Timestamp at = 17;
  google.protobuf.Int32Value boxed = 18; google.protobuf.Struct extra = 19; Reading last = 2000;
  oneof either { int32 code = 20; string why = 21; }
}
"""
PLACE = """
syntax = "proto2";
package plant;
message Place { optional int32 floor = 1; optional string wing = 2 [default = "east"];
  repeated int32 doors = 3; }
"""


@pytest.fixture(scope="module")
def plant(tmp_path_factory):
    folder = tmp_path_factory.mktemp("proto")
    files = [str(write(folder / "plant.proto", PROTO)), str(write(folder / "place.proto", PLACE))]
    options = [f"-I{folder}", f"-I{Path(grpc_tools.__file__).parent}/_proto", "--include_imports"]
    outputs = [f"-o{folder}/plant.desc", f"--python_out={folder}"]
    assert grpc_tools.protoc.main(["protoc", *options, *outputs, *files]) == 0
    with pytest.MonkeyPatch.context() as patched:
        patched.syspath_prepend(folder)
        module = importlib.import_module("plant_pb2")
    module.path = str(folder / "plant.desc")
    return module


def random_reading(rng, depth=1):
    def place():
        return {"floor": rng.randint(-2, 2), "doors": [1, -1][: rng.randrange(3)]}

    values = {
        "room": text(rng),
        "ts": rng.randint(-(2**63), 2**63 - 1),
        "value": rng.choice([0.0, rng.random()]),
        "spare": rng.choice([0.0, 0.1]),
        "delta": rng.randint(-(2**31), 9),
        "big": 2**64 - 1,
        "small": -5,
        "word": -7,
        "on": True,
        "raw": rng.randbytes(3),
        "state": rng.choice([0, 1, 9]),
        "samples": [rng.random() for _ in range(rng.randrange(4))],
        "tags": ["", text(rng)],
        "names": {0: "", -1: text(rng)},
        "place": place(),
        "route": [place(), {}],
        "at": datetime.fromtimestamp(rng.randrange(2**32) + rng.choice([0, 0.25]), UTC),
        "boxed": {"value": rng.randrange(2)},
        "extra": {"a": [1.5, None, "x"], "b": {"c": True}},
        **rng.choice([{"code": 0}, {"why": "hot"}]),
        **({"last": random_reading(rng, depth - 1)} if depth else {}),
    }
    return {name: value for name, value in values.items() if rng.random() < 0.6}


def expected_of(message):
    """What Google's classes give, with null for what is not set and has no default."""
    name = message.DESCRIPTOR.name
    if name in ("Timestamp", "Int32Value"):
        return message.ToDatetime(UTC) if name == "Timestamp" else message.value
    if name == "Struct":
        return {"a": [1.5, None, "x"], "b": {"c": True}}
    row = {}
    for field in message.DESCRIPTOR.fields:
        value = getattr(message, field.name)
        if field.has_presence and not (message.HasField(field.name) or field.has_default_value):
            value = None
        elif field.name == "names":
            value = dict(value)
        elif field.is_repeated:
            value = [expected_of(each) if field.message_type else each for each in value]
        elif field.message_type:
            value = expected_of(value)
        elif field.enum_type:
            value = {0: "OFF", 1: "ON"}.get(value, str(value))
        row[field.name] = value
    return row


@pytest.mark.parametrize("seed", range(5))
def test_protobuf_is_read_as_googles_library_reads_it(plant, seed):
    rng, options = random.Random(seed), {"proto_descriptor": plant.path, "proto_message": "Reading"}
    sent = [plant.Reading(**random_reading(rng)) for _ in range(100)] + [plant.Reading()]
    # With fields of a newer schema, of each wire type.
    newer = b"\xf8\x07\x01" + b"\xf9\x07" + struct.pack("d", 1) + b"\xfa\x07\x01x\xfd\x07abcd"
    good = [each.SerializeToString() + newer * rng.randrange(2) for each in sent]
    bad = [damaged(rng, each) for each in good]
    rows, types = decoded([m for pair in zip(bad, good, strict=True) for m in pair], **options)
    assert rows[1::2] == [as_json(expected_of(each)) for each in sent]
    assert decoded([b""], **options)[1] == types
    assert (types["ts"], types["samples"]) == (pl.Int64, pl.List(pl.Float64))
    for message, row in zip(bad, rows[::2], strict=True):
        try:
            plant.Reading.FromString(message)
        except DecodeError:
            assert row is None or message[0] == 0


async def test_confluents_protobuf_is_read_by_the_registry_or_a_descriptor(plant):
    stream = sj.source("in").select("room", "note", floor="place.floor")
    sent = [plant.Reading(room="lab", place={"floor": 2}), plant.Other.Inner(note="hi")]
    rows = [{"room": "lab", "note": None, "floor": 2}, {"room": None, "note": "hi", "floor": None}]
    with Registry() as registry:
        job = sj.Job("j", {"out": stream})
        async with sj.in_memory(job, schema_registry=registry.url) as topics:
            for settings in (
                NAMING | {"schema.id.serializer": header_schema_id_serializer},
                NAMING,
            ):
                framed = []
                for each in sent:
                    context = SerializationContext("in", MessageField.VALUE, [])
                    serialize = ProtobufSerializer(type(each), confluent(registry), settings)
                    framed.append(serialize(each, context))
                    await topics.send("in", framed[-1:], headers=context.headers)
            await topics.send("in", [framed[0][:5] + b"\2\x12", framed[0][:-1], *framed])
            assert topics.rows("out") == rows * 3
            assert [each["reason"][:12] for each in topics.rejects()] == ["not Protobuf"] * 2
    job = sj.Job("j", {"out": sj.source("in", format="protobuf").select("room")})
    options = {"proto_descriptor": plant.path, "proto_message": "plant.Reading"}
    async with sj.in_memory(job, **options) as topics:
        await topics.send("in", [framed[0], sent[0].SerializeToString(), None])
        assert topics.rows("out") == [{"room": "lab"}] * 2
    for wrong, cause in [
        ({}, "needs --schema-registry or --proto-descriptor"),
        ({"proto_descriptor": plant.path}, "give --proto-message.*plant.Other.Inner"),
        ({"proto_descriptor": plant.path.replace(".desc", ".proto")}, "protoc --include_imports"),
    ]:
        with pytest.raises(sj.JobError, match=cause):
            job.run(brokers="127.0.0.1:1", **wrong)
