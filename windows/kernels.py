"""The two structures that hold aggregate states: open panes, and a queue for each key.

They combine states only by `merging.merge`, so they serve every aggregate alike.
"""

from typing import NamedTuple

import numpy as np

from streamjoin.kernels import bytewise
from streamjoin.kernels.arrays import Floats, Floats2D, Ints, Ints2D
from streamjoin.kernels.compiling import inlined, kernel
from streamjoin.windows.merging import Rules, merge


@inlined
def _copy(into: Floats, i: int, other: Floats, j: int) -> None:
    """Copy a state. A single row's is shorter than a pane's, since it has no sketch bodies."""
    for slot in range(other.shape[1]):
        into[i, slot] = other[j, slot]


# A pane is a key's rows that share their first and their last window.
KEY, FIRST, LAST = range(3)
# How many rows ahead a pane is asked for.
_AHEAD = 8


@inlined
def _slot(key: int, first: int, last: int, mask: int) -> int:
    mixed = np.uint64(key) * np.uint64(0x2545F4914F6CDD1D) + np.uint64(first + last)
    return int(np.int64(mixed * np.uint64(0x5851F42D4C957F2D) >> np.uint64(29)) & mask)


@kernel
def fold(
    rules: Rules,
    table: Ints,
    panes: Ints2D,
    states: Floats2D,
    count: int,
    keys: Ints,
    first: Ints,
    last: Ints,
    lifted: Floats2D,
    found: Ints,
) -> int:
    """Merge rows into their panes, which `table` finds by open addressing. Returns the count.

    All are `found` before any is merged, so that the processor waits for several at once.
    """
    mask = len(table) - 1
    for row in range(len(keys)):
        far, near = min(row + 2 * _AHEAD, len(keys) - 1), min(row + _AHEAD, len(keys) - 1)
        bytewise.prefetch(table, _slot(keys[far], first[far], last[far], mask))
        bytewise.prefetch(panes, 3 * table[_slot(keys[near], first[near], last[near], mask)] - 2)
        slot = _slot(keys[row], first[row], last[row], mask)
        while True:
            pane = table[slot] - 1
            if pane < 0:
                panes[count, KEY] = keys[row]
                panes[count, FIRST] = first[row]
                panes[count, LAST] = last[row]
                _copy(states, count, lifted, row)
                count += 1
                table[slot] = count
                break
            same_windows = panes[pane, FIRST] == first[row] and panes[pane, LAST] == last[row]
            if same_windows and panes[pane, KEY] == keys[row]:
                break
            slot = (slot + 1) & mask
        found[row] = pane
    for row in range(len(keys)):
        coming = found[min(row + _AHEAD, len(keys) - 1)] * states.shape[1]
        bytewise.prefetch(states, coming)
        bytewise.prefetch(states, coming + lifted.shape[1] - 1)
        if found[row] >= 0:
            merge(rules, states, found[row], lifted, row)
    return count


@kernel
def keep_panes(kept: Ints, panes: Ints2D, states: Floats2D, table: Ints) -> None:
    """Move these panes, which are in order, to the front, and enter them in an empty table."""
    mask = len(table) - 1
    for at, pane in enumerate(kept):
        if at != pane:
            _copy(states, at, states, pane)
            for field in range(3):
                panes[at, field] = panes[pane, field]
        slot = _slot(panes[at, KEY], panes[at, FIRST], panes[at, LAST], mask)
        while table[slot]:
            slot = (slot + 1) & mask
        table[slot] = at + 1


class Queues(NamedTuple):
    """For each key, a queue of states whose total costs the same however long the queue is.

    Items from HEAD up to PIVOT each hold the total of themselves and those after them, up to
    PIVOT. Items from PIVOT on hold their own state, and `back` holds their total. When the front
    runs out, one pass turns the back into the front. Item 0 means none.
    """

    rules: Rules
    keys: Ints2D  # (key, the KEY_FIELDS)
    back: Floats2D  # (key, slot)
    items: Ints2D  # (item, the ITEM_FIELDS)
    states: Floats2D  # (item, slot)
    pool: Ints  # the POOL_FIELDS


