"""A Polars expression as a tree that the plan can read, print and rewrite.

All that depends on how Polars serialises an expression is in this file and in the names of
operations that `uses` lists. An operation that neither knows still runs, on values as they are.
"""

import io
import json
import math
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import polars as pl

from streamjoin.errors import JobError
from streamjoin.plan import user_code

# `plan.signals` marks a signal with a column whose name begins so.
SIGNAL_MARK = "a signal, which works only in a stream's steps: "
# `plan.overloads` marks an expression with an alias that begins so.
RULE = "an overload: "
_DEEPEST = 100
_SIGNAL_FOR = {
    "shift": "sj.lag",
    "diff": "sj.diff, or sj.increase for a counter",
    "pct_change": "sj.diff(c) / sj.lag(c)",
    "ewm_mean": "sj.ewma",
    "fill_null_with_strategy": "sj.held",
    "cum_": 'reduce("all", slide="1row", total=sj.sum(c)) or its like; for a counter, sj.increase',
    "rolling": 'reduce(window, slide="1row", ...)',
}
# Where an operation's JSON has its arguments, in the order of `Term.arguments`.
_SLOTS = {
    "BinaryExpr": ("left", "right"),
    "Ternary": ("truthy", "falsy", "predicate"),
    **dict.fromkeys(["Cast", "RenameAlias", "Eval"], ("expr",)),
}
_SYMBOLS = {
    "Eq": "==",
    "NotEq": "!=",
    "Lt": "<",
    "LtEq": "<=",
    "Gt": ">",
    "GtEq": ">=",
    "Plus": "+",
    "Minus": "-",
    "Multiply": "*",
    "TrueDivide": "/",
    "FloorDivide": "//",
    "Modulus": "%",
    "And": "&",
    "Or": "|",
    "Xor": "^",
    "Pow.Generic": "**",
}
_NAMESPACES = {"StringExpr": "str.", "TemporalExpr": "dt.", "ListExpr": "list."}
_VALUES_SHOWN = 20


@dataclass(frozen=True, eq=False)
class Term:
    expression: pl.Expr
    # Such as Column, Literal, Plus, Ternary, Clip or StringExpr.Contains.
    operation: str
    arguments: tuple["Term", ...] = ()
    # A column's name, a literal's value, or a function's options.
    detail: Any = None
    # None if it cannot be made anew from JSON, as with a function of the user's.
    serialised: Any = None

    @property
    def name(self) -> str | None:
        """The name of the column that it makes.

        None if there may be several, as with `struct.unnest()`.
        """
        meta = self.expression.meta
        if self.operation == "KeepName":
            return next(iter(meta.root_names()), None)
        return meta.output_name(raise_if_undetermined=False)

    @property
    def is_overload(self) -> bool:
        return self.operation == "Alias" and self.detail.startswith(RULE)

    @property
    def shown(self) -> "Term":
        """An overload whose option is None keeps its expression's type, and is shown as that."""
        is_unseen = self.is_overload and self.detail.endswith(" null")
        return self.arguments[0].shown if is_unseen else self

    def walk(self) -> Iterator["Term"]:
        yield self
        for each in self.arguments:
            yield from each.walk()

    def __str__(self) -> str:
        """Close to how it was written. Stored jobs are known by this, so it shows few options."""
        if self.shown is not self:
            return str(self.shown)
        operation, each = self.operation, [_operand(term.shown) for term in self.arguments]
        if operation == "Column":
            return str(self.detail) if self.detail.isidentifier() else f"col({self.detail!r})"
        if operation == "Literal":
            return _literal(self.detail)
        if operation in _SYMBOLS:
            return f" {_SYMBOLS[operation]} ".join(each)
        if self.is_overload:
            name, option = self.detail.removeprefix(RULE).split(" ", 1)
            given = [*map(str, self.arguments[0].arguments), *[option] * (option != "0")]
            return f"{name}({', '.join(given)})"
        if operation == "Alias":
            return f"{self.detail}={self.arguments[0]}"
        if operation == "Ternary":
            then, otherwise, condition = self.arguments
            rest = "" if str(otherwise) == "None" else f".otherwise({otherwise})"
            return f"when({condition}).then({then}){rest}"
        if not each:
            return str(self.expression)
        family, _, name = operation.rpartition(".")
        name = _NAMESPACES.get(family, "") + re.sub(r"(?<=.)([A-Z])", r"_\1", name).lower()
        shown = [
            *(str(t) for t in self.arguments[1:] if t.detail != "raise"),
            *_options(self.detail),
        ]
        return f"{each[0]}.{name}({', '.join(shown)})"


