"""MQTT's PUBLISH packets, a batch at a time."""

from streamjoin.kernels import bytewise
from streamjoin.kernels.arrays import Bytes, Ints
from streamjoin.kernels.compiling import inlined, kernel

PUBLISH, PUBACK = 3, 4
MALFORMED = -1


@inlined
def _length(data: Bytes, at: int, end: int) -> tuple[int, int]:
    """A variable byte integer, and where it ends. That is beyond `end` if it is cut off."""
    value = 0
    for i in range(4):
        if at + i >= end:
            return 0, end + 1
        value |= (int(data[at + i]) & 127) << 7 * i
        if data[at + i] < 128:
            return value, at + i + 1
    return MALFORMED, at


@kernel
def split(data: Bytes, has_properties: int, kinds: Ints, ids: Ints, spans: Ints) -> tuple[int, int]:
    """Returns how many whole packets there are, or MALFORMED, and the bytes that they take.

    Each gets four `spans`: where its topic starts and ends, and its payload. For any packet but
    PUBLISH, the payload is all that follows its length. An id of 0 is none.
    """
    count = used = 0
    while count < len(kinds) and used < len(data):
        length, at = _length(data, used + 1, len(data))
        end = at + length
        if length == MALFORMED:
            return MALFORMED, used
        if end > len(data):
            break
        kind, number, topic, topic_end = int(data[used]) >> 4, 0, at, at
        if kind == PUBLISH:
            if length < 2:
                return MALFORMED, used
            topic = at + 2
            at = topic_end = topic + (int(data[at]) << 8 | int(data[at + 1]))
        if kind == PUBACK or (kind == PUBLISH and data[used] & 6):
            if at + 2 > end:
                return MALFORMED, used
            number, at = int(data[at]) << 8 | int(data[at + 1]), at + 2
        if kind == PUBLISH and has_properties:
            skipped, at = _length(data, at, end)
            at = end + 1 if skipped == MALFORMED else at + skipped
        if at > end:
            return MALFORMED, used
        kinds[count], ids[count] = kind, number
        spans[4 * count], spans[4 * count + 1] = topic, topic_end
        spans[4 * count + 2], spans[4 * count + 3] = at, end
        count, used = count + 1, end
    return count, used


@kernel
def publishes(
    topic_starts: Ints,
    topics: Bytes,
    starts: Ints,
    payloads: Bytes,
    flags: int,
    has_properties: int,
    out: Bytes,
    ends: Ints,
) -> None:
    """At QoS 1, with ids from 1. `out` needs ten bytes for each, besides topics and payloads."""
    n = ends[0] = 0
    for row in range(len(ends) - 1):
        named, size = topic_starts[row + 1] - topic_starts[row], starts[row + 1] - starts[row]
        out[n], length = PUBLISH << 4 | 2 | flags, 4 + named + has_properties + size
        while length > 127:
            out[n + 1], length, n = length & 127 | 128, length >> 7, n + 1
        out[n + 1], out[n + 2], out[n + 3] = length, named >> 8, named & 255
        n = bytewise.copy(topics, topic_starts[row], named, out, n + 4)
        out[n], out[n + 1], out[n + 2] = (row + 1) >> 8, (row + 1) & 255, 0
        n = bytewise.copy(payloads, starts[row], size, out, n + 2 + has_properties)
        ends[row + 1] = n
