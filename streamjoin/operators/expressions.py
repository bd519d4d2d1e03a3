"""Polars expressions on columns that have no type yet.

Rows are grouped by the kinds of value that they hold, and each group is read in the first types
that the expression accepts. So a row's result, or its rejection, depends on that row alone.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice, product

import numpy as np
import polars as pl

from streamjoin.data import columns
from streamjoin.data.columns import BOOLEAN, FRACTION, JSON, NULL, QUOTED_NUMBER, TEXT, WHOLE
from streamjoin.errors import JobError
from streamjoin.formats.json import json_rows
from streamjoin.kernels.arrays import Flags, Ints
from streamjoin.operators.base import TRIAL_ROWS

_Reading = type[pl.DataType] | None  # None reads a column in the type that it has or implies
_TYPED = len(columns.KINDS)
_NESTED = columns.OBJECT, columns.ARRAY
_MOST_ATTEMPTS = 64
_NO_SUCH_FIELD = "no such field"


def check(expression: object) -> pl.Expr:
    """Refuse what looks at other rows, since its result would depend on where a batch ends."""
    if not isinstance(expression, pl.Expr):
        raise JobError(f'{expression!r} is not a Polars expression such as pl.col("value") > 0')
    meta = expression.meta
    # Polars cannot say this of selectors and Python functions, which pass.
    with suppress(pl.exceptions.PolarsError):
        if not (meta.is_row_separable() and (meta.is_length_preserving() or not meta.root_names())):
            raise JobError(
                f"{expression} depends on other rows than its own: use reduce for aggregates, "
                "and give a format when parsing times"
            )
    return expression


class Expression:
    def __init__(self, expression: pl.Expr, keys: Sequence[str] = ()) -> None:
        self._expression, self._keys = expression, keys
        self._many = expression.meta.has_multiple_outputs()
        self.needs = [] if self._many else list(dict.fromkeys(expression.meta.root_names()))
        self._readings: dict[tuple[object, ...], tuple[_Reading, ...] | str] = {}
        self._failures: int | None = 0
        # Polars would round the bounds of `clip(0.5, 1.5)` for whole numbers, and take `+` on
        # quoted numbers for concatenation, so the expression's own words decide what comes first.
        fractional = "dyn float" in str(expression)
        numeric = re.search(r"dyn (int|float)|\) [+<>]=? \(|_horizontal", str(expression))
        whole = [pl.Float64, pl.Int64] if fractional else [pl.Int64, pl.Float64]
        self._choices: dict[int, Sequence[_Reading]] = {
            NULL: [pl.Float64, pl.String, pl.Boolean, pl.Int64],
            WHOLE: [*whole, pl.String],
            FRACTION: [pl.Float64, pl.String],
            TEXT: [pl.String],
            QUOTED_NUMBER: [pl.Float64, pl.String] if numeric else [pl.String, pl.Float64],
            BOOLEAN: [pl.Boolean],
        }

    def evaluate(self, rows: pl.DataFrame) -> tuple[pl.DataFrame, dict[str, Flags]]:
        """The result for each row, which is null for those flagged with why they have none."""
        inputs = rows
        if not self._many:
            found = [json_rows.column(rows, name) for name in self.needs]
            inputs = pl.DataFrame(found or None, height=len(rows))
        if self._expression.meta.is_column_selection(allow_aliasing=True):
            return self._select(inputs), {}
        faults: dict[str, Flags] = {}
        results, places = [], []
        for kinds, members in self._groups(inputs):
            group = inputs if len(members) == len(rows) else inputs[members]
            for part, outcome in self._attempt(kinds, group, members):
                if isinstance(outcome, str):
                    reason = f"cannot evaluate: {outcome}"
                    faults.setdefault(reason, np.zeros(len(rows), np.bool_))[part] = True
                    outcome = self._nulls(len(part))
                results.append(outcome)
                places.append(part)
        self._judge(faults, len(rows))
        if len(results) < 2:
            return results[0] if results else self._nulls(0), faults
        back = np.empty(len(rows), np.int64)
        back[np.concatenate(places)] = np.arange(len(rows))
        return columns.concat(results)[back], faults

    def _select(self, inputs: pl.DataFrame) -> pl.DataFrame:
        picks = {
            tuple(
                pl.DataFrame(schema=dict.fromkeys(inputs.columns, t))
                .select(self._expression)
                .columns
            )
            for t in ([JSON, pl.Float64, pl.Int64, pl.String] if self._many else [])
        }
        if len(picks) > 1:
            raise JobError(f"{self._expression} picks columns by type, which varies: name them")
        return inputs.select(self._expression)

    def _groups(self, inputs: pl.DataFrame) -> Iterator[tuple[tuple[int, ...], Ints]]:
        if not len(inputs):
            return
        kinds = [self._kinds(column) for column in inputs]
        nested = [c for c, k in zip(inputs, kinds, strict=True) if np.isin(k, _NESTED).any()]
        mixed = [each for each in kinds if each.min() != each.max()]
        groups = [np.arange(len(inputs))]
        for each in mixed:
            groups = [g[each[g] == k] for g in groups for k in np.flatnonzero(np.bincount(each[g]))]
        for shapes in map(_shapes, nested):
            groups = [g[shapes[g] == shape] for g in groups for shape in np.unique(shapes[g])]
        for group in groups:
            yield tuple(int(each[group[0]]) for each in kinds), group

    def _kinds(self, column: pl.Series) -> Ints:
        if column.dtype in (JSON, pl.String):
            return columns.kinds(column, () if column.name in self._keys else columns.MISSING)
        whole = column.dtype.is_signed_integer()
        return np.full(len(column), NULL if column.dtype == pl.Null else WHOLE if whole else _TYPED)

    def _attempt(
        self, kinds: tuple[int, ...], group: pl.DataFrame, members: Ints
    ) -> Iterator[tuple[Ints, pl.DataFrame | str]]:
        nested = any(kind in _NESTED for kind in kinds)
        signature = (*kinds, *group.columns, *group.dtypes)
        if nested or signature not in self._readings:
            self._readings[signature] = self._choose(kinds, group.head(1))
        readings = self._readings[signature]
        if readings == _NO_SUCH_FIELD:
            yield members, self._nulls(len(group))
            return
        try:
            if isinstance(readings, str):
                raise pl.exceptions.SchemaError(readings)
            result = self._run(_read(group, kinds, readings))
        except pl.exceptions.PolarsError as error:
            # One value may be at fault, such as text that is no date, so find it by halves.
            if len(group) > 1 and not isinstance(readings, str):
                half = len(group) // 2
                yield from self._attempt(kinds, group[:half], members[:half])
                yield from self._attempt(kinds, group[half:], members[half:])
            elif set(kinds) == {NULL}:
                yield members, self._nulls(len(group))
            else:
                yield members, f"{self._expression}: {_gist(error)}"
        else:
            yield members, result

    def _choose(self, kinds: tuple[int, ...], sample: pl.DataFrame) -> tuple[_Reading, ...] | str:
        """The first types that the expression accepts, or why it refused the most natural."""
        refusal = ""
        choices = product(*(self._choices.get(kind, [None]) for kind in kinds))
        for readings in islice(choices, _MOST_ATTEMPTS):
            try:
                self._run(_read(sample, kinds, readings).clear())
            except pl.exceptions.StructFieldNotFoundError:
                return _NO_SUCH_FIELD
            except pl.exceptions.PolarsError as error:
                refusal = refusal or _gist(error)
            else:
                return readings
        return refusal

    def _run(self, inputs: pl.DataFrame) -> pl.DataFrame:
        result = inputs.select(self._expression)
        if len(result) != len(inputs):
            result = result[np.zeros(len(inputs), np.int64)]
        return columns.foreign(result)

    def _nulls(self, rows: int) -> pl.DataFrame:
        if self._many:
            return pl.DataFrame(height=rows)
        return pl.DataFrame(schema={self._expression.meta.output_name(): pl.Null}).clear(rows)

    def _judge(self, faults: dict[str, Flags], rows: int) -> None:
        if self._failures is None or not rows:
            return
        failed = sum(int(flagged.sum()) for flagged in faults.values())
        self._failures = self._failures + rows if failed == rows else None
        if self._failures and self._failures >= TRIAL_ROWS:
            raise JobError(f"{next(iter(faults))} (on each of the first {self._failures:,} rows)")


def _shapes(column: pl.Series) -> Ints:
    """Equal numbers for JSON values that differ only in their texts and digits."""
    emptied = column.cast(pl.String).str.replace_all(
        r'("(?:[^"\\]|\\.)*":)|"(?:[^"\\]|\\.)*(")|-?\d+', "$1$2 "
    )
    return emptied.rank("dense").fill_null(0).to_numpy()


def _gist(error: Exception) -> str:
    return re.sub(r" for \d+ out of \d+ values.*", "", str(error).partition("\n")[0])


def _read(group: pl.DataFrame, kinds: Sequence[int], readings: Sequence[_Reading]) -> pl.DataFrame:
    read = []
    for column, kind, dtype in zip(group, kinds, readings, strict=True):
        if dtype is None:
            read.append(columns.typed(column))
        elif kind == NULL:
            read.append(pl.Series(column.name, dtype=dtype).clear(len(group)))
        elif kind == BOOLEAN:
            read.append(column == b"true")
        else:
            quoted = kind in (TEXT, QUOTED_NUMBER)
            column = columns.text(column) if quoted or column.dtype == JSON else column
            read.append(column.cast(dtype))
    return pl.DataFrame(read or None, height=len(group))
