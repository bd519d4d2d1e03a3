"""A state machine for each sensor: `streamjoin_process.py BROKER OUTPUT` prints CPU seconds."""

import sys
import time
from dataclasses import dataclass

import polars as pl

import streamjoin as sj


@dataclass
class Cycle:
    high: bool = False
    cycles: int = 0


def count_cycles(rows: sj.Rows, state: Cycle) -> None:
    for row in rows:
        if not state.high and row["value"] > 28:
            state.high = True
        elif state.high and row["value"] < 12:
            state.high, state.cycles = False, state.cycles + 1
            rows.emit(cycles=state.cycles)


broker, output = sys.argv[1:]
cycles = sj.source("a", key="sensor", time="ts").process(count_cycles, state=Cycle)
cycles.collect(pl.DataFrame({"sensor": "a", "ts": [1_767_225_600_000] * 2, "value": [30, 10]}))
began = time.process_time()
sj.Job(output, {output: cycles}).run(brokers=broker, until_end=True)
print(time.process_time() - began)
