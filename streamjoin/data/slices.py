"""A column made of slices of a buffer."""

from collections.abc import Sequence
from typing import Any

from streamjoin.data import columns
from streamjoin.kernels import bytewise
from streamjoin.kernels.arrays import Bytes, Flags, Ints
from streamjoin.kernels.compiling import kernel


def gathered(data: Bytes, starts: Ints, lengths: Ints, *, as_text: bool = False) -> Any:
    """An Arrow array, null where a length is -1."""
    return joined([(data, starts, lengths)], as_text=as_text)


def joined(parts: Sequence[tuple[Bytes, Ints, Ints]], *, as_text: bool = False) -> Any:
    """The same of several buffers, one after another."""

    def fill(out: Bytes, offsets: Ints, valid: Flags) -> None:
        row = offsets[0] = 0
        for data, starts, lengths in parts:
            _gather(data, starts, lengths, out, offsets[row:], valid[row:])
            row += len(starts)

    count = sum(len(starts) for _, starts, _ in parts)
    room = sum(int(lengths.sum()) for _, _, lengths in parts) + count
    return columns.filled_array(count, room, fill, as_text=as_text)


@kernel
def _gather(
    data: Bytes, starts: Ints, lengths: Ints, out: Bytes, offsets: Ints, valid: Flags
) -> None:
    for i in range(len(starts)):
        offsets[i + 1] = bytewise.copy(data, starts[i], lengths[i], out, offsets[i])
        valid[i] = lengths[i] >= 0
