"""The hash tables of the hash joins: for each key and input, a lane of its rows in time order.

Keys are hashed once, to numbers that all inputs share. A lane is a stretch of one arena, and
moves to its end, twice as long, when it is full. Matches are found by bisection, so neither
disorder, nor a hot key, nor an input that is ahead makes a probe slow.
"""

from typing import NamedTuple

import numpy as np

from streamjoin.kernels import bytewise
from streamjoin.kernels.arrays import Flags, Ints, Ints2D, Ints3D, grown
from streamjoin.kernels.compiling import inlined, kernel

START, LENGTH, ROOM, ARRIVING = LANE_FIELDS = range(4)
TIME, ROW, RANK = range(3)
_AHEAD = 8


class HashIndex:
    def __init__(self, inputs: int, *, ranked: bool) -> None:
        self.heads = np.zeros((0, inputs, len(LANE_FIELDS)), np.int64)
        self.arena = np.zeros((0, 2 + ranked), np.int64)
        self._used = 0

    def reserve(self, key_count: int) -> None:
        self.heads = grown(self.heads, key_count)

    def insert(self, port: int, first_row: int, keys: Ints, times: Ints, ranks: Ints) -> None:
        in_order = not (times[1:] < times[:-1]).any()
        order = np.arange(len(keys)) if in_order else np.argsort(times, kind="stable")
        self.arena = grown(self.arena, self._used + _announce(self.heads, port, keys))
        self._used = _insert(
            self.heads, self.arena, self._used, port, first_row, keys, times, ranks, order
        )


@inlined
def _look_ahead(heads: Ints, port: int, keys: Ints, row: int) -> None:
    """Lanes lie all over memory, so ask for a coming row's while working on this one."""
    if 0 <= row < len(keys):
        bytewise.prefetch(heads, (keys[row] * heads.shape[1] + port) * heads.shape[2])


@inlined
def _look_into(heads: Ints, arena: Ints, port: int, keys: Ints, row: int) -> None:
    if 0 <= row < len(keys):
        end = heads[keys[row], port, START] + heads[keys[row], port, LENGTH]
        bytewise.prefetch(arena, (end - 1) * arena.shape[1])


@kernel
def _announce(heads: Ints3D, port: int, keys: Ints) -> int:
    """Count the rows arriving in each lane. Returns at least the room that moves will take."""
    room = 0
    for row, key in enumerate(keys):
        _look_ahead(heads, port, keys, row + 2 * _AHEAD)
        heads[key, port, ARRIVING] += 1
        length = heads[key, port, LENGTH] + heads[key, port, ARRIVING]
        if length > heads[key, port, ROOM]:
            room += 2 * length if length == heads[key, port, ROOM] + 1 else 2
    return room


@kernel
def _insert(
    heads: Ints3D,
    arena: Ints2D,
    used: int,
    port: int,
    first_row: int,
    keys: Ints,
    times: Ints,
    ranks: Ints,
    order: Ints,
) -> int:
    """Merge rows into their lanes from the back, so that no old row moves more than once."""
    width = arena.shape[1]
    for i in range(len(order) - 1, -1, -1):
        row = order[i]
        _look_ahead(heads, port, keys, order[max(i - 2 * _AHEAD, 0)])
        _look_into(heads, arena, port, keys, order[max(i - _AHEAD, 0)])
        lane = heads[keys[row], port]
        if lane[ARRIVING] < 2**32:
            # The lane's first arrival: the old rows still to pass go in the upper half.
            old, length = lane[LENGTH], lane[LENGTH] + lane[ARRIVING]
            if length > lane[ROOM]:
                for entry in range(old):
                    for field in range(width):
                        arena[used + entry, field] = arena[lane[START] + entry, field]
                lane[START], lane[ROOM] = used, 2 * length
                used += 2 * length
            lane[LENGTH] = length
            lane[ARRIVING] |= old + 1 << 32
        old, left = (lane[ARRIVING] >> 32) - 1, lane[ARRIVING] & 0xFFFFFFFF
        at = lane[START] + old - 1
        while old and arena[at, TIME] > times[row]:
            for field in range(width):
                arena[at + left, field] = arena[at, field]
            old, at = old - 1, at - 1
        arena[at + left, TIME], arena[at + left, ROW] = times[row], first_row + row
        if width > RANK:
            arena[at + left, RANK] = ranks[row]
        lane[ARRIVING] = (old + 1 << 32 | left - 1) if left > 1 else 0
    return used


class Search(NamedTuple):
    """One input's newest rows looking through the lanes of the `others`, in that order."""

    port: int
    first_row: int
    keys: Ints
    times: Ints
    limits: Ints2D
    others: Ints
    # See JoinWindow. A step of zero is no bound on time, and a last of zero none on count.
    step: int
    back: int
    ahead: int
    last: int
    # AM-join's table: for each key, a bit for each input that holds it. Empty in M-join.
    holders: Ints
    # For each input, how often it was probed and how often it had nothing.
    tally: Ints2D
    # For each depth of the enumeration the LEVEL_FIELDS, and after them the row and the depth.
    levels: Ints2D


