"""Merging states, and the two structures that hold them: open panes, and a queue for each key.

A state is a row of floats, which `layout` describes. Merging is commutative and associative, and
nothing is ever subtracted, so rounding errors do not pile up as a window slides.
"""

from typing import NamedTuple

import numpy as np

from streamjoin.kernels import bytewise
from streamjoin.kernels.arrays import Bytes, Floats, Floats2D, Ints, Ints2D
from streamjoin.kernels.compiling import called, inlined, kernel

ADD, SUM, LEAST, MOMENTS, LOWEST, HOLD, DISTINCT, QUANTILES = range(8)
# A pair that begins with this goes on with a pointer to a text: negative if the greatest wins.
# With the pointer 0 it is unknown, and so is all that it merges with.
TEXT = -np.inf

# A state of `holding`. Between its rows: how long values held, and their integral. Its rows.
SPAN, AREA, TAKEN = range(3)
# Its first row: the time in halves, how long after the row before, and what held for how long.
EARLIEST_AT, SINCE, HELD_VALUE, HELD_FOR = 3, 5, 6, 7
# Its last row: the time, after how many rows of that time, and what may hold for how much longer.
LATEST_AT, PRECEDED, VALUE, LEFT, HELD_SLOTS = 8, 10, 11, 12, 13

