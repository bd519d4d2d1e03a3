"""What must be known of a file before its rows: its columns, and how early a later row may be.

Finding out takes a pass over all of it. A run that can start again unseen saves that pass, by
guessing that a file which begins in time order goes on so, with the same columns.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from itertools import accumulate

from streamjoin.connectors.base import NO_STOP, Fetch, Reader
from streamjoin.windows.durations import END

_CHUNKS_IN_HAND = 2


@dataclass(frozen=True)
class Sighting:
    """What one chunk has."""

    columns: Sequence[str]
    # With the paths into them, such as `device.id`, that the source needs and that were there.
    found: Collection[str]
    earliest: int
    in_order: bool


@dataclass(frozen=True)
class Survey:
    columns: Sequence[str] = ()
    # For each chunk, the earliest time in it or after it; and then END. Empty in a guess.
    floors: Sequence[int] = ()
    is_guess: bool = False

    @staticmethod
    def of(sightings: Sequence[Sighting], *, whole: bool) -> "Survey":
        columns = list({name: None for each in sightings for name in each.columns})
        backwards = accumulate([END, *(each.earliest for each in reversed(sightings))], min)
        return Survey(columns, list(backwards)[::-1] if whole else (), is_guess=not whole)


async def look_through(
    reader: Reader, look: Callable[[Fetch], Sighting], enough: Callable[[Sighting], bool]
) -> tuple[list[Sighting], bool]:
    """Also returns whether it saw the whole file, which it need not if the start is `enough`."""
    seen: list[Sighting] = []
    working: deque[asyncio.Future[Sighting]] = deque()
    position, whole = 0, True
    try:
        while whole:
            fetch = await reader.fetch({0: (position, NO_STOP)}, 0)
            if fetch.marks[0].next == position:
                break
            position += 1
            working.append(asyncio.get_running_loop().run_in_executor(None, look, fetch))
            if len(working) > _CHUNKS_IN_HAND:
                seen.append(await working.popleft())
                whole = len(seen) > 1 or not enough(seen[0])
        return seen + [await each for each in working], whole
    finally:
        for each in working:
            each.cancel()
