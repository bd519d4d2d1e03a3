"""Kernels that relate each reading to its key's earlier ones. Rows come in order of time.

A key is a row number in the arrays of state. A missing reading is NaN, and is passed over.
"""

import numpy as np

from streamjoin.kernels.arrays import Flags, Floats, Floats2D, Ints, Ints2D
from streamjoin.kernels.compiling import inlined, kernel

# A key's last reading: the nearest float, the rest, and its kind, which is 0 before any reading.
HIGH, LOW, KIND = READING_FIELDS = range(3)
_WHOLE, _FLOAT = 1.0, 2.0
# What `changes` gives: the difference, that per nanosecond, or what a counter gained.
DIFF, RATE, INCREASE = range(3)


@inlined
def _added(high: float, low: float, other_high: float, other_low: float) -> tuple[float, float]:
    """Knuth's two-sum, which keeps whole numbers beyond 53 bits exact."""
    total = high + other_high
    part = total - high
    lost = (high - (total - part)) + (other_high - part) + (low + other_low)
    if not np.isfinite(total):
        return total, 0.0
    return total + lost, lost - (total + lost - total)


@kernel
def changes(
    rule: int,
    rollover: tuple[float, float],
    forget: int,
    keys: Ints,
    times: Ints,
    high: Floats,
    low: Floats,
    is_float: Flags,
    last: Floats2D,
    last_times: Ints,
) -> None:
    """Replace each reading with its change. A counter with a `rollover` of 0 restarts instead.

    A reading that comes more than `forget` after the last is a first one.
    """
    for row, key in enumerate(keys):
        new, rest, kind = high[row], low[row], _FLOAT if is_float[row] else _WHOLE
        if np.isnan(new):
            continue
        if last[key, KIND] and times[row] - last_times[key] <= forget:
            change, remainder = _added(new, rest, -last[key, HIGH], -last[key, LOW])
            is_float[row] |= last[key, KIND] == _FLOAT
            if rule == INCREASE and change < 0:
                wrapped = _added(change, remainder, rollover[0], rollover[1])
                change, remainder = wrapped if rollover[0] else (new, rest)
            elif rule == RATE:
                elapsed = times[row] - last_times[key]
                change = change / elapsed if elapsed else np.nan
            high[row], low[row] = change, remainder
        else:
            high[row], low[row] = 0.0 if rule == INCREASE else np.nan, 0.0
        last[key, HIGH], last[key, LOW], last[key, KIND] = new, rest, kind
        last_times[key] = times[row]


@kernel
def smooth(
    half_life: float, keys: Ints, times: Ints, values: Floats, last: Floats2D, last_times: Ints
) -> None:
    """Replace each reading with the exponentially weighted mean up to it."""
    decay, elapsed, share = np.log(2.0) / half_life, 0, 0.0
    for row, key in enumerate(keys):
        if np.isnan(values[row]):
            continue
        if last[key, KIND]:
            # Sensors mostly report at one interval, which saves the exponential.
            if times[row] - last_times[key] != elapsed:
                elapsed = times[row] - last_times[key]
                share = -np.expm1(-decay * elapsed)
            # In halves, since the whole distance between two floats may overflow.
            step = share * (values[row] / 2 - last[key, HIGH] / 2)
            values[row] = last[key, HIGH] + step + step
        last[key, HIGH], last[key, KIND], last_times[key] = values[row], _FLOAT, times[row]


@kernel
def earlier(keys: Ints, present: Flags, first: int, held: bool, kept: Ints2D, found: Ints) -> None:
    """Find the oldest of the rows `kept` for each row's key, or if `held` the latest with a value.

    Rows are numbered from `first`, and 0 is none. `kept` has each key's latest row first.
    """
    oldest = kept.shape[1] - 1
    for row, key in enumerate(keys):
        found[row] = first + row if held and present[row] else kept[key, oldest]
        if present[row]:
            for place in range(oldest, 0, -1):
                kept[key, place] = kept[key, place - 1]
            kept[key, 0] = first + row
