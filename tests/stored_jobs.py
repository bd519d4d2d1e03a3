"""The jobs and rows of the samples of stored state. The released code imports this file too."""

import base64
import random
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

import polars as pl

import streamjoin as sj

T = 1_767_225_600_000
NOW = datetime(2026, 1, 1, 1, tzinfo=UTC)
A, B, C = (sj.source(name, key="k", time="ts") for name in "abc")
ROOMS, FLOORS = sj.table("rooms", key="k"), sj.table("floors", key="k")
# The rows of each phase begin at these seconds. A snapshot follows the first, a crash the second.
PHASES = 0, 205, 275, 420


def merged():
    return {
        "n": sj.count(),
        "states": sj.count("state"),
        "total": sj.sum("v"),
        "whole": sj.sum("n"),
        "mean": sj.mean("v"),
        "low": sj.min("v"),
        "high": sj.max("n"),
        "first": sj.first("v"),
        "last": sj.last("n"),
        "top": sj.top("v", 3),
        "bottom": sj.bottom("n", 2),
        "var": sj.var("v"),
        "corr": sj.corr("v", "n"),
        "paired": sj.t_test("v", "n", paired=True),
        "common": sj.most_common("state", 2, categories=["on", "off", "idle"]),
        "doubled": sj.max(pl.col("v") * 2),
        "spread": sj.aggregate(lambda high, low: high - low, high=sj.max("v"), low=sj.min("v")),
    }


def kept():
    return {
        "median": sj.median("v"),
        "held": sj.time_weighted_mean("v"),
        "kinds": sj.distinct("state"),
        "usual": sj.most_common("state", 1),
    }


def running_total(rows, previous):
    return {"total": rows["n"].sum() + (0 if previous is None else previous["total"].item())}


def windows():
    every = merged() | kept()
    few = {"n": sj.count(), "total": sj.sum("v"), "last": sj.last("v"), "low": sj.min("n")}
    minutes = A.reduce("1m", **every)
    return {
        "tumbling": minutes,
        "rolled": minutes.rollup("5m"),
        "sliding": A.reduce("2m", slide="30s", **every),
        "daily": A.reduce("1d", **few),
        "running": A.reduce("all", slide="1m", **merged()),
        "ever": A.reduce("all", slide="1row", forget="1m", **few),
        "trailing": A.reduce("45s", slide="1row", **every),
        "tuples": A.reduce("6rows", slide="2rows", **every),
        "sessions": A.reduce(gap="25s", **every),
        "kinds": A.reduce("2m", kinds=sj.distinct("state")).rollup("10m"),
        "early": A.reduce("5m", early="1s", **few),
        "unkeyed": A.key_by().reduce("2m", **few),
        "of_windows": A.reduce("30s", **few).key_by().reduce("2m", top=sj.max("total")),
        "in_order": A.reduce("30s", **few).reduce("3rows", first=sj.first("total")),
        "applied": A.apply(running_total, "1m", previous=True),
        "applied_to_tuples": A.apply(lambda rows: rows.select("n", "state").tail(2), "4rows"),
        "once": A.drop_duplicates(),
    } | {
        f"filled_{fill}": A.reduce("10s", fill=fill, mean=sj.mean("v"), **few)
        for fill in ("null", "previous", "linear")
    }


def joins():
    inner = sj.join(A, B, within="10s")
    return {
        "narrowed": inner.filter((pl.col("a_v") > 2) & (pl.col("b_n") % 2 == 0)).select("a_n"),
        "reduced": sj.join(A, C, within="8s").reduce("1m", n=sj.count(), last=sj.last("c_n")),
        "three": sj.join(A, B, C, within="6s", algorithm="amjoin"),
        "full": sj.join(A, B, within="3s", how="full").select("ts", "a_n", "b_n"),
        "interval": sj.join(A, B, before="9s", after="-1s", where=pl.col("a_v") > pl.col("b_v")),
        "stepped": sj.join(A, B, within="20s", slide="10s", algorithm="handshake"),
        "tuples": sj.join(A, B, last=2),
        "of_stream": sj.join(A, B, last=3, scope="stream"),
        "asof": sj.join(A, B, FLOORS, asof=True, how="left").select("a_n", "b_n", "floors_floor"),
        "band": sj.join(A.key_by(), B.key_by(), within="4s", band={"v": 1}),
        "looped": sj.join(B, C, within="4s", algorithm="nested-loop"),
        "looked_up": sj.join(A, ROOMS, how="left").select("a_n", "rooms_room"),
    }


def arrays():
    scales = {"a": (0, 10), "b": sj.ZScore(4, 2), "c": sj.Bands([3, 6], [0, 1, 2])}
    common = {"value": "v", "window": "1m"}
    return {
        "reduce-merge": sj.fuse(A, B, C, order="reduce-merge", reduce=sj.max, **common),
        "merge-reduce": sj.fuse(A, B, C, order="merge-reduce", align="10s", **common),
        "scaled": sj.fuse(A, B, C, order="reduce-normalize-merge", normalize=scales, **common),
        "by_column": sj.fuse(
            A, sensor="state", order="merge-reduce", slide="30s", drop_duplicates=True, **common
        ),
    }


