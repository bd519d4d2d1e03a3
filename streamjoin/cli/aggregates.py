"""Aggregates as the command line writes them: `NAME[:COLUMN...][:OPTION=VALUE...]`."""

import inspect
import re
from collections.abc import Callable, Sequence
from typing import Any

import streamjoin as sj
from streamjoin.errors import JobError, checking
from streamjoin.formats.names import split, unquoted

_PLAIN = "count sum mean min max first last var std median distinct approx_distinct twmean"
# Each with an example of how it is written.
_ANALYTIC = {
    "increase": "X:rollover=65536",
    "integral": "X:per=1h",
    "time_in": "X:value=running",
    "arg_min": "X:OF",
    "arg_max": "X:OF",
    "cov": "X:Y",
    "corr": "X:Y",
    "corr_test": "X:Y",
    "slope": "X:Y",
    "intercept": "X:Y",
    "r2": "X:Y",
    "regression": "X1:X2:Y",
    "mean_interval": "X:level=0.99",
    "difference_interval": "X:Y",
    "proportion_interval": "X",
    "t_test": "X:Y:paired=true",
    "z_test": "X:mean=20:sigma=0.5",
    "chi2_fit": "X:open=1:shut=3",
    "chi2_test": "X:Y",
    "top": "X:k=3",
    "bottom": "X:k=3",
    "most_common": "X:k=3",
}
NAMES = " ".join([_PLAIN, *_ANALYTIC])


def _flag(text: str) -> bool:
    return bool(["false", "true"].index(text))


def _listed(text: str) -> list[str]:
    return text.split("/")


_OPTIONS: dict[str, tuple[Callable[[str], object], str]] = {
    "k": (int, "a whole number"),
    "sigma": (lambda text: [float(each) for each in _listed(text)], "a number, or two as in 1/2"),
    **dict.fromkeys(["alternative", "per", "value"], (str, "text")),
    "rollover": (lambda text: int(text) if text.isdigit() else float(text), "a number"),
    **dict.fromkeys(["mean", "level"], (float, "a number")),
    **dict.fromkeys(["paired", "equal_var", "yates", "p_values"], (_flag, "true or false")),
    **dict.fromkeys(["categories", "x_categories", "y_categories"], (_listed, "as in a/b/c")),
}


def maker(name: str, names: str = _PLAIN) -> Any:
    """The function for an aggregate's name, such as `sj.mean`. An error lists `names`."""
    if percent := re.fullmatch(r"(approx_)?p(\d+(?:\.\d+)?)", name):
        make = sj.approx_percentile if percent[1] else sj.percentile
        return lambda column: make(column, float(percent[2]))
    if name not in (*_PLAIN.split(), "increase", "integral"):
        raise JobError(f"{name!r} is no aggregate here; these are: {names}, and such as p95")
    return getattr(sj, {"twmean": "time_weighted_mean"}.get(name, name))


def parse(given: Sequence[str]) -> dict[str, "sj.Aggregate"]:
    results = {}
    texts: dict[str, str] = {}
    for text in (each.strip() for listed in given for each in split(listed, ",")):
        name, _, rest = text.partition(":")
        with checking():
            columns, aggregate = (_analytic if name in _ANALYTIC else _plain)(name, rest)
        label = "_".join([*columns, name])
        if name == "time_in" and sum(each.startswith(f"{label}_") for each in _labels(given)) > 1:
            label = _labels([text])[0]
        if texts.setdefault(label, text) != text:
            raise JobError(f"--agg {texts[label]} and {text} would both be named {label}")
        results[label] = aggregate
    return results


def _labels(given: Sequence[str]) -> list[str]:
    """Each `time_in`'s long name, such as `state_time_in_idle`, for a column that has several."""
    found = (split(each.strip(), ":") for listed in given for each in split(listed, ","))
    return [
        f"{unquoted(pieces[1])}_time_in_{unquoted(pieces[2].removeprefix('value='))}"
        for pieces in found
        if pieces[0] == "time_in" and pieces[2:]
    ]


def _plain(name: str, column: str) -> tuple[list[str], "sj.Aggregate"]:
    make, column = maker(name, NAMES), unquoted(column)
    if not column and name != "count":
        raise JobError(f"--agg {name} needs a column, as in {name}:value")
    return [column] if column else [], make(column or None)


def _analytic(name: str, rest: str) -> tuple[list[str], "sj.Aggregate"]:
    make, pieces = getattr(sj, name), split(rest, ":")
    columns = [unquoted(piece) for piece in pieces if not split(piece, "=")[1:]]
    settings = {
        unquoted("=".join(parts[:-1])): unquoted(parts[-1])
        for parts in (split(piece, "=") for piece in pieces)
        if parts[1:]
    }
    signature = inspect.signature(make)
    arguments: list[object] = list(columns)
    if name == "regression" and len(columns) > 2:
        arguments = [columns[:-1], columns[-1]]
    named: dict[str, object] = {}
    if name in ("arg_min", "arg_max") and len(columns) == 2:
        arguments, named = [columns[0]], {"of": columns[1]}
    if name == "chi2_fit":
        weights = {each: _read(each, text, float, "a weight") for each, text in settings.items()}
        arguments, settings = [*columns, weights], {}
    known = [each for each in signature.parameters if each in _OPTIONS]
    if unknown := [each for each in settings if each not in known]:
        offered = ", ".join(known) or "none"
        raise JobError(f"--agg {name} has no option {unknown[0]!r}; it has {offered}")
    options = named | {each: _read(each, text, *_OPTIONS[each]) for each, text in settings.items()}
    try:
        if not all(columns) or len(arguments) > len(signature.parameters) - len(known):
            raise TypeError
        signature.bind(*arguments, **options)
    except TypeError:
        raise JobError(f"--agg {name} is written as in {name}:{_ANALYTIC[name]}") from None
    return columns, make(*arguments, **options)


def _read(option: str, text: str, read: Callable[[str], object], wanted: str) -> object:
    try:
        return read(text)
    except ValueError:
        raise JobError(f"in --agg, {option} is {wanted}, not {text!r}") from None
