"""What the runtime relies on: of a cluster, in memory or real, and of every source and sink."""

import json
import time
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext

import numpy as np
import polars as pl
import pytest
from deltalake import write_deltalake

import streamjoin as sj
from streamjoin.connectors.base import NO_STOP, FencedError, read_range, send_each
from streamjoin.connectors.files.sinks import FrameSink
from streamjoin.connectors.kafka.cluster import KafkaCluster
from streamjoin.connectors.local.cluster import LocalCluster
from streamjoin.connectors.memory import MemoryCluster
from streamjoin.connectors.places import Connectors
from streamjoin.connectors.topics import Clusters
from streamjoin.errors import RunError
from streamjoin.formats import chunks, python_rows
from streamjoin.runtime.options import Options
from streamjoin.runtime.requests import requests
from tests.connecting import publish, sql, table
from tests.support import T


@pytest.fixture(params=["memory", "folder", "kafka"])
async def cluster(request, tmp_path):
    if request.param == "memory":
        yield MemoryCluster(time.time_ns())
    elif request.param == "folder":
        async with LocalCluster(tmp_path) as opened:
            yield opened
    else:
        async with KafkaCluster(request.getfixturevalue("broker").address) as opened:
            yield opened


@pytest.fixture
async def topic(cluster, unique):
    assert await cluster.create(unique, 2) == 2
    return unique


@pytest.fixture
async def closing():
    opened = []

    async def close_later(opening):
        opened.append(await opening)
        return opened[-1]

    yield close_later
    for each in opened:
        await each.close()


async def write(writer, topic, *values, partition=0):
    await send_each(writer, topic, [(partition, "key", value) for value in values])
    return await writer.flush()


async def settled(cluster, topic):
    """Kafka writes a transaction's markers just after it says that the transaction has ended."""
    while (extent := (await cluster.extents(topic))[0]).stable_end < extent.end:
        pass
    return extent


async def values(cluster, topic, closing):
    extent = await settled(cluster, topic)
    reader = await closing(cluster.reader(topic))
    return [each.value for each in await read_range(reader, 0, extent.first, extent.end)]


async def test_asking_after_a_topic_does_not_make_it(cluster, unique):
    assert await cluster.extents(unique) == await cluster.extents(unique) == {}


async def test_an_existing_topic_keeps_its_partitions_until_it_is_grown(cluster, topic, closing):
    assert await cluster.create(topic, 5) == 2
    await cluster.grow(topic, 3)
    fetch = await (await closing(cluster.reader(topic))).fetch({0: (0, NO_STOP)}, 0)
    assert fetch.partitions == 3


async def test_exactly_the_offsets_asked_for_come_back_as_often_as_asked(cluster, topic, closing):
    writer, reader = (
        await closing(cluster.writer(None)),
        await closing(cluster.reader(topic, keys=True)),
    )
    await write(writer, topic, b"0", b"1", None, b"3", b"4")
    assert await write(writer, topic, b"5") == {(topic, 0): 5}
    for _ in range(2):
        assert await read_range(reader, 0, 1, 4) == [
            (1, b"key", b"1"),
            (2, b"key", None),
            (3, b"key", b"3"),
        ]


async def test_a_partition_that_is_left_out_waits(cluster, topic, closing):
    writer, reader = await closing(cluster.writer(None)), await closing(cluster.reader(topic))
    await write(writer, topic, b"zero")
    await write(writer, topic, b"one", partition=1)
    fetch = await reader.fetch({1: (0, NO_STOP)}, 1)
    assert (fetch.content.to_pylist(), fetch.marks) == ([b"one"], {1: (0, 1, 1)})
    assert fetch.positions.tolist() == [NO_STOP]
    assert abs(fetch.timestamps[0] - time.time() * 1_000) < 60_000


async def test_a_transaction_shows_only_once_committed(cluster, topic, closing):
    writer, reader = await closing(cluster.writer(topic)), await closing(cluster.reader(topic))
    await write(writer, topic, b"a", b"b")
    fetch = await reader.fetch({0: (0, NO_STOP)}, 0.05)
    assert (len(fetch.content), fetch.marks) == (0, {0: (0, 0, 2)})
    await writer.commit()
    assert await values(cluster, topic, closing) == [b"a", b"b"]


async def test_what_was_given_up_never_shows_and_reading_gets_past_it(cluster, topic, closing):
    for value, keep in (b"kept", True), (b"dropped", False), (b"also", True), (b"last", False):
        writer = await cluster.writer(topic)
        await write(writer, topic, value)
        if keep:
            await writer.commit()
        await writer.close()
    assert await values(cluster, topic, closing) == [b"kept", b"also"]


async def test_a_new_writer_fences_the_old_one_of_its_name(cluster, topic, closing):
    old = await closing(cluster.writer(topic))
    await write(old, topic, b"zombie")
    new = await closing(cluster.writer(topic))
    with pytest.raises(FencedError):
        await old.commit()
    await write(new, topic, b"alive")
    await new.commit()
    assert await values(cluster, topic, closing) == [b"alive"]


