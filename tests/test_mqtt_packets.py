import json
import random

import numpy as np
import pytest

from streamjoin.connectors.mqtt import kernels


@pytest.mark.parametrize("is_5", [0, 1])
def test_packets_are_found_wherever_the_bytes_are_cut_and_whatever_they_are(is_5):
    def split(content):
        kinds, ids = np.empty((2, len(content) // 2), np.int64)
        spans = np.empty(4 * len(kinds) + 1, np.int64)
        count, used = kernels.split(np.frombuffer(content, np.uint8), is_5, kinds, ids, spans)
        found = spans[: 4 * max(count, 0)].reshape(-1, 4).tolist()
        assert all(0 <= a <= b <= c <= d <= used <= len(content) for a, b, c, d in found)
        return [(content[a:b], content[c:d]) for a, b, c, d in found]

    draw, content, ends = random.Random(is_5), b"", []
    messages = [
        (b"t/%d" % n, json.dumps("x" * size).encode()) for n, size in enumerate([0, 200, 5])
    ]
    for topic, payload in messages:
        body = bytes([0, len(topic)]) + topic + b"\0\1" + b"\2\1\1" * is_5 + payload
        length = [len(body)] if len(body) < 128 else [len(body) % 128 + 128, len(body) // 128]
        content += bytes([0x32, *length]) + body
        ends.append(len(content))
    for cut in range(len(content) + 1):
        assert split(content[:cut]) == messages[: sum(end <= cut for end in ends)]
    for _ in range(2_000):
        split(bytes(draw.choices([0, 1, 2, 3, 0x30, 0x32, 0x40, 0x80, 0xFF], k=draw.randrange(12))))
