"""Kernels for the joins that compare rows rather than hash them.

Each condition (key, band, time, rank) is a range on one coordinate. So a stored row is a point,
a probing row is a box, and they match if the box holds the point. Arrays are (coordinate, row).
"""

import numpy as np

from streamjoin.kernels.arrays import Floats, Ints, Ints2D
from streamjoin.kernels.compiling import inlined, kernel

BLOCK = 1_024


@inlined
def _holds(points: Ints, point: int, low: Ints, high: Ints, box: int) -> bool:
    inside = True
    for axis in range(len(points)):
        inside &= low[axis, box] <= points[axis, point] <= high[axis, box]
    return inside


@inlined
def _scan(
    points: Ints, start: int, end: int, low: Ints, high: Ints, box: int, out: Ints, n: int
) -> int:
    """Write the (box, point) pairs among up to BLOCK points."""
    xs, ys = points[0, start:end], points[1, start:end]
    x0, x1, y0, y1 = low[0, box], high[0, box], low[1, box], high[1, box]
    # Counting on the first two coordinates compiles to vector instructions, and mostly finds none.
    near = 0
    for i in range(len(xs)):
        near += (x0 <= xs[i]) & (xs[i] <= x1) & (y0 <= ys[i]) & (ys[i] <= y1)
    i = 0
    while near:
        if (x0 <= xs[i]) & (xs[i] <= x1) & (y0 <= ys[i]) & (ys[i] <= y1):
            near -= 1
            out[0, n], out[1, n] = box, start + i
            n += _holds(points, start + i, low, high, box)
        i += 1
    return n


@kernel
def compare(points: Ints2D, low: Ints2D, high: Ints2D, task: Ints, out: Ints2D) -> int:
    """Compare every box with every point, while `out` has room.

    `task` is (next point, end of points, next box, first box, end of boxes), and is updated.
    """
    n = 0
    while task[0] < task[1]:
        end = min(task[0] + BLOCK, task[1])
        for box in range(task[2], task[4]):
            if n + BLOCK > out.shape[1]:
                task[2] = box
                return n
            n = _scan(points, task[0], end, low, high, box, out, n)
        task[0], task[2] = end, task[3]
    return n


@inlined
def _gallop(points: Ints, start: int, x: int, y: int) -> int:
    """The first point from `start` on that is not before (x, y)."""
    end, stride = start, 1
    while end < points.shape[1] and (points[0, end], points[1, end]) < (x, y):
        start, end, stride = end + 1, end + stride, stride * 2
    end = min(end, points.shape[1])
    while start < end:
        middle = (start + end) // 2
        if (points[0, middle], points[1, middle]) < (x, y):
            start = middle + 1
        else:
            end = middle
    return start


@kernel
def merge(points: Ints2D, low: Ints2D, high: Ints2D, cursor: Ints, out: Ints2D) -> int:
    """Walk sorted boxes and sorted points together, while `out` has room.

    `cursor` is (next box, its first point, its next point), and is updated.
    """
    n = 0
    for box in range(cursor[0], low.shape[1]):
        first = _gallop(points, cursor[1], low[0, box], low[1, box])
        end = _gallop(points, first, high[0, box], min(high[1, box], 2**63 - 2) + 1)
        for start in range(max(first, cursor[2]), end, BLOCK):
            if n + BLOCK > out.shape[1]:
                cursor[0], cursor[1], cursor[2] = box, first, start
                return n
            n = _scan(points, start, min(start + BLOCK, end), low, high, box, out, n)
        cursor[1], cursor[2] = first, 0
    cursor[0] = low.shape[1]
    return n


def ordered(values: Floats) -> Ints:
    """Whole numbers that sort as these floats do."""
    bits = np.ascontiguousarray(values).view(np.int64)
    return bits ^ (bits >> 63 & 2**63 - 1)