async def test_offsets_that_are_gone_are_an_error_and_never_skipped(cluster, topic, closing):
    await write(await closing(cluster.writer(None)), topic, b"0", b"1", b"2")
    await cluster.delete_before(topic, 0, 2)
    assert await values(cluster, topic, closing) == [b"2"]
    with pytest.raises(RunError, match="no longer has offset 1 of partition 0"):
        await read_range(await closing(cluster.reader(topic)), 0, 1, 3)


async def test_more_than_fits_in_a_batch_keeps_its_order(cluster, topic, closing):
    writer, texts = await closing(cluster.writer(topic)), [f"{n:0100}" for n in range(50_000)]
    places, limit = np.arange(len(texts)) % 2, await cluster.batch_limit(topic)
    await writer.send(topic, writer.pack(places, None, pl.Series(texts), limit))
    await writer.commit()
    assert await values(cluster, topic, closing) == [text.encode() for text in texts[::2]]


async def test_offsets_are_found_by_time(cluster, topic, closing):
    await write(await closing(cluster.writer(None)), topic, b"0", b"1")
    assert await cluster.offsets_at(topic, 0) == {0: 0, 1: 0}
    assert await cluster.offsets_at(topic, time.time_ns() + 10**12) == {0: 2, 1: 0}


ROWS = [{"k": f"k{n % 3}", "ts": T + n * 7 % 40, "v": n} for n in range(40)]
FRAME = pl.DataFrame(ROWS)
WRITERS = {"jsonl": FRAME.write_ndjson, "csv": FRAME.write_csv, "parquet": FRAME.write_parquet}
READERS = {"jsonl": pl.read_ndjson, "csv": pl.read_csv, "parquet": pl.read_parquet}
KINDS = ["memory", "kafka", *WRITERS, "frame"]
# Their sinks are outboxes, whose contract is in test_destination_contract.py.
SOURCES = [*KINDS, "mqtt", "postgres", "delta"]


def but(kinds, gap, reason):
    failing = pytest.mark.xfail(strict=True, reason=reason)
    return [pytest.param(kind, marks=[failing] * (kind in gap)) for kind in kinds]


class Place:
    """Somewhere of one kind that rows can be put, read by a source and written by a sink."""

    def __init__(self, kind, cluster, name, folder, server):
        self.kind, self.cluster, self.name, self.server = kind, cluster, name, server
        self.given = f"kafka://brokers/{name}" if cluster else folder / f"{name}.{kind}"
        self.connectors = Connectors(Clusters(lambda *_: nullcontext(cluster)))

    async def fill(self):
        if self.kind == "mqtt":
            self.given = f"mqtt://{self.server.address}/{self.name}"
            # The first run subscribes, and the second finds what the broker has kept.
            async with self.source():
                pass
            publish(self.server, self.name, ROWS)
        elif self.kind == "postgres":
            self.given = table(self.server, self.name)
            rows = "json_to_recordset(%s) AS r (k text, ts bigint, v int)"
            sql(self.server, f"CREATE TABLE {self.name} AS SELECT * FROM {rows}", json.dumps(ROWS))
        elif self.kind == "delta":
            for rows in FRAME.iter_slices(15):
                write_deltalake(self.given, rows, mode="append")
            self.given = f"delta:{self.given}"
        elif self.cluster:
            await self.cluster.create(self.name, 2)
            writer = await self.cluster.writer(None)
            await send_each(writer, self.name, [(r["v"] % 2, r["k"], json.dumps(r)) for r in ROWS])
            await writer.commit()
            await writer.close()
        elif self.kind == "frame":
            self.given = FRAME
        else:
            WRITERS[self.kind](self.given)

    @asynccontextmanager
    async def source(self):
        job = sj.Job("j", {"out": sj.source("in", key="k", time="ts")})
        [request] = requests(job.plan, Options()).values()
        source = self.connectors.source(self.given, request)
        if self.kind == "mqtt":
            source.keep_in("brokers", self.name, live=False)
        async with AsyncExitStack() as stack:
            await source.open(stack)
            await source.discover(may_restart=False)
            yield source

    @asynccontextmanager
    async def sink(self):
        """Gives what writes, and what commits."""
        given = {"frame": FrameSink(), "appended": None}.get(self.kind, self.given)
        if self.kind == "appended":
            self.given = self.given.with_suffix(".jsonl")
            sink = self.connectors.rejects_sink(self.given, endless=True)
        else:
            sink = self.connectors.sink(given)
        async with AsyncExitStack() as stack:
            await sink.open(stack, 1)
            writer = self.cluster and await self.cluster.writer(self.name)
            self.opened = sink = sink.within(writer)
            if writer:
                stack.push_async_callback(writer.close)

            async def commit():
                if writer:
                    await writer.commit()
                await sink.commit()

            yield sink, commit

    async def visible(self):
        if self.cluster:
            extent, reader = (
                (await self.cluster.extents(self.name))[0],
                await self.cluster.reader(self.name),
            )
            messages = await read_range(reader, 0, extent.first, extent.stable_end)
            await reader.close()
            return [json.loads(each.value) for each in messages]
        if self.kind == "frame":
            return self.opened.frame().to_dicts()
        read = READERS[self.given.suffix[1:]]
        return read(self.given).to_dicts() if self.given.exists() else []


