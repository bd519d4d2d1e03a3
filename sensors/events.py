"""Kernels that turn each key's rows into events. Rows come in order of time.

A key has at most one timer, in `due`. It fires before the key's first later row, and so after any
row of its own time. Each kernel writes its events to the columns of `out`, and returns how many.
"""

from streamjoin.kernels.arrays import Flags, Ints, Ints2D
from streamjoin.kernels.compiling import inlined, kernel

NO_TIMER = 2**63 - 1
# Of an event: its key, its time, whether a timer made it, and the row whose columns it carries.
KEY, TIME, BY_TIMER, ROW = EVENT_FIELDS = range(4)


@inlined
def _emit(out: Ints, n: int, key: int, time: int, by_timer: int, row: int) -> int:
    out[KEY, n], out[TIME, n], out[BY_TIMER, n], out[ROW, n] = key, time, by_timer, row
    return n + 1


@kernel
def alarms(
    hold: int,
    keys: Ints,
    times: Ints,
    known: Flags,
    meets: Flags,
    clears: Flags,
    first: int,
    due: Ints,
    raised: Flags,
    latest: Ints2D,
    out: Ints2D,
) -> int:
    """A timer raises an alarm, and a row clears it. A row whose condition is not `known` can
    only clear. Rows are numbered from `first`, and `latest` has one for each key with a timer."""
    n = 0
    for row, key in enumerate(keys):
        if due[key] < times[row]:
            n = _emit(out, n, key, due[key], 1, latest[key, 0])
            due[key], raised[key], latest[key, 0] = NO_TIMER, True, 0
        if raised[key]:
            if clears[row]:
                n = _emit(out, n, key, times[row], 0, first + row)
                raised[key] = False
        elif meets[row]:
            due[key], latest[key, 0] = min(due[key], times[row] + hold), first + row
        elif known[row]:
            due[key], latest[key, 0] = NO_TIMER, 0
    return n


@kernel
def presence(
    timeout: int, watermark: int, keys: Ints, times: Ints, due: Ints, offline: Ints, out: Ints2D
) -> int:
    """A timer takes a key offline, and a row brings it online. It is online while it has one.

    `offline` is the time of that event. A key that returns behind the watermark may have more
    rows on their way, so until it has caught up its timer runs from the watermark instead.
    """
    n = 0
    for row, key in enumerate(keys):
        time, returns = times[row], due[key] > offline[key]
        if due[key] != NO_TIMER and offline[key] < time:
            n = _emit(out, n, key, offline[key], 1, 0)
            due[key] = NO_TIMER
        if due[key] == NO_TIMER:
            n, returns = _emit(out, n, key, time, 0, 0), True
        offline[key] = time + timeout
        due[key] = (max(time, watermark) if returns else time) + timeout
    return n
