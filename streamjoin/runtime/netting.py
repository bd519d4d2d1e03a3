"""Leaving out a retraction and its replacement where an output would show no difference."""

from collections.abc import Iterator

import polars as pl

from streamjoin.data import columns, json_objects
from streamjoin.data.batch import KEY, Batch
from streamjoin.operators.corrections.rows import only
from streamjoin.operators.multiset import Multiset

_MOST_ROWS_HELD = 200_000


class Netting:
    """Cancels one output's retractions against equal results.

    After a retraction, rows wait for `flush`.
    """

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
        # Only a row whose key has a retraction can cancel one, and in a backlog few do.
        keys = pl.concat([each.key_texts() for each in held if each.retracts]).implode()
        near = [columns.flags(each.key_texts().is_in(keys)) for each in held]
        texts = [_texts(only(batch, flags)) for batch, flags in zip(held, near, strict=True)]

        def of_kind(retracts: bool) -> Multiset:
            own = (text for text, b in zip(texts, held, strict=True) if b.retracts == retracts)
            return Multiset(pl.concat([texts[0].clear(), *own]))

        opposite = {False: of_kind(True), True: of_kind(False)}
        for batch, flags, text in zip(held, near, texts, strict=True):
            kept = ~flags
            kept[flags] = ~opposite[batch.retracts].match(text)
            if len(rest := only(batch, kept)) or not len(batch):
                yield rest


def _texts(batch: Batch) -> pl.Series:
    """Each row's exact text: the row that stays must be the one that a later retraction names."""
    return json_objects.encode(batch.rows.hstack([batch.key_texts().alias(KEY)]))
