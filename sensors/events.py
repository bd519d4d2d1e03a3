"""Kernels that turn each key's rows into events. Rows come in order of time.

A key awaits at most one event, at the time in `awaited`. It is emitted before the key's first
later row, and so after any row of its own time; or else by the timer in `due`. A key whose rows are
behind the `watermark` may have more on their way, so its timer runs from the watermark instead.
Each kernel writes its events to the columns of `out`, and returns how many.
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
    watermark: int,
    keys: Ints,
    times: Ints,
    known: Flags,
    meets: Flags,
    clears: Flags,
    first: int,
    due: Ints,
    awaited: Ints,
    raised: Flags,
    latest: Ints2D,
    out: Ints2D,
) -> int:
    """A timer raises an alarm, and a row clears it. A row whose condition is not `known` can
    only clear. Rows are numbered from `first`, and `latest` has one for each key with a timer."""
    n = 0
    for row, key in enumerate(keys):
        time = times[row]
        if awaited[key] < time:
            n = _emit(out, n, key, awaited[key], 1, latest[key, 0])
            awaited[key], raised[key], latest[key, 0] = NO_TIMER, True, 0
        if raised[key]:
            if clears[row]:
                n = _emit(out, n, key, time, 0, first + row)
                raised[key] = False
        elif meets[row]:
            awaited[key], latest[key, 0] = min(awaited[key], time + hold), first + row
        elif known[row]:
            awaited[key], latest[key, 0] = NO_TIMER, 0
        is_behind = time < watermark and time < awaited[key]
        due[key] = max(awaited[key], watermark + hold) if is_behind else awaited[key]
    return n


@kernel
def presence(
    timeout: int, watermark: int, keys: Ints, times: Ints, due: Ints, awaited: Ints, out: Ints2D
) -> int:
    """A timer takes a key offline, and a row brings it online. It is online while it has one."""
    n = 0
    for row, key in enumerate(keys):
        time, returns = times[row], due[key] > awaited[key]
        if awaited[key] < time:
            n = _emit(out, n, key, awaited[key], 1, 0)
            awaited[key] = NO_TIMER
        if awaited[key] == NO_TIMER:
            n, returns = _emit(out, n, key, time, 0, 0), True
        awaited[key] = time + timeout
        due[key] = (max(time, watermark) if returns else time) + timeout
    return n
