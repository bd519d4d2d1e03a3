"""Redistributing old tasks' state among new ones, by key group and a segment at a time."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from streamjoin.data import columns
from streamjoin.data.batch import KEY
from streamjoin.kernels.arrays import Ints
from streamjoin.operators.base import State
from streamjoin.operators.sharding import joined_tables
from streamjoin.runtime import routing, snapshots
from streamjoin.runtime.graph import Graph, Watermarks
from streamjoin.runtime.old_tasks import OldTasks
from streamjoin.runtime.segment_log import Location, SegmentLog
from streamjoin.runtime.snapshots import Stored
from streamjoin.state import checkpoint
from streamjoin.state.segment import Segment
from streamjoin.state.store import StateStore
from streamjoin.windows.durations import START

Listed = list[tuple[checkpoint.Entry, Location]]


async def deal(old: OldTasks, logs: Sequence[SegmentLog]) -> list[Stored]:
    """A snapshot for each new task, whose segments are written to its log."""
    count = len(logs)
    if len(old.tasks) == count:
        return [await _stored(task.graph, count, logs[task.index]) async for task in old.in_turn()]
    dealers: dict[str, _Dealer] = {}
    reached = []
    async for task in old.in_turn():
        graph = task.graph
        taken = replace(await asyncio.to_thread(snapshots.take, graph), segments={})
        reached.append(taken.watermarks)
        for node, step in graph.names.items():
            if step in graph.stateful:
                dealer = _Dealer(logs, graph.stateful[step].broadcast, by_key=node.needs == "key")
                await dealers.setdefault(step, dealer).add(taken.states[step], graph.stores[step])
    states = {step: await asyncio.to_thread(each.states) for step, each in dealers.items()}
    return [
        await snapshots.seal(
            _highest(reached),
            {step: own[index] for step, own in states.items()},
            {step: [at for _, at in each.listed[index]] for step, each in dealers.items()},
            count,
            log,
        )
        for index, log in enumerate(logs)
    ]


async def _stored(graph: Graph, count: int, log: SegmentLog) -> Stored:
    return await snapshots.store(await asyncio.to_thread(snapshots.take, graph), count, log)


def _highest(watermarks: Sequence[Watermarks]) -> Watermarks:
    if not watermarks:
        return Watermarks(START)
    named = {name: max(each.named[name] for each in watermarks) for name in watermarks[0].named}
    return Watermarks(max(each.job for each in watermarks), named)


class _Dealer:
    """Redistributes one step's state.

    Its `broadcast` tables are copied whole from the first task.
    """

    def __init__(
        self, logs: Sequence[SegmentLog], broadcast: Sequence[str], *, by_key: bool
    ) -> None:
        self._logs, self._broadcast, self._by_key = logs, broadcast, by_key
        self._hot: list[State] = []
        self._horizons: dict[str, int] = {}
        self.listed: list[Listed] = [[] for _ in logs]

    def _shares(self, name: str, rows: pl.DataFrame, among: Ints) -> list[Ints]:
        count = len(self._logs)
        if name in self._broadcast or KEY not in rows:
            return [among] * count
        if not self._by_key:
            return [among] + [among[:0]] * (count - 1)
        owners = routing.owners(rows[KEY], count)[among]
        return [among[owners == index] for index in range(count)]

    async def add(self, hot: State, store: StateStore) -> None:
        """Take an old task's state, and write the shares of its segments."""
        for name, table in store.tables.items():
            self._horizons[name] = max(self._horizons.get(name, START), table.horizon)
            for run in () if self._hot and name in self._broadcast else table.runs:
                before = [len(own) for own in self.listed]
                for segment in run:
                    for index, content in await asyncio.to_thread(self._split, name, segment):
                        entry = checkpoint.Entry(name, len(self.listed[index]) == before[index])
                        self.listed[index].append((entry, await self._logs[index].write(content)))
        self._hot.append(hot)

    def _split(self, name: str, segment: Segment) -> list[tuple[int, Any]]:
        shares = self._shares(name, segment.rows, segment.scan(segment.start, len(segment.times)))
        return [
            (index, Segment.of(segment.rows, share).encoded())
            for index, share in enumerate(shares)
            if len(share)
        ]

    def states(self) -> list[State]:
        dealt = [
            checkpoint.listing([entry for entry, _ in own], self._horizons) for own in self.listed
        ]
        for name in self._hot[0].keys() - {checkpoint.SEGMENTS, checkpoint.HORIZONS}:
            tables = [
                hot[name] for hot in (self._hot[:1] if name in self._broadcast else self._hot)
            ]
            rows = joined_tables(tables)
            shares = self._shares(name, rows, np.arange(len(rows)))
            for own, share in zip(dealt, shares, strict=True):
                own[name] = columns.take(rows, columns.index(share))
        return dealt
