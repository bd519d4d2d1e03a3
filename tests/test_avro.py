"""Avro on a real broker, against confluent-kafka's serializers and a mock registry."""

import io
import json
import logging
from datetime import UTC, datetime
from decimal import Decimal

import fastavro
import polars as pl
import pytest
from confluent_kafka.schema_registry import (
    Schema,
    SchemaReference,
    SchemaRegistryClient,
    header_schema_id_serializer,
)
from confluent_kafka.schema_registry import topic_subject_name_strategy as by_topic
from confluent_kafka.schema_registry.avro import AvroDeserializer, AvroSerializer
from confluent_kafka.serialization import MessageField, SerializationContext
from polars.testing import assert_frame_equal

import streamjoin as sj
from streamjoin.connectors import registry as client
from streamjoin.runtime.graph import Graph
from tests.reading import run, write
from tests.registry import PASSWORD, USER, Registry
from tests.support import T, consume, create_topic, messages, produce, producer, write_jsonl

NAMING = {"subject.name.strategy": by_topic}


def record(name="Reading", **types):
    return {
        "type": "record",
        "name": name,
        "fields": [{"name": n, "type": t} for n, t in types.items()],
    }


READING = record(room="string", ts="long", value=["null", "double"])
ROWS = [{"room": "lab", "ts": T + i, "value": [20.5, None, -1.0][i]} for i in range(3)]


@pytest.fixture
def registry():
    with Registry() as started:
        yield started


def confluent(registry):
    settings = {"url": f"http://{registry.address}", "basic.auth.user.info": f"{USER}:{PASSWORD}"}
    return SchemaRegistryClient(settings)


def serialized(registry, topic, schema, values, part=MessageField.VALUE):
    schema = schema if isinstance(schema, Schema) else json.dumps(schema)
    serialize = AvroSerializer(confluent(registry), schema, conf=NAMING)
    return [serialize(value, SerializationContext(topic, part)) for value in values]


def deserialized(registry, broker, topic):
    deserialize = AvroDeserializer(confluent(registry), conf=NAMING)
    context = SerializationContext(topic, MessageField.VALUE)
    return [deserialize(message.value(), context) for message in messages(broker, topic)]


def copy(given, out, stream=None, **options):
    job = sj.Job(out.rpartition("/")[2], {"out": stream or sj.source("in")})
    return job.run(inputs={"in": given}, outputs={"out": out}, until_end=True, **options)


def test_confluents_messages_are_read(broker, registry, unique):
    place = Schema(json.dumps(record("Place", floor="int")), "AVRO")
    confluent(registry).register_schema("place", place)
    later = record(
        room={"type": "enum", "name": "Room", "symbols": ["lab"]},
        ts={"type": "long", "logicalType": "timestamp-millis"},
        value={"type": "bytes", "logicalType": "decimal", "precision": 5, "scale": 2},
        place="Place",
        id="long",
    )
    later = Schema(json.dumps(later), "AVRO", [SchemaReference("Place", "place", 1)])
    rich = {
        "room": "lab",
        "ts": T,
        "value": Decimal("1.25"),
        "place": {"floor": 2},
        "id": 2**63 - 1,
    }
    good = serialized(registry, unique, READING, ROWS) + serialized(registry, unique, later, [rich])
    json_id = confluent(registry).register_schema("json", Schema('{"type":"object"}', "JSON"))
    plain = json.dumps(ROWS[0]).encode()
    bad = [good[0][:-1], good[0] + b"\0", b"\0\0\0\1\0" + good[0][5:]]
    given = create_topic(broker, unique)
    produce(broker, unique, [*good, *bad, None, plain, b"\0" + json_id.to_bytes(4) + plain])

    counts = copy(given, f"{given}-out", sj.source("in", time="ts"), schema_registry=registry.url)
    absent = {"place": None, "id": None}
    as_json = rich | {"ts": "2026-01-01T00:00:00+00:00", "value": "1.25"}
    expected = [*ROWS, as_json, ROWS[0], ROWS[0]]
    assert [absent | row for row in consume(broker, f"{unique}-out")] == [
        absent | r for r in expected
    ]
    rejects = consume(broker, f"{unique}-out.rejects")
    reasons = {each["position"]["offset"]: each["reason"].partition(":")[0] for each in rejects}
    assert reasons == {4: "not Avro", 5: "not Avro", 6: "unknown schema"}
    assert (counts.rows_in.total(), counts.skipped.total()) == (9, 1)


