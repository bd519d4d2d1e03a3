"""Evaluating a Polars expression, so that a row's result or rejection depends on that row alone.

Typed columns go to Polars as they are. An undeclared one is read as the plan says its use needs,
and where that leaves values of several kinds, such as 21 and 21.5, each kind is evaluated apart.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import polars as pl

from streamjoin.data import columns, numbers
from streamjoin.errors import JobError
from streamjoin.formats.json import json_rows
from streamjoin.kernels.arrays import Flags, Ints
from streamjoin.operators import kinds
from streamjoin.operators.base import TRIAL_ROWS, Trials
from streamjoin.plan import overloads, selectors, terms, uses
from streamjoin.plan.nodes import digest
from streamjoin.plan.programs import Program
from streamjoin.plan.schema import Field, Schema, Use

_UNDECIDED = ("any", "choice", "numeric", "difference")
# A result for some rows, or why they have none.
_Outcome = tuple[Ints, pl.DataFrame | str]
# Which attempt at reading the inputs Polars accepts, and the guards for it.
_Reading = tuple[int, dict[str, pl.Expr]]


class _Group(NamedTuple):
    """Rows whose values are of the same kinds: all columns as they came, and its own as read."""

    given: Mapping[str, pl.Series]
    members: Ints
    inputs: pl.DataFrame


class Expression:
    # How its result is read.
    use: Use = "carried"

    def __init__(
        self, expression: pl.Expr, schema: Schema, timezone: str, trials: Trials | None = None
    ) -> None:
        """`schema` is that of its input. With `trials`, failing on all first rows stops the job."""
        self.term, self._schema, self._timezone = terms.parse(expression), schema, timezone
        self._copied = uses.copied(self.term)
        self._is_selection = expression.meta.is_column_selection(allow_aliasing=True)
        self._selectors = [each for each in self.term.walk() if each.operation == "Selector"]
        listed = (name for each in self._selectors for name in selectors.named(each))
        self._names = list(dict.fromkeys([*expression.meta.root_names(), *listed]))
        self._programs: dict[tuple[object, ...], Program] = {}
        self._readings: dict[tuple[object, ...], _Reading | str] = {}
        self._trials, self._failures = trials, 0

    def evaluate(
        self, rows: pl.DataFrame, times: Mapping[str, Ints] = {}
    ) -> tuple[pl.DataFrame, dict[str, Flags]]:
        """The result for each row, which is null for those flagged with why they have none.

        `times` has the instants of the columns that need not be read as times again.
        """
        if self._copied is not None and self.use == "carried":
            return json_rows.column(rows, self._copied).alias(str(self.term.name)).to_frame(), {}
        given = rows.to_dict() if self._selectors else {}
        given |= {name: json_rows.column(rows, name) for name in self._names}
        program = self._program(given)
        if self._is_selection and self.use == "carried":
            return columns.frame(given.values(), len(rows)).select(self.term.expression), {}
        if any(name == selectors.ABSENT for name, _ in program.inputs.values()):
            given[selectors.ABSENT] = columns.repeated(None, len(rows)).alias(selectors.ABSENT)
        values = {name: kinds.Values({0: column}) for name, column in given.items()}
        guards: dict[str, pl.Expr] = {}
        for alias, (name, need) in program.inputs.items():
            about, zone, known = self._schema[name], self._timezone, times.get(name)
            read = kinds.read(given[name], need, about, zone, program.words, instants=known)
            values[alias] = read
            for what, unfit in read.faults.items():
                if unfit.any():
                    flags = f"{alias} {what}"
                    values[flags] = kinds.Values({0: pl.Series(unfit)})
                    guard = pl.col(flags) & program.guards.reached.get(alias, True)
                    guards[f"{name} {what}"] = guards.get(f"{name} {what}", False) | guard
        faults: dict[str, Flags] = {}
        results, places = [], []
        for group in kinds.groups([each.kinds for each in values.values()], len(rows)):
            members = np.arange(len(rows)) if group is None else group
            inputs = columns.frame(
                (v.take(group).alias(n) for n, v in values.items()), len(members)
            )
            for some, outcome in self._outcomes(program, guards, _Group(given, members, inputs)):
                for part, final in _unrounded(program, given, some, outcome):
                    if isinstance(final, str) and len(part):
                        faults.setdefault(final, np.zeros(len(rows), np.bool_))[part] = True
                    elif not isinstance(final, str):
                        results.append(final)
                        places.append(part)
        faults = {f"cannot evaluate: {self.term}: {why}": flags for why, flags in faults.items()}
        self._judge(faults, len(rows))
        return self._assembled(program, results, places, len(rows)), faults

    def single(
        self, rows: pl.DataFrame, times: Mapping[str, Ints] = {}
    ) -> tuple[pl.Series, dict[str, Flags]]:
        """As `evaluate`, where one value is wanted of each row."""
        result, faults = self.evaluate(rows, times)
        if result.width > 1:
            raise JobError(
                f"{self.term} gives {result.width} columns where one is wanted: join them, as with "
                "pl.all_horizontal or pl.sum_horizontal"
            )
        return (
            result if result.width else pl.DataFrame({"": [None] * len(rows)})
        ).to_series(), faults

    def _program(self, given: Mapping[str, pl.Series]) -> Program:
        types = tuple((name, column.dtype) for name, column in given.items())
        if types not in self._programs:
            fields = {name: replace(self._schema[name], dtype=dtype) for name, dtype in types}
            term = selectors.with_stand_ins(self.term, dict(types))
            if term is not self.term:
                fields[selectors.ABSENT] = Field(pl.Null())
            term = overloads.resolved(term, Schema(fields), self._timezone)
            self._programs[types] = Program.of(term, Schema(fields), self.use)
        return self._programs[types]

    def _outcomes(
        self, program: Program, guards: dict[str, pl.Expr], group: _Group
    ) -> Iterator[_Outcome]:
        given, members, inputs = group
        dtypes = [inputs[alias].dtype for alias in program.loose]
        if (reading := self._readings.get((program, *dtypes))) is None:
            empty = _Group(given, members[:0], inputs.clear())
            reading = self._readings[program, *dtypes] = _first_reading(program, empty)
        if not isinstance(reading, str):
            attempt, own = reading
            yield from _run(program, guards | own, _attempted(program, group, attempt), members)
        elif reading and pl.Null not in dtypes and len(members):
            yield members, reading
        else:
            # Rows without a value have no result, but are rejected if one could not be read.
            for why, guard in guards.items():
                with suppress(pl.exceptions.PolarsError):
                    yield members[columns.flags(inputs.select(guard).to_series())], why

    def _assembled(
        self, program: Program, results: list[pl.DataFrame], places: list[Ints], length: int
    ) -> pl.DataFrame:
        if not any(each.width for each in results):
            return pl.DataFrame(schema=dict.fromkeys(program.outputs, pl.Null)).clear(length)
        if program.varies:
            # So that later steps too go by each value, and not by its batch.
            results = [columns.untyped(each) for each in results]
        if len(results) == 1 and len(places[0]) == length:
            return results[0]
        back = np.full(length, sum(map(len, results)))
        back[np.concatenate(places)] = np.arange(sum(map(len, results)))
        whole = columns.concat([*results, results[0].clear(1)])
        return columns.take(whole, columns.index(back))

    def trusted(self) -> None:
        """Never stop the job for this expression, however many rows it fails on."""
        if self._trials:
            self._trials.passed.add(digest(str(self.term)))
        self._trials = None

    def _judge(self, faults: dict[str, Flags], rows: int) -> None:
        if self._trials is None or not rows:
            return
        failed = bool(faults) and np.any(list(faults.values()), axis=0).all()
        self._failures += rows
        if not failed or self._trials.has_passed(digest(str(self.term))):
            self.trusted()
        elif self._failures >= TRIAL_ROWS:
            raise JobError(f"{next(iter(faults))} (on each of the first {self._failures:,} rows)")


_AS_PLANNED, _AS_LOCAL_TIMES, _AS_TEXT = range(_ATTEMPTS := 3)


def _first_reading(program: Program, empty: _Group) -> _Reading | str:
    """The first way of reading the inputs that Polars accepts, or else Polars' error."""
    refusals = []
    for attempt in range(_ATTEMPTS):
        try:
            (inputs := _attempted(program, empty, attempt)).select(program.expression)
        except pl.exceptions.PolarsError as error:
            refusals.append(error)
        else:
            return attempt, program.guards.of(inputs)
    # An object that lacks a field has no value there, as a row that lacks a column has.
    lacks = isinstance(refusals[0], pl.exceptions.StructFieldNotFoundError)
    return "" if lacks else _gist(refusals[0])


