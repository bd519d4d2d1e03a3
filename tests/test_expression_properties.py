"""Random expressions: on typed columns they are Polars', and on undeclared ones go row by row."""

import json
import random

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import streamjoin as sj
from tests.driver import drive
from tests.support import T

LONG = 2**53 + 1
VALUES = {
    "i": [0, 1, -7, 40, LONG, -LONG, None],
    "f": [0.5, -2.25, 21.0, 1e-3, None],
    "s": ["", "NA", "007", "12", "21.5", "on", "é", None],
    "b": [True, False, None],
}


def expression(rng, kind, depth=3):
    """Of whole numbers, floats, text or Booleans."""

    def of(kind):
        return expression(rng, kind, depth - 1)

    def literal():
        return pl.lit(rng.choice(VALUES[kind][:4] if kind != "b" else [True, False]))

    if depth == 0 or rng.random() < 0.15:
        return pl.col(kind + rng.choice("12"))
    number = rng.choice("if")
    makers = {
        "i": [
            lambda: of("i") + of("i"),
            lambda: of("i") - 3,
            lambda: of("i") % 7 * 2,
            lambda: of("i").abs() // 2,
            lambda: of("i").clip(-2, 30),
            lambda: of("s").str.len_chars().cast(pl.Int64),
        ],
        "f": [
            lambda: of("f") * of(number),
            lambda: of(number) / 4,
            lambda: of("f").round(1) + 0.25,
            lambda: of("f").clip(0.5, 1.5),
            lambda: of("s").cast(pl.Float64, strict=False),
        ],
        "s": [
            lambda: of("s") + of("s"),
            lambda: of("s").str.to_uppercase(),
            lambda: of("s").str.slice(1),
            lambda: of("i").cast(pl.String),
        ],
        "b": [
            lambda: of(number) > of(number),
            lambda: of("i") == rng.choice([1, LONG - 1, LONG]),
            lambda: of("i").is_in([1, LONG]),
            lambda: of(number).is_between(0.5, 30),
            lambda: of("s") == rng.choice(["NA", "12", "on"]),
            lambda: of("s").str.contains("0"),
            lambda: of(rng.choice("ifs")).is_null(),
            lambda: of("b") & of("b"),
            lambda: of("b") | ~of("b"),
        ],
    }[kind] + [
        lambda: pl.when(of("b")).then(of(kind)),
        lambda: pl.when(of("b")).then(of(kind)).otherwise(literal()),
        lambda: pl.when(of("b")).then(of(kind)).otherwise(of(kind)),
        lambda: of(kind).fill_null(literal()),
        lambda: pl.coalesce(of(kind), of(kind)),
    ]
    return rng.choice(makers)()


def rows_of(rng, values, count=40):
    return [
        {"ts": T + n} | {kind + i: rng.choice(values[kind]) for kind in "ifsb" for i in "12"}
        for n in range(count)
    ]


def expressions(rng, kinds="ifsb"):
    return {f"x{n}": expression(rng, rng.choice(kinds)) for n in range(12)}


@pytest.mark.parametrize("seed", range(12))
def test_on_typed_columns_an_expression_gives_what_polars_gives(seed):
    rng = random.Random(seed)
    rows, made = rows_of(rng, VALUES), expressions(rng)
    frame, condition = pl.DataFrame(rows), expression(rng, "b")
    expected = frame.filter(condition).select(**made)
    types = {
        kind + i: t for kind, t in zip("ifsb", (int, float, str, bool), strict=True) for i in "12"
    }
    for source, given in (sj.source("in"), frame), (sj.source("in", columns=types), rows):
        assert_frame_equal(source.filter(condition).select(**made).collect(given), expected)


def outcomes(stream, rows, seed, largest=1_000):
    """By each row's time: its result as JSON, or that it was rejected."""
    job = sj.Job("j", {"out": stream})
    found = drive(job, {"in": rows}, seed, restores=0, rejects=(rejects := []), largest=largest)[
        "out"
    ]
    assert len(found) + len(rejects) == len(rows)
    return {row["ts"]: json.dumps(row) for row in found}


@pytest.mark.parametrize("seed", range(8))
def test_on_undeclared_columns_a_result_is_the_same_in_any_batch(seed):
    rng = random.Random(seed)
    anything = [value for values in VALUES.values() for value in values]
    rows = rows_of(rng, {kind: own * 12 + anything for kind, own in VALUES.items()}, 25)
    for _ in range(4):
        kind = rng.choice("ifsb")
        # The second step reads what the first made, whose type must not depend on the batch either.
        first = sj.source("in", time="ts").with_columns(expression(rng, kind, 2).alias(kind + "1"))
        stream = first.select("ts", x=expression(rng, rng.choice([kind, "b"]), 2), y=kind + "1")
        assert outcomes(stream, rows, seed) == outcomes(stream, rows, seed, largest=1)


@pytest.mark.parametrize("seed", range(8))
def test_undeclared_columns_of_one_kind_give_the_values_of_typed_ones(seed):
    rng = random.Random(seed)
    rows = rows_of(rng, VALUES | {"s": ["on", "x0ff", "é", None]})
    for each in expressions(rng).values():
        if '"NA"' not in str(each) and '""' not in str(each):
            found = outcomes(sj.source("in", time="ts").select("ts", x=each), rows, seed)
            expected = pl.DataFrame(rows).select("ts", x=each).to_dicts()
            assert [json.loads(found[row["ts"]]) for row in rows] == expected, str(each)
