"""A first pass over a file, for its columns and for how early a later row may be."""

import asyncio
from collections import deque
from collections.abc import Collection, Sequence
from itertools import accumulate
from typing import NamedTuple

from streamjoin.connectors.files.opening import Read
from streamjoin.connectors.source import Request
from streamjoin.formats.chunks import Chunk
from streamjoin.formats.json import json_rows, json_scan
from streamjoin.windows.durations import END, START

_CHUNKS_IN_HAND = 2


class Survey(NamedTuple):
    # Empty if they are too many for every row to be given them all.
    columns: Sequence[str]
    # The key and time columns that were there, which may be paths such as `device.id`.
    found: Collection[str]
    # For each chunk, the earliest time in it or after it; and then END. Empty in a guess.
    floors: Sequence[int]
    latest: int


class _Sighting(NamedTuple):
    earliest: int
    latest: int
    in_order: bool
    columns: Sequence[str]
    paths: Sequence[str]


def _look(chunk: Chunk, request: Request, paths: Sequence[str]) -> _Sighting:
    decoded = request.decoded(chunk)
    rows = decoded.take(json_rows.roots(decoded.names, paths), 0, len(decoded))
    found = [path for path in paths if json_rows.find(rows, path) is not None]
    if not request.declared.time:
        return _Sighting(START, START, True, decoded.names, found)
    read = request.times(rows).values
    read = read[read < END]
    in_order = not (read[1:] < read[:-1]).any()
    return _Sighting(
        int(read.min(initial=END)), int(read.max(initial=START)), in_order, decoded.names, found
    )


async def survey(read: Read, request: Request, *, may_guess: bool) -> Survey:
    """If it `may_guess`, it stops after the start of a file that begins in order."""
    declared = request.declared
    # A key is only looked for, so its values are not needed unless it is nested.
    paths = [*declared.time, *(name for name in declared.key if "." in name)]
    outer = [*paths, *filter(None, [declared.readings])]
    chunks = read({name[:end] for name in outer for end in range(len(name) + 1)})
    columns: dict[str, None] = {}
    found: set[str] = set()
    earliest: list[int] = []
    latest = [START]
    working: deque[asyncio.Future[_Sighting]] = deque()

    async def note() -> bool:
        """Returns whether the chunk was in order."""
        sighting = await working.popleft()
        if len(columns) <= json_scan.MOST_COLUMNS:
            columns.update(dict.fromkeys(sighting.columns))
        found.update({*request.needed} & {*sighting.columns, *sighting.paths})
        earliest.append(sighting.earliest)
        latest.append(sighting.latest)
        return sighting.in_order

    guessing, loop = False, asyncio.get_running_loop()
    try:
        while not guessing and (chunk := await asyncio.to_thread(next, chunks, None)):
            working.append(loop.run_in_executor(None, _look, chunk, request, paths))
            if len(working) > _CHUNKS_IN_HAND:
                guessing = await note() and may_guess and found == {*request.needed}
                may_guess = False
        while working:
            await note()
    finally:
        for each in working:
            each.cancel()
    floors = list(accumulate([END, *reversed(earliest)], min))[::-1]
    if len(columns) > json_scan.MOST_COLUMNS:
        return (
            await survey(read, request, may_guess=False)
            if guessing
            else Survey((), found, floors, max(latest))
        )
    return Survey(list(columns), found, () if guessing else floors, max(latest))
