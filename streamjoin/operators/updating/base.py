"""What the updating operators share: when they work, and finding their rows again.

All their state is in state tables. A step's rows wait for its `advance`, so that each key changes
once a step, and what is emitted depends on nothing but the steps.
"""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby

import numpy as np
import polars as pl

from streamjoin.data import columns
from streamjoin.data.batch import KEY, OURS, TIME, Batch, no_order
from streamjoin.data.keys import Keys, murmur2
from streamjoin.errors import RunError
from streamjoin.kernels.arrays import Flags, Ints
from streamjoin.operators.base import Output, Setup, State, Stateful
from streamjoin.operators.multiset import Multiset, identities
from streamjoin.plan import updating
from streamjoin.state.table import Lookup, StateTable, key_spans
from streamjoin.windows.durations import END

# A stored row's event time. Its TIME is what a retraction finds it by.
EVENT_TIME = OURS + "event time"
_PORT, _RETRACTS = OURS + "port", OURS + "retracts"
RESULTS_AT_ONCE = 1 << 16


class UpdatingOperator(Stateful):
    def __init__(self, node: updating.Updating, setup: Setup) -> None:
        self.setup, self.holds = setup, node.holds
        # Whether it keeps what it needs to take retractions. Once it has, it always does.
        self.retractable, self._text = node.takes_retractions, f"{node.kind} ({node.text})"
        self.form: str | None = None
        self._waiting: list[tuple[int, Batch]] = []

    @abstractmethod
    def take(self, port: int, batch: Batch) -> Output:
        """Rows, or retractions, in the order in which they came."""

    def commit(self) -> Output:
        """Put all that it has taken in its tables, and unless it `holds`, emit what has changed."""
        yield from ()

    def finish(self) -> Output:
        """The results of an operator that `holds` them."""
        yield from ()

    def process(self, port: int, batch: Batch) -> Output:
        self.form = self.form or batch.form
        if self.holds:
            yield from self.take(port, batch)
        else:
            self._waiting.append((port, batch))

    def advance(self, watermark: int) -> Output:
        ending, self.watermark = watermark == END > self.watermark, watermark
        if self._waiting:
            waiting, self._waiting = self._waiting, []
            for port, batch in waiting:
                yield from self.take(port, batch)
            yield from self.commit()
        if ending and self.holds:
            yield from self.finish()
            for table in self.setup.state.tables.values():
                table.clear()

    def size(self) -> int:
        return 0

    def evict(self) -> None:
        if self.holds:
            list(self.commit())

    def results(self, rows: pl.DataFrame, keys: pl.Series | None, *, retracts: bool) -> Output:
        whole = Batch(rows, np.zeros(len(rows), np.int64), no_order(len(rows)), keys, self.form)
        for at in range(0, max(len(rows), not retracts), RESULTS_AT_ONCE):
            yield replace(whole.slice(at, at + RESULTS_AT_ONCE), retracts=retracts)

    def save(self) -> State:
        waiting = [
            batch.to_table().with_columns(
                pl.lit(port).alias(_PORT), pl.lit(batch.retracts).alias(_RETRACTS)
            )
            for port, batch in self._waiting
        ]
        meta = {"retractable": [self.retractable], "form": pl.Series([self.form], dtype=pl.String)}
        nothing = pl.DataFrame(schema={KEY: pl.String})
        return {"meta": pl.DataFrame(meta), "waiting": columns.concat(waiting or [nothing])}

    def restore(self, state: State) -> None:
        retractable = bool(state["meta"]["retractable"].all())
        if self.retractable and not retractable:
            raise RunError(
                f"the input of {self._text} now has retractions, and it has not kept the rows that "
                "they name: give the job --correct-for 0, or reset it"
            )
        self.retractable = retractable
        self.form = next(iter(state["meta"]["form"].drop_nulls()), None)
        self._waiting, rows, at = [], state["waiting"], 0
        for (port, retracts), run in groupby(rows[_PORT, _RETRACTS].rows() if len(rows) else ()):
            length = len(list(run))
            batch = Batch.from_table(rows[at : at + length])
            self._waiting.append((port, replace(batch, retracts=retracts)))
            at += length


