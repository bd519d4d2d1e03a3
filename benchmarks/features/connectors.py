"""PostgreSQL, Delta and MQTT, each beside the bare library on the same rows and the same server.

All runs are in this process, after a small one that loads the kernels. CPU time includes the
server's, unless a row says otherwise. Every result is checked.
"""

import asyncio
import io
import json
import socket
import statistics
import tempfile
import threading
import time
from collections.abc import Callable
from itertools import count
from typing import NamedTuple

import polars as pl
import psutil
import psycopg
from deltalake import DeltaTable, write_deltalake
from paho.mqtt import client as paho

import streamjoin as sj
from benchmarks.features import Rows
from benchmarks.inputs import readings
from tools.processes import Server
from tools.servers import Mosquitto, Postgres

TABLE_ROWS, LAKE_ROWS, WARM_UP_ROWS = 1_000_000, 2_000_000, 1_000
QUEUED_MESSAGES, LIVE_MESSAGES = 60_000, 200_000
REPEATS = 3
PASS_ON = sj.Job("bench", {"out": sj.source("in", key="sensor", time="ts")})
_names = map("bench{}".format, count())


class Took(NamedTuple):
    wall: float
    own: float
    server: float

    @property
    def cpu(self) -> float:
        return self.own + self.server


def _timed(work: Callable[[], object], server: Server | None = None) -> Took:
    def served() -> float:
        if not server:
            return 0
        # A PostgreSQL backend counts once it has ended.
        time.sleep(0.3)
        return float(sum(psutil.Process(server.process.pid).cpu_times()[:4]))

    before, cpu, began = served(), time.process_time(), time.perf_counter()
    work()
    return Took(time.perf_counter() - began, time.process_time() - cpu, served() - before)


def _side_by_side(rows: pl.DataFrame, *ways: Callable[[pl.DataFrame], Took]) -> list[Took]:
    """Each way's medians, from runs that take turns."""
    for way in ways:
        way(rows[:WARM_UP_ROWS])
    runs = [[way(rows) for way in ways] for _ in range(REPEATS)]
    by_way = zip(*runs, strict=True)
    return [Took(*map(statistics.median, zip(*own, strict=True))) for own in by_way]


def _rate(rows: int, seconds: float) -> str:
    return f"{rows / seconds / 1_000:,.0f}k"


def _compared(rows: int, bare: Took, ours: Took) -> str:
    return (
        f"{_rate(rows, ours.wall)} rows/s against {_rate(rows, bare.wall)}: "
        f"{bare.wall / ours.wall:.0%}; by CPU time, {bare.cpu / ours.cpu:.0%}"
    )


def _timestamped(rows: int) -> pl.DataFrame:
    return _readings(rows).with_columns(pl.col("ts").cast(pl.Datetime("ms", "UTC")))


def _readings(rows: int) -> pl.DataFrame:
    return readings(rows, seed=0)


def _postgres(rows: pl.DataFrame) -> str:
    with Postgres() as server:
        database = f"postgresql://postgres@{server.address}/postgres"

        def copy(rows: pl.DataFrame, table: str) -> None:
            with psycopg.connect(database) as link:
                link.execute(f"CREATE TABLE {table} (sensor text, ts timestamptz, value float8)")
                with link.cursor().copy(f"COPY {table} FROM STDIN (FORMAT csv)") as copying:
                    for some in rows.iter_slices(10_000):
                        some.write_csv(text := io.BytesIO(), include_header=False)
                        copying.write(text.getbuffer())

        def job(rows: pl.DataFrame, table: str) -> None:
            PASS_ON.run(inputs={"in": rows}, outputs={"out": f"{database}?table={table}"})

        def checked(write: Callable[[pl.DataFrame, str], None]) -> Callable[[pl.DataFrame], Took]:
            def way(rows: pl.DataFrame) -> Took:
                table = next(_names)
                took = _timed(lambda: write(rows, table), server)
                with psycopg.connect(database) as link:
                    found = link.execute(f"SELECT count(*), max(ts), max(value) FROM {table}")
                    assert found.fetchone() == (len(rows), rows["ts"].max(), rows["value"].max())
                    link.execute(f"DROP TABLE {table}")
                return took

            return way

        return _compared(len(rows), *_side_by_side(rows, checked(copy), checked(job)))


def _delta(rows: pl.DataFrame) -> list[str]:
    def bare(rows: pl.DataFrame, folder: str) -> None:
        dated = rows.with_columns(day=pl.col("ts").dt.date())
        write_deltalake(folder, dated, partition_by="day")

    def ordered(rows: pl.DataFrame, folder: str) -> None:
        bare(rows.sort("sensor", maintain_order=True), folder)

    def job(rows: pl.DataFrame, folder: str) -> None:
        PASS_ON.run(inputs={"in": rows}, outputs={"out": f"delta:{folder}"})

    def checked(write: Callable[[pl.DataFrame, str], None]) -> Callable[[pl.DataFrame], Took]:
        def way(rows: pl.DataFrame) -> Took:
            with tempfile.TemporaryDirectory() as folder:
                took = _timed(lambda: write(rows, folder))
                found = pl.read_parquet(DeltaTable(folder).file_uris(), columns=["value"])
            assert (len(found), found["value"].max()) == (len(rows), rows["value"].max())
            return took

        return way

    *others, ours = _side_by_side(rows, *map(checked, (bare, ordered, job)))
    return [_compared(len(rows), other, ours) for other in others]


