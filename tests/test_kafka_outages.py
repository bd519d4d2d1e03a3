"""Jobs on clusters that fall silent, move, lose data and change their leaders."""

import asyncio
import logging
import shutil
import signal

import confluent_kafka
import pytest
from confluent_kafka.admin import AclBinding, AclBindingFilter

import streamjoin as sj
from streamjoin.connectors.base import FencedError, send_each
from streamjoin.connectors.kafka.cluster import KafkaCluster
from tests import faults
from tests.conftest import started
from tests.support import admin, consume, create_topic, produce, wait_until
from tools.broker import LightBroker, ThreeBrokers
from tools.processes import free_port

QUICK_TO_NOTICE = {
    "group.min.session.timeout.ms": 1_000,
    "broker.session.timeout.ms": 3_000,
    "broker.heartbeat.interval.ms": 500,
    "transaction.abort.timed.out.transaction.cleanup.interval.ms": 200,
}


@pytest.fixture(scope="module")
def own():
    """The tests here follow one another on it, and each leaves it running."""
    settings = QUICK_TO_NOTICE | {
        "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
        "allow.everyone.if.no.acl.found": "true",
    }
    yield from started(LightBroker(settings=settings))


async def until(condition):
    async with asyncio.timeout(90):
        while not (result := condition()):
            await asyncio.sleep(0.05)
    return result


def copying(broker, name):
    create_topic(broker, f"{name}.in")
    return sj.Job(name, {name: sj.source(f"{name}.in")})


def feed(broker, name, numbers):
    produce(broker, f"{name}.in", [{"n": n} for n in numbers])


def allow(broker, kind, name, *operations):
    """From then on, nothing else is allowed on what has that prefix."""
    client, who = admin(broker), ("User:ANONYMOUS", "*")
    rules = [AclBinding(kind, name, "PREFIXED", *who, each, "ALLOW") for each in operations]
    for each in client.create_acls(rules).values():
        each.result()
    wait_until(
        lambda: all(
            client.describe_acls(
                AclBindingFilter(kind, name, "PREFIXED", *who, each, "ALLOW")
            ).result()
            for each in operations
        )
    )


async def test_the_least_acls_do_unless_the_state_topic_would_expire(own, unique, caplog):
    job, options = copying(own, unique), {"brokers": own.address, "catch_up": True}
    feed(own, unique, range(3))
    create_topic(own, f"{unique}.state")
    allow(own, "TOPIC", unique, "CREATE", "READ", "WRITE", "DESCRIBE", "ALTER")
    allow(own, "GROUP", unique, "READ", "DESCRIBE")
    allow(own, "TRANSACTIONAL_ID", f"{unique}.", "WRITE", "DESCRIBE")
    await job.serve(**options)
    assert len(consume(own, unique)) == 3 and "allow DescribeConfigs" in caplog.text
    allow(own, "TOPIC", unique, "DESCRIBE_CONFIGS")
    with pytest.raises(sj.RunError, match=r"needs .*retention\.ms=-1.*allow AlterConfigs"):
        await job.serve(**options)


async def test_a_transaction_that_takes_too_long_is_not_blamed_on_another_worker(own, unique):
    create_topic(own, unique)
    async with KafkaCluster(own.address) as cluster:
        writer = await cluster.writer(unique, 1)
        await send_each(writer, unique, [(0, "k", b"v")])
        await writer.flush()
        while not (await cluster.extents(unique))[0].stable_end:
            await asyncio.sleep(0.1)
        with pytest.raises(FencedError, match="took more than 1 s"):
            await writer.commit()
        await writer.close()


