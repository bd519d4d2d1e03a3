"""The operator of `process`: a user's function of each key's rows, timers and state."""

from bisect import bisect_right
from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np
import polars as pl

from streamjoin.data import columns
from streamjoin.data.batch import OURS, Batch
from streamjoin.errors import RunError
from streamjoin.kernels.arrays import Ints, argsort
from streamjoin.operators.base import Setup
from streamjoin.operators.keyed.calls import Calls, Rows
from streamjoin.operators.keyed.timers import EventOperator, Made
from streamjoin.plan import events
from streamjoin.sensors.events import NO_TIMER

_STATE, _TIMERS = OURS + "state", OURS + "timers"
# What Python takes for a key's objects, and how much larger its values are than when stored.
_KEY_BYTES, _EXPANSION = 300, 4
_SAMPLES = 8


def _plain(value: object) -> object:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    raise TypeError(f"a {type(value).__name__} cannot be stored")


class Process(EventOperator):
    """State is stored as MessagePack, and read back by the types of its dataclass's fields."""

    def __init__(self, node: events.Process, setup: Setup) -> None:
        self._function, self._kind = node.function, node.state
        self._name = getattr(node.function, "__name__", "your function")
        self._encode = msgspec.msgpack.Encoder(enc_hook=_plain).encode
        self._decode: Callable[[bytes], Any] = msgspec.msgpack.Decoder(node.state).decode
        self._decode_timers = msgspec.msgpack.Decoder(dict[str, int]).decode
        self._state_bytes = 0
        super().__init__(node, setup, node.key)

    def _clear(self) -> None:
        super()._clear()
        self._states: list[Any] = []
        self._timers: list[dict[str, int]] = []

    def _reserve(self, count: int) -> None:
        super()._reserve(count)
        new = range(len(self._states), count)
        self._states += [self._kind() for _ in new]
        self._timers += [{} for _ in new]

    def _on_rows(self, batch: Batch, keys: Ints) -> Made:
        together = argsort(keys)
        starts = np.flatnonzero(np.diff(keys[together], prepend=-1))
        calls = Calls(batch.take(together), self.labels, self._setup.timezone)
        keys, times = keys[together[starts]], calls.times
        bounds = [*starts.tolist(), len(times)]
        for key, start, end in zip(keys.tolist(), bounds, bounds[1:], strict=False):
            timers = self._timers[key]
            while start < end:
                stop = bisect_right(times, min(timers.values()), start, end) if timers else end
                self._call(Rows(calls, key, timers, start, stop), key)
                start = stop
        return self._made(calls, keys)

    def _on_timers(self, keys: Ints, until: int) -> Made:
        calls = Calls(self._header, self.labels, self._setup.timezone)
        for key in keys.tolist():
            timers = self._timers[key]
            while timers and min(timers.values()) < until:
                self._call(Rows(calls, key, timers, 0, 0), key)
        return self._made(calls, keys)

    def _call(self, rows: Rows, key: int) -> None:
        try:
            if (result := self._function(rows, self._states[key])) is not None:
                rows.emit(result)
        except Exception as error:
            of = "".join(f", {name} {value!r}" for name, value in rows.key.items())
            at = rows.now.isoformat()
            raise RunError(f"{self._name} raised {error!r} at {at}{of}") from error

    def _made(self, calls: Calls, keys: Ints) -> Made:
        """The events that the calls for these keys have emitted."""
        timers = map(self._timers.__getitem__, keys.tolist())
        self._due[keys] = [min(each.values()) if each else NO_TIMER for each in timers]
        # Storing a few also shows a state that cannot be stored, long before a snapshot would.
        if sample := self._stored(keys[:: len(keys) // _SAMPLES + 1]):
            self._state_bytes = sum(map(len, sample)) // len(sample)
        calls.flush()
        rows = columns.concat([*map(columns.untyped, calls.frames)] or [pl.DataFrame()])
        return Made(np.array(calls.keys, np.int64), np.array(calls.event_times, np.int64), rows)

    def _stored(self, keys: Ints) -> list[bytes]:
        try:
            stored = [self._encode(self._states[key]) for key in keys.tolist()]
            for each in stored:
                self._decode(each)
        except (TypeError, OverflowError, msgspec.MsgspecError) as error:
            raise RunError(
                f"the state of {self._name} does not fit the types that "
                f"{self._kind.__name__} declares, and so cannot be stored: {error}"
            ) from None
        return stored

    def _columns(self, keys: Ints) -> list[pl.Series]:
        timers = [self._encode(self._timers[key]) for key in keys.tolist()]
        own = {_STATE: self._stored(keys), _TIMERS: timers}
        return [
            *super()._columns(keys),
            *(pl.Series(n, each, pl.Binary) for n, each in own.items()),
        ]

    def _load_columns(self, keys: Ints, table: pl.DataFrame) -> None:
        super()._load_columns(keys, table)
        try:
            for key, state, timers in zip(
                keys.tolist(), table[_STATE], table[_TIMERS], strict=True
            ):
                self._states[key] = self._decode(state)
                self._timers[key] = self._decode_timers(timers)
        except msgspec.ValidationError as error:
            raise RunError(
                f"the stored state of {self._name} does not fit {self._kind.__name__} as it now "
                f"is: {error}. Give a field whose type has changed a new name"
            ) from None

    def size(self) -> int:
        return super().size() + len(self._states) * (_KEY_BYTES + _EXPANSION * self._state_bytes)
