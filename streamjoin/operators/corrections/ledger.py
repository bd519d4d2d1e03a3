"""Steps that only remember a stream's rows, for a consumer that is strict about retractions."""

from collections.abc import Generator, Sequence

import numpy as np
import polars as pl

from streamjoin.data.batch import KEY, OURS, TIME, Batch, Rejects
from streamjoin.operators.base import Output, Setup, State
from streamjoin.operators.corrections.base import PREFIX, Floor, Keeping, Remembering
from streamjoin.operators.corrections.rows import StreamHistory
from streamjoin.state.history import History
from streamjoin.windows.durations import END

_SERIAL = OURS + "serial"


class Ledger(Remembering):
    """Passes rows on at once, and for a retraction the very row that it passed on."""

    def __init__(self, setup: Setup, keeping: Keeping) -> None:
        super().__init__(keeping, 1)
        self.order_width = setup.order_widths[0]
        self._rows = StreamHistory(setup.state, PREFIX, keeping.chunk_bytes, self.order_width)
        # The keys and times of the retractions that it has refused since it last settled.
        self._refused: list[pl.DataFrame] = []

    def histories(self) -> Sequence[History]:
        return [self._rows]

    def process(self, port: int, batch: Batch) -> Output:
        batch = yield from self._in_time(batch)
        if batch.retracts:
            found = yield from self._withdraw(self._rows, batch, self.floor(0))
            yield from self._rows.retractions(found)
        else:
            self._rows.add(self._rows.table(batch))
            yield batch

    def _in_time(self, batch: Batch) -> Generator[Rejects, None, Batch]:
        """A gap's results may be corrected beyond the horizon. A row that stays is not replaced."""
        if not (old := batch.time < self.floor(0)).any():
            return batch
        places = pl.DataFrame({KEY: batch.key_texts(), TIME: batch.time})
        if batch.retracts:
            self._refused.append(places.filter(old))
        elif self._refused:
            replaces = places.to_struct().is_in(pl.concat(self._refused).to_struct().implode())
            return (yield from batch.without({"late": replaces.to_numpy()}))
        return batch

    def settle(self, floors: Sequence[Floor]) -> Output:
        self._refused = []
        return super().settle(floors)

    def _settle(self, horizon: int) -> Output:
        self._rows.expire(horizon)
        self.settled = horizon
        yield from ()


class FinalRows(Ledger):
    """Holds rows back until nothing can retract them."""

    _count = 0

    def process(self, port: int, batch: Batch) -> Output:
        batch = yield from self._in_time(batch)
        if batch.retracts:
            yield from self._withdraw(self._rows, batch, self.floor(0))
        elif not len(batch):
            yield batch
        else:
            serials = pl.Series(_SERIAL, np.arange(self._count, self._count + len(batch)))
            self._rows.add(self._rows.table(batch).hstack([serials]))
            self._count += len(batch)

    def advance(self, watermark: int) -> Output:
        self.watermark = watermark
        if watermark == END:
            yield from self.release()

    def release(self) -> Output:
        return self._settle(END)

    def _settle(self, horizon: int) -> Output:
        for rows in self._rows.release(horizon):
            for some in rows.sort(_SERIAL).iter_slices(1 << 16):
                yield from self._rows.batches(some)
        self.settled = horizon

    def passed(self) -> int:
        return self.settled

    def renew(self) -> None:
        """Keep the rows through an edit: they are results not yet written, rather than history."""
        self.is_stale, self.complete_from = False, self.horizon

    def save(self) -> State:
        return super().save() | {"count": pl.DataFrame({"count": [self._count]})}

    def restore(self, state: State) -> None:
        super().restore(state)
        self._count = max(state["count"]["count"]) if "count" in state else 0
