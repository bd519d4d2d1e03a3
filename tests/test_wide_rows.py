"""The limit on columns is each message's own: no row's fate depends on its neighbours."""

import json
import random

import numpy as np
import polars as pl
import pytest

import streamjoin as sj
from streamjoin.data import columns
from streamjoin.formats import python_rows
from streamjoin.formats.json import json_rows
from streamjoin.runtime import decoder
from tests.support import T, create_topic, produce, write_jsonl

TOTAL = sj.source("in", time="ts").reduce("1h", n=sj.count(), total=sj.sum("v"))
OWN = [{"ts": T + n, "v": n, f"own{n}": 1} for n in range(3_000)]
WIDEST = {"ts": T, "v": 1} | {f"f{n}": n for n in range(1_998)}
CROWDED = [WIDEST, *({"ts": T, "v": 1, "new": 1} for _ in range(500)), WIDEST | {"more": 1}]


def present(row):
    return {name: value for name, value in row.items() if value is not None}


@pytest.mark.parametrize("seed", range(2))
def test_each_message_reads_as_it_would_alone(seed):
    rng = random.Random(seed)
    widths = [rng.choice([1, 2, 700, 1_999, 2_000, 2_001]) for _ in range(12)]
    rows = [{f"c{n}": i for n in rng.sample(range(4_000), width)} for i, width in enumerate(widths)]
    texts = [json.dumps(row)[: rng.choice([None, None, None, -1])] for row in rows]
    decoded = json_rows.decode(*columns.buffers(pl.Series(texts)))
    good = [i for i, text in enumerate(texts) if widths[i] <= 2_000 and text.endswith("}")]
    assert decoded.message.tolist() == good
    assert sorted(np.concatenate([good, *decoded.unreadable.values()])) == list(range(12))
    for at, i in enumerate(good):
        made = decoded.take(decoded.names_of(at, at + 1), at, at + 1)
        assert python_rows.to_dicts(made) == [rows[i]]


@pytest.mark.parametrize("place", ["file", "kafka"])
@pytest.mark.parametrize(("rows", "rejected"), [(OWN, 0), (CROWDED, 1)], ids=["own", "crowded"])
def test_only_a_message_that_is_itself_too_wide_is_rejected(
    rows, rejected, place, request, tmp_path
):
    given = write_jsonl(tmp_path / "in.jsonl", rows)
    if place == "kafka":
        broker, topic = request.getfixturevalue("broker"), request.getfixturevalue("unique")
        given = create_topic(broker, topic)
        produce(broker, topic, rows)
    found, kept = sj.Job("j", {"out": TOTAL}).collect(**{"in": given}), rows[: len(rows) - rejected]
    assert found["out"].select("n", "total").rows() == [(len(kept), sum(r["v"] for r in kept))]
    assert found.rejects["reason"].to_list() == ["more than 2000 columns"] * rejected


async def test_fields_of_their_own_are_carried_in_batches_of_bounded_size():
    cells = []

    def measured(frame):
        cells.append(frame.height * frame.width)
        return frame

    async with sj.in_memory(sj.Job("j", {"out": sj.source("in").map_batches(measured)})) as topics:
        await topics.send("in", OWN[:2_100])
        assert list(map(present, topics.rows("out"))) == OWN[:2_100]
    assert max(cells) <= decoder.MOST_CELLS


async def test_a_table_that_comes_in_several_batches_keeps_the_order_of_its_updates(monkeypatch):
    monkeypatch.setattr(decoder, "MOST_CELLS", 8)
    rng, expected, updates = random.Random(1), {}, []
    for n in range(1, 60):
        key = f"k{rng.randrange(6)}"
        expected[key] = rng.choice([None, n])
        updates.append((key, expected[key] and json.dumps({"k": key, "floor": n})))
    enriched = sj.join(sj.source("in", key="k", time="ts"), sj.table("rooms", key="k"), how="left")
    async with sj.in_memory(sj.Job("j", {"out": enriched})) as topics:
        keys, values = (pl.Series(each, dtype=pl.String) for each in zip(*updates, strict=True))
        topics.cluster.append("rooms", 0, keys, values).committed = True
        await topics.advance("0s")
        await topics.send("in", [{"k": key, "ts": T} for key in expected])
        assert {each["k"]: each["rooms_floor"] for each in topics.rows("out")} == expected
