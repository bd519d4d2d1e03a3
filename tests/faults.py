"""Exactly once through faults, on a real broker: `python -m tests.faults [FAULTS] [SEED]`.

Rows keep coming while workers are killed, paused, added, removed and rescaled, the job is edited
and the broker is killed. Their state is beyond their budget, so it spills. At the end the
committed results less their retractions, and the rejects, must equal DuckDB's, row for row.
"""

import json
import random
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

import confluent_kafka
import duckdb
import polars as pl

import streamjoin as sj
from tests import support
from tests.support import ROOT, T, consume, create_topic, messages, producer, wait_until
from tools.broker import LightBroker

MOMENTS = ["mid-snapshot", "before commit", "mid-commit", "after commit"]
MOMENTS += ["mid-upload", "mid-merge", "mid-clearing", "mid-recovery"]
FAULTS = [*MOMENTS, "kill", "pause", "broker", "join", "leave", "rescale", "edit", "edit"]
PAIRS = """select a.k, greatest(a.ts, b.ts) as ts, a.n as a_n, b.n as b_n
    from a left join b on a.k = b.k and abs(a.ts - b.ts) <= 300"""
WINDOWS = f"""select a_n % 7, (ts // 2000 - back) * 2000, count(*), sum(a_n), sum(b_n)
    from ({PAIRS}), (values (0), (1)) t(back) group by 1, 2"""
# So that a broker that is dead or frozen does not hold up the sensors.
IMPATIENT = {
    "reconnect_backoff_max_ms": 200,
    "socket_timeout_ms": 3_000,
    "topic_metadata_refresh_interval_ms": 1_000,
}
OFFLINE_ROOM = "room-1"


class Sensors(threading.Thread):
    """Two topics, placed in different ways, a little out of order, with a few bad messages.

    Their rows are the simulator's, whose sensors go offline and return with their buffers.
    One more stays offline, and sends its buffer each time that `reconnect` is set.
    """

    def __init__(self, broker, seed):
        super().__init__(daemon=True)
        self.seed, self.stopping = seed, threading.Event()
        self.clients = {
            "a": producer(broker, partitioner="consistent", **IMPATIENT),
            "b": producer(broker, partitioner="murmur2", **IMPATIENT),
        }
        self.rows, self.bad = {"a": [], "b": []}, []
        self.reconnect, self.buffer = threading.Event(), []

    def send(self, topic, row):
        self.clients[topic].produce(topic, json.dumps(row), row["k"])

    def send_buffer(self):
        while self.buffer:
            self.send("b", self.buffer.pop(0))

    def run(self):
        settings = {"every": 600, "dropouts": 0.1, "disorder": 2_000, "seed": self.seed}
        settings |= {"rooms": 60, "start": T, "outages": 0.03, "outage": 8_000}
        blocks = {
            topic: sj.Sensors(quantity, **settings).blocks()
            for topic, quantity in zip("ab", ("temperature", "humidity"), strict=True)
        }
        readings = {
            topic: (row for block in own for row in block.select("room", "ts").iter_rows())
            for topic, own in blocks.items()
        }
        tick = 0
        while not self.stopping.wait(0.05):
            tick += 1
            for topic, client in self.clients.items():
                for room, ts in islice(readings[topic], 10):
                    row = {"k": room, "ts": ts, "n": len(self.rows[topic])}
                    self.rows[topic].append(row)
                    if (topic, room) == ("b", OFFLINE_ROOM):
                        self.buffer.append(row)
                    else:
                        self.send(topic, row)
                if tick % 10 == 0:
                    self.bad.append(f"bad {topic} {tick}")
                    client.produce(topic, self.bad[-1])
                client.poll(0)
            if self.reconnect.is_set():
                self.reconnect.clear()
                self.send_buffer()
        self.send_buffer()
        for client in self.clients.values():
            assert client.flush(120) == 0


