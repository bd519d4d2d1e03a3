"""Values that hold from one row to the next, as a state that merges in any order.

A row's state has the stretch of time that leads up to it, and the value that it leaves in force.
A merge keeps the earliest stretch, since a window's start may cut that, and adds the others up.
It also keeps the latest value, which holds on towards the window's end. Lengths are nanoseconds.
"""

from typing import NamedTuple

import numpy as np

from streamjoin.kernels.arrays import Flags, Floats, Floats2D, Ints
from streamjoin.kernels.compiling import kernel
from streamjoin.windows.merging import (
    AREA,
    EARLIEST_AT,
    HELD_FOR,
    HELD_VALUE,
    LATEST_AT,
    LEFT,
    PRECEDED,
    SINCE,
    SPAN,
    TAKEN,
    VALUE,
)

# What is remembered of a key: whether it has had a row, and that row's VALUE, LEFT and PRECEDED.
_SEEN, _VALUE, _LEFT, _PRECEDED = MEMORY_FIELDS = range(4)


class Held(NamedTuple):
    """For each window: how long a value was in force, its integral, and the last one or NaN."""

    span: Floats
    area: Floats
    last: Floats


def lift(values: Floats, slots: Floats) -> None:
    """Each row's state, as far as the row alone decides it.

    `follow` completes it, in order of time.
    """
    slots[:, TAKEN], slots[:, VALUE] = 1, values


@kernel
def follow(
    longest: float,
    forget: int,
    keys: Ints,
    times: Ints,
    states: Floats2D,
    at: int,
    last: Floats2D,
    last_times: Ints,
) -> None:
    """Complete the states that begin at slot `at`. A value holds for `longest` at most."""
    for row, key in enumerate(keys):
        state, time = states[row, at:], times[row]
        if not state[TAKEN]:
            continue
        since, left = np.inf, 0.0
        if last[key, _SEEN] and time - last_times[key] <= forget:
            since, left = float(time - last_times[key]), last[key, _LEFT]
        state[SINCE], state[HELD_VALUE], state[HELD_FOR] = (
            since,
            last[key, _VALUE],
            min(since, left),
        )
        state[EARLIEST_AT] = state[LATEST_AT] = time >> 32
        state[EARLIEST_AT + 1] = state[LATEST_AT + 1] = time & 0xFFFFFFFF
        state[PRECEDED] = 0 if since else last[key, _PRECEDED] + 1
        if np.isnan(state[VALUE]):
            state[VALUE], state[LEFT] = last[key, _VALUE], left - state[HELD_FOR]
        else:
            state[LEFT] = longest
        last[key, _SEEN], last[key, _VALUE], last[key, _LEFT] = 1, state[VALUE], state[LEFT]
        last[key, _PRECEDED], last_times[key] = state[PRECEDED], time


def _time(slots: Floats, at: int) -> Ints:
    time: Ints = slots[:, at].astype(np.int64) << 32 | slots[:, at + 1].astype(np.int64)
    return time


def within(slots: Floats, start: Ints, end: Ints) -> Held:
    began = _time(slots, EARLIEST_AT) - start - slots[:, SINCE]
    before = np.minimum(began + slots[:, HELD_FOR], end - start) - np.maximum(began, 0)
    after = np.minimum(end - _time(slots, LATEST_AT), slots[:, LEFT])
    before, after = np.maximum(before, 0), np.maximum(after, 0)
    area = before * slots[:, HELD_VALUE] + slots[:, AREA] + after * slots[:, VALUE]
    last = np.where(slots[:, LEFT] > 0, slots[:, VALUE], np.nan)
    return Held(before + slots[:, SPAN] + after, area, last)


def lead_up(slots: Floats) -> tuple[Ints, Ints, Ints]:
    """The time of each state's first row, of the row before, and until when that one's held."""
    time, held = _time(slots, EARLIEST_AT), slots[:, HELD_FOR]
    before = time - np.where(held > 0, slots[:, SINCE], 0).astype(np.int64)
    return time, before, before + held.astype(np.int64)


def keep_lead_up(slots: Floats) -> None:
    """Make these the states of the windows without rows that came before."""
    slots[:, [SPAN, AREA, TAKEN, LEFT]] = 0


def is_lead_up(slots: Floats) -> Flags:
    flags: Flags = (slots[:, TAKEN] == 0) & (slots[:, HELD_FOR] > 0)
    return flags