def test_references_headers_and_contexts(broker, registry, unique):
    for name, schema in {"A": record("A", room="string"), "B": record("B", n="long")}.items():
        confluent(registry).register_schema(name, Schema(json.dumps(schema), "AVRO"))
    union = Schema('["A", "B"]', "AVRO", [SchemaReference(name, name, 1) for name in "AB"])
    rows = [{"room": "lab"}, {"n": 7}, {"room": "hall"}]
    given, sender = create_topic(broker, unique), producer(broker)
    produce(broker, unique, serialized(registry, unique, union, rows))
    in_header = NAMING | {"schema.id.serializer": header_schema_id_serializer}
    context = SerializationContext(unique, MessageField.VALUE, [("trace", b"1")])
    value = AvroSerializer(confluent(registry), json.dumps(READING), conf=in_header)(
        ROWS[0], context
    )
    sender.produce(unique, value, headers=context.headers)
    # In its own context, the id that A has in the default one.
    lenient = record(s={"type": "string", "default": None})
    registry.in_contexts[f"{unique}-value", 1] = {"schema": json.dumps(lenient)}
    sender.produce(unique, b"\0\0\0\0\1\4hi")
    registry.schemas.append({"schema": '{"type": "recrod"}'})
    sender.produce(unique, len(registry.schemas).to_bytes(5))
    sender.flush()
    counts = copy(given, f"{given}-out", schema_registry=registry.url)
    found = [
        {n: v for n, v in row.items() if v is not None} for row in consume(broker, f"{unique}-out")
    ]
    assert found == [*rows, ROWS[0], {"s": "hi"}]
    assert [why.partition(":")[0] for why in counts.rejects] == ["unknown schema"]


def test_a_framed_key_is_its_text(broker, registry, unique):
    given, sender = create_topic(broker, unique), producer(broker)
    [key] = serialized(registry, unique, "string", ["lab"], MessageField.KEY)
    sender.produce(unique, serialized(registry, unique, READING, ROWS)[0], key)
    sender.flush()
    window = ["--key", "_key", "--time", "ts", "--window", "1h", "--agg", "max:value"]
    [row], _ = run("reduce", given, *window, "--until-end", "--schema-registry", registry.url)
    assert (row["_key"], row["value_max"]) == ("lab", 20.5)


def test_confluent_reads_our_results_as_their_schema_widens(broker, registry, unique, tmp_path):
    out, options = f"kafka://{broker.address}/{unique}", {"schema_registry": registry.url}
    first = [{"PM2.5": 1, "id": 2**63 - 1, "on": True, "tags": ["a"]}]
    second = [{"PM2.5": 1.5, "note": "new"}, {"PM2.5": "n/a", "note": None}]
    moment = datetime(2026, 1, 1, tzinfo=UTC)
    for rows in (first, second, first):
        copy(write_jsonl(tmp_path / "in.jsonl", rows), out, output_format="avro", **options)
    copy(pl.DataFrame({"at": [moment]}), out, output_format="avro", **options)
    found = deserialized(registry, broker, unique)
    one = {"PM2_5": 1, "id": 2**63 - 1, "on": True, "tags": '["a"]'}
    assert [{name: v for name, v in row.items() if v is not None} for row in found] == [
        *(one, {"PM2_5": 1.5, "note": "new"}, {"PM2_5": "n/a"}, one, {"at": moment})
    ]
    # What a registry checks by default: the newest schema reads all that the others wrote.
    schemas = [json.loads(each["schema"]) for each in registry.schemas]
    assert len(schemas) == 3
    oldest = io.BytesIO(messages(broker, unique)[0].value()[5:])
    assert fastavro.schemaless_reader(oldest, schemas[0], schemas[-1])["note"] is None


