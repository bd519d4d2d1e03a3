"""The hash tables of the hash joins: for each key and input, a lane of its rows in time order.

Keys are hashed once, to numbers that all inputs share. A lane is a stretch of one arena, and
moves to its end, twice as long, when it is full. Matches are found by bisection, so neither
disorder, nor a hot key, nor an input that is ahead makes a probe slow.

Kernels go over a batch in several passes, since a pass with no branch to mispredict works on many
rows at once. Their indexes are unsigned, which spares the check for a negative one.
"""

from typing import NamedTuple

import numpy as np

from streamjoin.kernels import bytewise
from streamjoin.kernels.arrays import (
    Flags,
    Floats,
    Floats2D,
    Ints,
    Ints2D,
    Ints3D,
    grown,
    stable_order,
)
from streamjoin.kernels.compiling import inlined, kernel

START, LENGTH, ROOM, ARRIVING = LANE_FIELDS = range(4)
# An entry has RANK only in a tuple window. In a band join it ends with the bits of a band's value.
TIME, ROW, RANK = range(3)
BAND = -1
_AHEAD = 8


class HashIndex:
    def __init__(self, inputs: int, fields: int = 2) -> None:
        self.heads = np.zeros((0, inputs, len(LANE_FIELDS)), np.int64)
        self.arena = np.zeros((0, fields), np.int64)
        self._used = 0

    def reserve(self, key_count: int) -> None:
        self.heads = grown(self.heads, key_count)

    def insert(self, port: int, keys: Ints, times: Ints, *others: Ints) -> None:
        """`others` are the entries' fields from ROW on."""
        entries = np.column_stack([times, *others])
        if (order := stable_order(times)) is not None:
            keys, entries = keys.take(order), entries.take(order, 0)
        touched = np.empty((len(keys) + 1, 2), np.int64)
        count, room = _announce(self.heads, port, keys, touched)
        if self._used + room > len(self.arena):
            larger = np.empty((2 * (self._used + room), entries.shape[1]), np.int64)
            larger[: self._used] = self.arena[: self._used]
            self.arena = larger
        self._used = _make_room(self.heads, self.arena, self._used, port, touched[:count])
        _insert(self.heads, self.arena, port, keys, entries, touched[:count])


@inlined
def _fetch_head(heads: Ints, port: int, key: int) -> None:
    """Prefetch a coming row's lane while working on this one, since lanes lie all over memory."""
    bytewise.prefetch(heads, (key * heads.shape[1] + port) * heads.shape[2])


@inlined
def _fetch_lane(heads: Ints, arena: Ints, port: int, key: int) -> None:
    start, length = heads[np.uint64(key), port, START], heads[np.uint64(key), port, LENGTH]
    bytewise.prefetch(arena, (start + (length >> 1)) * arena.shape[1])
    bytewise.prefetch(arena, (start + length) * arena.shape[1] - 1)


@kernel
def _announce(heads: Ints3D, port: int, keys: Ints, touched: Ints2D) -> tuple[int, int]:
    """Count the rows arriving in each lane, and list those lanes as (key, new length).

    Returns how many they are, and the room that those which must move will take.
    """
    count = room = 0
    for row in range(len(keys)):
        _fetch_head(heads, port, keys[min(row + 2 * _AHEAD, len(keys) - 1)])
        key = np.uint64(keys[row])
        touched[np.uint64(count), 0] = key
        count += heads[key, port, ARRIVING] == 0
        heads[key, port, ARRIVING] += 1
    for at in range(count):
        key = np.uint64(touched[at, 0])
        touched[at, 1] = length = heads[key, port, LENGTH] + heads[key, port, ARRIVING]
        room += 2 * length * (length > heads[key, port, ROOM])
    return count, room


@inlined
def _copy_entry(source: Ints, entry: int, arena: Ints, to: int) -> None:
    arena[np.uint64(to), TIME] = source[np.uint64(entry), TIME]
    arena[np.uint64(to), ROW] = source[np.uint64(entry), ROW]
    if arena.shape[1] > RANK:
        arena[np.uint64(to), RANK] = source[np.uint64(entry), RANK]
        arena[np.uint64(to), BAND] = source[np.uint64(entry), BAND]


@kernel
def _make_room(heads: Ints3D, arena: Ints2D, used: int, port: int, touched: Ints2D) -> int:
    for at in range(len(touched)):
        _fetch_lane(heads, arena, port, touched[min(at + _AHEAD, len(touched) - 1), 0])
        key, length = np.uint64(touched[at, 0]), touched[at, 1]
        if length > heads[key, port, ROOM]:
            start = heads[key, port, START]
            for entry in range(heads[key, port, LENGTH]):
                _copy_entry(arena, start + entry, arena, used + entry)
            heads[key, port, START], heads[key, port, ROOM] = used, 2 * length
            used += 2 * length
    return used


@kernel
def _insert(
    heads: Ints3D, arena: Ints2D, port: int, keys: Ints, entries: Ints2D, touched: Ints2D
) -> None:
    """Merge entries into their lanes from the back, so that no old one moves more than once.

    Meanwhile a lane's LENGTH counts the old entries that are still to be passed.
    """
    for row in range(len(keys) - 1, -1, -1):
        _fetch_head(heads, port, keys[np.uint64(max(row - 2 * _AHEAD, 0))])
        coming = np.uint64(keys[np.uint64(max(row - _AHEAD, 0))])
        end = heads[coming, port, START] + heads[coming, port, LENGTH]
        bytewise.prefetch(arena, (end - 1) * arena.shape[1])
        bytewise.prefetch(arena, (end + heads[coming, port, ARRIVING] - 1) * arena.shape[1])
        key, time = np.uint64(keys[np.uint64(row)]), entries[np.uint64(row), TIME]
        start, left = heads[key, port, START], heads[key, port, ARRIVING]
        at = start + heads[key, port, LENGTH] - 1
        while (at >= start) & (arena[np.uint64(max(at, start)), TIME] > time):
            _copy_entry(arena, at, arena, at + left)
            at -= 1
        _copy_entry(entries, row, arena, at + left)
        heads[key, port, LENGTH], heads[key, port, ARRIVING] = at + 1 - start, left - 1
    for at in range(len(touched)):
        heads[np.uint64(touched[at, 0]), port, LENGTH] = touched[at, 1]


