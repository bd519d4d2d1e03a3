"""What every operator is.

- `process` takes a batch; `advance` takes a watermark that never goes back. Both are generators,
  so that a large result comes in bounded batches, and must be run to their end.
- No row that an operator emits is earlier than the last `passed()` that it gave, except with
  `Setup.late_gaps`.
- A row counts in full or is rejected whole.
- Saved state shares no mutable memory with the operator, and says what it holds rather than how:
  keys by their text, and nothing that has expired. So saving and restoring also frees memory.
- That is the hot part. What an operator has evicted is in `Setup.state`, which saving and
  restoring leave alone.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import polars as pl

from streamjoin.data.batch import Batch, Rejects
from streamjoin.data.keys import KeyText, key_text
from streamjoin.kernels.arrays import Ints
from streamjoin.plan.schema import Schema
from streamjoin.state.store import StateStore
from streamjoin.windows.durations import START

Output = Iterator[Batch | Rejects]
State = dict[str, pl.DataFrame]

# A mistake in a job shows in this many rows; in fewer, it may be the rows that are wrong.
TRIAL_ROWS = 1_000
_LEAST_WORTH_TIDYING = 200_000


@dataclass
class Trials:
    """The expressions that have worked on a row, by digest: failures are then the rows' fault."""

    # Those that had when the task was stored. None, for all, if its checkpoint does not say.
    earlier: Collection[str] | None = ()
    passed: set[str] = field(default_factory=set)

    def has_passed(self, expression: str) -> bool:
        return self.earlier is None or expression in self.earlier

    def stored(self) -> list[str]:
        return sorted(self.passed.union(self.earlier or ()))


@dataclass(frozen=True)
class Setup:
    """What an operator needs to know about the job around it."""

    timezone: str = "UTC"
    # The width of `Batch.order` on each input.
    order_widths: tuple[int, ...] = ()
    inputs: tuple[Schema, ...] = ()
    key_text: KeyText = key_text
    # The column of its first input that `Batch.time` was read from, and so need not be read again.
    time_column: str | None = None
    # Whether an operator further on needs the order of our rows, our watermark, or our states.
    ranked: bool = False
    watched: bool = False
    rolled_up: bool = False
    # Whether the results of a gap may come behind the watermark, rather than hold it back.
    late_gaps: bool = False
    # Whether its task is the job's first, which has all rows of the steps that cannot be split.
    is_first: bool = True
    # Whether the input will end.
    bounded: bool = False
    # For a step that was added to a stored job: the latest event time that it may have missed.
    since: int = START
    # The same for aggregates that were added to it, by `plan.keyed.part_of` each.
    parts_since: Mapping[str, int] = field(default_factory=dict)
    # Whether it will be asked for early results.
    ticks: bool = True
    # None in a copy, which sees only some rows: all may be bad with no mistake in the job.
    trials: Trials | None = field(default_factory=Trials)
    state: StateStore = field(default_factory=StateStore)

    def times_of(self, batch: Batch) -> dict[str, Ints]:
        """The instants of the columns that have been read as times already."""
        return {self.time_column: batch.time} if self.time_column else {}


class Operator(ABC):
    watermark = START
    # How far `passed()` may trail the watermark, where that has a bound.
    lag = 0

    @abstractmethod
    def process(self, port: int, batch: Batch) -> Output: ...

    def advance(self, watermark: int) -> Output:
        self.watermark = watermark
        yield from ()

    def tick(self, now: int) -> Output:
        """Early results, if they are due at this time of day."""
        yield from ()

    def refresh(self, keys: pl.Series) -> None:  # noqa: B027
        """A correction has replaced these keys' state, so their early results are due again."""

    def forget(self, port: int) -> None:  # noqa: B027
        """Empty the table on this input."""

    def may_emit_from(self, time: int) -> None:  # noqa: B027
        """Later steps will take rows from this time on, though it has passed that."""

    def input_reached(self, time: int) -> None:  # noqa: B027
        """For timers: the latest time in its input so far, of any key and in any task."""

    def input_ended(self, port: int) -> None:  # noqa: B027
        """No more rows will come on this input. It is not always told."""

    def stale_tables(self) -> Sequence[int]:
        """The inputs whose tables were stored under another rule, and must be read anew."""
        return ()

    def passed(self) -> int:
        return self.watermark

    def pending(self) -> int:
        """The watermark at which all that it has been given so far would be emitted."""
        return START


class Stateful(Operator):
    # The width of `Batch.order` on its output.
    order_width = 0
    # The parts of its state of which every task has the same whole copy.
    broadcast: tuple[str, ...] = ()
    _held_when_tidied = 0

    @abstractmethod
    def save(self) -> State: ...

    @abstractmethod
    def restore(self, state: State) -> None:
        """Hold this state instead. `watermark` is already the one at which it was saved."""

    @abstractmethod
    def size(self) -> int:
        """About how many bytes its hot part holds."""

    def evict(self) -> None:
        """Move all that it can of its hot part into its state tables."""

    def swap(self, keys: pl.Series, state: State) -> bool:
        """Hold this for these keys, if it can without saving and restoring all the others."""
        return False

    def is_divisible(self) -> bool:
        """Whether copies of it, each with some of its keys, would emit at the same watermarks."""
        return False

    def held(self) -> int:
        """How many rows or keys it holds that `tidy` would free once they expire."""
        return 0

    def needed(self) -> int:
        """About how many of those have not expired, where that is quick to say."""
        return 0

    def tidy(self, *, now: bool = False) -> None:
        """Free what has expired, whenever that may be half of all: a constant cost for each row."""
        if now or self.held() > 2 * self._held_when_tidied + _LEAST_WORTH_TIDYING:
            if now or 3 * self.needed() < 2 * self.held():
                self.compact()
            self._held_when_tidied = self.held()

    def compact(self) -> None:
        """Hold only what has not expired."""
        self.restore(self.save())