def _attempted(program: Program, group: _Group, attempt: int) -> pl.DataFrame:
    """The inputs for one attempt: as planned, with local times, or as text.

    Polars cannot compare a local time with a zoned one, nor a number with text.
    """
    (given, members, inputs), changed = group, []
    for alias in program.loose:
        column, (name, (use, _)) = inputs[alias], program.inputs[alias]
        if column.dtype == pl.List(pl.Null):
            changed.append(column.cast(pl.List(pl.String if attempt == _AS_TEXT else pl.Int64)))
        elif attempt == _AS_LOCAL_TIMES and column.dtype == pl.Datetime:
            changed.append(column.dt.replace_time_zone(None))
        elif attempt == _AS_TEXT and use in _UNDECIDED and not column.dtype.is_nested():
            text = columns.text(given[name][members])
            changed.append(
                (column.cast(pl.String) if column.dtype == pl.Null else text).alias(alias)
            )
    return inputs.with_columns(changed) if changed else inputs


def _run(
    program: Program, guards: Mapping[str, pl.Expr], inputs: pl.DataFrame, members: Ints
) -> Iterator[_Outcome]:
    checks = [guard.alias(why) for why, guard in guards.items()]
    try:
        # A lazy query does only once what the expression and its guards share.
        # The streaming engine takes longer to start than a batch does.
        result = inputs.lazy().select(program.expression, *checks).collect(engine="in-memory")
    except pl.exceptions.PolarsError as error:
        if len(inputs) > 1:
            # One value may be at fault, so find it by halves.
            half = len(inputs) // 2
            yield from _run(program, guards, inputs[:half], members[:half])
            yield from _run(program, guards, inputs[half:], members[half:])
        elif len(inputs):
            yield members, _gist(error)
        return
    if result.width and len(result) != len(inputs):
        result = result[np.zeros(len(inputs), np.int64)]
    made = result
    if guards or not result.width:
        made = columns.frame((each for each in result if each.name not in guards), len(inputs))
    faults = {why: columns.flags(result[why]) for why in guards}
    yield from _apart(faults, members, made if program.carries else columns.foreign(made))


