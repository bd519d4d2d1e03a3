"""Debezium, Kafka Connect, SenML, line protocol, `decode=`, and what a message has besides."""

import base64
import json
import random
import struct
from decimal import Decimal

import polars as pl
import pytest

import streamjoin as sj
from tests.reading import read, run, write
from tests.support import T
from tests.test_avro import record
from tests.test_binary_formats import avro, decoded


async def through(messages, stream=None, send={}, **options):
    """The rows without their nulls, and the kinds of reject."""
    job = sj.Job("j", {"out": stream or sj.source("in")})
    async with sj.in_memory(job, **options) as topics:
        await topics.send("in", messages, **send)
        rows = [{n: v for n, v in row.items() if v is not None} for row in topics.rows("out")]
        return rows, [each["reason"].partition(":")[0] for each in topics.rejects()]


def change(op, before=None, after=None):
    return {"before": before, "after": after, "source": {"db": "plant"}, "op": op}


def enveloped(payload):
    return {"schema": {"type": "struct"}, "payload": payload}


LIMIT = record("Limit", room="string", most=["null", "long"])
CHANGE = record(
    before=["null", LIMIT],
    after=["null", "Limit"],
    source=record("Source", db="string"),
    op="string",
)


@pytest.mark.parametrize("form", ["plain", "enveloped", "keyless", "flattened", "avro"])
async def test_a_debezium_delete_needs_no_tombstone(form, tmp_path):
    def spelt(event):
        if form == "flattened":
            return event["after"] or event["before"] | {"__deleted": "true"}
        return {"enveloped": enveloped, "avro": lambda e: avro(CHANGE, e)}.get(form, dict)(event)

    readings = sj.source("in", key="room", time="ts")
    limits = sj.table("limits", key="room", format="debezium", latest=True)
    job = sj.Job("j", {"out": sj.join(readings, limits)}, lateness="0s")
    schema = {"limits": write(tmp_path / "c.avsc", json.dumps(CHANGE))} if form == "avro" else None
    lab, key = {"room": "lab", "most": 30}, None if form == "keyless" else {"room": "lab"}
    events = [change("r", after=lab), change("u", lab, lab | {"most": 35})]
    async with sj.in_memory(job, avro_schema=schema) as topics:
        for i, event in enumerate([*events, change("d", {"room": "lab", "most": None})]):
            await topics.send("limits", [spelt(event)], key=key)
            await topics.restart(crash=True)
            await topics.send("in", [{"room": "lab", "ts": T + i}])
        assert [row["limits_most"] for row in topics.rows("out")] == [30, 35]
        assert topics.rejects() == []


async def test_a_stream_of_changes_has_the_rows_after_them():
    events = [change("c", after={"v": 1}), change("d", {"v": 1}), None, change("t"), "{"]
    events += [enveloped(change("u", {"v": 1}, {"v": 2, "op": "x"})), enveloped(None), {"v": 3}]
    rows, rejects = await through(events, format="debezium")
    assert rows == [{"v": 1}, {"v": 2, "op": "x"}, {"v": 3}]
    assert sorted(rejects) == ["not JSON", "not a change to a row"]


async def test_connects_envelope_is_taken_off_values_and_keys():
    sent = [enveloped({"v": 1}), {"payload": {"v": 9}, "v": 2}, enveloped(None), enveloped(5)]
    stream = sj.source("in", format="connect").select("v", "_key.id")
    rows, rejects = await through(sent, stream, {"key": enveloped({"id": 7})})
    assert (rows, rejects) == ([{"v": v, "_key.id": 7} for v in (1, 2)], ["not a JSON object"])


