"""Statistical aggregates: brute force cuts the windows, and SciPy and scikit-learn judge each."""

import math
import random
import sys
from collections import Counter

import numpy as np
import polars as pl
import pytest
from click.testing import CliRunner
from scipy import stats
from scipy.stats.contingency import crosstab
from sklearn.linear_model import LinearRegression

import streamjoin as sj
from streamjoin import cli
from streamjoin.windows import spans
from tests.driver import drive
from tests.support import T, parse, public_data, write_jsonl
from tests.test_window_properties import SOURCE, WINDOWS, timed

SHAPES, COLOURS = ["round", "flat", "tall"], [1, 2.5, True]


def sample(seed, count=90):
    rng, rows = random.Random(seed), []
    for n in range(count):
        x, w = rng.gauss(20, 3), rng.gauss(0, 100)
        values = {"x": x, "w": w, "y": 0.5 * x + 0.01 * w + rng.gauss(10, 2)}
        values |= {"a": rng.choice(SHAPES), "b": rng.choice(COLOURS[:2]), "on": rng.random() < 0.3}
        values = {name: None if rng.random() < 0.1 else each for name, each in values.items()}
        rows.append({"k": f"k{rng.randrange(2)}", "ts": T + rng.randrange(60) * 1_000, "n": n})
        rows[-1] |= values
    return rows


def complete(rows, *names):
    rows = [row for row in rows if all(row[name] is not None for name in names)]
    return [np.array([row[name] for row in rows]) for name in names]


def numbered(values, k, *fields):
    padded = [*values, *[(None, None)] * k]
    return {f"{i + 1}{field}": padded[i][j] for i in range(k) for j, field in enumerate(fields)}


def of_pairs(rows):
    x, y = complete(rows, "x", "y")
    if len(x) < 3:
        return {}
    line, paired = stats.linregress(x, y), stats.ttest_rel(x, y, alternative="less")
    low, high = stats.ttest_rel(x, y).confidence_interval(0.9)
    return {
        "cov": np.cov(x, y)[0, 1],
        "corr": line.rvalue,
        "slope": line.slope,
        "intercept": line.intercept,
        "r2": line.rvalue**2,
        "related": {"r": line.rvalue, "df": len(x) - 2, "p": stats.pearsonr(x, y).pvalue},
        "line": {
            "slope_stderr": line.stderr,
            "intercept_stderr": line.intercept_stderr,
            "slope_p": line.pvalue,
        },
        "paired": {"t": paired.statistic, "df": paired.df, "p": paired.pvalue},
        "paired_ci": {"difference": np.mean(x - y), "low": low, "high": high},
        "paired_z": {"p": 2 * stats.norm.sf(abs(np.mean(x - y) / stats.sem(x - y)))},
    }


def of_samples(rows):
    (x,), (y,) = complete(rows, "x"), complete(rows, "y")
    ordered = [(value,) for value in sorted(x)]
    found = {"high": numbered(ordered[::-1], 4, ""), "low": numbered(ordered, 2, "")}
    if min(len(x), len(y)) < 2:
        return found
    tests = {
        "one": stats.ttest_1samp(x, 20, alternative="greater"),
        "welch": stats.ttest_ind(x, y, equal_var=False),
        "pooled": stats.ttest_ind(x - 1, y),
    }
    intervals = {
        "mean_ci": stats.ttest_1samp(x, 0).confidence_interval(0.99),
        "welch_ci": tests["welch"].confidence_interval(),
        "pooled_ci": stats.ttest_ind(x, y).confidence_interval(),
    }
    one, two = (
        stats.norm(20, 3 / math.sqrt(len(x))),
        stats.norm(0, math.sqrt(9 / len(x) + 4 / len(y))),
    )
    return (
        found
        | {name: {"t": t.statistic, "df": t.df, "p": t.pvalue} for name, t in tests.items()}
        | {name: each._asdict() for name, each in intervals.items()}
        | {"z1": {"mean": x.mean(), "p": one.cdf(x.mean())}}
        | {"z2": {"p": 2 * two.sf(abs(x.mean() - y.mean()))}}
    )


def of_planes(rows):
    x, w, y = complete(rows, "x", "w", "y")
    if len(y) < 5:
        return {}
    design = np.column_stack([np.ones(len(y)), x, w])
    model = LinearRegression().fit(design[:, 1:], y)
    variance = np.sum((y - model.predict(design[:, 1:])) ** 2) / (len(y) - 3)
    errors = np.linalg.norm(np.linalg.pinv(design), axis=1) * math.sqrt(variance)
    plane = {"r2": model.score(design[:, 1:], y), "residual_std": math.sqrt(variance)}
    terms = ["intercept", "slope_x", "slope_w"], [model.intercept_, *model.coef_], errors
    for term, value, error in zip(*terms, strict=True):
        plane |= {term: value, f"{term}_stderr": error}
    return {"plane": plane}