async def test_silence_is_named_by_worker_and_standby_and_a_moved_broker_is_found(
    own, unique, caplog
):
    caplog.set_level(logging.INFO, "streamjoin")
    job, later = copying(own, unique), free_port()
    options = {"brokers": f"{own.address},127.0.0.1:{later}", "stuck_after": "2s"}
    async with job.start(**options) as worker:
        feed(own, unique, [0])
        await until(worker.counts.rows_out.total)
        async with job.start(**options) as standby:
            await until(lambda: "standing by" in caplog.text)
            caplog.clear()
            own.process.send_signal(signal.SIGSTOP)
            await until(lambda: caplog.text.count("Waiting for Kafka") == 2)
            assert all("Kafka at" in each.problem for each in (worker, standby))

            own.stop()
            own.port = later
            await asyncio.to_thread(own.start)
            await asyncio.to_thread(feed, own, unique, [1])
            await until(lambda: sum(e.counts.rows_out.total() for e in (worker, standby)) == 2)
            await until(lambda: not (worker.problem or standby.problem))
            await until(lambda: caplog.text.count("is back") >= 2)
    assert consume(own, unique) == [{"n": 0}, {"n": 1}]


async def test_an_input_that_is_cut_back_stops_the_job_though_it_has_grown_again(own, unique):
    job = copying(own, unique)
    feed(own, unique, range(5))
    log = own.data / f"{unique}.in-0" / f"{0:020}.log"
    kept = log.stat().st_size
    feed(own, unique, range(5, 10))
    cut = r"cut back to offset 5 after the job had read up to 10.*streamjoin reset"
    with pytest.raises(sj.RunError, match=cut):
        async with job.start(brokers=own.address) as running:
            await until(lambda: running.counts.rows_out.total() == 10)
            # This holds the event loop, so the job first sees the log when it has grown again.
            own.stop()
            log.write_bytes(log.read_bytes()[:kept])
            own.start()
            feed(own, unique, range(100, 120))
            await asyncio.wait_for(running.wait(), 90)
    with pytest.raises(sj.RunError, match=cut):
        await job.serve(brokers=own.address, catch_up=True)
    assert [row["n"] for row in consume(own, unique)] == list(range(10))


async def test_a_broker_that_comes_back_empty_stops_the_job(own, unique):
    job = copying(own, unique)
    feed(own, unique, [0])
    with pytest.raises(sj.RunError, match=f"{unique}.state was deleted"):
        async with job.start(brokers=own.address) as running:
            await until(running.counts.rows_out.total)
            own.stop()
            shutil.rmtree(own.data)
            await asyncio.to_thread(own.start)
            await asyncio.wait_for(running.wait(), 90)
    assert not [name for name in admin(own).list_topics(timeout=30).topics if unique in name]


@pytest.fixture
def three():
    yield from started(ThreeBrokers(QUICK_TO_NOTICE))


def test_results_are_exact_while_the_leaders_of_three_brokers_change(three, tmp_path):
    """One is frozen and comes back as a follower. Then another is killed."""

    def partitions(node):
        client = admin(three.brokers[node])
        try:
            topics = client.list_topics(timeout=2).topics
        except confluent_kafka.KafkaException:
            return []
        return [each for topic in topics.values() for each in topic.partitions.values()]

    def wait_for_all(node, condition):
        wait_until(lambda: (found := partitions(node)) and all(map(condition, found)), 180)

    client = admin(three)
    wait_until(lambda: len(client.list_topics(timeout=30).brokers) == 3)
    create_topic(three, "a", 3)
    create_topic(three, "b", 5)
    with faults.running(three, tmp_path, seed=1) as (sensors, trial):
        for node, how in (1, signal.SIGSTOP), (2, signal.SIGKILL):
            broker = three.brokers[node]
            wait_for_all(3, lambda partition: len(partition.isrs) == 3)
            assert any(each.leader == node for each in wait_until(lambda: partitions(3)))
            broker.process.send_signal(how)
            wait_for_all(3, lambda partition, node=node: node not in partition.isrs)
            trial.watch(three.brokers[3])
            trial.wait_for_progress()
            broker.process.send_signal(signal.SIGCONT)
        assert trial.started == 1, "the worker did not survive"
    for topic, found in faults.compare(three, sensors).items():
        assert found["expected"] and not (found["lost"] or found["duplicated"]), (topic, found)
