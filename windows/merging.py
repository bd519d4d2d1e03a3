"""Merging two aggregate states into one.

A state is a row of floats, which `layout` describes. Merging is commutative and associative, and
nothing is ever subtracted, so rounding errors do not pile up as a window slides.
"""

from typing import NamedTuple

import numpy as np

from streamjoin.kernels.arrays import Bytes, Floats, Ints, Ints2D
from streamjoin.kernels.compiling import called, inlined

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