class Search(NamedTuple):
    """Rows of one input looking through the lanes of the `others`, in that order."""

    port: int
    rows: Ints
    keys: Ints
    times: Ints
    limits: Ints2D
    # The rows' values in the first band, if there is one, and its width.
    values: Floats
    band: float
    others: Ints
    # See JoinWindow. A step of zero is no bound on time, and a last of zero none on count.
    step: int
    back: int
    ahead: int
    last: int
    # For each of the others and each row: where its candidates start and end.
    spans: Ints3D
    # For each depth of the enumeration the LEVEL_FIELDS, and after them the row and the depth.
    levels: Ints2D


AT, STOP, EARLIEST, LATEST, CHOSEN = LEVEL_FIELDS = range(5)


@inlined
def _below(value: int, limit: int) -> int:
    """All bits set if so, else none. Of a comparison, the compiler would make a branch."""
    difference = np.int64(np.uint64(value) - np.uint64(limit))
    return int(difference ^ (value ^ limit) & (difference ^ value)) >> 63


@inlined
def _bisect(arena: Ints, field: int, low: int, high: int, least: int, most: int) -> tuple[int, int]:
    """The entries whose field is from `least` to `most`. Both ends are found in one loop."""
    first, end, length = low, low, high - low
    while length > 1:
        half = length >> 1
        first += half & _below(arena[np.uint64(first + half - 1), field], least)
        end += half & ~_below(most, arena[np.uint64(end + half - 1), field])
        length -= half
    if length:
        first += arena[np.uint64(first), field] < least
        end += arena[np.uint64(end), field] <= most
    return first, max(first, end)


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
    return _bisect(arena, TIME, low, high, latest - search.back, earliest + search.ahead)


@kernel
def narrow(heads: Ints3D, arena: Ints2D, search: Search, depth: int, which: Ints) -> int:
    """Find these rows' candidates in one other input, and keep in `which` those that have any."""
    other, keys, spans, kept = search.others[depth], search.keys, search.spans[depth], 0
    for at in range(len(which)):
        _fetch_head(heads, other, keys[np.uint64(which[min(at + 2 * _AHEAD, len(which) - 1)])])
        _fetch_lane(heads, arena, other, keys[np.uint64(which[min(at + _AHEAD, len(which) - 1)])])
        row = np.uint64(which[at])
        low = heads[np.uint64(keys[row]), other, START]
        high = low + heads[np.uint64(keys[row]), other, LENGTH]
        if search.last:
            limit = search.limits[row, other]
            low, high = _bisect(arena, RANK, low, high, limit - search.last, limit - 1)
        low, high = _in_time(arena, search, low, high, search.times[row], search.times[row])
        spans[row, 0], spans[row, 1] = low, high
        which[np.uint64(kept)] = row
        kept += low < high
    return kept


@inlined
def _in_band(values: Floats, search: Search, entry: int, row: np.uint64) -> bool:
    if not len(search.values):
        return True
    return bool(abs(values[np.uint64(entry), BAND] - search.values[row]) <= search.band)


@kernel
def combine(arena: Ints2D, values: Floats2D, search: Search, which: Ints, out: Ints2D) -> int:
    """Write these rows' results until `out` is full. The next call goes on from there.

    `values` is the arena, read as floats.
    """
    levels, others, spans = search.levels, search.others, search.spans
    deepest = len(others) - 1
    own, met = out[search.port], out[others[deepest]]
    place, depth, n = levels[-1, 0], levels[-1, 1], 0
    while n < len(own):
        if depth < 0:
            place, depth = place + 1, 0
            if place >= len(which):
                break
            coming = np.uint64(which[np.uint64(min(place + _AHEAD, len(which) - 1))])
            bytewise.prefetch(arena, spans[0, coming, 0] * arena.shape[1])
            row = np.uint64(which[np.uint64(place)])
            at, stop = spans[0, row, 0], spans[0, row, 1]
            levels[0, EARLIEST] = levels[0, LATEST] = search.times[row]
        else:
            row, at, stop = np.uint64(which[place]), levels[depth, AT], levels[depth, STOP]
        level = np.uint64(depth)
        if depth == deepest:
            while at < stop and n < len(own):
                own[np.uint64(n)], met[np.uint64(n)] = search.rows[row], arena[np.uint64(at), ROW]
                for above in range(deepest):
                    out[others[above], n] = levels[above, CHOSEN]
                n += _in_band(values, search, at, row)
                at += 1
            depth -= at == stop
        elif at == stop:
            depth -= 1
        else:
            if _in_band(values, search, at, row):
                levels[depth, CHOSEN] = arena[at, ROW]
                earliest = min(levels[depth, EARLIEST], arena[at, TIME])
                latest = max(levels[depth, LATEST], arena[at, TIME])
                depth += 1
                levels[depth, EARLIEST], levels[depth, LATEST] = earliest, latest
                levels[depth, AT], levels[depth, STOP] = _in_time(
                    arena, search, spans[depth, row, 0], spans[depth, row, 1], earliest, latest
                )
            at += 1
        levels[level, AT], levels[level, STOP] = at, stop
    levels[-1, 0], levels[-1, 1] = place, depth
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