@pytest.fixture
async def place(request, unique, tmp_path, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 200)
    monkeypatch.setattr(chunks, "CHUNK_ROWS", 7)
    in_memory = request.param in ("memory", "mqtt")
    cluster = nullcontext(MemoryCluster(time.time_ns()) if in_memory else None)
    server = {"mqtt": "mosquitto", "postgres": "postgres"}.get(request.param)
    if request.param == "kafka":
        cluster = KafkaCluster(request.getfixturevalue("broker").address)
    async with cluster as opened:
        yield Place(
            request.param, opened, unique, tmp_path, server and request.getfixturevalue(server)
        )


async def fetches(source, split, start, stop):
    """Each one, with its rows."""
    reader, found = await source.reader(), []
    while start < stop:
        fetch = await reader.fetch({split: (start, stop)}, 0.05)
        assert fetch.marks[split].start == start and fetch.marks[split].next <= stop
        chunk, start = source.chunk(fetch), fetch.marks[split].next
        found.append((fetch, python_rows.to_dicts(chunk.decode(None).rows) if chunk else []))
    await reader.close()
    return found


async def rows_between(source, split, start, stop):
    return [row for _, rows in await fetches(source, split, start, stop) for row in rows]


@pytest.mark.parametrize("place", SOURCES, indirect=True)
async def test_a_source_resumed_at_any_position_gives_each_row_once(place):
    await place.fill()
    async with place.source() as first, place.source() as second:
        assert first.splits == second.splits == await first.extents()
        assert first.describe() == second.describe()
        for share in (0, 0.3, 1):
            found = []
            for split, (start, stop, _) in first.splits.items():
                middle = start + round((stop - start) * share)
                own = await rows_between(first, split, start, middle)
                own += await rows_between(second, split, middle, stop)
                assert own == sorted(own, key=lambda row: row["v"])
                found += own
            assert sorted(found, key=lambda row: row["v"]) == ROWS


@pytest.mark.parametrize("place", SOURCES, indirect=True)
async def test_a_source_gives_nothing_at_its_end_and_says_so(place):
    await place.fill()
    async with place.source() as source:
        reader, end = await source.reader(), source.splits[0].end
        fetch = await reader.fetch({0: (end, NO_STOP)}, 0)
        await reader.close()
        assert (fetch.marks[0], source.chunk(fetch)) == ((end, end, end), None)


@pytest.mark.parametrize("place", SOURCES, indirect=True)
async def test_no_later_row_is_below_a_sources_floor(place):
    await place.fill()
    async with place.source() as source:
        found = await fetches(source, 0, 0, source.splits[0].end)
        for at, (fetch, rows) in enumerate(found):
            times = np.array([row["ts"] * 10**6 for row in rows], np.int64)
            floor = source.floor(fetch, FRAME.columns, times, 0)
            assert all(row["ts"] * 10**6 >= floor for _, rest in found[at + 1 :] for row in rest)
        assert source.unbounded or floor > (T + 40) * 10**6


@pytest.mark.parametrize(
    "place",
    but(SOURCES, [*WRITERS, "frame", "postgres", "delta"], "rows have no time of writing"),
    indirect=True,
)
async def test_a_source_can_start_after_all_that_is_written(place):
    await place.fill()
    async with place.source() as source:
        ends = {split: extent.end for split, extent in source.splits.items()}
        assert await source.positions_at(time.time_ns() + 10**12) == ends


async def write_all(sink):
    for rows in FRAME.iter_slices(15):
        await sink.write(sink.encode(rows, rows["k"]).content)
    await sink.prepare(ended=True)


@pytest.mark.parametrize("place", [*KINDS, "appended"], indirect=True)
async def test_a_sink_shows_what_it_commits_in_order(place):
    async with place.sink() as (sink, commit):
        await write_all(sink)
        await commit()
    if place.cluster:
        await settled(place.cluster, place.name)
    assert await place.visible() == ROWS


@pytest.mark.parametrize(
    "place", but([*KINDS, "appended"], ["appended"], "it writes as rows come"), indirect=True
)
async def test_a_sink_shows_nothing_that_is_only_prepared(place):
    async with place.sink() as (sink, _):
        await write_all(sink)
        assert await place.visible() == []
    assert await place.visible() == []


@pytest.mark.parametrize(
    "place", but(KINDS, ["memory", "kafka"], "others have read it"), indirect=True
)
async def test_a_sink_can_discard_all_before_the_end_of_the_input(place):
    async with place.sink() as (sink, commit):
        await sink.write(sink.encode(FRAME, None).content)
        await sink.prepare(ended=False)
        await commit()
        assert sink.discardable
        sink.discard()
        await write_all(sink)
        await commit()
    assert await place.visible() == ROWS


def test_no_rejects_have_the_columns_of_some():
    job = sj.Job("j", {"out": sj.source("a", key="k")})
    clean, spoilt = job.collect(a=ROWS).rejects, job.collect(a=[*ROWS, {"v": 1}]).rejects
    assert (len(clean), len(spoilt), clean.schema) == (0, 1, spoilt.schema)
