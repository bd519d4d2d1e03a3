"""What the steps that keep history have in common: the horizon, and starting it anew."""

from abc import abstractmethod
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import polars as pl

from streamjoin.data.batch import Batch, Rejects
from streamjoin.operators.base import Output, State, Stateful
from streamjoin.operators.corrections.rows import StreamHistory
from streamjoin.state.history import History
from streamjoin.windows.durations import END, START

# The names of its tables and of the parts of its saved state begin with this.
PREFIX = "history"
_META = f"{PREFIX} meta"


@dataclass(frozen=True)
class Keeping:
    chunk_bytes: int
    # For each input: whether it may retract.
    retracting: Sequence[bool]


class Floor(NamedTuple):
    """How far back an input is corrected: rows count from `taken`; history is from `kept`."""

    taken: int
    kept: int


class Remembering(Stateful):
    # Nothing before this is corrected any more, and no result before `settled` will change.
    horizon = settled = START
    # Its history is whole for corrections from this time on.
    complete_from = START
    # Whether its history is missing, or an edit has changed every output that it feeds.
    is_stale = False
    # How long before a late row its results may change, where that has a bound.
    spread = 0
    late_rows = 0

    def __init__(self, keeping: Keeping, streams: int) -> None:
        self._keeping = keeping
        self._floors = [START] * streams

    @property
    def has_corrections(self) -> bool:
        """Whether the next `advance` has keys to work out again."""
        return False

    @abstractmethod
    def histories(self) -> Sequence[History]: ...

    def chunks(self) -> list[tuple[int, float]]:
        """For each part of its history that expires whole: the time at which, and its bytes."""
        return [chunk for history in self.histories() for chunk in history.chunks()]

    def latest(self) -> int:
        """An upper bound on the times of the rows in its history."""
        return max(history.latest() for history in self.histories())

    def emitted_until(self) -> int:
        """An upper bound on the times of its results, and of any that a late row could add."""
        return max(self.watermark, self.latest() + 1)

    @abstractmethod
    def _settle(self, horizon: int) -> Output:
        """Let go of what is before the horizon, and move `settled` on."""

    def settle(self, floors: Sequence[Floor]) -> Output:
        """Move the horizon on and free the history behind it. Called after each `advance`."""
        pairs = zip(self._floors, floors, strict=True)
        self._floors = [max(before, floor.taken) for before, floor in pairs]
        horizon = min(self.watermark, *(floor.kept for floor in floors))
        if self.horizon < horizon and self.watermark < END:
            yield from self._settle(horizon)
            self.horizon = horizon

    def floor(self, port: int) -> int:
        """The earliest time at which it can still correct."""
        return max(min(self._floors[port], self.watermark), self.horizon, self.complete_from)

    def _withdraw(
        self, history: StreamHistory, batch: Batch, floor: int
    ) -> Generator[Rejects, None, pl.DataFrame | None]:
        """Take the retracted rows out of a history, and return them."""
        late = batch.time < floor
        batch = yield from batch.without({"late: a retraction": late})
        if not len(batch):
            return None
        found, unknown = history.withdraw(batch)
        # From a topic, it is of a row before the offset at which the job began.
        if batch.origin is None:
            # A step that an edit added never had the rows that earlier ones had emitted by then.
            is_old = self.complete_from > START
            reason = "late: a retraction" if is_old else "correction: its row is not known"
            yield from batch.rejected({reason: unknown})
        return found

    def renew(self) -> None:
        """Start the history anew."""
        for history in self.histories():
            history.clear()
        self.is_stale, self.complete_from = False, START

    def refuse_before(self, time: int) -> None:
        """Take no late row before this, since no later step could take what it would change."""
        for port, floor in enumerate(self._floors):
            # Of another step's correction it must take all or nothing, and so that step refuses.
            self._floors[port] = floor if self._keeping.retracting[port] else max(floor, time)

    def size(self) -> int:
        return sum(history.size() for history in self.histories())

    def evict(self) -> None:
        for history in self.histories():
            history.evict()

    def save(self) -> State:
        if self.complete_from == END:
            return {}
        times = {name: getattr(self, name) for name in ("horizon", "settled", "complete_from")}
        times |= {f"floor {port}": floor for port, floor in enumerate(self._floors)}
        state = {_META: pl.DataFrame([times])}
        for each in self.histories():
            state |= each.parts() if isinstance(each, StreamHistory) else {each.name: each.save()}
        return state

    def restore(self, state: State) -> None:
        if _META not in state or any(each.name not in state for each in self.histories()):
            self.is_stale, self.complete_from = True, END
            return
        meta = state[_META]
        self.horizon, self.settled = max(meta["horizon"]), min(meta["settled"])
        self.complete_from = max(meta["complete_from"])
        self._floors = [max(meta[f"floor {port}"]) for port in range(len(self._floors))]
        for each in self.histories():
            if isinstance(each, StreamHistory):
                each.restore_parts(state)
            else:
                each.restore(state[each.name])


class Correcting(Remembering):
    """Wraps an operator that knows nothing of late rows, and corrects its results."""

    inner: Stateful

    def is_divisible(self) -> bool:
        return self.inner.is_divisible() and self.complete_from < END