HEAD, PIVOT, TAIL, ROWS, SEEN = KEY_FIELDS = range(5)
# Panes on a grid have only the fields before TIME.
NEXT, PREVIOUS, STAMP, TIME, POSITION = ITEM_FIELDS = range(5)
FREE, USED, HELD = POOL_FIELDS = range(3)


@inlined
def _push(queues: Queues, key: int, stamp: int, time: int, states: Floats, row: int) -> None:
    rules, keys, items, pool = queues.rules, queues.keys, queues.items, queues.pool
    tail = keys[key, TAIL]
    if keys[key, PIVOT]:
        merge(rules, queues.back, key, states, row)
        if items[tail, STAMP] == stamp:
            merge(rules, queues.states, tail, states, row)
            return
    else:
        _copy(queues.back, key, states, row)
    item = pool[FREE]
    if item:
        pool[FREE] = items[item, NEXT]
    else:
        pool[USED] += 1
        item = pool[USED]
    pool[HELD] += 1
    _copy(queues.states, item, states, row)
    items[item, NEXT], items[item, PREVIOUS] = 0, tail
    items[item, STAMP] = stamp
    if items.shape[1] > TIME:
        items[item, TIME], items[item, POSITION] = time, keys[key, ROWS]
    if keys[key, HEAD]:
        items[tail, NEXT] = item
    else:
        keys[key, HEAD] = item
    keys[key, TAIL] = item
    if not keys[key, PIVOT]:
        keys[key, PIVOT] = item


@inlined
def _evict(queues: Queues, key: int, below: int) -> None:
    keys, items, pool = queues.keys, queues.items, queues.pool
    head = keys[key, HEAD]
    while head and items[head, STAMP] < below:
        if head == keys[key, PIVOT]:
            item = keys[key, TAIL]
            while item != head:
                merge(queues.rules, queues.states, items[item, PREVIOUS], queues.states, item)
                item = items[item, PREVIOUS]
            keys[key, PIVOT] = 0
        keys[key, HEAD] = items[head, NEXT]
        items[head, NEXT] = pool[FREE]
        pool[FREE] = head
        pool[HELD] -= 1
        head = keys[key, HEAD]


# What is written about each result, beside its state.
OUT_KEY, OUT_WINDOW, OUT_START, OUT_END, OUT_LOW, OUT_HIGH = OUT_FIELDS = range(6)


@inlined
def _emit(queues: Queues, key: int, window: int, out: Ints, totals: Floats, n: int) -> int:
    head, pivot = queues.keys[key, HEAD], queues.keys[key, PIVOT]
    if head == pivot:
        _copy(totals, n, queues.back, key)
    else:
        _copy(totals, n, queues.states, head)
        if pivot:
            merge(queues.rules, totals, n, queues.back, key)
    out[OUT_KEY, n], out[OUT_WINDOW, n] = key, window
    if queues.items.shape[1] > TIME:
        out[OUT_START, n], out[OUT_END, n] = queues.items[head, TIME], queues.keys[key, SEEN]
        out[OUT_LOW, n], out[OUT_HIGH, n] = queues.items[head, POSITION], queues.keys[key, ROWS]
    return n + 1


# Where `slide_grid` is: the window, the panes used, the live keys, and of those how many have had
# this window's result and how many of them stay.
WINDOW, PUSHED, LIVES, DONE, KEPT = range(5)