def of_categories(rows):
    (a,), (on,) = complete(rows, "a"), complete(rows, "on")
    counts = Counter(a.tolist())
    found = dict.fromkeys(
        ["common", "kept_common"],
        numbered(sorted(counts.items(), key=lambda c: (-c[1], c[0])), 2, "", "_count"),
    )
    if len(a):
        fit = stats.chisquare([counts[s] for s in SHAPES], np.array([3, 2, 1]) / 6 * len(a))
        found["fit"] = {"chi2": fit.statistic, "df": 2, "p": fit.pvalue}
    if len(on):
        share = stats.binomtest(int(on.sum()), len(on)).proportion_ci(method="wilson")
        found["share"] = {"proportion": on.mean(), "low": share.low, "high": share.high}
    for name, pair in {"table": ("a", "b"), "square": ("on", "b")}.items():
        table = crosstab(*complete(rows, *pair)).count
        result = dict.fromkeys(["chi2", "df", "p"])
        if min(table.shape) > 1:
            test = stats.chi2_contingency(table)
            result = {"chi2": test.statistic, "df": test.dof, "p": test.pvalue}
        found |= {name: result, f"kept_{name}": result}
    return found


MERGEABLE = {
    **{name: getattr(sj, name)("x", "y") for name in ("cov", "corr", "slope", "intercept", "r2")},
    "related": sj.corr_test("x", "y"),
    "line": sj.regression("x", "y", p_values=True),
    "plane": sj.regression(["x", "w"], "y"),
    "one": sj.t_test("x", mean=20, alternative="greater"),
    "welch": sj.t_test("x", "y"),
    "pooled": sj.t_test("x", "y", mean=1, equal_var=True),
    "paired": sj.t_test("x", "y", paired=True, alternative="less"),
    "z1": sj.z_test("x", mean=20, sigma=3, alternative="less"),
    "z2": sj.z_test("x", "y", sigma=(3, 2)),
    "paired_z": sj.z_test("x", "y", paired=True),
    "mean_ci": sj.mean_interval("x", level=0.99),
    "welch_ci": sj.difference_interval("x", "y"),
    "pooled_ci": sj.difference_interval("x", "y", equal_var=True),
    "paired_ci": sj.difference_interval("x", "y", paired=True, level=0.9),
    "share": sj.proportion_interval("on"),
    "high": sj.top("x", 4),
    "low": sj.bottom("x", 2),
    "common": sj.most_common("a", 2, categories=SHAPES),
    "fit": sj.chi2_fit("a", dict(zip(SHAPES, [3, 2, 1], strict=True))),
    "table": sj.chi2_test("a", "b", x_categories=SHAPES, y_categories=COLOURS),
    "square": sj.chi2_test("on", "b", x_categories={True, False}, y_categories=[1.0, "2.50"]),
}
EVERY = MERGEABLE | {
    "kept_common": sj.most_common("a", 2),
    "kept_table": sj.chi2_test("a", "b"),
    "kept_square": sj.chi2_test("on", "b"),
}


