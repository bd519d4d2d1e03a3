"""Seeded events of an auction site: of every 50, a person, three auctions and 46 bids."""

import shutil
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks.inputs import START_MS
from tools.broker import CACHE

TABLES = ("person", "auction", "bid")
EVENTS_PER_SECOND = 10_000
# Flink reads a file on one thread, so it gets each table's rows dealt out to a file for each.
PARTS = 2
_ROUND, _AUCTIONS, _AT_ONCE = 50, 3, 500_000
_OPEN_AUCTIONS, _ACTIVE_PEOPLE, _CHANNELS, _FIRST_ID = 100, 1_000, 10_000, 1_000
_NAMES = [
    f"{first} {last}"
    for first in ("Ada", "Bo", "Chen", "Dara", "Emil", "Femi", "Gita", "Hugo", "Ines", "Jun")
    for last in ("Abara", "Berg", "Costa", "Dietz", "Endo", "Frost", "Gill", "Haas", "Ito")
]
_CITIES = ["Boise", "Eugene", "Fresno", "Laramie", "Oakland", "Spokane", "Tacoma", "Tucson"]
_STATES = ["AZ", "CA", "ID", "OR", "WA", "WY"]
_HOT_CHANNELS = ["Google", "Facebook", "Baidu", "Apple"]


class _Events:
    def __init__(self, seed: int) -> None:
        self._random = random = np.random.default_rng(seed)
        self._letters = (
            random.integers(ord("a"), ord("z") + 1, 1 << 20, np.uint8).tobytes().decode()
        )
        count = _CHANNELS + len(_HOT_CHANNELS)
        self._channels = pl.Series([*_HOT_CHANNELS, *(f"channel-{n}" for n in range(_CHANNELS))])
        path = [self._text(count, 5) + "/" for _ in range(3)]
        known = (np.arange(count) >= len(_HOT_CHANNELS)) & (random.random(count) < 0.9)
        ids = "&channel_id=" + pl.Series(random.integers(1 << 30, size=count)).cast(str)
        query = "item.htm?query=1" + ids.set(pl.Series(~known), "")
        self._urls = "https://www.example.com/" + path[0] + path[1] + path[2] + query

    def _text(self, count: int, length: int) -> pl.Series:
        """Of about that length, from a pool of 50,000."""
        starts = self._random.integers(len(self._letters) // 2, size=min(count, 50_000))
        ends = starts + self._random.integers(length * 4 // 5, length * 6 // 5 + 1, len(starts))
        pool = pl.Series([self._letters[a:b] for a, b in zip(starts, ends, strict=True)], dtype=str)
        return pool if len(pool) == count else pool[self._random.integers(len(pool), size=count)]

    def _one_of(self, choices: list[str], count: int) -> pl.Series:
        return pl.Series(choices)[self._random.integers(len(choices), size=count)]

    def _prices(self, count: int) -> np.ndarray:
        return np.round(10 ** (self._random.random(count) * 6) * 100).astype(np.int64)

    def _recent(self, latest: np.ndarray, among: int, hot: float) -> np.ndarray:
        """A share goes to one hot id, which moves on by the hundred. A few are still to come."""
        first = np.maximum(latest - among, 0)
        any_one = self._random.integers(first, latest + 10)
        is_hot = self._random.random(len(latest)) < hot
        return _FIRST_ID + np.where(is_hot, latest // 100 * 100, any_one)

    def tables(self, numbers: np.ndarray) -> Iterator[pl.DataFrame]:
        place = numbers % _ROUND
        yield self._people(numbers[place == 0])
        yield self._auctions(numbers[(place > 0) & (place <= _AUCTIONS)])
        yield self._bids(numbers[place > _AUCTIONS])

    def _people(self, numbers: np.ndarray) -> pl.DataFrame:
        count = len(numbers)
        columns = {
            "id": _FIRST_ID + numbers // _ROUND,
            "name": self._one_of(_NAMES, count),
            "emailAddress": self._text(count, 7) + "@example.com",
            "creditCard": pl.Series(self._random.integers(10**15, 10**16, count)).cast(str),
            "city": self._one_of(_CITIES, count),
            "state": self._one_of(_STATES, count),
            "dateTime": _time(numbers),
            "extra": self._text(count, 135),
        }
        return pl.DataFrame(columns)

    def _auctions(self, numbers: np.ndarray) -> pl.DataFrame:
        count, first_bid = len(numbers), self._prices(len(numbers))
        lasting = self._random.integers(10, 2 * _OPEN_AUCTIONS * _ROUND // _AUCTIONS, count)
        columns = {
            "id": _FIRST_ID + numbers // _ROUND * _AUCTIONS + numbers % _ROUND - 1,
            "itemName": self._text(count, 12),
            "description": self._text(count, 50),
            "initialBid": first_bid,
            "reserve": first_bid + self._prices(count),
            "dateTime": _time(numbers),
            "expires": _time(numbers + lasting),
            "seller": self._recent(numbers // _ROUND, _ACTIVE_PEOPLE, 0.75),
            "category": self._random.integers(10, 15, count),
            "extra": self._text(count, 380),
        }
        return pl.DataFrame(columns)

    def _bids(self, numbers: np.ndarray) -> pl.DataFrame:
        count, hot = len(numbers), len(_HOT_CHANNELS)
        is_hot = self._random.random(count) < 0.5
        channel = self._random.integers(np.where(is_hot, 0, hot), hot + ~is_hot * _CHANNELS)
        latest_auction = numbers // _ROUND * _AUCTIONS + _AUCTIONS - 1
        columns = {
            "auction": self._recent(latest_auction, _OPEN_AUCTIONS, 0.5),
            "bidder": self._recent(numbers // _ROUND, _ACTIVE_PEOPLE, 0.75),
            "price": self._prices(count),
            "channel": self._channels[channel],
            "url": self._urls[channel],
            "dateTime": _time(numbers),
            "extra": self._text(count, 68),
        }
        return pl.DataFrame(columns)


def _time(numbers: np.ndarray) -> pl.Series:
    return pl.Series(START_MS + numbers * 1_000 // EVENTS_PER_SECOND).cast(pl.Datetime("ms"))


def write(folder: Path, events: int, seed: int = 0) -> None:
    """Each table as `NAME.jsonl`, the same in `NAME.parts/`, and for DuckDB in `NAME.parquet/`."""
    source = _Events(seed)
    with ExitStack() as stack:
        files = {}
        for name in TABLES:
            for kind in ("parts", "parquet"):
                (folder / f"{name}.{kind}").mkdir(parents=True)
            paths = [f"{name}.jsonl", *(f"{name}.parts/{part}.jsonl" for part in range(PARTS))]
            files[name] = [stack.enter_context((folder / each).open("wb")) for each in paths]
        for at in range(0, events, _AT_ONCE):
            made = source.tables(np.arange(at, min(at + _AT_ONCE, events)))
            for name, rows in zip(TABLES, made, strict=True):
                rows.write_parquet(folder / f"{name}.parquet/{at}.parquet", compression="lz4")
                rows = rows.with_columns(pl.col(pl.Datetime).dt.to_string("%F %T%.3f"))
                whole, *parts = files[name]
                rows.write_ndjson(whole)
                for part, file in enumerate(parts):
                    rows.gather_every(PARTS, part).write_ndjson(file)


def folder_of(events: int) -> Path:
    """Made once, and kept."""
    folder = CACHE / "nexmark" / str(events)
    if not (folder / "finished").exists():
        shutil.rmtree(folder, ignore_errors=True)
        write(folder, events)
        (folder / "finished").touch()
    return folder
