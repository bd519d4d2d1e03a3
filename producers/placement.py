"""Which partition each simulated message goes to, other than by the hash of its key."""

import numpy as np
from numpy.typing import NDArray

_RANGES_A_PARTITION = 4


def place(
    how: str, keys: NDArray[np.int64], key_count: int, partitions: int, sent: int
) -> NDArray[np.int64]:
    """`keys` are numbered from 0 to `key_count`, and `sent` messages have gone before these."""
    if how == "round-robin":
        return (sent + np.arange(len(keys))) % partitions
    if how == "range":
        return keys * partitions // key_count
    return keys // -(-key_count // (partitions * _RANGES_A_PARTITION)) % partitions
