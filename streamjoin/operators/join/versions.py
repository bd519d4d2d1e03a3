"""A table that follows time: a row meets the version that was in force at its event time.

Each message key has versions, whose times of force leave no gap: a version holds from its stamp
until the next, and the first from the beginning. Of two with one stamp, the later is in force,
and the other only once that is retracted. A tombstone is a version that no row meets.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import polars as pl

from streamjoin.data import columns
from streamjoin.data.batch import KEY, OURS, TIME, Batch
from streamjoin.data.keys import Keys
from streamjoin.kernels.arrays import Flags, Ints, argsort, ranges
from streamjoin.operators.base import State
from streamjoin.operators.join.store import RESULTS_AT_ONCE
from streamjoin.operators.join.tables import JOIN_KEY, MESSAGE_KEY, Table, TableRows
from streamjoin.operators.multiset import Multiset, identities
from streamjoin.state.history import History, Ranges
from streamjoin.state.store import StateStore
from streamjoin.windows.durations import END, SECOND, START

_STAMP, _FROM, _UNTIL, _NEW = (OURS + name for name in ("stamp", "from", "until", "new"))
# Arrays of which of the rows that look, and which of the table's it meets.
Pairs = Iterator[tuple[Ints, Ints]]
# Replaced versions are found by the time at which they end. They are kept apart by how long they
# were in force, so that a search knows how far ahead to look: past 16 versions a key at most.
_LENGTHS = [2 * SECOND * 16**n for n in range(5)]


class Versions:
    def __init__(self, state: StateStore, name: str, latest: Table) -> None:
        """`latest` is given each message key's last version."""
        self._latest = latest
        # TIME is the last instant in force. By join key, those that have been replaced; and by
        # message key, all but the last tombstones, whose TIME is their stamp so that they expire.
        self._past = [History(state, f"{name} past {most}") for most in _LENGTHS]
        self._past.append(History(state, f"{name} past"))
        self._all = History(state, f"{name} versions", merged=True)
        self._deleted = History(state, f"{name} deleted")
        self._histories = *self._past, self._all, self._deleted
        self._times = f"{name} times"
        self.names = (*(each.name for each in self._histories), self._times)
        # No version is known for times before the first, and none has begun after the second.
        self._horizon = self._changed = START

    def update(self, batch: Batch) -> Ranges | None:
        """Returns the join keys and times whose rows may now meet something else."""
        if not len(batch):
            self._latest.update(batch)
            return None
        keys = batch.key_texts()
        owners = batch.rows.get_column(MESSAGE_KEY, default=keys).alias(MESSAGE_KEY)
        new = batch.rows.with_columns(owners, keys.alias(JOIN_KEY), pl.Series(_STAMP, batch.time))
        # The version before one that is retracted holds for longer.
        since = batch.time - batch.retracts
        old = self._take_affected(Ranges.around(owners, since, np.full(len(batch), END)))
        if batch.retracts:
            touched = self._without(columns.concat(old), new) if old else None
        else:
            touched = _in_force(columns.concat([*old, new.with_columns(pl.lit(True).alias(_NEW))]))
            self._store(touched.drop(_NEW))
        if touched is None:
            return None
        is_new = pl.col(_NEW).is_not_null()
        changed = touched.select(
            JOIN_KEY,
            pl.col(_FROM).filter(is_new).min().over(MESSAGE_KEY),
            pl.col(_UNTIL).filter(is_new).max().over(MESSAGE_KEY),
        ).drop_nulls()
        return Ranges.around(changed[JOIN_KEY], *(changed[n].to_numpy() for n in (_FROM, _UNTIL)))

    def _without(self, versions: pl.DataFrame, retracted: pl.DataFrame) -> pl.DataFrame:
        """Store all but the retracted versions. Returns them all, with those marked as new."""

        def named(rows: pl.DataFrame) -> pl.Series:
            return identities(rows.rename({MESSAGE_KEY: KEY, _STAMP: TIME}))

        gone = pl.Series(Multiset(named(retracted)).match(named(versions)))
        # If the first goes, the next holds from the beginning.
        left = versions.with_columns(pl.col(_FROM).min().over(MESSAGE_KEY)).filter(~gone)
        nothing = np.zeros((len(versions), 1), np.int64)
        no_key = columns.repeated(None, len(versions), pl.String)
        self._latest.update(Batch(versions[[MESSAGE_KEY]], nothing[:, 0], nothing, no_key))
        if len(left):
            self._store(_in_force(left))
        return versions.with_columns(pl.when(gone).then(True).alias(_NEW))

    def _take_affected(self, owners: Ranges) -> list[pl.DataFrame]:
        """Move out the versions that are in force at the new ones' stamps, or later."""
        taken = self._all.take(owners), self._deleted.take(Ranges(owners.keys))
        old = [
            rows.sort(_UNTIL, maintain_order=True).drop(KEY, TIME)
            for rows in taken
            if rows is not None
        ]
        for rows in old[:1]:
            if len(past := rows.filter(pl.col(JOIN_KEY).is_not_null(), pl.col(_UNTIL) < END)):
                self._remove_past(past)
        return old

    def _remove_past(self, past: pl.DataFrame) -> None:
        def named(rows: pl.DataFrame) -> pl.Series:
            return rows[_UNTIL].cast(pl.String) + " " + rows[MESSAGE_KEY]

        def among(rows: pl.DataFrame) -> Flags:
            return columns.flags(named(rows).is_in(named(past).implode()))

        until = past[_UNTIL].to_numpy()
        ends = Ranges.around(past[JOIN_KEY], until - 1, until)
        for each in filter(None, self._past):
            each.take(ends, among)

    def _store(self, versions: pl.DataFrame) -> None:
        def under(key: str, time: pl.Expr, where: pl.Expr) -> pl.DataFrame:
            return versions.filter(where).with_columns(pl.col(key).alias(KEY), time.alias(TIME))

        is_last, is_row = pl.col(_UNTIL) == END, pl.col(JOIN_KEY).is_not_null()
        replaced = is_row & ~is_last & (pl.col(_FROM) < pl.col(_UNTIL))
        past = under(JOIN_KEY, pl.col(_UNTIL) - 1, replaced)
        # Unsigned, since a first version's length does not fit otherwise.
        lengths = past[_UNTIL].to_numpy().view(np.uint64) - past[_FROM].to_numpy().view(np.uint64)
        classes = np.array(_LENGTHS, np.uint64).searchsorted(lengths)
        for each in np.flatnonzero(np.bincount(classes)):
            self._past[each].add(columns.take(past, columns.index(np.flatnonzero(classes == each))))
        self._all.add(under(MESSAGE_KEY, pl.col(_UNTIL) - 1, is_row | ~is_last))
        self._deleted.add(under(MESSAGE_KEY, pl.col(_STAMP), is_last & ~is_row))
        self._changed = max(self._changed, int(versions[_FROM].to_numpy().max()))
        last = versions.filter(is_last)
        nothing = np.zeros((len(last), 1), np.int64)
        rows = last.drop(JOIN_KEY, _STAMP, _UNTIL)
        self._latest.update(Batch(rows, nothing[:, 0], nothing, last[JOIN_KEY]))

    def meeting(self, keys: pl.Series, times: Ints) -> tuple[TableRows, Pairs] | None:
        """For rows of these keys and times. None if all meet the latest versions."""
        times = np.maximum(times, self._horizon)
        if times.min(initial=END) >= self._changed:
            return None
        wanted = Ranges.around(keys, times, times)
        latest = self._latest.holding(wanted.keys).live(wanted.keys)
        rows = columns.concat([latest, *self._replaced(wanted)])
        rows = rows.drop(MESSAGE_KEY, strict=False)
        begins, ends = (
            rows.get_column(name, default=columns.repeated(None, len(rows), pl.Int64))
            .fill_null(bound)
            .to_numpy()
            for name, bound in ((_FROM, START), (_UNTIL, END))
        )
        held = TableRows()
        held.add(rows)
        return held, _pairs(keys, times, rows[JOIN_KEY], begins, ends)

    def _replaced(self, wanted: Ranges) -> Iterator[pl.DataFrame]:
        """At least the past versions in force from each key's low time to its high one."""
        for history, most in zip(self._past, [*_LENGTHS, None], strict=True):
            high = END if most is None else np.minimum(wanted.high, END - most) + most
            rows = history.read(Ranges(wanted.keys, wanted.low, high)) if history else None
            if rows is not None:
                yield rows.drop(KEY, TIME, _STAMP)

    def expire(self, before: int) -> None:
        if before > self._horizon:
            self._horizon = before
            for each in self._histories:
                each.expire(before)

    def clear(self) -> None:
        for each in self._histories:
            each.clear()
        self._horizon = self._changed = START

    def size(self) -> int:
        return sum(each.size() for each in self._histories)

    def evict(self) -> None:
        for each in self._histories:
            each.evict()

    def save(self) -> State:
        times = pl.DataFrame({"horizon": [self._horizon], "changed": [self._changed]})
        return {each.name: each.save() for each in self._histories} | {self._times: times}

    def restore(self, state: State) -> None:
        self._horizon, self._changed = state[self._times].row(0)
        for each in self._histories:
            each.restore(state.get(each.name, pl.DataFrame()))