class Trial:
    def __init__(self, broker, folder, seed):
        self.broker, self.folder, self.random = broker, folder, random.Random(seed)
        self.workers, self.parallelism, self.started, self.edits = [], 2, 0, 0
        self.watch(broker)

    def watch(self, broker):
        """Ask this broker for the job's offsets from now on."""
        settings = {"group.id": "faults", "log_level": 0, "reconnect.backoff.max.ms": 200}
        self.watcher = confluent_kafka.Consumer({"bootstrap.servers": broker.address} | settings)

    def start(self, *options):
        self.started += 1
        with (self.folder / f"worker-{self.started}.log").open("w") as log:
            worker = support.spawn(
                *("run", ROOT / "tests" / "fault_job.py", "--brokers", self.broker.address),
                *("--rejects", f"kafka://{self.broker.address}/windows.rejects"),
                *["--accept-changes"] * (self.edits > 0 == self.edits % 2),
                *("--parallelism", self.parallelism, "--max-state", "40kB", *options),
                env={"FAULT_TRIGGER": str(self.folder), "FAULT_EDITS": str(self.edits)},
                stderr=log,
            )
        worker.log = Path(log.name)
        self.workers.append(worker)
        return worker

    def reap(self):
        """No worker may end but by our hand."""
        for worker in [each for each in self.workers if each.poll() is not None]:
            self.workers.remove(worker)
            log = worker.log.read_text()
            # One that starts while the broker is down gives up at once, as it should.
            gave_up = log.startswith("Error: no Kafka broker answers")
            assert gave_up or worker.returncode in (0, -signal.SIGKILL, -signal.SIGTERM), log
            assert "Traceback" not in log and "Going on although" not in log, log
        if not self.workers:
            self.start()

    def offsets(self):
        self.reap()
        try:
            wanted = [confluent_kafka.TopicPartition("b", partition) for partition in range(5)]
            return [each.offset for each in self.watcher.committed(wanted, 2)]
        except confluent_kafka.KafkaException:
            return None

    def wait_for_progress(self):
        """Until every task has committed something new."""
        before = wait_until(self.offsets, 120)
        wait_until(
            lambda: all(a > b for a, b in zip(self.offsets() or before, before, strict=True)), 180
        )

    def wait_for_a_window_from(self, start):
        def is_written():
            self.reap()
            return any(row["window_start"] >= start for row in consume(self.broker, "windows"))

        wait_until(is_written, 180)

    def stop(self, workers):
        for worker in workers:
            worker.terminate()
        for worker in workers:
            worker.wait(60)

    def inflict(self, fault):
        victim = self.random.choice(self.workers)
        if fault in MOMENTS:
            (self.folder / fault).touch()
            if fault == "mid-recovery":
                victim.kill()
            wait_until(lambda: self.reap() or not (self.folder / fault).exists(), 180)
        elif fault == "kill":
            victim.kill()
        elif fault == "pause":
            victim.send_signal(signal.SIGSTOP)
            self.start()
            time.sleep(self.random.uniform(3, 5))
            victim.send_signal(signal.SIGCONT)
        elif fault == "broker":
            self.broker.stop()
            self.broker.start()
        elif fault == "join":
            self.start()
        elif fault == "leave":
            self.stop([victim])
        else:
            old, others = self.workers[:], [n for n in (1, 2, 3, 4) if n != self.parallelism]
            if fault == "edit":
                self.edits += 1
            else:
                self.parallelism = self.random.choice(others)
            self.start()
            for worker in old:
                worker.send_signal(self.random.choice([signal.SIGTERM, signal.SIGKILL]))
        self.stop(self.workers[:-3])


@contextmanager
def running(broker, folder, seed):
    """The sensors and a worker, on the topics a and b. On leaving, the job is finished."""
    sensors, trial = Sensors(broker, seed), Trial(broker, folder, seed)
    sensors.start()
    try:
        trial.wait_for_progress()
        # A worker that lags finds no row late. These results are wrong until the buffer comes.
        trial.wait_for_a_window_from(T + 4_000)
        yield sensors, trial
        sensors.stopping.set()
        sensors.join()
        trial.stop(trial.workers)
        last = trial.start("--until-end")
        assert last.wait(300) == 0, last.log.read_text()
    except BaseException:
        for worker in trial.workers:
            print(worker.log.read_text()[-3_000:])
        raise
    finally:
        sensors.stopping.set()
        trial.watcher.close()
        for worker in trial.workers:
            worker.kill()


