"""Distinct counts and percentiles from states of a fixed size: HyperLogLog, and UDDSketch.

A sketch has its count of values and, if that is 1, the value. Only a larger one uses its body, so
a row's own state needs none. It comes out the same in whatever order it was merged.
"""

from typing import NamedTuple

import numpy as np

from streamjoin.kernels.arrays import Bytes, Floats, Floats2D, Ints
from streamjoin.kernels.compiling import kernel
from streamjoin.windows import merging


class Sketches(NamedTuple):
    counts: Floats
    only: Floats
    bodies: Floats


def hashes(offsets: Ints, data: Bytes) -> Floats:
    """Hash texts for HyperLogLog. Sketches are stored, so this function must never change."""
    out = np.empty(len(offsets) - 1)
    _hash(offsets, data, out)
    return out


@kernel
def _hash(offsets: Ints, data: Bytes, out: Floats) -> None:
    """FNV-1a, stirred by SplitMix64's last steps, and cut to what a float holds."""
    for row in range(len(out)):
        mixed = np.uint64(0xCBF29CE484222325)
        for at in range(offsets[row], offsets[row + 1]):
            mixed = (mixed ^ np.uint64(data[at])) * np.uint64(0x100000001B3)
        mixed = (mixed ^ mixed >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
        mixed = (mixed ^ mixed >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
        out[row] = (mixed ^ mixed >> np.uint64(31)) >> np.uint64(64 - merging.HASH_BITS)


def distinct(sketches: Sketches) -> Floats:
    estimates, several = sketches.counts.copy(), np.flatnonzero(sketches.counts > 1)
    found = np.empty(len(several))
    _estimate(sketches.bodies[several], found)
    estimates[several] = np.minimum(np.rint(found), estimates[several])
    return estimates


@kernel
def _estimate(bodies: Floats2D, out: Floats) -> None:
    """Ertl's estimator, which needs no table of biases at small counts."""
    for row in range(len(bodies)):
        empty, total = 0, 0.0
        for packed in bodies[row]:
            for place in range(merging.REGISTERS_A_SLOT):
                rank = np.int64(packed) >> 6 * place & 63
                empty += rank == 0
                total += 1 / (1 << rank) if rank else 0.0
        share = sigma = empty / merging.REGISTERS
        for power in range(40):
            share *= share
            sigma += share * (1 << power)
        out[row] = merging.REGISTERS**2 / (2 * np.log(2)) / (total + merging.REGISTERS * sigma)


def quantile(sketches: Sketches, fraction: float) -> Floats:
    """Interpolated as the exact one is, between the middles of two buckets."""
    results = np.where(sketches.counts == 1, sketches.only, np.nan)
    several = np.flatnonzero(sketches.counts > 1)
    bodies, counts = sketches.bodies[several], sketches.counts[several]
    position, level = (counts - 1) * fraction, bodies[:, merging.LEVEL].astype(np.int64)
    reached = np.cumsum(bodies[:, merging.BUCKETS + 1 :: 2], axis=1)

    def at_rank(rank: Floats) -> Floats:
        places = np.argmax(reached > rank[:, None], axis=1)
        bucket = bodies[np.arange(len(bodies)), merging.BUCKETS + 2 * places].astype(np.int64)
        low = ((np.abs(bucket) - 1 << level) - merging.BUCKET_OF_ONE) * merging.FINEST
        middle = np.exp(low) * 2 / (1 + np.exp(-merging.FINEST * 2.0**level))
        value: Floats = np.where(bucket == 0, 0, np.sign(bucket) * middle)
        return value

    below, above = at_rank(np.floor(position)), at_rank(np.ceil(position))
    results[several] = (below / 2 + (above / 2 - below / 2) * (position % 1)) * 2
    return results