class JoinTables:
    """All of a join's tables, by their number among them."""

    def __init__(self, state: StateStore, count: int, follows_time: Sequence[bool]) -> None:
        self._state = state
        self.latest = [Table(state, f"table {i}") for i in range(count)]
        self._versions = {
            i: Versions(state, f"table {i}", self.latest[i])
            for i, follows in enumerate(follows_time)
            if follows
        }
        # Of their state tables, and of the parts of their saved state.
        self.names = (
            *(name for name in state.tables if name.startswith("table")),
            *(name for each in self._versions.values() for name in each.names),
        )
        # Those that were stored under the other rule.
        self.stale: set[int] = set()

    def update(self, number: int, batch: Batch) -> Ranges | None:
        if number in self._versions:
            return self._versions[number].update(batch)
        if not batch.retracts:
            self.latest[number].update(batch)
        return None

    def meeting(self, number: int, keys: pl.Series, times: Ints) -> tuple[TableRows, Pairs]:
        if number in self._versions and (met := self._versions[number].meeting(keys, times)):
            return met
        held = self.latest[number].holding(keys)
        return held, held.look_up(keys)

    def expire(self, before: int, *, but: Sequence[int]) -> None:
        for number, each in self._versions.items():
            if number not in but:
                each.expire(before)

    def clear(self, number: int) -> None:
        self.latest[number].clear()
        if number in self._versions:
            self._versions[number].clear()
        for name, table in self._state.tables.items():
            if name.startswith(f"table {number} "):
                table.clear()
        self.stale.discard(number)

    def size(self) -> int:
        return sum(each.size() for each in self.latest) + sum(
            each.size() for each in self._versions.values()
        )

    def evict(self) -> None:
        for table in self.latest:
            table.evict()
        for versions in self._versions.values():
            versions.evict()

    def save(self) -> State:
        state = {f"table {i}": table.save() for i, table in enumerate(self.latest)}
        for number, versions in self._versions.items():
            state |= {} if number in self.stale else versions.save()
        return state

    def restore(self, state: State) -> None:
        for i, table in enumerate(self.latest):
            table.restore(state[f"table {i}"])
            if (f"table {i} times" in state) != (i in self._versions):
                self.stale.add(i)
            elif i in self._versions:
                self._versions[i].restore(state)