def run(faults, seed):
    """Returns, for each topic, how many rows were expected, lost, and duplicated or wrong."""
    settings = {
        "group.min.session.timeout.ms": 1_000,
        "broker.session.timeout.ms": 2_000,
        "broker.heartbeat.interval.ms": 500,
    }
    with LightBroker(settings=settings) as broker, tempfile.TemporaryDirectory() as folder:
        create_topic(broker, "a", 3)
        create_topic(broker, "b", 5)
        with running(broker, Path(folder), seed) as (sensors, trial):
            for number, fault in enumerate(faults):
                print(
                    f"fault {number + 1}: {fault}, at parallelism {trial.parallelism}", flush=True
                )
                sensors.reconnect.set()
                trial.inflict(fault)
                # Mostly it recovers first, but sometimes the next fault hits the recovery.
                if trial.random.random() < 0.7:
                    trial.wait_for_progress()
                time.sleep(trial.random.random())
                trial.reap()
        return compare(broker, sensors)


def _inputs(broker, sensors):
    """The rows of each topic and the bad messages, as the broker has them.

    When a leader changes, even an idempotent librdkafka may write a batch twice (its issue 4953).
    """
    rows, bad = {}, []
    for topic, sent in sensors.rows.items():
        held = [each.value().decode() for each in messages(broker, topic)]
        bad += [each for each in held if each.startswith("bad")]
        rows[topic] = [json.loads(each) for each in held if not each.startswith("bad")]
        assert len({row["n"] for row in rows[topic]}) == len(sent), f"Kafka lost rows of {topic}"
        if repeated := len(rows[topic]) - len(sent):
            print(f"the sensors wrote {repeated} rows of {topic} twice")
    assert set(bad) == set(sensors.bad)
    return rows, bad


def compare(broker, sensors):
    oracle, (inputs, bad) = duckdb.connect(), _inputs(broker, sensors)
    for name, rows in inputs.items():
        oracle.register(name, pl.DataFrame(rows))
    expected = {
        "pairs": (oracle.sql(PAIRS).fetchall(), ["k", "ts", "a_n", "b_n"]),
        "windows": (oracle.sql(WINDOWS).fetchall(), ["zone", "window_start", "pairs", "a", "b"]),
        "windows.rejects": ([(raw,) for raw in bad], ["raw"]),
    }
    report = {}
    for topic, (rows, names) in expected.items():
        written, retracted = _written_and_retracted(broker, topic)
        standing = map(json.loads, (written - retracted).elements())
        # An output that an edit adds takes no late row from before it.
        standing = (row for row in standing if not row.get("reason", "").startswith("late"))
        wanted, found = Counter(rows), Counter(tuple(map(row.get, names)) for row in standing)
        for what, some in ("lost", wanted - found), ("not expected", found - wanted):
            if some:
                print(topic, what, list(some.items())[:10])
        report[topic] = {
            "expected": len(rows),
            "retracted": retracted.total(),
            "lost": (wanted - found).total(),
            "duplicated": (found - wanted).total() + (retracted - written).total(),
        }
    for topic in ("added.whole", "added.sessions", "added.counts"):
        written, retracted = _written_and_retracted(broker, topic)
        assert not retracted - written, f"{topic} has retractions of rows that it never had"
    return report


def _written_and_retracted(broker, topic):
    names = topic, f"{topic}.retractions"
    return (Counter(each.value() for each in messages(broker, name)) for name in names)


if __name__ == "__main__":
    count, seed = (*map(int, sys.argv[1:]), *(200, 1)[len(sys.argv) - 1 :])
    chosen = random.Random(seed).choices(FAULTS, k=count)
    report = run(chosen, seed)
    print(f"{count} faults: {dict(Counter(chosen))}", *report.items(), sep="\n")
    sys.exit(any(each["lost"] or each["duplicated"] for each in report.values()))
