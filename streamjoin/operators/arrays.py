"""The operators that, with `reduce`, make up `fuse`. Their rows are the key, SENSOR and `value`."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from streamjoin.data import columns, json_objects
from streamjoin.data.batch import KEY, TIME, Batch, Rejects, Unwritten
from streamjoin.formats import times
from streamjoin.formats.json import json_rows
from streamjoin.kernels.arrays import Ints
from streamjoin.operators.base import Operator, Output, Setup
from streamjoin.operators.values import BatchValues
from streamjoin.operators.waiting import InOrder
from streamjoin.plan.arrays import SENSOR
from streamjoin.sensors.merging import Merging, by_sensor
from streamjoin.sensors.scales import Scale, normalize
from streamjoin.windows.durations import END, START


class Readings(Operator):
    """Puts every input's readings in one shape.

    Without a `sensor` column, a sensor is named by its value column if there are several,
    and otherwise by its input.
    """

    def __init__(
        self,
        names: Sequence[str],
        keys: Sequence[Sequence[str]],
        sensor: str | None,
        values: Sequence[str],
        rules: Mapping[str, Collection[str]],
        setup: Setup,
    ) -> None:
        """`rules` has, for each kind of rule that a sensor must have, the sensors that do."""
        self._names, self._keys, self._sensor, self._values = names, keys, sensor, values
        self._key_text = setup.key_text
        self._rules, self._order_width = rules, max(setup.order_widths)

    def process(self, port: int, batch: Batch) -> Output:
        pairs = zip(self._keys[port], self._keys[0], strict=True)
        labels = [json_rows.column(batch.rows, own).alias(name) for own, name in pairs]
        order = np.pad(batch.order, ((0, 0), (0, self._order_width - batch.order.shape[1])))
        raw = Unwritten.of(batch.rows) if batch.raw is None else batch.raw
        for column in self._values:
            if self._sensor:
                sensors = self._key_text([json_rows.column(batch.rows, self._sensor)])
            else:
                name = column if len(self._values) > 1 else self._names[port]
                sensors = columns.repeated(name, len(batch))
            values = BatchValues(batch.rows)
            value = pl.Series("value", values.numbers(column), nan_to_null=True)
            faults = {f"no sensor: {self._sensor}": sensors.is_null().to_numpy()} | values.faults
            rows = pl.DataFrame([*labels, sensors.alias(SENSOR), value])
            readings = yield from replace(batch, rows=rows, order=order, raw=raw).without(faults)
            for rule, known in self._rules.items():
                ruled = readings.rows[SENSOR].is_in(list(known)).to_numpy()
                if not ruled.all():
                    yield from _by_name(f"no {rule}", readings.take(np.flatnonzero(~ruled)))
                    readings = readings.take(np.flatnonzero(ruled))
            yield readings


def _by_name(reason: str, batch: Batch) -> Output:
    """Reject every row, naming its sensor."""
    rejects = next(batch.without({reason: np.ones(len(batch), np.bool_)}))
    yield replace(rejects, details=batch.rows[SENSOR])


class Normalize(Operator):
    def __init__(self, scales: Mapping[str, Scale]) -> None:
        self._scales = scales

    def process(self, port: int, batch: Batch) -> Output:
        sensors, values = batch.rows[SENSOR].cast(pl.String), batch.rows["value"].cast(pl.Float64)
        scaled = pl.Series(
            "value", normalize(sensors, values.to_numpy(), self._scales), nan_to_null=True
        )
        yield replace(batch, rows=batch.rows.with_columns(scaled))


class Merge(InOrder):
    """One row for each array and instant, with `value` and `sensors`.

    If a reduce follows, there is instead a row for each sensor that had a value, so that the
    window can count them, and only the first holds the merged value.
    """

    def __init__(self, merging: Merging, tick: int, setup: Setup, *, reduced_later: bool) -> None:
        super().__init__(setup)
        self._merging, self._tick, self._reduced_later = merging, tick, reduced_later
        self._timezone, self.lag, self._since = setup.timezone, tick - 1, setup.since

    def passed(self) -> int:
        if self.watermark in (START, END):
            return self.watermark
        return self.watermark // self._tick * self._tick

    def pending(self) -> int:
        latest = self._waiting.pending()
        return latest if latest == START else latest + self.lag

    def process(self, port: int, batch: Batch) -> Output:
        instants: Ints = batch.time // self._tick * self._tick
        batch = yield from replace(batch, time=instants).on_time(
            instants + self.lag, self.watermark
        )
        self._waiting.add(batch)

    def advance(self, watermark: int) -> Output:
        self.watermark = watermark
        for batch in self._release(self.passed()):
            yield from self._merge(replace(batch, origin=None))

    def _merge(self, batch: Batch) -> Output:
        readings = batch.rows.select(
            "value", sensor=SENSOR, array=batch.key_texts(), instant=batch.time
        )
        sensors = by_sensor(readings)
        if self._merging.outliers:
            disagrees = sensors.select(self._merging.disagrees()).to_series()
            if disagrees.any():
                yield self._outliers(batch, sensors.filter(disagrees))
                sensors = sensors.filter(~disagrees)
        merged = self._merging.merge(sensors)
        if (overflowed := ~merged["value"].is_finite().fill_null(True)).any():
            lost = batch.take(merged["row"].filter(overflowed).to_numpy())
            yield from lost.without({"overflow: the merged value": np.ones(len(lost), np.bool_)})
            sensors = sensors.join(
                merged.filter(~overflowed), ["array", "instant"], "semi", maintain_order="left"
            )
            merged = merged.filter(~overflowed)
        if not self._reduced_later:
            result = batch.take(merged["row"].to_numpy())
            # In a window that began before an edit added it, nobody knows which sensors had values.
            unknown = (result.time <= self._since) & (merged["sensors"].to_numpy() == 0)
            counts = columns.without(merged["sensors"], unknown)
            rows = result.rows.drop(SENSOR).with_columns(merged["value"], counts)
            yield replace(result, rows=rows)
            return
        spread = sensors.join(
            merged.select("row", merged="value"), "row", "left", maintain_order="left"
        )
        named = pl.when(pl.col("value").is_not_null()).then(pl.col("sensor"))
        result = batch.take(spread["row"].to_numpy())
        values = spread.select(named.alias(SENSOR), value="merged")
        yield replace(result, rows=result.rows.with_columns(values))

    def _outliers(self, batch: Batch, outliers: pl.DataFrame) -> Rejects:
        rows = batch.take(outliers["row"].to_numpy()).rows.drop(SENSOR)
        shown = rows.with_columns(outliers["sensor"].alias(SENSOR.strip("()")), outliers["value"])
        if "window_end" not in shown:
            instants = outliers["instant"].to_numpy()
            shown = shown.with_columns(times.write("time", instants, batch.form, self._timezone))
        raw, where = (
            json_objects.encode(shown),
            pl.DataFrame({KEY: outliers["array"], TIME: outliers["instant"]}),
        )
        return Rejects("outlier", None, None, raw, details=outliers["sensor"], judged_at=where)
