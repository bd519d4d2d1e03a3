"""MQTT to PostgreSQL and to Delta on S3, while the worker and the servers are killed at random.

Devices repeat readings and send some hours late. At the end the table and the lake must equal
DuckDB's result. `python -m tests.connector_faults FAULTS SEED [BROKERS]` runs it for longer.
"""

import asyncio
import json
import os
import random
import signal
import sys
import tempfile
import threading
import time
from contextlib import ExitStack
from pathlib import Path

import polars as pl

from tests.conftest import PASSWORD
from tests.connecting import client, duck, eventually, lake, reading, sql, table
from tests.support import ROOT, spawn, wait_until
from tools.servers import S3, Mosquitto, Postgres

MOMENTS = [
    "unacknowledged",
    "in the table",
    "in the lake",
    "acknowledged",
    "copied",
    "in the outbox",
]
FAULTS = [*MOMENTS, "worker", "postgres", "s3", "mosquitto"]
# A broker that is killed loses messages by itself, so it is shut down, and saves what it holds.
KEEPING = ["persistence true", "max_queued_messages 0"]
_ROUNDS_A_FAULT = 30


class Devices(threading.Thread):
    def __init__(self, publisher, seed):
        super().__init__(daemon=True)
        self._publisher, self._draw = publisher, random.Random(seed)
        self.rows, self.going = [], True
        # The rounds that they may still send at full speed. A slow machine gets no more to do.
        self.allowance = _ROUNDS_A_FAULT

    def send(self, minute, k, times=1):
        row = reading(minute, k=k)
        # One time has one value, so it does not matter which of two rows is dropped.
        row["v"] = row["ts"] % 97
        for _ in range(times):
            self._publisher.publish("plant/" + k, json.dumps(row), 1)
        self.rows.append(row)

    def run(self):
        draw, minute = self._draw, 0
        while self.going:
            minute += 10
            for k in "abcde":
                when = minute - draw.random() * (min(minute, 2_000) if draw.random() < 0.05 else 2)
                self.send(when, k, 1 + (draw.random() < 0.05))
            self.allowance -= 1
            time.sleep(0.03 if self.allowance > 0 else 0.5)
        for k in "abcde":
            self._publisher.publish("plant/" + k, json.dumps(reading(minute + 600, 0, k)), 1)


def run(faults, seed, mqtt, postgres, s3, brokers=None):
    draw, name = random.Random(seed), f"faults{time.time_ns()}"
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        log = stack.enter_context((folder / "log").open("a"))
        call = ["run", ROOT / "tests" / "connector_fault_job.py", "--name", name]
        call += ["--brokers", brokers] if brokers else ["--state", folder]
        call += ["--input", f"readings=mqtt://{mqtt.address}/plant/+"]
        call += ["--output", f"table={table(postgres, name)}", f"raw={table(postgres, name)}_raw"]
        call += [f"lake=delta:s3://lake/{name}?commit_every=500ms"]
        environment = s3.environment | {"FAULT_TRIGGER": str(folder)}

        def delivered():
            assert worker.poll() is None, (folder / "log").read_text()
            return sql(postgres, f"SELECT count(*) FROM {name}_raw")

        def await_progress():
            before = delivered()
            asyncio.run(eventually(lambda: delivered() != before, True, 180))
            devices.allowance = _ROUNDS_A_FAULT

        worker = spawn(*call, env=environment, stderr=log)
        stack.callback(lambda: (worker.kill(), worker.wait()))
        wait_until(lambda: worker.poll() or "running" in (folder / "log").read_text(), 180)
        devices = Devices(stack.enter_context(client(mqtt, "devices")), seed)
        stack.callback(setattr, devices, "going", False)
        devices.start()
        for fault in faults:
            await_progress()
            time.sleep(draw.random() / 2)
            if server := {"postgres": postgres, "s3": s3, "mosquitto": mqtt}.get(fault):
                server.stop(signal.SIGTERM) if server is mqtt else server.stop()
                time.sleep(draw.random() * 1.5)
                server.start()
                continue
            worker.kill() if fault == "worker" else (folder / fault).touch()
            assert worker.wait(180) == -signal.SIGKILL, (folder / "log").read_text()
            worker = spawn(*call, env=environment, stderr=log)
        devices.going = False
        devices.join()
        # However the others fell, this one corrects a window that has been written.
        asyncio.run(eventually(lambda: bool(sql(postgres, f"SELECT 1 FROM {name}")), True, 180))
        devices.send(0.5, "a")

        rows = pl.DataFrame(devices.rows).unique()
        sums = duck(
            "SELECT k, to_timestamp(ts // 3600000 * 3600), count(*), sum(v) FROM r GROUP BY 1, 2",
            r=rows,
        )
        raw = duck("SELECT k, make_timestamptz(ts * 1000), v FROM r", r=rows)

        def differences():
            delivered()
            in_lake = lake(f"s3://lake/{name}").to_dicts()
            found = {
                "table": (sql(postgres, f"SELECT k, window_start, n, total FROM {name}"), sums),
                "raw": (sql(postgres, f"SELECT k, ts, v FROM {name}_raw"), raw),
                "lake": ([(r["k"], r["window_start"], r["n"], r["total"]) for r in in_lake], sums),
            }
            return {
                place: (len(got), len(wanted), sorted({*got} ^ {*wanted})[:5])
                for place, (got, wanted) in found.items()
                if sorted(got) != sorted(wanted)
            }

        deadline = time.monotonic() + 120
        while (wrong := differences()) and time.monotonic() < deadline:
            time.sleep(1)
        told = (folder / "log").read_text()
        assert not wrong, f"{wrong}\n{told}"
        assert "Traceback" not in told and "Rejecting" not in told and PASSWORD not in told, told
        assert "retracted" in told or "correct" in told, told
        return len(rows)


if __name__ == "__main__":
    count, seed = map(int, sys.argv[1:3])
    with Mosquitto(lines=KEEPING) as mqtt, Postgres(password=PASSWORD) as postgres, S3() as s3:
        os.environ.update(s3.environment)
        faults = random.Random(seed).choices(FAULTS, k=count)
        print(
            f"{run(faults, seed, mqtt, postgres, s3, *sys.argv[3:]):,} readings, all as in DuckDB"
        )