LOW, HIGH, AT, STOP, EARLIEST, LATEST, CHOSEN = LEVEL_FIELDS = range(7)


@inlined
def _bisect(arena: Ints, field: int, low: int, high: int, value: int) -> int:
    """The first entry that is not below the value, without branches to mispredict."""
    length = high - low
    while length > 1:
        half = length >> 1
        low += half if arena[np.uint64(low + half - 1), field] < value else 0
        length -= half
    return low + 1 if length and arena[np.uint64(low), field] < value else low


@inlined
def _in_time(
    arena: Ints, search: Search, low: int, high: int, earliest: int, latest: int
) -> tuple[int, int]:
    """The entries that stay within the window beside rows from `earliest` to `latest`."""
    step = search.step
    if not step:
        return low, high
    if step > 1:
        earliest, latest = earliest // step * step, latest // step * step + step - 1
    first = _bisect(arena, TIME, low, high, latest - search.back)
    return first, max(first, _bisect(arena, TIME, low, high, earliest + search.ahead + 1))


@inlined
def _meets_all(heads: Ints, arena: Ints, search: Search, row: int) -> bool:
    """Find the row's candidates in each other input, and stop at the first that has none."""
    key, time = search.keys[row], search.times[row]
    _look_ahead(heads, search.others[0], search.keys, row + 2 * _AHEAD)
    _look_into(heads, arena, search.others[0], search.keys, row + _AHEAD)
    if len(search.holders) and search.holders[key] | 1 << search.port != (1 << heads.shape[1]) - 1:
        return False
    for depth in range(len(search.others)):
        other = search.others[depth]
        low = heads[key, other, START]
        high = low + heads[key, other, LENGTH]
        if search.last:
            high = _bisect(arena, RANK, low, high, search.limits[row, other])
            low = _bisect(arena, RANK, low, high, search.limits[row, other] - search.last)
        low, high = _in_time(arena, search, low, high, time, time)
        search.tally[other, 0] += 1
        if low == high:
            search.tally[other, 1] += 1
            return False
        search.levels[depth, LOW], search.levels[depth, HIGH] = low, high
    return True


@kernel
def probe(heads: Ints3D, arena: Ints2D, search: Search, out: Ints2D) -> int:
    """Write results until `out` is full. The next call goes on from there, even in mid-row."""
    levels, others = search.levels, search.others
    deepest = len(others) - 1
    row, depth, n = levels[-1, 0], levels[-1, 1], 0
    while n < out.shape[1]:
        if depth < 0:
            row += 1
            while row < len(search.keys) and not _meets_all(heads, arena, search, row):
                row += 1
            if row >= len(search.keys):
                break
            depth = 0
            levels[0, AT], levels[0, STOP] = levels[0, LOW], levels[0, HIGH]
            levels[0, EARLIEST] = levels[0, LATEST] = search.times[row]
        at = levels[depth, AT]
        if depth == deepest:
            stop = min(levels[depth, STOP], at + out.shape[1] - n)
            for entry in range(at, stop):
                out[search.port, n] = search.first_row + row
                for above in range(deepest):
                    out[others[above], n] = levels[above, CHOSEN]
                out[others[deepest], n] = arena[entry, ROW]
                n += 1
            levels[depth, AT] = stop
            depth -= stop == levels[depth, STOP]
        elif at == levels[depth, STOP]:
            depth -= 1
        else:
            levels[depth, AT], levels[depth, CHOSEN] = at + 1, arena[at, ROW]
            earliest = min(levels[depth, EARLIEST], arena[at, TIME])
            latest = max(levels[depth, LATEST], arena[at, TIME])
            depth += 1
            levels[depth, EARLIEST], levels[depth, LATEST] = earliest, latest
            low, high = levels[depth, LOW], levels[depth, HIGH]
            levels[depth, AT], levels[depth, STOP] = _in_time(
                arena, search, low, high, earliest, latest
            )
    levels[-1, 0], levels[-1, 1] = row, depth
    return n


@kernel
def purge(heads: Ints3D, arena: Ints2D, keys: Ints, stale: Flags, alive: Flags) -> None:
    """Drop the dead rows from the first input's lanes of these keys, where those are `stale`."""
    for key in keys:
        if stale[key]:
            start, kept = heads[key, 0, START], 0
            for entry in range(start, start + heads[key, 0, LENGTH]):
                arena[start + kept, ROW] = arena[entry, ROW]
                kept += alive[arena[entry, ROW]]
            heads[key, 0, LENGTH], stale[key] = kept, False


@kernel
def hold(holders: Ints, counts: Ints2D, port: int, keys: Ints, change: int) -> None:
    """Count rows in or out, keeping each key's bit for this input set while it has any."""
    for key in keys:
        counts[key, port] += change
        holders[key] = holders[key] & ~(1 << port) | (counts[key, port] > 0) << port