def assert_agree(results, rows, cut, aggregates):
    compared = set()
    for key in ("k0", "k1"):
        own = sorted((row for row in rows if row["k"] == key), key=lambda r: (r["ts"], r["n"]))
        windows = [each for each in cut(own) if each[2]]
        ours = [result for result in results if result["k"] == key]
        assert [(r["window_start"], r["window_end"]) for r in ours] == [w[:2] for w in windows]
        # SciPy is slow, so where there are many windows it judges a dozen.
        step = max(len(ours) // 6, 1)
        for result, (_, _, inside) in zip(ours[::step], windows[::step], strict=True):
            found = of_pairs(inside) | of_samples(inside) | of_planes(inside)
            found |= of_categories(inside)
            for name in found.keys() & aggregates.keys():
                compared.add(name)
                fields = found[name] if isinstance(found[name], dict) else {"": found[name]}
                for field, value in fields.items():
                    column = f"{name}_{field}".rstrip("_")
                    close = pytest.approx(value, 1e-9, 1e-9) if isinstance(value, float) else value
                    assert result[column] == close, column
    assert compared == aggregates.keys()


@pytest.mark.parametrize(
    "kind",
    ["overlapped", "each row", "tuples overlapped", "sessions", "running", "running each row"],
)
def test_statistics_agree_with_scipy_on_every_window(kind):
    options, cut = WINDOWS[kind]
    aggregates, rows = MERGEABLE if options.get("window") == "all" else EVERY, sample(kind)
    job = sj.Job("j", {"out": SOURCE.reduce(**options, **aggregates)})
    assert_agree(drive(job, {"in": rows}, kind)["out"], rows, cut, aggregates)


@pytest.mark.parametrize("seed", range(2))
def test_statistics_roll_up(seed):
    rows = sample(seed)
    job = sj.Job("j", {"out": SOURCE.reduce("5s", **EVERY).rollup("15s").rollup("30s")})
    assert_agree(drive(job, {"in": rows}, seed)["out"], rows, timed(30, 30), EVERY)


def reduced(columns, window="1h", slide=None, **aggregates):
    frame = pl.DataFrame(columns).with_columns(k=pl.lit("k"), ts=T + pl.int_range(pl.len()))
    job = sj.Job("j", {"out": SOURCE.reduce(window, slide=slide, **aggregates)})
    results = job.collect(**{"in": frame})
    return results["out"].drop("k", "window_start", "window_end"), results.rejects


def test_tallies_are_the_same_in_runs_of_any_length(monkeypatch):
    monkeypatch.setattr(spans, "_CELLS_AT_ONCE", 7)
    values = random.Random(0).choices("abcdef", k=80)
    result, _ = reduced({"a": values}, "9rows", "1row", m=sj.most_common("a", 1))
    windows = [Counter(values[max(i - 8, 0) : i + 1]) for i in range(80)]
    assert result.rows() == [min(c.items(), key=lambda e: (-e[1], e[0])) for c in windows]


def test_a_large_offset_costs_no_precision():
    x, y = np.random.default_rng(0).integers(0, 1_000, (2, 500)).astype(float)
    result, _ = reduced({"x": x + 1e9, "y": x + y + 1e9}, r=sj.corr("x", "y"), b=sj.slope("x", "y"))
    line = stats.linregress(x, x + y)
    assert result.row(0) == pytest.approx((line.rvalue, line.slope), rel=1e-8)


def test_a_paired_test_of_sensors_that_nearly_agree():
    rng = np.random.default_rng(0)
    x = rng.normal(0, 1_000, 200)
    y = x + rng.normal(0, 1e-5, 200)
    result, _ = reduced({"x": x, "y": y}, d=sj.t_test("x", "y", paired=True))
    assert result["d_t"].item() == pytest.approx(stats.ttest_rel(x, y).statistic, rel=1e-9)


@pytest.mark.parametrize(
    ("x", "y", "valued"),
    [
        ([None], [None], {"": None}),
        ([1.0], [2.0], {"one_mean": 1, "welch_difference": -1}),
        ([0.1] * 5, [0.3] * 5, {"cov": 0, "one_mean": 0.1, "welch_difference": -0.2}),
    ],
    ids=["no values", "one row", "no variance"],
)
def test_too_little_gives_null(x, y, valued):
    tests = {name: MERGEABLE[name] for name in ("related", "line", "one", "welch")}
    tests |= {name: MERGEABLE[name] for name in ("cov", "corr", "slope", "intercept", "r2")}
    tests |= {"table": sj.chi2_test("x", "y")}
    (row,) = reduced({"x": x, "y": y}, **tests)[0].to_dicts()
    assert row == pytest.approx({name: valued.get(name) for name in row})


def test_a_constant_difference_and_collinear_predictors_give_null():
    columns = {"x": [21.3, 33.3, 0.7, 101.1, 8.2], "y": [20.3, 32.3, -0.3, 100.1, 7.2]}
    result, _ = reduced(
        columns | {"w": [1.0, 5.0, 2.0, 3.0, 9.0]},
        d=sj.t_test("x", "y", paired=True),
        plane=sj.regression(["x", "y"], "w"),
    )
    assert result["d_difference"].item() == pytest.approx(1)
    assert set(result.drop("d_difference").row(0)) == {None}


def test_a_perfect_correlation_has_no_finite_t():
    result, _ = reduced({"x": [1, 2, 3], "y": [6, 4, 2]}, c=sj.corr_test("x", "y"))
    assert result.row(0) == (-1, None, 1, 0)


def test_an_undeclared_category_is_rejected_whole():
    columns = {"a": ["round", "flat", "odd", None, "flat"]}
    result, rejects = reduced(columns, n=sj.count(), m=sj.most_common("a", 1, categories=SHAPES))
    assert result.rows() == [(4, "flat", 2)]
    assert rejects["reason"].to_list() == ["unknown category: a is none of flat, round, tall"]


def test_yates_correction_can_be_left_out():
    columns = {"a": list("aaaabbbbbb"), "b": list("xxxyyyyyyx")}
    result, _ = reduced(columns, c=sj.chi2_test("a", "b", yates=False))
    test = stats.chi2_contingency([[3, 1], [1, 5]], correction=False)
    assert result.row(0) == pytest.approx((test.statistic, 1, test.pvalue))


def test_a_missing_extra_names_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "scipy", None)
    for needy in (sj.t_test("x"), sj.aggregate(lambda t: t["p"] < 0.01, t=sj.t_test("x"))):
        with pytest.raises(sj.JobError, match=r'pip install "\.\[analytics\]".*pip install scipy'):
            SOURCE.reduce("1h", result=needy)
    assert reduced({"x": [1, 2], "y": [3, 7]}, b=sj.slope("x", "y"))[0].item() == pytest.approx(4)


