"""Reading an undeclared column as a step needs it. A value's type depends on that value alone."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import polars as pl

from streamjoin.data import columns, numbers
from streamjoin.data.columns import (
    ARRAY,
    BOOLEAN,
    FRACTION,
    NULL,
    OBJECT,
    QUOTED_NUMBER,
    TEXT,
    WHOLE,
)
from streamjoin.formats import declared, times
from streamjoin.kernels.arrays import Flags, Ints
from streamjoin.plan.schema import NUMBERS, Field, Schema, TimeSpelling
from streamjoin.plan.uses import Need

# Beside the kinds of `columns`. Each shape of object or array is a kind of its own, from SHAPES up.
TIME, SHAPES = len(columns.KINDS), len(columns.KINDS) + 1
# As numbers, 007 and +49 would not come back as they were.
_CODE = r"^(0\d|\+)"
_TOO_LONG = "is a whole number of over 64 bits: declare it float or str"
_INEXACT = "holds a whole number of over 64 bits, or a long one among floats: name its path"


@dataclass(frozen=True)
class Values:
    """`by_kind[k]` has every row, and is right in those whose `kinds` is k."""

    by_kind: dict[int, pl.Series]
    # None if there is only one.
    kinds: Ints | None = None
    # The rows that cannot be read so, by what is wrong with the column.
    faults: dict[str, Flags] = field(default_factory=dict)

    def take(self, rows: Ints | None) -> pl.Series:
        """Rows of one kind, or all."""
        first = next(iter(self.by_kind))
        kind = first if self.kinds is None else int(self.kinds[0 if rows is None else rows[0]])
        column = self.by_kind[min(kind, SHAPES)]
        column = column if rows is None else column[rows]
        return columns.typed(column) if kind >= SHAPES else column


def read(
    column: pl.Series,
    need: Need,
    about: Field,
    zone: str,
    words: Collection[str],
    *,
    instants: Ints | None = None,
) -> Values:
    """`words` are texts that stand for themselves, though they would be taken for missing.

    `instants` are its values as times, if those are known.
    """
    use, untyped = need.use, columns.is_untyped(column)
    as_time = use == "time" or (use == "difference" and column.dtype == pl.String)
    if as_time and (untyped or (about.time and not column.dtype.is_temporal())):
        if instants is not None:
            return Values({TIME: _zoned(pl.Series(column.name, instants), need, zone)})
        found, unfit = _instants(column, need, about, zone)
        return Values({TIME: found}, faults={"is not a time": unfit})
    if not untyped:
        return Values({NULL: column})
    if use == "carried":
        return Values({NULL: columns.to_json(column)})
    if use in NUMBERS:
        return _numbers(column, need)
    if use == "bool":
        flags, unfit = declared.converted(column, bool)
        return Values({BOOLEAN: flags}, faults={"is not true or false": unfit})
    missing = [] if about.is_key else [word for word in columns.MISSING if word not in words]
    if use in ("str", "presence"):
        texts = columns.text(column)
        absent = texts.is_in(missing).fill_null(False)
        return Values({TEXT: texts.set(absent, None) if absent.any() else texts})
    return _own_kinds(column, need, about, zone, missing)


def _numbers(column: pl.Series, need: Need) -> Values:
    exact, unfit = columns.exact(column)
    floats, wholes = numbers.floats(exact), numbers.wholes(exact)
    if need.use == "number":
        whole = (wholes.is_not_null() | floats.is_null()).to_numpy()
    else:
        whole = columns.flags(floats.abs() >= numbers.EXACT_FLOATS) & (need.use == "real")
        whole &= wholes.is_not_null().to_numpy() if whole.any() else False
    faults = {}
    if unfit.any():
        faults["is not a number"] = no_number = columns.numbers(column)[1]
        faults[_TOO_LONG] = unfit & ~no_number
    if whole.all() and need.use == "number":
        return Values({WHOLE: wholes}, faults=faults)
    kinds = np.where(whole, WHOLE, FRACTION) if whole.any() else None
    return Values({FRACTION: floats, WHOLE: wholes}, kinds, faults)


def _own_kinds(
    column: pl.Series,
    need: Need,
    about: Field,
    zone: str,
    missing: Sequence[str],
    *,
    shapes: bool = True,
) -> Values:
    by_kind = {NULL: pl.Series(column.name, dtype=pl.Null).clear(len(column))}
    if column.dtype == columns.JSON:
        kinds = columns.kinds(column, missing)
    else:
        kinds = np.where(column.is_null().to_numpy(), NULL, FRACTION)
    if (quoted := kinds == QUOTED_NUMBER).any():
        kinds[quoted] = TEXT if need.use == "any" else FRACTION
        if need.use == "choice":
            kinds[quoted & columns.flags(columns.text(column).str.contains(_CODE))] = TEXT
    faults = {}
    if (numeric := (kinds == WHOLE) | (kinds == FRACTION)).any():
        exact, unfit = columns.exact(column)
        by_kind |= {FRACTION: numbers.floats(exact), WHOLE: numbers.wholes(exact)}
        kinds[numeric] = np.where(by_kind[WHOLE].is_null().to_numpy(), FRACTION, WHOLE)[numeric]
        faults[_TOO_LONG] = unfit & numeric
    if (text := kinds == TEXT).any():
        by_kind[TEXT] = columns.text(column)
        if need.use == "difference":
            by_kind[TIME], unfit = _instants(column, need, about, zone)
            kinds[text & ~unfit] = TIME
    if (kinds == BOOLEAN).any():
        by_kind[BOOLEAN] = column.bin.starts_with(b"t")
    if (nested := (kinds == OBJECT) | (kinds == ARRAY)).any():
        faults[_INEXACT] = inexact = nested & _holds_inexact(column)
        kinds[inexact], nested = NULL, nested & ~inexact
        by_kind[SHAPES] = column
        kinds[nested] = SHAPES + (_shapes(column.filter(nested)) if shapes else kinds[nested])
    return Values(by_kind, kinds if len(kinds) else None, faults)


def _holds_inexact(column: pl.Series) -> Flags:
    """Which JSON values have a whole number inside that no Polars type would keep as it is."""
    found = columns.flags(column.cast(pl.String).str.contains(r"[:,\[]\s*-?\d{16}")).copy()
    if found.any():
        bare = column.filter(found).cast(pl.String).str.replace_all(r'"(?:[^"\\]|\\.)*"', "")
        wholes = pl.element().filter(pl.element().str.contains(r"^-?\d+$"))
        too_long = wholes.cast(pl.Int64, strict=False).is_null()
        long, others = r"\s*-?\d{16,}\s*", r"[^\[\]{}]*"
        among_floats = rf"\[({others},)?{long},{others}\.|\[{others}\.{others},{long}[,\]]"
        numbers = bare.str.extract_all(r"[-+\d.eE]{19,}").list.eval(too_long)
        found[found.copy()] = (numbers.list.any() | bare.str.contains(among_floats)).to_numpy()
    return found


def _shapes(column: pl.Series) -> Ints:
    """Equal numbers for JSON values that differ only in their texts and digits."""
    emptied = column.cast(pl.String).str.replace_all(
        r'("(?:[^"\\]|\\.)*":)|"(?:[^"\\]|\\.)*(")|-?\d+', "$1$2 "
    )
    return emptied.rank("dense").to_numpy()


def _instants(column: pl.Series, need: Need, about: Field, zone: str) -> tuple[pl.Series, Flags]:
    spelling = about.time or TimeSpelling()
    found = times.read(column, zone, spelling.unit, spelling.layout)
    unread = np.any([np.zeros(len(column), np.bool_), *found.faults.values()], axis=0)
    instants = _zoned(columns.without(pl.Series(column.name, found.values), unread), need, zone)
    return instants, unread & ~columns.is_missing(column) if unread.any() else unread


def _zoned(instants: pl.Series, need: Need, zone: str) -> pl.Series:
    other = need.like.time_zone if isinstance(need.like, pl.Datetime) else None
    # A whole number is cast as an instant, whatever the zone.
    zoned = instants.cast(pl.Datetime("ns", other or zone))
    return zoned.dt.replace_time_zone(None) if need.like and not other else zoned


def frames(rows: pl.DataFrame, schema: Schema) -> Iterator[tuple[Ints, pl.DataFrame]]:
    """Rows for a function of DataFrames, in groups whose undeclared values have one type each.

    A number is a float, unless it is whole and a key, a time or too long for one. A missing value
    takes the type of the rows that it goes with.
    """
    values = {column.name: _for_function(column, schema[column.name]) for column in rows}
    for group in groups([each.kinds for each in values.values()], len(rows)):
        members = np.arange(len(rows)) if group is None else group
        made = [each.take(group).alias(name) for name, each in values.items()]
        yield members, columns.plain(columns.frame(made, len(members)))


def _for_function(column: pl.Series, about: Field) -> Values:
    if not columns.is_untyped(column):
        return Values({NULL: column})
    missing = [] if about.is_key else columns.MISSING
    own = _own_kinds(column, Need("any"), about, "UTC", missing, shapes=False)
    by_kind, kinds = dict(own.by_kind), own.kinds
    assert kinds is not None
    if WHOLE in by_kind and not (about.is_key or about.time):
        kinds[(kinds == WHOLE) & columns.flags(by_kind[FRACTION].abs() < numbers.EXACT_FLOATS)] = (
            FRACTION
        )
    for too_long in own.faults.values():
        if too_long.any():
            by_kind[TEXT], kinds[too_long] = columns.text(column), TEXT
    if (absent := kinds == NULL).any() and not absent.all():
        kinds[absent] = usual = int(np.bincount(kinds[~absent]).argmax())
        by_kind[min(usual, SHAPES)] = by_kind[min(usual, SHAPES)].set(pl.Series(absent), None)
    return Values(by_kind, kinds)


def groups(kinds: Sequence[Ints | None], length: int) -> Sequence[Ints | None]:
    """The rows, in groups that have the same kind in each column. None stands for all."""
    found = [np.arange(length)]
    for each in (each for each in kinds if each is not None and each.min() != each.max()):
        found = [g[each[g] == k] for g in found for k in np.flatnonzero(np.bincount(each[g]))]
    return found if len(found) > 1 else [None]
