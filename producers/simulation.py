"""Seeded sensors, a block of readings at a time."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

import numpy as np
import polars as pl

from streamjoin.kernels.arrays import Ints

_DAY = 86_400_000
_READINGS_A_BLOCK = 50_000
NEW_YEAR_2026 = 1_767_225_600_000


class Quantity(NamedTuple):
    mean: float
    # How far the daily cycle swings either way, and the hour (UTC) of its peak.
    swing: float
    peak: float
    noise: float
    low: float
    high: float


QUANTITIES = {
    "temperature": Quantity(21.0, 3.0, 15, 0.2, -40, 85),  # °C
    "humidity": Quantity(45.0, 10.0, 4, 1.0, 0, 100),  # % relative
    "air_quality": Quantity(18.0, 9.0, 8, 2.0, 0, 500),  # µg/m³ of PM2.5
}


def _scrambled(numbers: Ints) -> Ints:
    """53 bits that look random, and depend on nothing else."""
    bits = numbers.astype(np.uint64)
    for factor in (0x2545F4914F6CDD1D, 0x5851F42D4C957F2D, 0x2545F4914F6CDD1D):
        bits = ((bits ^ bits >> np.uint64(29)) + np.uint64(1)) * np.uint64(factor)
    return (bits >> np.uint64(11)).astype(np.int64)


@dataclass(frozen=True)
class Sensors:
    """An array of `per_room` sensors in each room. Rows are `room`, `sensor`, `ts` and `value`.

    Times are epoch milliseconds. The same settings always give the same rows in the same order.
    """

    quantity: str = "temperature"
    rooms: int = 4
    per_room: int = 1
    every: int = 1_000
    start: int = NEW_YEAR_2026
    seed: int = 0
    # A multiple of the quantity's usual noise.
    noise: float = 1.0
    # How far a sensor typically drifts in a day, in its own unit.
    drift: float = 0.0
    # The shares of readings that are lost, and that are sent twice.
    dropouts: float = 0.0
    duplicates: float = 0.0
    # Each reading arrives `delay` after it was taken, and up to `disorder` later still.
    delay: int = 0
    disorder: int = 0
    # The share of the time for which a sensor is offline, `outage` at a time. It keeps what it
    # reads meanwhile, and sends that when it is back.
    outages: float = 0.0
    outage: int = 600_000

    def __post_init__(self) -> None:
        if self.quantity not in QUANTITIES:
            raise ValueError(f"a quantity is one of {', '.join(QUANTITIES)}, not {self.quantity!r}")
        if min(self.rooms, self.per_room, self.every) < 1 or self.rooms * self.per_room > 10**7:
            raise ValueError("simulate from 1 to 10,000,000 sensors, that read at most every 1ms")
        if not (0 <= self.dropouts < 1 and 0 <= self.duplicates <= 1):
            raise ValueError("dropouts and duplicates are shares, from 0 to below 1")
        if not 0 <= self.outages <= 1 or self.outage < 1:
            raise ValueError("outages is a share from 0 to 1, and an outage lasts at least 1ms")
        if not min(self.noise, self.drift, self.delay, self.disorder, self.seed) >= 0:
            raise ValueError("noise, drift, delay, disorder and seed cannot be negative")

    def frame(self, rows: int) -> pl.DataFrame:
        """The first so many rows to arrive."""
        return pl.concat(self.blocks(rows)).drop("arrival", "room number")

    def blocks(self, rows: int | None = None) -> Iterator[pl.DataFrame]:
        """Rows in order of arrival, with the further columns `arrival` and `room number`."""
        left = math.inf if rows is None else rows
        on_the_way: list[pl.DataFrame] = []
        for block, until in self._taken():
            known = pl.concat([*on_the_way, block]).sort("arrival", maintain_order=True)
            arrived = known["arrival"].search_sorted(until + self.delay)
            yield known.head(int(min(arrived, left)))
            left, on_the_way = left - arrived, [known.slice(arrived)]
            if left <= 0:
                return

    def _sent_at(self, time: Ints, sensor: Ints) -> Ints:
        """Each sensor's time is cut in stretches, with its own offset, and some are outages."""
        if not self.outages:
            return time
        identity = _scrambled(sensor + _scrambled(np.array([self.seed + len(self.quantity)])))
        stretch, gone = np.divmod(time + identity % self.outage, self.outage)
        is_offline = _scrambled(identity + stretch) < self.outages * 2.0**53
        return np.where(is_offline, time - gone + self.outage, time)

    def _taken(self) -> Iterator[tuple[pl.DataFrame, int]]:
        """Each block of readings, and the time before which all have then been taken."""
        quantity, total = QUANTITIES[self.quantity], self.rooms * self.per_room
        random = np.random.default_rng([self.seed, list(QUANTITIES).index(self.quantity)])
        room = np.arange(total) // self.per_room
        names = pl.select(
            room=pl.format("room-{}", pl.Series(room + 1)),
            sensor=pl.format(
                self.quantity + "-{}", pl.Series(np.arange(total) % self.per_room + 1)
            ),
        )
        level = quantity.mean + random.normal(0, quantity.swing / 3, self.rooms)[room]
        level += random.normal(0, quantity.noise * self.noise, total)
        drift = random.normal(0, self.drift, total) / _DAY
        ticks = -(-_READINGS_A_BLOCK // total)
        for first in count(0, ticks):
            tick, sensor = np.divmod(np.arange(ticks * total), total)
            # Rooms take turns through the period; the sensors of one room read together.
            elapsed = (first + tick) * self.every + room[sensor] * self.every // self.rooms
            time = self.start + elapsed
            cycle = np.cos(2 * np.pi * (time % _DAY / _DAY - quantity.peak / 24))
            value = level[sensor] + quantity.swing * cycle + drift[sensor] * elapsed
            value += random.normal(0, quantity.noise * self.noise, len(time))
            copies = (random.random(len(time)) >= self.dropouts) * (
                1 + (random.random(len(time)) < self.duplicates)
            )
            sent = np.repeat(np.arange(len(time)), copies)
            columns = {
                "ts": time[sent],
                "value": value[sent].clip(quantity.low, quantity.high).round(2),
                "arrival": self._sent_at(time, sensor)[sent]
                + self.delay
                + random.integers(0, self.disorder + 1, len(sent)),
                "room number": room[sensor[sent]],
            }
            yield (
                names[sensor[sent]].hstack(pl.DataFrame(columns)),
                self.start + (first + ticks) * self.every,
            )
