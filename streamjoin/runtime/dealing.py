"""Dealing old tasks' state out to new ones, by key group and a segment at a time."""

import asyncio
from collections.abc import Sequence
from typing import Any

import numpy as np
import polars as pl

from streamjoin.data import columns
from streamjoin.data.batch import KEY
from streamjoin.kernels.arrays import Ints
from streamjoin.operators.base import State
from streamjoin.runtime import exchange, snapshots
from streamjoin.runtime.graph import Graph, Watermarks
from streamjoin.runtime.segment_log import Location, SegmentLog
from streamjoin.runtime.snapshots import Stored
from streamjoin.state import checkpoint
from streamjoin.state.segment import Segment
from streamjoin.windows.durations import START


async def deal(graphs: Sequence[Graph], logs: Sequence[SegmentLog]) -> list[Stored]:
    """A snapshot for each new task, whose segments are written to its log."""
    count = len(logs)
    taken = [await asyncio.to_thread(snapshots.take, graph) for graph in graphs]
    if len(graphs) == count:
        return [
            await snapshots.store(own, count, log) for own, log in zip(taken, logs, strict=True)
        ]
    states: list[dict[str, State]] = [{} for _ in logs]
    locations: list[dict[str, list[Location]]] = [{} for _ in logs]
    for node, step in graphs[0].names.items() if graphs else ():
        if step not in graphs[0].stateful:
            continue
        dealer = _Dealer(count, graphs[0].stateful[step].broadcast, by_key=node.needs == "key")
        hot = await asyncio.to_thread(dealer.hot, [each.states[step] for each in taken])
        listed = await dealer.segments(graphs, step, logs)
        horizons: dict[str, int] = {}
        for graph in graphs:
            for name, table in graph.stores[step].tables.items():
                horizons[name] = max(horizons.get(name, START), table.horizon)
        for index in range(count):
            entries = [entry for entry, _ in listed[index]]
            states[index][step] = hot[index] | checkpoint.listing(entries, horizons)
            locations[index][step] = [location for _, location in listed[index]]
    watermarks = _highest([each.watermarks for each in taken])
    return [
        await snapshots.seal(watermarks, states[index], locations[index], count, log)
        for index, log in enumerate(logs)
    ]


def _highest(watermarks: Sequence[Watermarks]) -> Watermarks:
    if not watermarks:
        return Watermarks(START)
    named = {name: max(each.named[name] for each in watermarks) for name in watermarks[0].named}
    return Watermarks(max(each.job for each in watermarks), named)


class _Dealer:
    """Of one step. Its `broadcast` tables are the first task's, and go to every task whole."""

    def __init__(self, count: int, broadcast: Sequence[str], *, by_key: bool) -> None:
        self._count, self._broadcast, self._by_key = count, broadcast, by_key

    def _shares(self, name: str, rows: pl.DataFrame, among: Ints) -> list[Ints]:
        if name in self._broadcast or KEY not in rows:
            return [among] * self._count
        if not self._by_key:
            return [among] + [among[:0]] * (self._count - 1)
        owners = exchange.owners(rows[KEY], self._count)[among]
        return [among[owners == index] for index in range(self._count)]

    def hot(self, states: Sequence[State]) -> list[State]:
        dealt: list[State] = [{} for _ in range(self._count)]
        for name in states[0].keys() - {checkpoint.SEGMENTS, checkpoint.HORIZONS}:
            tables = [state[name] for state in (states[:1] if name in self._broadcast else states)]
            rows = columns.concat([table for table in tables if len(table)] or tables[:1])
            for own, share in zip(
                dealt, self._shares(name, rows, np.arange(len(rows))), strict=True
            ):
                own[name] = columns.take(rows, columns.index(share))
        return dealt

    async def segments(
        self, graphs: Sequence[Graph], step: str, logs: Sequence[SegmentLog]
    ) -> list[list[tuple[checkpoint.Entry, Location]]]:
        listed: list[list[tuple[checkpoint.Entry, Location]]] = [[] for _ in logs]
        runs = (
            (name, run)
            for graph in graphs
            for name, table in graph.stores[step].tables.items()
            if graph is graphs[0] or name not in self._broadcast
            for run in table.runs
        )
        for name, run in runs:
            before = [len(own) for own in listed]
            for segment in run:
                live = segment.scan(segment.start, len(segment.times))
                shares = await asyncio.to_thread(self._shares, name, segment.rows, live)
                for index, share in enumerate(shares):
                    if len(share):
                        content = await asyncio.to_thread(_encoded, segment, share)
                        entry = checkpoint.Entry(name, len(listed[index]) == before[index])
                        listed[index].append((entry, await logs[index].write(content)))
        return listed


def _encoded(segment: Segment, rows: Ints) -> Any:
    return Segment.of(segment.rows, rows).encoded()
