"""What the tests of a job as a service share."""

import asyncio
import os
import socket
import time
import urllib.error
import urllib.request
from contextlib import ExitStack, contextmanager, suppress

from prometheus_client.parser import text_string_to_metric_families

import streamjoin as sj


def paired(name, first="a", second="b", output="out", **settings):
    streams = [sj.source(each, key="room", time="ts") for each in (first, second)]
    joined = sj.join(streams[0].named("a"), streams[1].named("b"), within="2s")
    return sj.Job(name, {output: joined}, **settings)


def get(url, **headers):
    """The status and the text; no status if nothing listens."""
    try:
        with urllib.request.urlopen(
            urllib.request.Request(url, headers=headers), timeout=20
        ) as got:
            return got.status, got.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()
    except OSError:
        return None, ""


def metric(text, name, **labels):
    return sum(
        sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
        if sample.name == f"streamjoin_{name}" and labels.items() <= sample.labels.items()
    )


async def until(condition, seconds=60):
    """`wait_until`, with the condition on a thread, so that a job in this loop goes on."""
    deadline = time.monotonic() + seconds
    while not (result := await asyncio.to_thread(condition)):
        assert time.monotonic() < deadline, "timed out"
        await asyncio.sleep(0.1)
    return result


@contextmanager
def ended(process):
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def two_ports():
    """Below those that the system gives to outgoing connections, of which there will be many."""
    for port in range(20_000 + os.getpid() % 5_000, 30_000, 2):
        with suppress(OSError), ExitStack() as bound:
            for each in (port, port + 1):
                bound.enter_context(socket.create_server(("127.0.0.1", each)))
            return port
    raise AssertionError("no two ports in a row are free")
