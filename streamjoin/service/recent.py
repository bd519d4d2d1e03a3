"""An output's latest results. They are only held on to, until a page asks for some."""

from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

import numpy as np
import polars as pl

from streamjoin.data.batch import Batch, no_order

_ROWS_KEPT, _BATCHES_KEPT = 50_000, 1_000
_POINTS_A_KEY = 300


class Recent:
    def __init__(self) -> None:
        self._batches: deque[tuple[int, Batch]] = deque()
        self._rows = 0
        # The number of the latest batch.
        self.serial = 0

    def add(self, batch: Batch) -> None:
        if not len(batch):
            return
        self.serial += 1
        order = no_order(len(batch))
        kept = Batch(batch.rows, batch.time, order, batch.key, retracts=batch.retracts)
        self._batches.append((self.serial, kept))
        self._rows += len(batch)
        while (
            len(self._batches) > _BATCHES_KEPT
            or self._rows - len(self._batches[0][1]) >= _ROWS_KEPT
        ):
            self._rows -= len(self._batches.popleft()[1])

    def since(self, serial: int) -> list[Batch]:
        return [batch for number, batch in self._batches if number > serial]


def of_keys(batches: Sequence[Batch], keys: Sequence[str]) -> list[Batch]:
    """The last rows of each of these keys, in their order."""
    if not (batches and keys):
        return []
    texts = pl.concat([batch.key_texts() for batch in batches]).alias("key")
    found = texts.to_frame().with_row_index().filter(pl.col("key").is_in(keys))
    wanted = np.zeros(len(texts), np.bool_)
    wanted[found.group_by("key").tail(_POINTS_A_KEY)["index"].to_numpy()] = True
    ends = np.cumsum([len(batch) for batch in batches])
    picked = (
        batch.take(np.flatnonzero(flags))
        for batch, flags in zip(batches, np.split(wanted, ends[:-1]), strict=True)
        if flags.any()
    )
    runs = groupby(picked, lambda batch: (batch.retracts, batch.rows.schema))
    return [replace(Batch.concat(list(run)), retracts=retracts) for (retracts, _), run in runs]
