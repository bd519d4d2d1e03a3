"""A task's snapshot: its operators' hot parts, and the list of their segments.

Operators stand still only while it is taken. Storing it writes the segments that are new, and
gives a few bytes for the journal to commit.
"""

import asyncio
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass

import polars as pl

from streamjoin.operators.base import State
from streamjoin.runtime import journal
from streamjoin.runtime.graph import Graph, Watermarks
from streamjoin.runtime.journal import Json
from streamjoin.runtime.segment_log import Location, SegmentLog
from streamjoin.state import checkpoint
from streamjoin.state.checkpoint import HORIZONS, SEGMENTS
from streamjoin.state.segment import Segment

# A larger snapshot would hold up the results that commit with it, so it goes to the segment log.
_MOST_BYTES_COMMITTED = 1 << 20
_LOCATION = {"key": pl.String, "offset": pl.Int64, "messages": pl.Int64}


@dataclass(frozen=True)
class Snapshot:
    watermarks: Watermarks
    # By step, with the tables of `checkpoint.describe`; and the segments that those list.
    states: dict[str, State]
    segments: dict[str, list[Segment]]


@dataclass(frozen=True)
class Stored:
    content: bytes
    # What it needs of the segment log, and what is garbage once it is committed.
    kept: frozenset[Location]
    obsolete: frozenset[Location]


def take(graph: Graph) -> Snapshot:
    for name, operator in graph.stateful.items():
        graph.stores[name].prepare_checkpoint(operator)
    watermarks, states = graph.save()
    segments = {}
    for name, state in states.items():
        listed, segments[name] = checkpoint.describe(graph.stores[name])
        states[name] = state | listed
    return Snapshot(watermarks, states, segments)


async def store(snapshot: Snapshot, tasks: int, log: SegmentLog) -> Stored:
    stored = iter(await log.store([each for own in snapshot.segments.values() for each in own]))
    locations = {name: [next(stored) for _ in own] for name, own in snapshot.segments.items()}
    return await seal(snapshot.watermarks, snapshot.states, locations, tasks, log)


async def seal(
    watermarks: Watermarks,
    states: Mapping[str, State],
    locations: Mapping[str, Sequence[Location]],
    tasks: int,
    log: SegmentLog,
) -> Stored:
    """A snapshot whose segments are at these locations."""

    def located(name: str, state: State) -> State:
        where = pl.DataFrame(locations[name], _LOCATION, orient="row")
        return state | {SEGMENTS: state[SEGMENTS].hstack(where)}

    meta = {"tasks": tasks, "watermarks": watermarks.stored()}
    content = await asyncio.to_thread(
        journal.pack, meta, {name: located(name, state) for name, state in states.items()}
    )
    kept = {each for own in locations.values() for each in own}
    if len(content) > _MOST_BYTES_COMMITTED:
        kept.add(elsewhere := await log.write(content))
        content = journal.pack({"elsewhere": elsewhere}, {})
    return Stored(content, frozenset(kept), frozenset(log.known - kept))


async def unseal(content: bytes, log: SegmentLog) -> tuple[Json, dict[str, State]]:
    meta, states = await asyncio.to_thread(journal.unpack, content)
    if "elsewhere" in meta:
        return await unseal(await log.read(Location(*meta["elsewhere"])), log)
    return meta, states


async def restore(
    graph: Graph, watermarks: Watermarks, states: Mapping[str, State], log: SegmentLog
) -> None:
    """Within the budget: segments come one at a time, and spill as they would have."""
    lists = (SEGMENTS, HORIZONS)
    hot = {name: {n: t for n, t in own.items() if n not in lists} for name, own in states.items()}
    await asyncio.to_thread(graph.restore, watermarks, hot)
    for name, state in states.items():
        # Format 1 has no segments.
        entries = state[SEGMENTS].to_dicts() if SEGMENTS in state else []
        locations = [Location(*(entry[field] for field in _LOCATION)) for entry in entries]
        # Those of a step that is gone are garbage after the next snapshot.
        log.known.update(locations)
        if SEGMENTS not in state or not (own := graph.stores.get(name)):
            continue
        checkpoint.restore_horizons(own, state[HORIZONS])
        listed = zip(entries, locations, strict=True)
        async for content in _read_ahead(log, locations):
            entry, location = next(listed)
            segment = await asyncio.to_thread(checkpoint.restore, own, entry, content)
            log.remember(segment, location)


async def _read_ahead(log: SegmentLog, locations: Sequence[Location]) -> AsyncIterator[bytes]:
    """Each is on its way while the one before it is used."""
    if not locations:
        return
    reading = asyncio.create_task(log.read(locations[0]))
    try:
        for location in locations[1:]:
            content = await reading
            reading = asyncio.create_task(log.read(location))
            yield content
        yield await reading
    finally:
        reading.cancel()
