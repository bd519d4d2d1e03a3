"""The far ends of the connectors, read and written with their own libraries, never with ours."""

import asyncio
import json
import threading
import time
from contextlib import asynccontextmanager, contextmanager
from datetime import UTC, datetime, timedelta

import duckdb
import polars as pl
import psycopg
import pyarrow as pa
from deltalake import DeltaTable
from deltalake.exceptions import TableNotFoundError
from paho.mqtt import client as paho

import streamjoin as sj
from tests.conftest import PASSWORD
from tests.support import T

MINUTE = 60_000


def at(milliseconds):
    return datetime(1970, 1, 1, tzinfo=UTC) + timedelta(milliseconds=milliseconds)


def passing(**source):
    return sj.Job("j", {"out": sj.source("in", **{"key": "k", "time": "ts"} | source)})


def summing(**settings):
    sums = sj.source("in", key="k", time="ts").reduce("1m", n=sj.count(), total=sj.sum("v"))
    return sj.Job("j", {"out": sums}, **{"lateness": "0s"} | settings)


def reading(minute, v=1, k="a"):
    return {"k": k, "ts": T + round(minute * MINUTE), "v": v}


async def eventually(read, wanted, seconds=120):
    deadline, pause = time.monotonic() + seconds, 0.05
    while (found := await asyncio.to_thread(read)) != wanted and time.monotonic() < deadline:
        await asyncio.sleep(pause := min(1.3 * pause, 1))
    assert found == wanted, f"{found} != {wanted}"


@asynccontextmanager
async def running(job, source, out, **options):
    async with job.start(inputs={"in": source}, outputs={"out": out}, **options) as run:
        yield run


def database(server):
    return f"postgresql://postgres:{PASSWORD}@{server.address}/postgres"


def table(server, name):
    return f"{database(server)}?table={name}"


def sql(server, query, *values):
    """No rows, for a table that is not there yet."""
    with psycopg.connect(database(server), autocommit=True, options="-c timezone=UTC") as link:
        try:
            found = link.execute(query, values or None)
        except psycopg.errors.UndefinedTable:
            return []
        return found.fetchall() if found.description else None


def lake(uri):
    """A Delta table's rows, by delta-rs alone."""
    remote = str(uri).startswith("s3:")
    try:
        found = DeltaTable(uri, storage_options={"allow_http": "true"} if remote else None)
    except TableNotFoundError:
        return pl.DataFrame()
    files = found.to_pyarrow_dataset()
    parts = [each.to_table(files.schema, use_threads=False) for each in files.get_fragments()]
    return pl.DataFrame(pa.concat_tables([files.schema.empty_table(), *parts]))


def duck(query, **frames):
    with duckdb.connect(config={"autoinstall_known_extensions": False}) as link:
        link.execute("SET TimeZone = 'UTC'")
        for name, frame in frames.items():
            link.register(name, frame)
        return link.execute(query).fetchall()


@contextmanager
def client(server, name="", *, user=None, **tls):
    made = paho.Client(paho.CallbackAPIVersion.VERSION2, name, clean_session=not name)
    made.reconnect_delay_set(0.1, 0.1)
    if user:
        made.username_pw_set(user, PASSWORD)
    if tls:
        made.tls_set(**tls)
    made.connect("127.0.0.1", server.port)
    made.loop_start()
    try:
        yield made
    finally:
        made.disconnect()
        made.loop_stop()


def publish(server, topic, rows, *, retain=False, **login):
    """Dicts go as JSON, and bytes as they are."""
    with client(server, **login) as made:
        payloads = (json.dumps(row) if isinstance(row, dict) else row for row in rows)
        for sent in [made.publish(topic, payload, 1, retain) for payload in payloads]:
            sent.wait_for_publish(60)


@contextmanager
def subscribed(server, topics):
    """Gives the list that each (topic, row) is added to."""
    found, ready = [], threading.Event()
    with client(server) as made:
        made.on_message = lambda *given: found.append(
            (given[2].topic, json.loads(given[2].payload))
        )
        made.on_subscribe = lambda *_: ready.set()
        made.subscribe(topics, 1)
        assert ready.wait(60)
        yield found