@kernel
def slide_grid(
    queues: Queues,
    live: Ints,
    panes: Ints2D,
    states: Floats2D,
    until: int,
    cursor: Ints,
    out: Ints2D,
    totals: Floats2D,
) -> int:
    """Emit the `live` keys' windows up to `until`, while `out` has room. `panes` are in order."""
    n, (window, used, lives, done, kept) = 0, cursor
    while window < until and n < len(totals):
        if not lives:
            window = max(window, panes[used, FIRST]) if used < len(panes) else until - 1
        while used < len(panes) and panes[used, FIRST] <= window:
            key = panes[used, KEY]
            if not queues.keys[key, HEAD]:
                live[lives] = key
                lives += 1
            _push(queues, key, panes[used, LAST], 0, states, used)
            used += 1
        while done < lives and n < len(totals):
            key, done = live[done], done + 1
            n = _emit(queues, key, window, out, totals, n)
            _evict(queues, key, window + 1)
            live[kept] = key
            kept += queues.keys[key, HEAD] > 0
        if done == lives:
            window, lives, done, kept = window + 1, kept, 0, 0
    cursor[WINDOW], cursor[PUSHED], cursor[LIVES], cursor[DONE], cursor[KEPT] = (
        window,
        used,
        lives,
        done,
        kept,
    )
    return n


class Counting(NamedTuple):
    """How rows taken in order make windows. A zero span or size is no limit."""

    span: int  # of time
    size: int  # in rows
    slide: int  # in rows; zero when only silence ends a window
    pane: int  # rows that may share an item
    silence: int


@inlined
def _close(queues: Queues, rule: Counting, key: int, out: Ints, totals: Floats, n: int) -> int:
    """End a key's run of rows, emitting the window that it leaves unfinished."""
    rows = queues.keys[key, ROWS]
    if not rule.slide:
        n = _emit(queues, key, -1, out, totals, n)
    elif rows % rule.slide:
        rows += rule.slide - rows % rule.slide
        _evict(queues, key, (rows - rule.size) // rule.pane)
        n = _emit(queues, key, -1, out, totals, n)
    queues.keys[key, ROWS] = rows
    _evict(queues, key, 2**63 - 1)
    return n


@kernel
def slide_rows(
    queues: Queues,
    rule: Counting,
    keys: Ints,
    times: Ints,
    states: Floats2D,
    closing: Ints,
    positions: Ints,
    out: Ints2D,
    totals: Floats2D,
) -> int:
    """Take rows in order, then close the keys in `closing`. Returns the number of results."""
    n = 0
    for row in range(len(keys)):
        key, time = keys[row], times[row]
        if queues.keys[key, HEAD] and time - queues.keys[key, SEEN] > rule.silence:
            n = _close(queues, rule, key, out, totals, n)
        rows = positions[row] = queues.keys[key, ROWS]
        stamp = time if rule.span else rows // rule.pane if rule.size else 0
        _push(queues, key, stamp, time, states, row)
        queues.keys[key, ROWS], queues.keys[key, SEEN] = rows + 1, time
        if rule.slide and (rows + 1) % rule.slide == 0:
            if rule.span:
                _evict(queues, key, time - rule.span + 1)
            elif rule.size:
                _evict(queues, key, (rows + 1 - rule.size) // rule.pane)
            n = _emit(queues, key, row, out, totals, n)
    for key in closing:
        n = _close(queues, rule, key, out, totals, n)
    return n


@kernel
def empty_queues(queues: Queues, keys: Ints) -> None:
    for key in keys:
        _evict(queues, key, 2**63 - 1)


@kernel
def list_items(queues: Queues, count: int, out: Ints2D) -> None:
    """Write (key, item, whether it is in the front) for every item, each key's in order."""
    n = 0
    for key in range(count):
        item, front = queues.keys[key, HEAD], 1
        while item:
            front = 0 if item == queues.keys[key, PIVOT] else front
            out[0, n], out[1, n], out[2, n] = key, item, front
            item = queues.items[item, NEXT]
            n += 1


@kernel
def load_items(queues: Queues, fields: Ints2D, states: Floats2D) -> None:
    """Push what `list_items` listed: `fields` holds key, front, stamp, time and position."""
    for row in range(len(states)):
        key = fields[0, row]
        queues.keys[key, ROWS] = fields[4, row]
        _push(queues, key, fields[2, row], fields[3, row], states, row)
        if fields[1, row]:
            queues.keys[key, PIVOT] = 0
