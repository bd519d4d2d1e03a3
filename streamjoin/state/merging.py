"""Keeping a table's runs few, since a lookup searches every one.

A run is segments in order, which do not overlap. A merge moves one segment's worth at a time from
the front of some runs to the end of a new one. So no call is long, and the table is whole between
any two.
"""

from collections.abc import Sequence

import numpy as np

from streamjoin.data import columns
from streamjoin.data.batch import TIME
from streamjoin.state.segment import HASH, Segment, ordering

Run = list[Segment]

_FAN_IN = 8
_FEW_RUNS, _TOO_MANY_RUNS = 12, 32
_SAMPLES = 64


def choose(runs: Sequence[Run], segment_bytes: int) -> slice | None:
    """The runs to merge next: neighbours, so that rows which expire together stay together."""
    if len(runs) < _FEW_RUNS:
        return None
    sizes = [sum(each.live * each.row_bytes for each in run) for run in runs]
    # Rows are freed a segment at a time, so no run should span most of the table's time.
    most = max(0.55 * sum(sizes), segment_bytes)
    groups = [(sum(sizes[at : at + _FAN_IN]), at) for at in range(len(runs) - _FAN_IN + 1)]
    # Merging only runs of like size rewrites a row a logarithmic number of times.
    alike = [(n, at) for n, at in groups if 5 * max(sizes[at : at + _FAN_IN]) <= n <= most]
    if not alike and len(runs) < _TOO_MANY_RUNS:
        return None
    at = min(alike or groups)[1]
    return slice(at, at + _FAN_IN)


def merge_front(runs: Sequence[Run], segment_bytes: int, horizon: int) -> Segment | None:
    """Move out the first rows of these runs. None if those had all expired."""
    segments = [each for run in runs for each in run]
    frames, live, offset = [], [], 0
    for segment, stop in zip(segments, _stops(segments, segment_bytes), strict=True):
        if (start := segment.start) < stop:
            frames.append(segment.rows[start:stop])
            live.append(segment.scan(start, stop, horizon) + (offset - start))
            offset += stop - start
            segment.delete_before(stop)
    which = np.concatenate(live)
    if not len(which):
        return None
    rows = columns.rechunked(columns.concat(frames))
    hashes, times = rows[HASH].to_numpy()[which], rows[TIME].to_numpy()[which]
    return Segment.of(rows, which[ordering(hashes.astype(np.int64), times)])


def _stops(segments: Sequence[Segment], segment_bytes: int) -> list[int]:
    """Where to cut each, at one hash and time, for about so many bytes to lie before."""
    steps = [max(int(segment_bytes / _SAMPLES / each.row_bytes), 1) for each in segments]
    picks = [slice(each.start, None, step) for each, step in zip(segments, steps, strict=True)]
    hashes = np.concatenate([each.hashes[at] for each, at in zip(segments, picks, strict=True)])
    times = np.concatenate([each.times[at] for each, at in zip(segments, picks, strict=True)])
    if len(hashes) <= _SAMPLES + len(segments):
        return [len(each.times) for each in segments]
    cut = np.lexsort((times, hashes))[_SAMPLES]
    return [each.place(int(hashes[cut]), int(times[cut]) + 1) for each in segments]