# The bodies of `sketches`. A distinct count's has registers of 6 bits.
HASH_BITS, REGISTERS, REGISTERS_A_SLOT = 52, 1 << 12, 8
# A percentile's has how often its buckets were merged in pairs, how many it has, and for each in
# order its number and count. The finest are so wide in logarithms that four merges leave 1%.
LEVEL, FILLED, BUCKETS = range(3)
MOST_BUCKETS, BUCKET_OF_ONE, FINEST = 512, 1 << 20, float(np.arctanh(0.01)) / 8
BODY_SLOTS = {DISTINCT: REGISTERS // REGISTERS_A_SLOT, QUANTILES: BUCKETS + 2 * MOST_BUCKETS + 2}


class Rules(NamedTuple):
    ops: Ints2D  # a row (operation, first slot, width) for each part; of a sketch, its body's slot
    # Text n, counted from 1, is texts[ends[n - 1] : ends[n]].
    ends: Ints
    texts: Bytes


@inlined
def _text_is_less(rules: Rules, a: int, b: int) -> bool:
    """Whether text `a` sorts before text `b`, which is a different one."""
    at, other = rules.ends[a - 1], rules.ends[b - 1]
    while at < rules.ends[a] and other < rules.ends[b]:
        if rules.texts[at] != rules.texts[other]:
            return bool(rules.texts[at] < rules.texts[other])
        at, other = at + 1, other + 1
    return bool(at == rules.ends[a])


@inlined
def _pair_is_less(a: Floats, at: int, b: Floats, other: int) -> bool:
    return bool(a[at + 1] < b[other + 1] if a[at] == b[other] else a[at] < b[other])


@inlined
def merge(rules: Rules, into: Floats, i: int, other: Floats, j: int) -> None:
    """Merge one state into another.

    A part's first slots are unrolled: a loop costs more than they do.
    """
    ops, mine, theirs = rules.ops, into[np.uint64(i)], other[np.uint64(j)]
    for part in range(len(ops)):
        op, at, width = ops[part, 0], ops[part, 1], ops[part, 2]
        # Unsigned, so that no index is tested for counting from the end.
        first, second, third = np.uint64(at), np.uint64(at + 1), np.uint64(at + 2)
        if op == LEAST:
            # The lesser of two tuples: min, max, first and last differ only in how they are lifted.
            lesser = theirs[first] < mine[first]
            if theirs[first] == mine[first]:
                lesser = _rest_is_less(rules, theirs, mine, at, width)
            mine[first] = theirs[first] if lesser else mine[first]
            mine[second] = theirs[second] if lesser else mine[second]
            if width > 2 and lesser:
                for s in range(at + 2, at + width):
                    mine[np.uint64(s)] = theirs[np.uint64(s)]
        elif op == ADD:
            mine[first] += theirs[first]
            for s in range(at + 1, at + width):
                mine[np.uint64(s)] += theirs[np.uint64(s)]
        elif op == SUM:
            # Knuth's two-sum finds what the rounded total lost, which the low float keeps.
            x, y = mine[first], theirs[first]
            total = x + y
            lost = (x - (total - (total - x))) + (y - (total - x)) + (mine[second] + theirs[second])
            mine[first], mine[second] = total + lost, lost - (total + lost - total)
            mine[third] += theirs[third]
            if width > 3:
                mine[at + 3] += theirs[at + 3]
        elif op == LOWEST:
            _keep_lowest(mine, theirs, at, width)
        elif op == HOLD:
            _add_held(mine[at:], theirs[at:])
        elif op != MOMENTS:
            _add_sketch(op, mine, theirs, at, width)
        elif theirs[first]:
            _add_moments(mine, theirs, at, width)


@inlined
def _rest_is_less(rules: Rules, a: Floats, b: Floats, at: int, width: int) -> bool:
    """Compare the remaining slots of two tuples whose first ones are equal."""
    if a[at] == TEXT and a[at + 1] != b[at + 1]:
        if not (a[at + 1] and b[at + 1]):
            return not a[at + 1]
        less = _text_is_less(rules, int(abs(a[at + 1])), int(abs(b[at + 1])))
        return bool(less == (a[at + 1] > 0))
    slot = at + 1
    while slot < at + width - 1 and a[np.uint64(slot)] == b[np.uint64(slot)]:
        slot += 1
    return bool(a[slot] < b[slot])


@inlined
def _keep_lowest(into: Floats, other: Floats, at: int, width: int) -> None:
    """The lowest pairs of two sorted lists. Writing from the back needs no spare room."""
    if not _pair_is_less(other, at, into, at + width - 2):
        return
    mine = theirs = at
    for _ in range(width // 2):
        if _pair_is_less(other, theirs, into, mine):
            theirs += 2
        else:
            mine += 2
    while theirs > at:
        s = mine + theirs - at - 2
        if mine > at and _pair_is_less(other, theirs - 2, into, mine - 2):
            mine -= 2
            into[s], into[s + 1] = into[mine], into[mine + 1]
        else:
            theirs -= 2
            into[s], into[s + 1] = other[theirs], other[theirs + 1]


@inlined
def _add_moments(into: Floats, other: Floats, at: int, width: int) -> None:
    """A count, `width` means and their co-moments, by Chan's pairwise update."""
    share = other[at] / (into[at] + other[at])
    for a in range(width):
        apart = (other[at + 1 + a] - into[at + 1 + a]) * into[at] * share
        for b in range(width):
            s = at + 1 + width + a * width + b
            into[s] += other[s] + apart * (other[at + 1 + b] - into[at + 1 + b])
    for s in range(at + 1, at + 1 + width):
        into[s] += (other[s] - into[s]) * share
    into[at] += other[at]


@inlined
def _add_held(into: Floats, other: Floats) -> None:
    into[SPAN] += other[SPAN]
    into[AREA] += other[AREA]
    if not other[TAKEN]:
        return
    at = EARLIEST_AT
    first = (other[at], other[at + 1], -other[SINCE]) < (into[at], into[at + 1], -into[SINCE])
    at = LATEST_AT
    last = (other[at], other[at + 1], other[PRECEDED]) > (into[at], into[at + 1], into[PRECEDED])
    if into[TAKEN]:
        later = into if first else other
        into[SPAN] += later[HELD_FOR]
        into[AREA] += later[HELD_FOR] * later[HELD_VALUE]
    if first or not into[TAKEN]:
        for s in range(EARLIEST_AT, LATEST_AT):
            into[s] = other[s]
    if last or not into[TAKEN]:
        for s in range(LATEST_AT, HELD_SLOTS):
            into[s] = other[s]
    into[TAKEN] += other[TAKEN]


@called
def _add_sketch(op: int, into: Floats, other: Floats, at: int, body: int) -> None:
    mine, theirs = into[at], other[at]
    into[at] += theirs
    if not (theirs > 0 and into[at] > 1):
        into[at + 1] = other[at + 1] if theirs == 1 else into[at + 1]
        return
    own, slots = into[body:], REGISTERS // REGISTERS_A_SLOT
    for s in range(0 if mine > 1 else slots if op == DISTINCT else BUCKETS + 2 * MOST_BUCKETS + 2):
        own[s] = 0
    # The entries: our only value, their only value, and then their body's.
    entries = 0 if theirs == 1 else REGISTERS if op == DISTINCT else int(other[body + FILLED])
    for entry in range(-2 if mine == 1 else -1, entries):
        if entry == -1 and theirs > 1:
            continue
        value = into[at + 1] if entry == -2 else other[at + 1]
        if op == DISTINCT and entry < 0:
            rank = 1
            while rank <= 40 and not int(value) >> rank - 1 & 1:
                rank += 1
            _raise_register(own, int(value) >> 40, rank)
        elif op == DISTINCT:
            packed = int(other[body + entry // REGISTERS_A_SLOT])
            _raise_register(own, entry, packed >> 6 * (entry % REGISTERS_A_SLOT) & 63)
        else:
            if entry < 0:
                size = np.floor(np.log(abs(value)) / FINEST) + BUCKET_OF_ONE + 1 if value else 0.0
                bucket, level, count = int(size if value > 0 else -size), 0, 1.0
            else:
                s = body + BUCKETS + 2 * entry
                bucket, level, count = int(other[s]), int(other[body + LEVEL]), other[s + 1]
            _add_bucket(own, bucket, level, count)


@inlined
def _raise_register(body: Floats, register: int, rank: int) -> None:
    slot, shift = register // REGISTERS_A_SLOT, 6 * (register % REGISTERS_A_SLOT)
    body[slot] += max(rank - (int(body[slot]) >> shift & 63), 0) << shift


@inlined
def _coarser(bucket: int, levels: int) -> int:
    size = (abs(bucket) - 1 >> levels) + 1
    return size if bucket > 0 else -size


@inlined
def _add_bucket(body: Floats, bucket: int, level: int, count: float) -> None:
    while True:
        filled = int(body[FILLED])
        if count and level <= body[LEVEL]:
            own, low, high = _coarser(bucket, int(body[LEVEL]) - level), 0, filled
            while low < high:
                half = (low + high) // 2
                low, high = (half + 1, high) if body[BUCKETS + 2 * half] < own else (low, half)
            at = BUCKETS + 2 * low
            if low == filled or body[at] != own:
                for s in range(BUCKETS + 2 * filled - 1, at - 1, -1):
                    body[s + 2] = body[s]
                body[at], body[at + 1], filled = own, 0, filled + 1
            body[at + 1] += count
            body[FILLED], count = filled, 0.0
        if not count and filled <= MOST_BUCKETS:
            return
        at = BUCKETS - 2
        for s in range(BUCKETS, BUCKETS + 2 * filled, 2):
            own, values = _coarser(int(body[s]), 1), body[s + 1]
            body[s + 1] = 0
            at += 2 * (at < BUCKETS or body[at] != own)
            body[at] = own
            body[at + 1] += values
        body[LEVEL], body[FILLED] = body[LEVEL] + 1, (at + 2 - BUCKETS) // 2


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
