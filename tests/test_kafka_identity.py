"""A job goes on only with its own topics, group and record, and works within a broker's limits."""

import asyncio
import itertools
import logging
import random
import subprocess

import confluent_kafka
import confluent_kafka.admin as kafka_admin
import polars as pl
import pytest

import streamjoin as sj
from streamjoin.connectors.base import read_range, send_each
from streamjoin.connectors.kafka import client
from streamjoin.connectors.kafka.cluster import KafkaCluster
from streamjoin.connectors.memory import MemoryCluster
from streamjoin.runtime import control, journal, parts
from tests.support import (
    T,
    admin,
    cli,
    consume,
    create_topic,
    produce,
    spawn,
    wait_until,
    write_jsonl,
)


@pytest.fixture(autouse=True)
def _watch_often(monkeypatch):
    monkeypatch.setattr(client, "_WATCH_SECONDS", 0.2)


class Site:
    """A job that copies `<name>.in` to `<name>`, and the tools of whoever runs its cluster."""

    def __init__(self, broker, name):
        self.broker, self.name, self.admin = broker, name, admin(broker)
        self.input, self.state = f"{name}.in", f"{name}.state"
        create_topic(broker, self.input)

    def feed(self, numbers):
        produce(self.broker, self.input, [{"k": "k", "n": n} for n in numbers])

    def job(self, edit=lambda rows: rows, output=None):
        return sj.Job(self.name, {output or self.name: edit(sj.source(self.input))})

    async def catch_up(self, job=None, **options):
        await (job or self.job()).serve(brokers=self.broker.address, catch_up=True, **options)

    def results(self, topic=None):
        return [row["n"] for row in consume(self.broker, topic or self.name)]

    def topics(self):
        return self.admin.list_topics(timeout=10).topics

    def delete(self, topic):
        self.admin.delete_topics([topic])[topic].result()
        wait_until(lambda: topic not in self.topics())

    def config(self, topic):
        resource = kafka_admin.ConfigResource("topic", topic)
        entries = self.admin.describe_configs([resource])[resource].result()
        return {name: each.value for name, each in entries.items() if not each.is_default}

    def consumer(self, **settings):
        common = {"bootstrap.servers": self.broker.address, "group.id": self.name, "log_level": 0}
        return confluent_kafka.Consumer(common | {"enable.auto.commit": False} | settings)

    def offset(self, commit=None):
        consumer, place = self.consumer(), confluent_kafka.TopicPartition(self.input, 0)
        if commit is not None:
            place.offset = commit
            consumer.commit(offsets=[place], asynchronous=False)
        found = consumer.committed([place], 30)[0].offset
        consumer.close()
        return found

    async def reset(self):
        await control.reset(self.broker.address, self.name)

    async def edit_record(self, edit):
        async with KafkaCluster(self.broker.address) as cluster:
            record, own = await journal.read_record(cluster, self.name), await cluster.writer(None)
            await journal.write_record(cluster, own, self.name, edit(record))
            await own.commit()
            await own.close()


@pytest.fixture
def site(broker, unique):
    return Site(broker, unique)


async def test_an_input_made_anew_is_refused_until_the_job_is_reset(site):
    site.feed(range(10))
    await site.catch_up()
    site.delete(site.input)
    create_topic(site.broker, site.input)
    site.feed(range(100, 115))
    with pytest.raises(sj.RunError, match=r"made anew.*streamjoin reset"):
        await site.catch_up()
    await site.reset()
    await site.catch_up()
    assert site.results() == [*range(10), *range(100, 115)]


async def test_a_record_without_ids_takes_them_at_its_first_resume(site):
    def as_first_released(record):
        inputs = {
            feed: {"topic": each["topic"], "at home": True}
            for feed, each in record["inputs"].items()
        }
        added = ("outputs", "rejects", "steps", "unsigned")
        return {name: record[name] for name in record if name not in added} | {"inputs": inputs}

    site.feed(range(3))
    await site.catch_up()
    await site.edit_record(as_first_released)
    site.offset(commit=3)
    site.feed([3])
    await site.catch_up()
    assert site.results() == [0, 1, 2, 3]
    with pytest.raises(sj.JobError, match="--accept-changes"):
        await site.catch_up(site.job(output=f"{site.name}.other"))
    site.delete(site.input)
    create_topic(site.broker, site.input)
    site.feed(range(9))
    with pytest.raises(sj.RunError, match="made anew"):
        await site.catch_up()


