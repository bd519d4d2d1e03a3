"""The handshake join: two windows flow past each other through a chain of segments.

Each window is cut into packets, and each packet takes its share of the rows that have just come.
The first input's packets enter the chain from the left and the second's from the right, and both
move one slot at a time. Where two packets meet, the thread of that segment compares the new rows
of each with all rows of the other. The windows flow through whole for every batch, so no result
waits for later rows to push it along.

Two packets in neighbouring slots would swap places without ever being opposite. One remedy,
`gaps`, leaves every other slot empty; the other, `twice`, compares neighbours too.
"""

import math
import os
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from streamjoin.kernels.arrays import Ints
from streamjoin.operators.join.compared import Comparison, NestedLoop
from streamjoin.operators.join.store import Probe, Store

_PAIRS_WORTH_A_MEETING = 4_000_000
_MOST_PACKETS_A_THREAD = 16


def meetings(packets: int, segments: int, remedy: str | None) -> list[list[tuple[int, int]]]:
    """For each segment, the (first input's, second input's) packets that meet in it, in turn."""
    spacing = 2 if remedy == "gaps" else 1
    slots = spacing * (packets - 1) + 1
    rightward: deque[int | None] = deque([None] * slots, slots)
    leftward = rightward.copy()
    met: list[list[tuple[int, int]]] = [[] for _ in range(segments)]
    for move in range(2 * slots):
        entering = move // spacing if move < slots and not move % spacing else None
        rightward.appendleft(entering)
        leftward.append(entering)
        for slot, first in enumerate(rightward):
            for reach in range(min(2 if remedy == "twice" else 1, slots - slot)):
                if first is not None and (second := leftward[slot + reach]) is not None:
                    met[(2 * slot + reach + 1) * segments // (2 * slots)].append((first, second))
    return met


class Handshake(NestedLoop):
    def __init__(
        self,
        store: Store,
        bands: Sequence[float],
        *,
        keyed: bool,
        remedy: str | None,
        threads: int | None,
    ) -> None:
        super().__init__(store, bands, keyed=keyed)
        self._remedy, self._segments = remedy, threads or min(os.cpu_count() or 1, 8)

    def probe(self, probes: Sequence[Probe]) -> Iterator[Ints]:
        arrived = [self.boxes(probe) for probe in probes]
        stored = [side.count for side in self.store.sides]
        pairs = sum(len(each.rows) * stored[1 - each.port] for each in arrived)
        share = math.isqrt(pairs // _PAIRS_WORTH_A_MEETING) // self._segments
        packets = self._segments * min(max(share, 2), _MOST_PACKETS_A_THREAD)

        def cut(rows: int, packet: int) -> range:
            return range(rows * packet // packets, rows * (packet + 1) // packets)

        def comparisons(met: list[tuple[int, int]]) -> Iterator[Comparison]:
            for pair in met:
                for each in arrived:
                    other = 1 - each.port
                    yield (
                        each,
                        cut(len(each.rows), pair[each.port]),
                        cut(stored[other], pair[other]),
                    )

        chain = meetings(packets, self._segments, self._remedy)
        working = [self.compare(comparisons(met)) for met in chain]
        with ThreadPoolExecutor(self._segments, "handshake") as threads:
            while working:
                found = list(threads.map(lambda segment: next(segment, None), working))
                working = [
                    w for w, results in zip(working, found, strict=True) if results is not None
                ]
                yield from (results for results in found if results is not None)