def keyed():
    return {
        "minutes": A.reduce("2m", n=sj.count(), total=sj.sum("v"), median=sj.median("v")),
        "tuples": A.reduce("3rows", last=sj.last("n")),
        "filled": A.reduce("10s", fill="previous", high=sj.max("v")),
        "applied": A.apply(running_total, "1m", previous=True),
        "once": A.drop_duplicates(),
        "pairs": sj.join(A, B, within="10s").select("a_n", "b_n"),
        "asof": sj.join(A, B, FLOORS, asof=True).select("a_n", "b_n", "floors_floor"),
    }


def gaps():
    held = A.reduce("10s", n=sj.count(), held=sj.time_weighted_mean("v"))
    linear = A.reduce("10s", fill="linear", n=sj.count(), mean=sj.mean("v"))
    return {
        "held": held,
        "rolled": held.rollup("30s"),
        "twice": held.rollup("1m").rollup("2m"),
        "overlapped": A.reduce("25s", slide="10s", n=sj.count(), held=sj.time_weighted_mean("v")),
        "of_held": held.filter(pl.col("n") > 0).reduce("30s", rows=sj.sum("n")),
        "of_linear": linear.reduce("30s", windows=sj.count(), rows=sj.sum("n")),
    }


@dataclass(frozen=True)
class Sample:
    name: str
    outputs: object
    parallelism: int = 1
    keys: tuple = ("hall", "lab", "roof", "007")
    stored_in: int = 1

    @property
    def path(self):
        return Path(__file__).parent / "fixtures" / f"format-{self.stored_in}-{self.name}.json.xz"

    def topics(self, **options):
        job = sj.Job("stored", self.outputs(), lateness="20s")
        partitions = dict.fromkeys("abc", self.parallelism)
        options = {"parallelism": self.parallelism} | options
        return sj.in_memory(job, now=NOW, partitions=partitions, **options)

    def rows(self, topic, phase):
        """A phase's rows for each partition: a little out of order, with gaps and duplicates."""
        rng = random.Random(f"{topic} {phase}")
        partitions = [[] for _ in range(self.parallelism)]
        for second in range(PHASES[phase], PHASES[phase + 1], 3):
            key = rng.randrange(len(self.keys))
            row = {"k": self.keys[key], "ts": T + second * 1_000 - rng.randrange(9_000)}
            for _ in range(rng.choice([1, 1, 1, 1, 2])):
                value = rng.choice([None, rng.randrange(9), *[round(rng.uniform(0, 9), 2)] * 4])
                state = rng.choice(["on", "on", "off", "idle"])
                more = {"v": value, "n": rng.randrange(1_000), "state": state}
                partitions[key % self.parallelism].append(row | more)
        return partitions

    async def send_tables(self, topics, phase):
        for number, key in enumerate(self.keys[:3]):
            if "floors" in topics.cluster.topics and not phase:
                await topics.send("floors", [{"k": key, "floor": number}], key=str(key))
            if "rooms" in topics.cluster.topics and number >= phase:
                row = None if number == phase == 1 else {"k": key, "room": f"{number}.{phase}"}
                await topics.send("rooms", [row], key=str(key))

    async def send_rows(self, topics, phase):
        for topic in "abc":
            if topic in topics.cluster.topics:
                for number, rows in enumerate(self.rows(topic, phase)):
                    await topics.send(topic, rows, partition=number)

    async def finish(self, topics):
        """Send the last phase, end the job, and return every output's final rows."""
        await self.send_tables(topics, 2)
        await self.send_rows(topics, 2)
        await topics.restart(until_end=True)
        await topics.finished()
        assert topics.rejects() == []
        return {
            name: [row for row in topics.rows(name) if row.get("final", True)]
            for name in self.outputs()
        }


async def never_stopped(sample):
    async with sample.topics(parallelism=1) as topics:
        for phase in 0, 1:
            await sample.send_tables(topics, phase)
            await sample.send_rows(topics, phase)
        return await sample.finish(topics)


def dumped(partition):
    def texts(column):
        return [None if each is None else base64.b64encode(each).decode() for each in column]

    log = [
        [each.first, each.timestamp, texts(each.keys), texts(each.values)]
        for each in partition.log
        if each.committed
    ]
    return {"first": partition.first, "end": partition.end, "log": log}


def everything():
    groups = {"window": windows(), "join": joins(), "array": arrays()}
    return {f"{kind}_{name}": s for kind, group in groups.items() for name, s in group.items()}


SAMPLES = [
    Sample("windows", windows),
    Sample("joins", joins),
    Sample("arrays", arrays),
    Sample("exchange", everything, parallelism=3),
    Sample("gaps", gaps),
    Sample("float-keys", keyed, keys=(7.0, 8.0, 2.5, 10.0)),
    Sample("float-keys-exchange", keyed, parallelism=3, keys=(7.0, 8.0, 2.5, 10.0)),
]
FORMAT_2 = Sample("everything", everything, stored_in=2)