async def test_connects_decimals_are_numbers():
    def event(units, scale, spelt=None):
        scale = str(scale)
        kind = {
            "name": "org.apache.kafka.connect.data.Decimal",
            "parameters": {"scale": f"{scale}"},
        }
        fields = [{"field": "v", "type": "bytes", **kind}, {"field": "note", "type": "string"}]
        origin = {"name": "io.debezium.connector.mysql.Source", "fields": [{"field": "v"}]}
        schema = {"fields": [{"field": "after", "fields": fields}, {"field": "source", **origin}]}
        raw = units.to_bytes(units.bit_length() // 8 + 1, signed=True)
        after = {"v": spelt or base64.b64encode(raw).decode(), "note": '"v":"C7g="'}
        return {"schema": schema, "payload": change("c", after=after)}

    rng = random.Random(0)
    given = [(rng.randrange(-(9**n), 9**n), rng.choice([0, 2, 5, -1])) for n in range(15)]
    sent = [*(event(*each) for each in given), event(0, 2, 7.5), event(0, 2, "?"), enveloped(None)]
    rows, rejects = await through(sent, format="debezium")
    expected = [float(Decimal(units).scaleb(-scale)) for units, scale in given]
    assert (rows, rejects) == ([{"v": v, "note": '"v":"C7g="'} for v in [*expected, 7.5, "?"]], [])


async def test_senml_resolves_each_pack_alone():
    now, volts = T // 1000, {"bn": "dev:", "bt": 1.276020076001e9, "bu": "A", "bv": 10}
    packs = [
        [volts | {"n": "volts", "u": "V", "v": 0.5}, {"n": "amps", "t": -5, "v": 2}],
        [{"bn": "only:"}, {"n": "door", "vb": False, "t": -60}, {"bn": "", "n": "sum", "s": 3}],
        [{"n": "x", "v": 1}, {"bt": "soon", "v": 1}],
        [{"n": "x", "v": 1, "must_": 1}],
        [{"n": "alone", "t": now, "vs": "NA"}],
    ]
    rows, rejects = await through(map(json.dumps, packs), send={"timestamp": T}, format="senml")
    assert rows == [
        {"n": "dev:volts", "t": 1276020076.001, "u": "V", "v": 10.5},
        {"n": "dev:amps", "t": 1276020071.001, "u": "A", "v": 12},
        {"n": "only:door", "t": now - 60, "vb": False},
        {"n": "sum", "t": now, "s": 3},
        {"n": "alone", "t": now, "vs": "NA"},
    ]
    assert rejects == ["not SenML"] * 2


def test_senml_in_a_file(tmp_path):
    pack = [{"bn": "probe-1", "bt": 1767225600, "v": 1}, {"t": 10, "v": 2}, {"t": 70, "v": 3}]
    path = write(tmp_path / "a.json", json.dumps(pack, indent=1) + '\n[{"n": "b", "v": 9}]')
    options = ["--key", "n", "--time", "t", "--window", "1m", "--agg", "mean:v"]
    rows, rejects = run("reduce", path, "--format", "senml", *options)
    assert [(row["n"], row["v_mean"]) for row in rows] == [("probe-1", 1.5), ("probe-1", 3)]
    assert [each["reason"] for each in rejects] == ["no time: t"]


def test_line_protocol_gives_back_what_was_written():
    rng = random.Random(0)

    def word():
        return "x" + "".join(rng.choices('ab ,="é\t', k=rng.randrange(5)))

    def escaped(text, special):
        return "".join("\\" * (letter in special) + letter for letter in text)

    values = {"1.": 1, "-.5": -0.5, "007i": 7, "-1E+3": -1000, "+2": 2, "t": True, "FALSE": False}
    values |= {"18446744073709551615u": 2**64 - 1, r'"a\"\\ ,=\b' + '\n"': 'a"\\ ,=\\b\n', '""': ""}
    for _ in range(100):
        name, tags = word(), {f"t{word()}": word() for _ in range(rng.randrange(3))}
        fields = {f"f{word()}": rng.choice(list(values)) for _ in range(rng.randint(1, 3))}
        line = escaped(name, ", ")
        line += "".join(f",{escaped(k, ', =')}={escaped(v, ', =')}" for k, v in tags.items())
        line += " " + ",".join(f"{escaped(k, ', =')}={v}" for k, v in fields.items())
        row = {"measurement": name, **tags, **{k: values[v] for k, v in fields.items()}}
        sent = [f"# note\n{line} -5\r\n".encode(), f"{line}x=".encode(), line.encode()]
        assert decoded(sent, format="influx-line")[0] == [
            row | {"time": -5},
            None,
            row | {"time": None},
        ]


async def test_line_protocol_on_a_topic_and_in_a_file(tmp_path):
    bad = [
        "m",
        "m ",
        "m,t=1",
        "m v=",
        "m v=1 2 3",
        "m v=null",
        "m v=1e",
        'm v="',
        "m v=1,",
        ",t=1 v=1",
    ]
    rows, rejects = await through(
        ["m v=1 5\nm v=2", *bad], send={"timestamp": T}, format="influx-line"
    )
    assert rows == [{"measurement": "m", "v": v, "time": t} for v, t in ((1, 5), (2, T * 10**6))]
    assert rejects == ["not line protocol"] * len(bad)
    rows, rejects = read(write(tmp_path / "a.lp", "m v=1 5\r\n\r\nm v\r\nm v=2 6"), tmp_path)
    assert ([row["v"] for row in rows], [each["position"] for each in rejects]) == ([1, 2], [3])


async def test_a_function_decodes_and_its_errors_cost_one_message(tmp_path):
    def decode(message):
        if message in (b"skip", b"five"):
            return None if message == b"skip" else 5
        return ({"v": v} for (v,) in struct.iter_unpack(">h", message))

    sent = [b"\0\1\0\2", b"odd", b"skip", None, b"five", b"\xff\xff"]
    rows, rejects = await through(sent, sj.source("in", decode=decode))
    assert (rows, rejects) == ([{"v": 1}, {"v": 2}, {"v": -1}], ["cannot decode"] * 2)
    path = write(tmp_path / "a.nmea", "1\r\n\n2")
    assert read(path, tmp_path, {"decode": lambda line: {"v": line.decode()}}) == (
        [{"v": "1"}, {"v": "2"}],
        [],
    )


async def test_parts_of_a_key_and_quoted_keys_meet_their_text():
    first, second = sj.source("a", key="_key.id", time="ts"), sj.source("b", key="_key", time="ts")
    async with sj.in_memory(sj.Job("j", {"out": sj.join(first, second, within="1s")})) as topics:
        await topics.send("a", [{"ts": T, "v": 1}], key={"id": "lab"})
        await topics.send("b", [{"ts": T, "v": 2}], key='"lab"')
        await topics.send("b", [{"ts": T, "v": 3}], key=b"lab")
        assert [(row["a_v"], row["b_v"]) for row in topics.rows("out")] == [(1, 2), (1, 3)]


async def test_different_keys_stay_different():
    keys = [
        b"\xff",
        b"\xfe",
        rb"\xff",
        rb"\x5cxff",
        b"\\\xff",
        b"\0\0\0\x80",
        b'"a"b"',
        b"",
        b"\\x",
    ]
    async with sj.in_memory(sj.Job("j", {"out": sj.source("in").select("_key")})) as topics:
        for key in keys:
            await topics.send("in", [{}], key=key)
        texts = [row["_key"] for row in topics.rows("out")]
    assert (len(set(texts)), texts[0], texts[-3:]) == (len(keys), r"\xff", ['"a"b"', "", "\\x"])


async def test_headers_and_the_topic_are_columns():
    headers = [("n", "1"), ("none", None), ("long" * 50, "x" * 300), ("n", b"7"), ("a.b", "é")]
    named = ["_topic", "_headers.a.b", "_headers.none", "_headers.absent"]
    stream = sj.source("in").select(*named, twice=pl.col("_headers.n") * 2)
    rows, _ = await through([{}, {"_topic": "own"}], stream, {"headers": headers})
    assert rows == [{"_topic": t, "_headers.a.b": "é", "twice": 14} for t in ("in", "own")]