def exact(term: Term) -> str:
    """As its text, but with every option, listed value and function's code. Not for showing."""
    if all(each.serialised is not None for each in term.walk()):
        return _exact(term)
    with user_code.noted() as code:
        whole = parse(term.expression)
    return f"{_exact(whole)} {code}"


def code_of(term: Term) -> str:
    """The code of the user's function in this term, which its text does not show."""
    if all(each.serialised is not None for each in term.walk()):
        return ""
    return f" (code {zlib.crc32(exact(term).encode()):08x})"


def _exact(term: Term) -> str:
    detail = term.detail
    if isinstance(detail, dict):
        # Not the JSON of its arguments, which may differ between versions of Polars.
        detail = {n: each for n, each in detail.items() if n not in _SLOTS.get(term.operation, ())}
    return f"{term.operation}({detail!r}, {', '.join(map(_exact, term.arguments))})"


def _operand(term: Term) -> str:
    return f"({term})" if term.operation in _SYMBOLS else str(term)


def _literal(value: Any) -> str:
    if isinstance(value, list):
        more = [f"… {len(value):,} in all"] * (len(value) > _VALUES_SHOWN)
        return f"[{', '.join([*map(_literal, value[:_VALUES_SHOWN]), *more])}]"
    return json.dumps(value, ensure_ascii=False) if isinstance(value, str) else str(value)


def _options(detail: Any) -> list[str]:
    if isinstance(detail, list):
        return [text for each in detail if isinstance(each, dict) for text in _options(each)]
    if not isinstance(detail, dict):
        return [_literal(detail)] * isinstance(detail, str | int | float)
    shown = [_literal(detail[name]) for name in ("format", "decimals") if name in detail]
    return [*shown, *filter(None, [dtype_name(detail)])]


def dtype_name(options: dict[str, Any]) -> str | None:
    """The type that a cast is to."""
    dtype = options.get("dtype")
    kind = dtype.get("Literal") if isinstance(dtype, dict) else None
    return _tagged(kind)[0] if kind else None


def parse(expression: pl.Expr, depth: int = 0) -> Term:
    if depth > _DEEPEST:
        roots = (parse(pl.col(name)) for name in expression.meta.root_names())
        return Term(expression, "Function", tuple(roots))
    arguments = tuple(parse(each, depth + 1) for each in reversed(expression.meta.pop()))
    try:
        return _term(expression, filled(expression), arguments)
    # A function of the user's is pickled, which may fail in any way.
    except Exception:
        return Term(expression, "Function", arguments)


def _term(expression: pl.Expr, serialised: Any, arguments: tuple[Term, ...]) -> Term:
    operation, body = _tagged(serialised)
    detail = body
    if operation == "Literal":
        values = pl.select(expression).to_series().to_list()
        detail = values[0] if len(values) == 1 else values
        if isinstance(detail, float) and not math.isfinite(detail):
            # JSON has no infinity.
            serialised = filled(pl.lit(str(detail)).cast(pl.Float64))
    elif operation == "Alias":
        detail = body[1]
    elif operation == "BinaryExpr":
        operation, detail = body["op"], None
    elif operation == "Function":
        operation, detail = _tagged(body["function"])
        if operation.endswith("Expr") or operation in ("Boolean", "Pow", "Trigonometry"):
            name, detail = _tagged(detail)
            operation = f"{operation}.{name}"
        if operation == "Boolean.IsIn" and isinstance(listed := arguments[1].detail, list):
            # They may have come of a set, whose order differs between processes.
            listed.sort(key=lambda each: (isinstance(each, int | float) and each, str(each)))
    elif operation == "AnonymousFunction":
        operation, detail, serialised = "Function", None, None
    return Term(expression, operation, arguments, detail, serialised)