def test_results_keep_to_a_given_schema(broker, registry, unique, tmp_path):
    schema = record(ts={"type": "long", "logicalType": "timestamp-millis"}, n="long", note="string")
    rows = [{"ts": ts, "n": 1, "note": ""} for ts in (T // 1000, "2026-01-01T00:00Z", T, T, T)]
    rows += [rows[0] | each for each in ({"n": 1.5}, {"ts": 5}, {"note": "x" * 30_000})]
    out = create_topic(broker, unique, max_message_bytes=20_000)
    path = write(tmp_path / "out.avsc", json.dumps(schema))
    counts = copy(rows, out, output_schema=path, schema_registry=registry.url)
    expected = {"ts": datetime(2026, 1, 1, tzinfo=UTC), "n": 1, "note": ""}
    assert deserialized(registry, broker, unique) == [expected] * 5
    assert counts.rows_out.total() == 5
    assert counts.rejects == {
        "does not fit the output schema": 2,
        f"too large: {unique} takes 20,000 bytes": 1,
    }


def test_avro_without_a_registry(broker, unique, tmp_path):
    out, path = (
        f"kafka://{broker.address}/{unique}",
        write(tmp_path / "r.avsc", json.dumps(READING)),
    )
    copy(ROWS, out, output_schema=path)
    values = (io.BytesIO(message.value()) for message in messages(broker, unique))
    assert [fastavro.schemaless_reader(value, READING) for value in values] == ROWS
    copy(out, f"{out}-back", avro_schema=path)
    assert consume(broker, f"{unique}-back") == ROWS
    with pytest.raises(sj.JobError, match="no Avro schema"):
        copy(out, f"{out}-never", avro_schema=write(path, '{"type": "recrod"}'))
    with pytest.raises(sj.JobError, match="needs --schema-registry"):
        copy(ROWS, out, output_format="avro")


def test_an_outage_is_waited_out(broker, registry, unique, caplog, monkeypatch):
    monkeypatch.setattr(client, "_LONGEST_PAUSE_SECONDS", 0.01)
    monkeypatch.setenv("STREAMJOIN_SCHEMA_REGISTRY", registry.url)
    caplog.set_level(logging.DEBUG)
    given = create_topic(broker, unique)
    produce(broker, unique, serialized(registry, unique, READING, ROWS))

    def fail_again(rows):
        registry.failures += [500, None, 503]
        return rows

    registry.failures += [None, None, 503, 404, 200, 429, 500]
    stream = sj.source("in").map_batches(fail_again)
    counts = copy(given, f"{given}-out", stream, output_format="avro")
    assert (registry.failures, counts.rejects.total()) == ([], 0)
    assert deserialized(registry, broker, f"{unique}-out") == ROWS
    assert f"Waiting for the schema registry at http://{registry.address}" in caplog.text
    assert "s3cr" not in caplog.text


def test_a_refusal_names_its_cause_and_no_password(broker, registry, unique):
    out = f"kafka://{broker.address}/{unique}"
    registry.frozen = True
    for url, cause in [
        (f"http://{USER}:s3crwrong@{registry.address}", "refused access"),
        (f"http://{USER}:{PASSWORD}@{registry.address}", "percent-encoded"),
        (registry.url, "incompatible with an earlier schema"),
    ]:
        with pytest.raises((sj.RunError, sj.JobError), match=cause) as raised:
            copy(ROWS, out, output_format="avro", schema_registry=url)
        assert "s3cr" not in str(raised.value)
    assert not messages(broker, unique)


def test_results_are_split_to_fit_the_brokers_batches(broker, unique):
    rows = [{"i": i, "note": "x" * (30_000 if i == 7 else 900)} for i in range(200)]
    copy(rows, create_topic(broker, unique, max_message_bytes=20_000))
    assert consume(broker, unique) == rows[:7] + rows[8:]
    [reject] = consume(broker, f"{unique}.rejects")
    assert (reject["reason"].partition(":")[0], json.loads(reject["raw"])) == ("too large", rows[7])


def test_schemas_that_alternate_share_batches_where_no_result_differs(broker, registry, unique):
    rows = [{"k": "NA", "ts": T + n, "v": n, "unused": "x"} for n in range(30)]
    old, new = (
        serialized(registry, unique, record(k="string", ts="long", v=v, unused="string"), rows)
        for v in ("int", "long")
    )
    given, batches = create_topic(broker, unique), []
    produce(broker, unique, [each for three in zip(old, rows, new, strict=True) for each in three])
    sums = sj.source("in", key="k", time="ts").reduce("1m", n=sj.count(), v=sj.sum("v"))
    with pytest.MonkeyPatch.context() as patched:
        push = Graph.push
        patched.setattr(Graph, "push", lambda *given: batches.append(given[2]) or push(*given))
        options = {"inputs": {"in": given}, "until_end": True, "schema_registry": registry.url}
        sj.Job(unique, {"out": sums}).run(outputs={"out": given + "-out"}, **options)
    [row] = consume(broker, f"{unique}-out")
    assert (row["k"], row["n"], row["v"], len(batches) < 30) == ("NA", 90, 3 * sum(range(30)), True)


def test_avros_types_are_final_beside_other_schemas_and_json(broker, registry, unique):
    typed = record(a="string", b=["null", "string"], n="long", x="double", on="boolean")
    first = {"a": "12", "b": "NA", "n": 2**63 - 1, "x": 21.0, "on": True}
    sent = serialized(registry, unique, typed, [first, first | {"b": None}])
    sent += serialized(
        registry, unique, record("Wider", a="string", more="int"), [{"a": "", "more": 1}]
    )
    sent += [
        b"\0\0\0\1\0",
        None,
        *serialized(registry, unique, record("Other", a="long"), [{"a": 12}]),
    ]
    given, batches = create_topic(broker, unique), []
    produce(broker, unique, [*sent, {"a": "12"}, {"a": 1}, sent[0]])

    job = sj.Job("j", {"out": sj.source("in")})
    with pytest.MonkeyPatch.context() as patched:
        push = Graph.push
        patched.setattr(Graph, "push", lambda *given: batches.append(given[2].rows) or push(*given))
        job.run(inputs={"in": given}, until_end=True, schema_registry=registry.url)
    assert [(rows["a"].dtype, value) for rows in batches for value in rows["a"]] == [
        *((pl.String, text) for text in ("12", "12", "")),
        (pl.Int64, 12),
        *((pl.Binary, text) for text in (b'"12"', b"1")),
        (pl.String, "12"),
    ]
    assert_frame_equal(batches[0].select(*first).head(1), pl.DataFrame([first]))
