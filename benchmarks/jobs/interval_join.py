"""The join that a user must write by hand for Faust and Bytewax, which have none."""

from itertools import product
from typing import Any

Row = dict[str, Any]
WITHIN_MS = 500


class SensorJoin:
    """One sensor's recent readings. Each input is in time order, but one may be far ahead."""

    def __init__(self, inputs: str) -> None:
        self._readings: dict[str, list[tuple[int, float]]] = {name: [] for name in inputs}
        self._latest = dict.fromkeys(inputs, 0)

    def add(self, name: str, row: Row) -> list[Row]:
        """Keeps a reading from the input `name`, and returns the results that it completes."""
        time = row["ts"]
        reading = (time, row["value"])
        self._latest[name] = time
        self._readings[name].append(reading)
        oldest_needed = min(self._latest.values()) - WITHIN_MS
        candidates = []
        for other, readings in self._readings.items():
            while readings and readings[0][0] < oldest_needed:
                del readings[0]
            if other == name:
                candidates.append([reading])
            else:
                candidates.append([each for each in readings if abs(each[0] - time) <= WITHIN_MS])
        return [
            self._result(row["sensor"], match)
            for match in product(*candidates)
            if max(match)[0] - min(match)[0] <= WITHIN_MS
        ]

    def _result(self, sensor: str, match: tuple[tuple[int, float], ...]) -> Row:
        result = {"sensor": sensor, "ts": max(match)[0]}
        for name, (time, value) in zip(self._readings, match, strict=True):
            result[f"{name}_ts"] = time
            result[f"{name}_value"] = value
        return result
