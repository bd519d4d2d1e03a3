"""Metrics, health, `status` and structured logs."""

import asyncio
import json
import signal
import socket
import subprocess
import threading

import pytest
from click.testing import CliRunner

import streamjoin as sj
from streamjoin.cli import command
from streamjoin.connectors.base import InterruptionError
from streamjoin.connectors.topics import TopicSink
from streamjoin.service.addresses import address
from tests.serving import ended, get, metric, paired, two_ports, until
from tests.support import T, cli, create_topic, parse, produce, spawn, wait_until, write_jsonl


def test_an_address_is_loopback_unless_it_says_otherwise():
    assert address(8080) == address("8080") == address(":8080") == ("127.0.0.1", 8080)
    assert address("0.0.0.0:80") == ("0.0.0.0", 80) and str(address("[::1]:80")) == "[::1]:80"
    for wrong in ("", "localhost", "70000", "-1", "http://localhost:80", True):
        with pytest.raises(sj.JobError, match="HOST:PORT"):
            address(wrong)


def test_a_port_in_use_is_one_line_and_nothing_is_written(tmp_path):
    inputs = {name: write_jsonl(tmp_path / f"{name}.jsonl", []) for name in "ab"}
    with (
        socket.create_server(("127.0.0.1", 0)) as taken,
        pytest.raises(sj.RunError, match="in use"),
    ):
        port = taken.getsockname()[1]
        paired("p").run(inputs=inputs, outputs={"out": tmp_path / "out.jsonl"}, http=port)
    assert not (tmp_path / "out.jsonl").exists()


async def test_metrics_and_status_tell_what_happened(broker, unique, monkeypatch):
    monkeypatch.setattr("streamjoin.runtime.diagnosis._QUIET", 0)
    a, b = f"{unique}a", f"{unique}b"
    create_topic(broker, a, 2)
    create_topic(broker, b)
    produce(broker, a, [{"room": "lab", "ts": T + n} for n in range(3)] + [b"{", None], partition=0)
    produce(broker, a, [{"room": "lab", "ts": T - 5_000}], partition=1)
    produce(broker, b, [{"room": "LAB", "ts": T}, {"ts": T}])

    def status():
        said = CliRunner().invoke(command, ["status", unique, "--brokers", broker.address]).output
        return "No output" in said and said

    def scraped(name):
        return metric(text := get(f"{url}metrics")[1], name) and text

    async with paired(unique, a, b, unique).start(brokers=broker.address, http=0) as running:
        url = running.worker.url
        said = await until(status)
        assert "no key in common" in said and f"follows partition 1 of {a}" in said
        assert metric(await until(lambda: scraped("no_output")), "no_output", cause="keys") == 1
        produce(broker, b, [{"room": "lab", "ts": T}])
        text = await until(lambda: scraped("rows_out_total"))
        await until(lambda: not status())
        assert await asyncio.to_thread(get, f"{url}healthz") == (200, "ok: running\n")
        for path, code in (("overview", 403), ("metrics", 200)):
            assert (await asyncio.to_thread(get, url + path, Host="site.test"))[0] == code
        assert (await asyncio.to_thread(get, f"{url}results?output=none"))[0] == 400
    assert url.startswith("http://127.0.0.1:") and get(url)[0] is None
    assert metric(text, "rows_in_total", input=b, job_name=unique) == 3
    assert metric(text, "rows_out_total") == 3 and metric(text, "tombstones_total") == 1
    assert [metric(text, "rejects_total", reason=r) for r in ("not JSON", "no key")] == [1, 1]
    assert metric(text, "lag_messages") == 0 < metric(text, "state_bytes", operator="join")
    assert metric(text, "commit_seconds_count") >= 2 and metric(text, "healthy") == 1
    scrape_time = metric(text, "watermark_delay_seconds") + T / 1000 - 65
    assert scrape_time == pytest.approx(running.worker.context.clusters.now() / 1e9, abs=120)


async def test_health_fails_while_a_step_hangs(broker, unique):
    create_topic(broker, f"{unique}a")
    freed = threading.Event()
    slow = sj.source(f"{unique}a").map_batches(lambda rows: freed.wait(60) and rows)
    job = sj.Job(unique, {unique: slow})
    async with job.start(brokers=broker.address, http=0, stuck_after="2s") as running:
        health = f"{running.worker.url}healthz"
        await until(lambda: get(health) == (200, "ok: running\n"))
        produce(broker, f"{unique}a", [{"value": 1}])
        await until(lambda: get(health)[0] == 503)
        assert "task 0 has not finished a step" in running.problem
        freed.set()
        await until(lambda: get(health)[0] == 200)


async def test_health_fails_while_every_commit_of_results_does(broker, unique, monkeypatch):
    async def refuse(*_):
        raise InterruptionError("not enough replicas")

    create_topic(broker, f"{unique}a")
    job = sj.Job(unique, {unique: sj.source(f"{unique}a")})
    async with job.start(brokers=broker.address, stuck_after="2s") as running:
        with monkeypatch.context() as patched:
            patched.setattr(TopicSink, "write", refuse)
            produce(broker, f"{unique}a", [{"value": 1}])
            assert "not enough replicas" in await until(lambda: running.problem)
        await until(lambda: running.counts.rows_out.total())
        assert running.problem is None


def test_each_worker_has_a_page_and_logs_json(broker, unique):
    source, port = create_topic(broker, f"{unique}a"), two_ports()
    produce(broker, f"{unique}a", [{"ts": T}, {"ts": T}, b"line\nbreak"])
    call = ["reduce", source, "--time", "ts", "--window", "1m", "--agg", "count", "--http", port]
    call += ["-o", f"kafka://{broker.address}/{unique}", "--workers", 2, "--parallelism", 1]
    with ended(spawn(*call, "--log-format", "json", stderr=subprocess.PIPE)) as process:
        try:
            urls = [f"http://127.0.0.1:{port + n}/" for n in (0, 1)]
            roles = ["ok: running\n", "ok: standing by\n"]
            wait_until(lambda: sum(metric(get(f"{u}metrics")[1], "rows_in_total") for u in urls))
            wait_until(lambda: sorted(get(f"{url}healthz")[1] for url in urls) == roles)
        finally:
            process.send_signal(signal.SIGINT)
            print(logged := process.communicate(timeout=60)[1])
    lines = parse(logged)
    assert {line["job"] for line in lines} == {unique} and len({e["pid"] for e in lines}) == 2
    assert sum(sum(line["rows_in"].values()) for line in lines if "rows_in" in line) == 3
    assert any(line["level"] == "warning" and "not JSON" in line["message"] for line in lines)


def test_an_error_is_json_too():
    said = cli("status", "job", "--log-format", "json", status=2).stderr
    assert json.loads(said)["level"] == "error"