def _tagged(value: Any) -> tuple[str, Any]:
    return (value, None) if isinstance(value, str) else next(iter(value.items()))


def rewritten(term: Term, change: Callable[[Term, Any], Any]) -> pl.Expr | None:
    """The expression with each term's JSON, from the leaves up, through `change`.

    None if Polars cannot make it anew. `filled` and `lenient` make changes.
    """

    def rebuilt(term: Term) -> Any:
        tag, body = _tagged(term.serialised)
        inner = [
            rebuilt(each) for each in term.arguments if tag != "Eval" or each is term.arguments[0]
        ]
        if tag == "Function":
            body = body | {"input": inner}
        elif tag in ("Alias", "KeepName"):
            body = [*inner, term.detail] if tag == "Alias" else inner[0]
        elif term.arguments:
            body = body | dict(zip(_SLOTS[tag], inner, strict=True))
        return change(term, {tag: body} if term.arguments else term.serialised)

    if all(each.serialised is not None for each in term.walk()):
        with suppress(KeyError, pl.exceptions.PolarsError):
            return deserialised(rebuilt(term))
    return None


def deserialised(serialised: Any) -> pl.Expr:
    return pl.Expr.deserialize(io.StringIO(json.dumps(serialised)), format="json")


def filled(template: pl.Expr, **parts: Any) -> Any:
    """The JSON of a template, with these parts in place of the columns of their names."""

    def fill(serialised: dict[str, Any]) -> Any:
        return parts.get(serialised.get("Column", ""), serialised)

    return json.loads(template.meta.serialize(format="json"), object_hook=fill)


def arguments(function: Any) -> list[Any]:
    return list(function["Function"]["input"])


def is_strict(term: Term) -> bool:
    """Whether it converts its first argument, and fails for a value that it cannot convert."""
    if term.operation == "Cast":
        return bool(term.detail["options"] == "Strict")
    options = term.detail[-1] if term.operation == "StringExpr.Strptime" else term.detail
    return term.operation in ("StringExpr.Strptime", "StringExpr.ToInteger") and options["strict"]


def lenient(term: Term, serialised: Any) -> Any:
    """A strict conversion gives null instead of failing."""
    if not is_strict(term):
        return serialised
    tag, body = _tagged(serialised)
    if tag == "Cast":
        return {tag: body | {"options": "NonStrict"}}
    function = json.dumps(body["function"]).replace('"strict": true', '"strict": false')
    return {tag: body | {"function": json.loads(function)}}


def check(expression: object) -> pl.Expr:
    """Refuse what looks at other rows, since its result would depend on where a batch ends."""
    if not isinstance(expression, pl.Expr):
        raise JobError(f'{expression!r} is not a Polars expression such as pl.col("value") > 0')
    if has_signal(expression):
        raise JobError(
            "a signal such as sj.lag goes in with_columns, select, filter or alert: "
            "make it a column there, and name that here"
        )
    column = filled(pl.col("any"))
    plain = rewritten(
        parse(expression), lambda t, own: column if t.operation == "Selector" else own
    )
    meta = (expression if plain is None else plain).meta
    # Polars cannot say this of Python functions, which pass.
    with suppress(pl.exceptions.PolarsError):
        if not (meta.is_row_separable() and (meta.is_length_preserving() or not meta.root_names())):
            raise JobError(
                f"{expression} depends on other rows than its own: {_remedy(expression)}"
            )
    return expression


def _remedy(expression: pl.Expr) -> str:
    for term in parse(expression).walk():
        name = re.sub(r"(?<=.)([A-Z])", r"_\1", term.operation).lower()
        for start, ours in _SIGNAL_FOR.items():
            if name.startswith(start):
                return f"for each key's rows in order of time, use {ours}"
    return "use reduce for aggregates, and give a format when parsing times"


def has_signal(expression: pl.Expr) -> bool:
    return any(name.startswith(SIGNAL_MARK) for name in expression.meta.root_names())