@pytest.mark.parametrize(
    ("window", "aggregates", "message"),
    [
        ("all", {"c": sj.chi2_test("a", "b")}, "declare its categories"),
        ("1h", {"t": sj.t_test("x"), "t_p": sj.count()}, "cannot be named 't_p'"),
    ],
)
def test_mistakes_are_found_when_the_job_is_built(window, aggregates, message):
    with pytest.raises(sj.JobError, match=message):
        SOURCE.reduce(window, slide="1m", **aggregates)


def command(path, agg, *more):
    arguments = ["reduce", str(path), "--time", "ts", "--window", "1h", "--agg", agg, *more]
    return CliRunner().invoke(cli.command, arguments)


def test_norris_gives_the_values_that_nist_certifies(tmp_path):
    rows = pl.read_csv(public_data("norris.csv")).with_columns(ts=T).to_dicts()
    out = tmp_path / "out.jsonl"
    done = command(
        write_jsonl(tmp_path / "in.jsonl", rows), "slope:x:y,intercept:x:y,r2:x:y", "-o", str(out)
    )
    assert done.exit_code == 0, done.exception
    (row,) = parse(out.read_text())
    assert [row[f"x_y_{name}"] for name in ("slope", "intercept", "r2")] == pytest.approx(
        [1.00211681802045, -0.262323073774029, 0.999993745883712], rel=1e-11
    )


def test_the_command_line_writes_options_after_columns(tmp_path):
    rows, out = sample(0), tmp_path / "out.csv"
    written = {
        "corr:x:y": ("x_y_corr", "corr", ""),
        "regression:x:w:y": ("x_w_y_regression", "plane", "slope_w"),
        "t_test:x:y:paired=true:alternative=less": ("x_y_t_test", "paired", "p"),
        "z_test:x:y:sigma=3/2": ("x_y_z_test", "z2", "p"),
        "mean_interval:x:level=0.99": ("x_mean_interval", "mean_ci", "low"),
        "chi2_fit:a:round=3:flat=2:tall=1": ("a_chi2_fit", "fit", "p"),
        "chi2_test:on:b:x_categories=true/false:y_categories=1/2.5": (
            "on_b_chi2_test",
            "square",
            "p",
        ),
        "top:x:k=4": ("x_top", "high", "4"),
        "most_common:a:k=2": ("a_most_common", "common", "2"),
    }
    done = command(write_jsonl(tmp_path / "in.jsonl", rows), ",".join(written), "-o", str(out))
    assert done.exit_code == 0, done.exception
    (row,) = pl.read_csv(out).to_dicts()
    found = of_pairs(rows) | of_samples(rows) | of_planes(rows) | of_categories(rows)
    for column, name, field in written.values():
        expected = found[name][field] if field else found[name]
        assert row[f"{column}_{field}".rstrip("_")] == pytest.approx(expected)
    assert "x_top" not in row


@pytest.mark.parametrize(
    ("agg", "message"),
    [
        ("corr:x", "written as in corr:X:Y"),
        ("top:x:3", "written as in top:X:k=3"),
        ("t_test", "written as in t_test"),
        ("corr:x:y:k=1", "no option 'k'"),
        ("top:x:k=many", "k is a whole number"),
        ("top:x:k=0", "from 1 to 256"),
        ("mean_interval:x:level=95", "between 0 and 1"),
        ("t_test:x:paired=true", "compare two columns"),
        ("t_test:x:alternative=more", "two-sided, less, greater"),
        ("z_test:x:sigma=0", "above zero"),
        ("chi2_fit:a:round=1", "two or more categories"),
        ("t_test:x:mean=1,t_test:x:mean=2", "both be named"),
    ],
)
def test_a_wrong_aggregate_is_a_wrong_call(tmp_path, agg, message):
    done = command(write_jsonl(tmp_path / "in.jsonl", sample(0, 3)), agg)
    assert isinstance(done.exception, sj.JobError)
    assert message in str(done.exception)