def append(table: StateTable, rows: pl.DataFrame) -> None:
    table.append(rows)
    table.catch_up()


def taken(table: StateTable, keys: pl.Series, times: Ints | None = None) -> pl.DataFrame | None:
    """Move out the rows of these keys, or only those of each one's time."""
    if not (table and len(keys)):
        return None
    lookup = Lookup(keys) if times is None else Lookup(keys, times, times + 1)
    return _some(table.of_keys(lookup).take(lambda rows: _among(rows[KEY], keys)))


def _among(found: pl.Series, wanted: pl.Series) -> Flags:
    """Which rows are really wanted: a lookup also brings keys that only share their hash."""
    known = Keys()
    known.number(wanted)
    count = known.count
    return known.number(found) < count


def _some(rows: pl.DataFrame | None) -> pl.DataFrame | None:
    return rows if rows is not None and len(rows) else None


def pieces(table: StateTable) -> Iterator[pl.DataFrame]:
    """All its rows, some whole keys at a time."""
    found = (table.between(keys=span).read() for span in key_spans([table]))
    return (rows for rows in found if rows is not None)


def stacked(frames: Sequence[pl.DataFrame | None]) -> pl.DataFrame | None:
    found = [rows for rows in frames if rows is not None and len(rows)]
    return columns.concat(found) if found else None


def own_columns(table: pl.DataFrame) -> pl.DataFrame:
    return columns.frame((each for each in table if not each.name.startswith(OURS)), len(table))


def stored_identities(table: pl.DataFrame) -> pl.Series:
    timed = own_columns(table).hstack([table[KEY], table[EVENT_TIME].alias(TIME)])
    return identities(timed)


class Rows:
    """Whole rows by key, in which a retraction finds its row without reading the key's others."""

    def __init__(
        self, table: StateTable, identify: Callable[[pl.DataFrame], pl.Series] = stored_identities
    ) -> None:
        """`identify` gives the text that a retraction has in common with its row."""
        self.table, self._identify = table, identify

    @staticmethod
    def of(batch: Batch, *, retractable: bool) -> pl.DataFrame:
        """The batch as it would be kept."""
        table = batch.to_table().rename({TIME: EVENT_TIME})
        digests = (
            murmur2(stored_identities(table)) if retractable else np.zeros(len(batch), np.int64)
        )
        return table.hstack([pl.Series(TIME, digests)])

    @staticmethod
    def batch(table: pl.DataFrame) -> Batch:
        return Batch.from_table(table.drop(TIME).rename({EVENT_TIME: TIME}))

    def add(self, rows: pl.DataFrame | None) -> None:
        if rows is not None:
            append(self.table, rows)

    def withdraw(self, retracted: pl.DataFrame) -> pl.DataFrame | None:
        """Move out a row for each retraction that has one."""
        if not (self.table and len(retracted)):
            return None
        digests, wanted = retracted[TIME].to_numpy(), Multiset(self._identify(retracted))
        found = self.table.of_keys(Lookup(retracted[KEY], digests, digests + 1))
        return _in_order(_some(found.take(lambda rows: wanted.match(self._identify(rows)))))

    def read(self, keys: pl.Series) -> pl.DataFrame | None:
        rows = self.table.of_keys(Lookup(keys)).read() if self.table and len(keys) else None
        return None if rows is None else _in_order(_some(rows.filter(_among(rows[KEY], keys))))

    def take(self, keys: pl.Series) -> pl.DataFrame | None:
        return _in_order(taken(self.table, keys))


def _in_order(rows: pl.DataFrame | None) -> pl.DataFrame | None:
    """A key's rows, whichever segments they lay in. Those of one TIME are in order already."""
    if rows is None or rows[TIME].is_sorted():
        return rows
    return rows.sort(TIME, maintain_order=True)