@pytest.mark.parametrize("part", ["in", "table", "out", "state"])
async def test_a_running_job_stops_when_one_of_its_topics_goes(site, part):
    topic, table = f"{site.name}.{part}", f"{site.name}.table"
    create_topic(site.broker, table)
    produce(site.broker, table, [{"k": "k", "floor": 1}], key="k")
    rows = sj.source(site.input, key="k").named("a")
    job = sj.Job(site.name, {f"{site.name}.out": sj.join(rows, sj.table(table, key="k"))})
    site.feed([0])
    with pytest.raises(sj.RunError, match=f"{topic} was deleted"):
        async with asyncio.timeout(60), job.start(brokers=site.broker.address) as running:
            while not running.counts.rows_out.total():
                await asyncio.sleep(0.05)
            site.delete(topic)
            if part in ("in", "table"):
                create_topic(site.broker, topic)
                produce(site.broker, topic, [{"k": "k", "n": 1, "floor": 2}] * 5, key="k")
            else:
                site.feed([1])
            await running.wait()
    assert (topic in site.topics()) == (part in ("in", "table"))
    assert running.counts.rows_out.total() == 1


async def test_our_topics_get_only_portable_settings_and_wrong_ones_are_corrected(site):
    exchange = f"{site.name}.exchange"
    create_topic(site.broker, site.state, retention_ms=1_000, compression_type="lz4")
    create_topic(site.broker, exchange, cleanup_policy="compact")
    await site.catch_up(parallelism=2)
    forever = {"retention.ms": "-1", "retention.bytes": "-1"}
    state, given = site.config(site.state), site.config(f"{site.name}.rejects")
    assert state.pop("compression.type") == "lz4"
    assert {"retention.ms": "-1", "cleanup.policy": "compact,delete"}.items() <= state.items()
    assert state.keys() - given.keys() <= {*forever, "cleanup.policy"}
    assert site.config(exchange)["cleanup.policy"] == "delete"

    await site.reset()
    await site.catch_up(parallelism=2)
    for topic in site.state, exchange:
        assert site.config(topic).keys() - given.keys() == {*forever, "cleanup.policy"}


@pytest.mark.parametrize("loss", ["record", "topic"])
async def test_a_job_that_has_lost_its_record_is_not_new(site, loss):
    site.feed(range(3))
    await site.catch_up()
    if loss == "topic":
        site.delete(site.state)
    else:
        everything = confluent_kafka.TopicPartition(site.state, 0, confluent_kafka.OFFSET_END)
        for each in site.admin.delete_records([everything]).values():
            each.result()
        site.admin.delete_consumer_groups([site.name])[site.name].result()
    with pytest.raises(sj.RunError, match=r"has run before.*streamjoin reset"):
        await site.catch_up()
    assert site.results() == [0, 1, 2]
    await site.reset()
    await site.catch_up()
    assert site.results() == [0, 1, 2] * 2


async def test_an_edit_is_told_once_and_another_output_is_refused(site, caplog):
    def above(least, output=None):
        return site.job(lambda rows: rows.filter(pl.col("n") > least), output)

    def warnings():
        told = [each.getMessage() for each in caplog.records if "has changed" in each.getMessage()]
        caplog.clear()
        return told

    caplog.set_level(logging.WARNING)
    site.feed(range(4))
    await site.catch_up(above(1))
    site.feed(range(4, 8))
    await site.catch_up(above(5))
    (told,) = warnings()
    assert "filter" in told and told.index("1)") < told.index(" is now ") < told.index("5)")
    await site.catch_up(above(5))
    assert not warnings() and site.results() == [2, 3, 6, 7]

    other = f"{site.name}.other"
    site.feed([8])
    bound = {"outputs": {site.name: f"kafka://{site.broker.address}/{other}"}}
    for job, options in (above(5, other), {}), (above(5), bound):
        with pytest.raises(sj.JobError, match=rf"goes to topic {other}.*--name.*--accept-changes"):
            await site.catch_up(job, **options)
    await site.catch_up(above(5, other), accept_changes=True)
    await site.catch_up(above(5, other))
    assert len(warnings()) == 1 and site.results(other) == [8]


async def test_another_applications_offsets_are_never_overwritten(site):
    site.feed(range(9))
    site.offset(commit=4)
    with pytest.raises(sj.JobError, match=r"another application.*another --name"):
        await site.catch_up()
    assert site.offset() == 4 and site.state not in site.topics()

    site.admin.delete_consumer_groups([site.name])[site.name].result()
    await site.catch_up()
    site.offset(commit=5)
    with pytest.raises(sj.JobError, match="another application has committed"):
        await site.catch_up()
    await site.reset()
    assert site.offset() == 5


@pytest.mark.parametrize("protocol", ["classic", "consumer"])
async def test_another_applications_members_are_left_alone(site, protocol):
    consumer = site.consumer(**{"group.protocol": protocol})
    consumer.subscribe([site.input])
    try:
        wait_until(lambda: consumer.poll(0) or consumer.assignment())
        with pytest.raises(sj.JobError, match="another application uses the consumer group"):
            await site.catch_up()
    finally:
        consumer.close()