def _in_force(versions: pl.DataFrame) -> pl.DataFrame:
    """With the times of force of each message key's versions, which are given as they came."""
    if _FROM not in versions:
        versions = versions.with_columns(pl.lit(None, pl.Int64).alias(_FROM))
    stamp, begins = pl.col(_STAMP), pl.col(_FROM)
    # Unless those that were known include the first, earlier ones lie before these.
    has_first = (begins.min().fill_null(START) == START).over(MESSAGE_KEY)
    until = stamp.shift(-1).over(MESSAGE_KEY).fill_null(END)
    versions = versions.sort(_STAMP, maintain_order=True).with_columns(until.alias(_UNTIL))
    is_first = has_first & (stamp == stamp.min().over(MESSAGE_KEY)) & (stamp < pl.col(_UNTIL))
    return versions.with_columns(pl.when(is_first).then(START).otherwise(stamp).alias(_FROM))


def _pairs(keys: pl.Series, times: Ints, owners: pl.Series, begins: Ints, ends: Ints) -> Pairs:
    """Each version finds its stretch of the rows, sorted by key and time."""
    known, instants = Keys(), np.unique(times)
    firsts = known.number(keys) * (len(instants) + 1)
    places = firsts + np.searchsorted(instants, times)
    order = argsort(places)
    firsts, places = known.number(owners) * (len(instants) + 1), places[order]
    low, high = (places.searchsorted(firsts + instants.searchsorted(at)) for at in (begins, ends))
    rows, versions = ranges(low, high - low)
    rows = order[rows]
    back = argsort(rows)
    for at in range(0, len(back), RESULTS_AT_ONCE):
        some = back[at : at + RESULTS_AT_ONCE]
        yield rows[some], versions[some]
