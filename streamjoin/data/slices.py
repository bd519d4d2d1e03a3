"""A column made of slices of one buffer."""

from functools import partial
from typing import Any

from streamjoin.data import columns
from streamjoin.kernels import bytewise
from streamjoin.kernels.arrays import Bytes, Flags, Ints
from streamjoin.kernels.compiling import kernel


def gathered(data: Bytes, starts: Ints, lengths: Ints, *, as_text: bool = False) -> Any:
    """An Arrow array, null where a length is -1."""
    fill, room = partial(_gather, data, starts, lengths), int(lengths.sum()) + len(starts)
    return columns.filled_array(len(starts), room, fill, as_text=as_text)


@kernel
def _gather(
    data: Bytes, starts: Ints, lengths: Ints, out: Bytes, offsets: Ints, valid: Flags
) -> None:
    offsets[0] = 0
    for i in range(len(starts)):
        offsets[i + 1] = bytewise.copy(data, starts[i], lengths[i], out, offsets[i])
        valid[i] = lengths[i] >= 0
