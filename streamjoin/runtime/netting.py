"""Leaving out a retraction and its replacement where an output would show no difference."""

from collections.abc import Iterator

import polars as pl

from streamjoin.data import json_objects
from streamjoin.data.batch import KEY, Batch
from streamjoin.operators.corrections.rows import only
from streamjoin.operators.multiset import Multiset

_MOST_ROWS_HELD = 200_000


class Netting:
    """Of one output. From a retraction on, its rows wait for the next `flush`."""

    def __init__(self) -> None:
        self._held: list[Batch] = []
        self._rows = 0

    def add(self, batch: Batch) -> Iterator[Batch]:
        if batch.early or not (self._held or batch.retracts):
            yield batch
        elif len(batch) or not batch.retracts:
            self._held.append(batch)
            self._rows += len(batch)
            if self._rows > _MOST_ROWS_HELD:
                yield from self.flush()

    def flush(self) -> Iterator[Batch]:
        held, self._held, self._rows = self._held, [], 0
        if not held:
            return
        # Byte for byte: the row that stays must be the one that a later retraction names.
        texts = [json_objects.encode(b.rows.hstack([b.key_texts().alias(KEY)])) for b in held]

        def of_kind(retracts: bool) -> Multiset:
            own = (text for text, b in zip(texts, held, strict=True) if b.retracts == retracts)
            return Multiset(pl.concat([texts[0].clear(), *own]))

        opposite = {False: of_kind(True), True: of_kind(False)}
        for batch, text in zip(held, texts, strict=True):
            if len(rest := only(batch, ~opposite[batch.retracts].match(text))) or not len(batch):
                yield rest
