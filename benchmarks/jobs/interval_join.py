"""The join that a user must write by hand for Faust and Bytewax, which have none."""

from bisect import bisect_left, insort
from itertools import product
from typing import Any

Row = dict[str, Any]
# The time in milliseconds, the time as it was written, and the value.
Reading = tuple[int, int | str, float]
WITHIN_MS = 500


class SensorJoin:
    """One sensor's recent readings, in time order. One input may be far ahead of another."""

    def __init__(self, inputs: str, lateness_ms: int = 0) -> None:
        self._readings: dict[str, list[Reading]] = {name: [] for name in inputs}
        self._latest = dict.fromkeys(inputs, 0)
        self._kept_ms = WITHIN_MS + lateness_ms

    def add(self, name: str, sensor: str, reading: Reading) -> list[Row]:
        """Keeps a reading from the input `name`, and returns the results that it completes."""
        time = reading[0]
        self._latest[name] = max(self._latest[name], time)
        insort(self._readings[name], reading)
        oldest_needed = min(self._latest.values()) - self._kept_ms
        candidates = []
        for other, readings in self._readings.items():
            while readings and readings[0][0] < oldest_needed:
                del readings[0]
            if other == name:
                candidates.append([reading])
            else:
                first = bisect_left(readings, (time - WITHIN_MS,))
                candidates.append(readings[first : bisect_left(readings, (time + WITHIN_MS + 1,))])
        return [
            self._result(sensor, match)
            for match in product(*candidates)
            if max(match)[0] - min(match)[0] <= WITHIN_MS
        ]

    def _result(self, sensor: str, match: tuple[Reading, ...]) -> Row:
        result = {"sensor": sensor, "ts": max(match)[1]}
        for name, (_, time, value) in zip(self._readings, match, strict=True):
            result[f"{name}_ts"] = time
            result[f"{name}_value"] = value
        return result