def _publish(rows: pl.DataFrame, place: str) -> None:
    PASS_ON.run(inputs={"in": rows}, outputs={"out": place})


def _mqtt_backlog(rows: pl.DataFrame) -> list[Took]:
    """Each subscriber reads what the broker has queued for it, which a default one would drop."""
    with Mosquitto(lines=["max_queued_messages 0"]) as server:

        def plain(rows: pl.DataFrame) -> Took:
            name, values = next(_names), []
            client = paho.Client(paho.CallbackAPIVersion.VERSION2, name, clean_session=False)
            client.on_subscribe = lambda *_: client.disconnect()
            client.connect("127.0.0.1", server.port)
            client.subscribe(name, 1)
            client.loop_forever()
            _publish(rows, f"mqtt://{server.address}/{name}")

            def take(_client: object, _data: object, message: paho.MQTTMessage) -> None:
                values.append(json.loads(message.payload)["value"])
                if len(values) == len(rows):
                    client.disconnect()

            client.on_message = take
            took = _timed(lambda: (client.reconnect(), client.loop_forever()), server)
            assert values == rows["value"].to_list()
            return took

        def job(rows: pl.DataFrame) -> Took:
            place, parts = f"mqtt://{server.address}/{next(_names)}", []
            with tempfile.TemporaryDirectory() as folder:

                def catch_up() -> None:
                    outputs = {"out": sj.sink(lambda some: parts.append(some["value"]))}
                    PASS_ON.run(inputs={"in": place}, outputs=outputs, state=folder, catch_up=True)

                catch_up()
                _publish(rows, place)
                took = _timed(catch_up, server)
            assert pl.concat(parts).equals(rows["value"])
            return took

        return _side_by_side(rows, plain, job)


def _flood(server: Server, packets: list[bytes]) -> None:
    """Send PUBLISH packets without waiting for each answer, as many devices together do."""
    with socket.create_connection(("127.0.0.1", server.port)) as link:
        link.sendall(b"\x10\x0d\0\4MQTT\4\2\0\0\0\1p")
        threading.Thread(target=link.sendall, args=[b"".join(packets)]).start()
        with link.makefile("rb") as answers:
            answers.read(4 * (1 + len(packets)))


async def _mqtt_live(rows: pl.DataFrame) -> str:
    """From a publisher that goes flat out, through a broker at its default settings."""
    with Mosquitto() as server, tempfile.TemporaryDirectory() as folder:
        place, parts, arrivals = f"mqtt://{server.address}/live", [], []
        bodies = (
            b"\0\4live" + (number % 65_535 + 1).to_bytes(2) + line.encode()
            for number, line in enumerate(rows.write_ndjson().splitlines())
        )
        packets = [bytes([0x32, len(body)]) + body for body in bodies]

        def take(some: pl.DataFrame) -> None:
            parts.append(len(some))
            arrivals.append(time.perf_counter())

        options = {"inputs": {"in": place}, "outputs": {"out": sj.sink(take)}, "state": folder}
        async with PASS_ON.start(**options):
            await asyncio.to_thread(_flood, server, packets[:WARM_UP_ROWS])
            while sum(parts) < min(WARM_UP_ROWS, len(rows)):
                await asyncio.sleep(0.05)
            parts.clear()
            began = time.perf_counter()
            await asyncio.to_thread(_flood, server, packets)
            published = time.perf_counter()
            while sum(parts) < len(rows) and time.perf_counter() < max(published, *arrivals) + 3:
                await asyncio.sleep(0.05)
        busy = sum(psutil.Process(server.process.pid).cpu_times()[:2])
    return (
        f"{_rate(len(rows), arrivals[-1] - began)} messages/s, {len(rows) - sum(parts):,} lost; "
        f"the broker passes {_rate(len(rows), busy)} for each CPU-second"
    )


def run(scale: float) -> Rows:
    table = _postgres(_timestamped(round(TABLE_ROWS * scale)))
    unordered, ordered = _delta(_timestamped(round(LAKE_ROWS * scale)))
    messages = _readings(round(QUEUED_MESSAGES * scale))
    plain, ours = _mqtt_backlog(messages)
    backlog = (
        f"{_rate(len(messages), ours.wall)} messages/s against {_rate(len(messages), plain.wall)}: "
        f"{plain.wall / ours.wall:.1f}×; by the subscriber's CPU time, {plain.own / ours.own:.1f}×"
    )
    live = asyncio.run(_mqtt_live(_readings(round(LIVE_MESSAGES * scale))))
    return [
        ("PostgreSQL, against a bare COPY of Polars' CSV", table),
        ("Delta, against a bare write by day", unordered),
        ("Delta, against a bare write by day, in key order as ours is", ordered),
        ("MQTT backlog, with --state, against a paho subscriber that parses JSON", backlog),
        ("MQTT live, on a default mosquitto", live),
    ]
