"""SenML (RFC 8428) in JSON: a row for each record of a pack, with its base fields resolved."""

from dataclasses import replace

import numpy as np
import polars as pl

from streamjoin.data import columns, numbers
from streamjoin.formats.decoded import Decoded, merged
from streamjoin.kernels.arrays import Ints

_BASES = ("bn", "bt", "bu", "bv", "bs", "bver")
# A time below this many seconds counts from when the pack was sent.
_RELATIVE = 2**28
_VERSION = 10


def resolved(packs: Decoded, stamps: Ints | None) -> Decoded:
    """`stamps` are the messages' times in milliseconds, if they have any."""
    names = list(dict.fromkeys(["n", "t", "u", "v", *packs.names, *_BASES, "s"]))
    rows, message = packs.take(names, 0, len(packs)), packs.message
    firsts = np.searchsorted(message, message)
    # A record of only base fields is none.
    is_row = np.any([c.is_not_null().to_numpy() for c in rows if c.name not in _BASES], axis=0)
    faulty = np.zeros(len(rows), np.bool_)

    def in_force(name: str) -> pl.Series:
        given = np.where(rows[name].is_null().to_numpy(), -1, np.arange(len(rows)))
        latest = np.maximum.accumulate(given)
        return columns.without(rows[name].gather(latest.clip(0)), latest < firsts)

    def number(column: pl.Series) -> pl.Series:
        read, unfit = columns.exact(column)
        faulty[unfit] = True
        return read

    def based(name: str) -> pl.Series:
        """Only a record that has it gets its base."""
        total = _sum(number(rows[name]), number(in_force(f"b{name}")))
        return columns.to_json(columns.without(total, rows[name].is_null().to_numpy())).alias(name)

    time = _sum(number(rows["t"]), number(in_force("bt")))
    name = columns.text(in_force("bn")).fill_null("") + columns.text(rows["n"]).fill_null("")
    unit = columns.to_json(rows["u"]).fill_null(columns.to_json(in_force("bu")))
    time = _absolute(time, None if stamps is None else stamps[message])
    rows = rows.with_columns(based("v"), based("s"), n=columns.to_json(name), t=time, u=unit)
    # A reader must refuse a later version, and a field whose name ends in _ that it does not know.
    faulty |= columns.flags(numbers.floats(number(rows["bver"])) > _VERSION)
    for each in (name for name in packs.names if name.endswith("_")):
        faulty |= rows[each].is_not_null().to_numpy()
    refused = np.unique(message[faulty])
    kept = [n for n in names if n not in _BASES and (n in packs.names or n in names[:4])]
    made = replace(Decoded.of(rows[kept]), message=message)
    made = made.only(np.flatnonzero(is_row & ~np.isin(message, refused)))
    reason = "not SenML: a time or value is no number, or it is of a later version"
    unread = Decoded.failed({**packs.unreadable, reason: refused})
    return merged([made, replace(unread, blank=packs.blank)])


def _sum(first: pl.Series, second: pl.Series) -> pl.Series:
    """Of two NUMBER columns, in which null is 0."""
    floats = numbers.floats(first).fill_null(0) + numbers.floats(second).fill_null(0)
    a, b = (numbers.wholes(each).set(each.is_null(), 0).cast(pl.Int128) for each in (first, second))
    return numbers.of(floats, (a + b).cast(pl.Int64, strict=False))


def _absolute(times: pl.Series, stamps: Ints | None) -> pl.Series:
    """Null where a time counts from a moment that is not known."""
    seconds = numbers.floats(times).to_numpy()
    sent = np.full(len(times), np.nan) if stamps is None else np.where(stamps < 0, np.nan, stamps)
    relative = seconds < _RELATIVE
    floats = pl.Series(np.where(relative, seconds + sent / 1_000, seconds), nan_to_null=True)
    wholes = columns.without(numbers.wholes(times), relative)
    return columns.to_json(numbers.of(floats.round(6), wholes))
