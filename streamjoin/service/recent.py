"""An output's latest results. They are only held on to, until a page asks for some."""

from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np
import polars as pl

from streamjoin.data import columns, json_objects
from streamjoin.data.batch import Batch

_ROWS_KEPT, _BATCHES_KEPT = 50_000, 300
_KEYS_CHARTED, _POINTS_A_KEY = 8, 300


class Recent:
    def __init__(self) -> None:
        self._batches: deque[tuple[int, Batch]] = deque()
        self._rows = self._serial = 0

    def add(self, batch: Batch) -> None:
        if not len(batch):
            return
        self._serial += 1
        kept = Batch(batch.rows, batch.time, batch.order, batch.key, retracts=batch.retracts)
        self._batches.append((self._serial, kept))
        self._rows += len(batch)
        while (
            len(self._batches) > _BATCHES_KEPT
            or self._rows - len(self._batches[0][1]) >= _ROWS_KEPT
        ):
            self._rows -= len(self._batches.popleft()[1])

    def since(self, serial: int, keys: Sequence[str], search: str) -> dict[str, Any]:
        """Results after `serial` of the keys that a page follows, and of more if it has room."""
        batches = [batch for number, batch in self._batches if number > serial]
        answer: dict[str, Any] = {"serial": self._serial, "points": []}
        if not batches:
            return answer
        texts = pl.concat([batch.key_texts() for batch in batches]).alias("key")
        followed = list(keys[:_KEYS_CHARTED])
        if room := _KEYS_CHARTED - len(followed):
            others = texts.unique()
            others = others.filter(others.str.contains(search, literal=True))
            followed += others.filter(~others.is_in(followed)).sort().head(room).to_list()
        wanted = (
            texts.to_frame()
            .with_row_index()
            .filter(pl.col("key").is_in(followed))
            .group_by("key")
            .tail(_POINTS_A_KEY)
        )
        rows = wanted["index"].sort().to_numpy()
        picked = columns.concat([batch.rows for batch in batches])[rows]
        times = np.concatenate([batch.time for batch in batches])[rows]
        retracted = np.concatenate([np.full(len(b), b.retracts) for b in batches])[rows].tolist()
        # Rounded up, since a window's time is its last instant and people think of its end.
        points = zip(
            texts[rows],
            (-(-times // 1_000_000)).tolist(),
            json_objects.encode(picked),
            retracted,
            strict=True,
        )
        return answer | {"points": list(points)}