def _apart(faults: Mapping[str, Flags], members: Ints, result: pl.DataFrame) -> Iterator[_Outcome]:
    good = np.ones(len(members), np.bool_)
    for why, flagged in faults.items():
        if (flagged := flagged & good).any():
            yield members[flagged], why
            good &= ~flagged
    yield (members, result) if good.all() else (members[good], result.filter(good))


def _unrounded(
    program: Program, given: Mapping[str, pl.Series], members: Ints, outcome: pl.DataFrame | str
) -> Iterator[_Outcome]:
    """Refuse a long whole number that came out as a float, as from `id.fill_null(0.5)`."""
    if isinstance(outcome, str) or not (program.chosen and outcome.dtypes == [pl.Float64]):
        yield members, outcome
        return
    result, faults = outcome.to_series(), {}
    for name in program.chosen if (result.abs() >= numbers.EXACT_FLOATS).any() else ():
        whole = numbers.wholes(columns.exact(given[name][members])[0])
        rounded = (whole.cast(pl.Float64) == result) & (
            result.cast(pl.Int128, strict=False) != whole
        )
        why = f"a float would round {name}: write whole numbers beside it, or cast it to pl.Float64"
        faults[why] = columns.flags(rounded)
    yield from _apart(faults, members, outcome)


def _gist(error: Exception) -> str:
    return re.sub(r" for \d+ out of \d+ values.*", "", str(error).partition("\n")[0])