async def test_results_without_keys_name_the_compacted_topic_that_refuses_them(site):
    create_topic(site.broker, site.name, cleanup_policy="compact")
    site.feed(range(3))
    with pytest.raises(sj.RunError, match=rf"{site.name} as invalid. A compacted topic.*key_by"):
        await site.catch_up()


def test_a_rerun_on_the_same_file_ends_a_killed_runs_transaction(site, tmp_path):
    (tmp_path / "job.py").write_text(
        "import os\n"
        "import streamjoin as sj\n"
        "from streamjoin.connectors.kafka.writer import KafkaWriter\n"
        "async def die(writer, *_):\n"
        "    if await writer.flush():\n"
        "        os._exit(9)\n"
        "if os.environ.get('DIE'):\n"
        "    KafkaWriter.commit = die\n"
        f"job = sj.Job({site.name!r}, dict(out=sj.source('rows')))\n"
    )
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"n": n} for n in range(5)])
    command = ["run", tmp_path / "job.py", f"--input=rows={rows}"]
    command += [f"--output=out=kafka://{site.broker.address}/{site.name}"]
    assert spawn(*command, env={"DIE": "1"}, stderr=subprocess.DEVNULL).wait(120) == 9
    cli(*command)
    assert wait_until(site.results, 10) == list(range(5))


@pytest.mark.parametrize("limit", [None, 100_000])
async def test_rows_and_state_larger_than_a_message_cross_tasks_and_restarts(site, limit):
    for own in ("state", "exchange") if limit else ():
        create_topic(site.broker, f"{site.name}.{own}", max_message_bytes=limit)
    chance, other = random.Random(1), f"{site.name}.other"
    create_topic(site.broker, other)
    create_topic(site.broker, site.name, max_message_bytes=9_000_000)
    texts = [chance.randbytes(size).hex() for size in [450_000, 10, 450_000, 300_000] * 2]
    rows = [{"k": n, "ts": T} for n in range(len(texts))]
    produce(site.broker, site.input, [row | {"text": texts[row["k"]]} for row in rows])
    a, b = (sj.source(topic, key="k", time="ts") for topic in (site.input, other))
    wide = a.with_columns(text=pl.concat_str("text", pl.lit("-"), "text"))
    job = sj.Job(site.name, {site.name: sj.join(wide.named("a"), b.named("b"), within="1s")})
    await site.catch_up(job, parallelism=2)
    produce(site.broker, other, rows)
    await job.serve(brokers=site.broker.address, until_end=True, parallelism=2)
    found = {row["k"]: row["a_text"] for row in consume(site.broker, site.name)}
    assert found == {n: f"{text}-{text}" for n, text in enumerate(texts)}


@pytest.mark.parametrize("seed", range(5))
async def test_parts_make_the_same_messages_wherever_fetches_end(seed, monkeypatch):
    monkeypatch.setattr(parts, "_PATIENCE", 0.5)
    chance, cluster = random.Random(seed), MemoryCluster(0)
    await cluster.create("t")
    sent = {f"k{n}": chance.randbytes(chance.choice([5, 900, 3_000])) for n in range(20)}
    senders = [list(parts._split(0, key, value, 1_000)) for key, value in sent.items()]
    senders.append(list(parts._split(0, "its writer died", bytes(3_000), 1_000))[:-1])
    own, order = await cluster.writer(None), []
    while senders:
        sender = chance.choice(senders[:4] + senders[-1:])
        order.append(sender[0][1].split("/")[-1])
        await send_each(own, "t", [sender.pop(0)])
        senders = [each for each in senders if each]
    reader, cuts = parts.JoiningReader(await cluster.reader("t")), [0, len(order)]
    cuts = sorted(cuts + chance.sample(range(len(order)), 9))
    found = [m for span in itertools.pairwise(cuts) for m in await read_range(reader, 0, *span)]
    expected = [(key.encode(), sent[key]) for key in dict.fromkeys(order) if key in sent]
    assert [(each.key, each.value) for each in found] == expected


async def test_a_checkpoint_larger_than_a_message_is_read_back(broker, unique):
    checkpoint = {"steps": [random.Random(1).randbytes(1_200_000).hex()]}
    async with KafkaCluster(broker.address) as cluster:
        await cluster.create(journal.state_topic(unique), 2, journal.STATE_TOPIC_CONFIG)
        own, log = await cluster.writer(None), journal.Journal(cluster, unique, 0)
        await log.write_snapshot(own, journal.pack({}, {}), await log.write_base(own, checkpoint))
        await log.write_checkpoint(own, checkpoint)
        await own.commit()
        await own.close()
        history = await journal.Journal(cluster, unique, 0).load()
    assert [each["steps"] for each in history.checkpoints] == [checkpoint["steps"]] * 2
