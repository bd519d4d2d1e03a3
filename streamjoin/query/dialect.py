"""Flink's dialect for sqlglot, and errors that point into the text.

All use of sqlglot's private names is here. A plain call stays an `Anonymous`, with its name and
arguments as they were written: sqlglot would rewrite them to mean what other dialects do.
"""

import difflib
import logging
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any, ClassVar, NoReturn, TypeVar

from sqlglot import Dialect, errors, exp, parser, tokens
from sqlglot.tokenizer_core import Token, TokenType

from streamjoin.errors import JobError, NoColumnError

Tree = exp.Expr
_Parsed = TypeVar("_Parsed")
_START = "start"
_SPECIAL_CALLS = ("CAST", "TRY_CAST", "EXTRACT", "TRIM", "SUBSTRING", "POSITION", "OVERLAY")


class SqlError(JobError):
    """`offset` is the place in the text, until `located` has made a line and a column of it."""

    def __init__(self, message: str, offset: int) -> None:
        super().__init__(message)
        self.offset = offset


def refuse(tree: Tree, message: str) -> NoReturn:
    at: Tree | None = tree
    while at is not None:
        if starts := [each.meta[_START] for each in at.walk() if _START in each.meta]:
            raise SqlError(message, min(starts))
        at = at.parent
    raise SqlError(message, 0)


@contextmanager
def blaming(tree: Tree) -> Iterator[None]:
    """Report what the plan refuses as a mistake in this part of the text."""
    try:
        yield
    except SqlError:
        raise
    except ValueError as error:
        refuse(tree, str(error))


def _place(text: str, offset: int) -> str:
    line, start = text.count("\n", 0, offset), text.rfind("\n", 0, offset)
    return f"line {line + 1}, column {offset - start}"


@contextmanager
def located(text: str) -> Iterator[None]:
    try:
        yield
    except SqlError as error:
        raise JobError(f"{_place(text, error.offset)}: {error}") from None
    except NoColumnError as error:
        name = error.column.strip("§'").rpartition(".")[2]
        named = (each for each in Flink().tokenize(text) if each.text == name)
        found = next((each for each in named if each.token_type != TokenType.STRING), None)
        raise JobError(f"{_place(text, found.start)}: {error}") if found else error from None
    except RecursionError:
        raise JobError("the query is nested too deeply: split it into views") from None


def nearest(name: str, known: Iterable[str], *, listing: bool = True) -> str:
    """The suggestion that ends an error about a wrong name."""
    names = {each.lower(): each for each in known}
    if close := difflib.get_close_matches(name.lower(), names, 1):
        return f": did you mean {names[close[0]]}?"
    return f", only {', '.join(names.values())}" if names and listing else ""


def only(tree: Tree, *understood: str, advice: dict[str, str] = {}) -> None:
    """Refuse a node that has any part but these, so that no clause is silently ignored."""
    for name, given in tree.args.items():
        if given and name not in understood:
            first = given[0] if isinstance(given, list) else given
            word = name.rstrip("_").replace("_", " ").upper()
            message = advice.get(name, f"{word} is not supported here: leave it out")
            refuse(first if isinstance(first, Tree) else tree, message)


def spelt(tree: Tree) -> str:
    text = re.sub(r"\s+", " ", tree.sql(Flink, unsupported_level=errors.ErrorLevel.IGNORE))
    return text if len(text) <= 60 else f"{text[:59]}…"


def call_name(tree: Tree | None) -> str | None:
    return tree.name.upper() if isinstance(tree, exp.Anonymous) else None


def bare(tree: Tree) -> Tree:
    """Without its parentheses."""
    return bare(tree.this) if isinstance(tree, exp.Paren) else tree


def conjuncts(tree: Tree | None) -> list[Tree]:
    if tree is None:
        return []
    tree = bare(tree)
    if isinstance(tree, exp.And):
        return [*conjuncts(tree.this), *conjuncts(tree.expression)]
    return [tree]


def _stamped(method: Callable[..., _Parsed]) -> Callable[..., _Parsed]:
    """Record a node's place in the text, which sqlglot does for only a few kinds of token."""

    def parse(self: Any, *arguments: Any, **options: Any) -> _Parsed:
        first = self._curr
        made = method(self, *arguments, **options)
        if isinstance(made, Tree) and first:
            made.meta[_START] = min(first.start, made.meta.get(_START, first.start))
        return made

    return parse


class _Parser(parser.Parser):
    FUNCTIONS: ClassVar[dict[str, Any]] = {}
    FUNCTION_PARSERS: ClassVar[dict[str, Any]] = {
        **{name: parser.Parser.FUNCTION_PARSERS[name] for name in _SPECIAL_CALLS},
        **{name: lambda self, n=name: self._parse_rounding(n) for name in ("FLOOR", "CEIL")},
        "JSON_VALUE": lambda self: self._parse_json_value_call(),
        "TABLE": lambda self: self._parse_function(),
    }
    NO_PAREN_FUNCTION_PARSERS: ClassVar[dict[str, Any]] = {
        "CASE": parser.Parser.NO_PAREN_FUNCTION_PARSERS["CASE"]
    }
    CONSTRAINT_PARSERS: ClassVar[dict[str, Any]] = {
        **parser.Parser.CONSTRAINT_PARSERS,
        "METADATA": lambda self: self._parse_metadata(),
    }
    FUNC_TOKENS: ClassVar[set[TokenType]] = {*parser.Parser.FUNC_TOKENS, TokenType.SESSION}
    TABLE_ALIAS_TOKENS: ClassVar[set[TokenType]] = parser.Parser.TABLE_ALIAS_TOKENS - {
        TokenType.MATCH_CONDITION
    }
    ADD_JOIN_ON_TRUE = False

    def _parse_rounding(self, name: str) -> Tree:
        given = [self._parse_disjunction()]
        given += [self._parse_var(any_token=True)] if self._match_text_seq("TO") else []
        return exp.Anonymous(this=name, expressions=given)

    def _parse_json_value_call(self) -> Tree:
        call = exp.Anonymous(this="JSON_VALUE", expressions=self._parse_csv(self._parse_bitwise))
        if self._match(TokenType.RETURNING):
            return exp.TryCast(this=call, to=self._parse_types())
        return call

    def _parse_metadata(self) -> Tree:
        key = self._parse_string() if self._match(TokenType.FROM) else None
        self._match_text_seq("VIRTUAL")
        return exp.Anonymous(this="METADATA", expressions=[key] if key else [])

    def _parse_constraint(self) -> Tree | None:
        if not self._match_text_seq("WATERMARK", "FOR"):
            return super()._parse_constraint()
        column = self._parse_column()
        self._match(TokenType.ALIAS)
        return exp.WatermarkColumnConstraint(this=column, expression=self._parse_disjunction())

    def _parse_lambda(self, alias: bool = False) -> Tree | None:
        """An argument may be `TABLE t PARTITION BY k`, and any may have a name before it."""
        if self._next.token_type == TokenType.FARROW:
            name = exp.var(self._curr.text.upper())
            self._advance(2)
            return exp.Kwarg(this=name, expression=self._parse_lambda())
        if not self._match(TokenType.TABLE):
            return super()._parse_lambda(alias)
        table = self._parse_paren() or exp.Table(this=self._parse_id_var())
        keys: list[Tree] = []
        if self._match(TokenType.PARTITION_BY):
            keys = self._parse_wrapped_csv(self._parse_column) if self._opens() else self._keys()
        return exp.Anonymous(this="TABLE", expressions=[table, *keys])

    def _opens(self) -> bool:
        return bool(self._curr.token_type == TokenType.L_PAREN)

    def _keys(self) -> list[Any]:
        keys = [self._parse_column()]
        while self._curr.text == "," and self._next.text.upper() not in ("DESCRIPTOR", "TIMECOL"):
            self._advance()
            keys.append(self._parse_column())
        return keys

    def _parse_table(self, *arguments: Any, **options: Any) -> Any:
        """Flink has a table's alias after its FOR SYSTEM_TIME, and any expression within that."""
        made = super()._parse_table(*arguments, **options)
        if isinstance(made, exp.Table) and made.args.get("version") and not made.alias:
            made.set("alias", self._parse_table_alias())
        return made

    def _parse_match_recognize(self, *arguments: Any, **options: Any) -> Any:
        if self._curr.text.upper() == "MATCH_RECOGNIZE":
            raise SqlError(
                "MATCH_RECOGNIZE is not supported: compare a row with earlier ones by LAG(x) OVER "
                "(PARTITION BY key ORDER BY time), or use alert or process in Python",
                self._curr.start,
            )
        return super()._parse_match_recognize(*arguments, **options)

    def _parse_statement(self) -> Tree | None:
        """A statement set only groups its inserts, as a script does anyway."""
        self._match_text_seq("EXECUTE", "STATEMENT", "SET", "BEGIN")
        if self._match_text_seq("BEGIN", "STATEMENT", "SET") or self._match(TokenType.END):
            return None
        first = self._curr
        made = super()._parse_statement()
        if made is not None:
            made.meta.setdefault(_START, first.start)
        return made

    def _make_error(self, message: str, token: Token = parser.SENTINEL_NONE) -> Any:
        at = token or self._curr or self._prev
        # Its own messages name its classes and tokens.
        expected = re.fullmatch(r"(Expect\w+ [^<]*?)(,? but got.*)?", message, re.S)
        wanted = f" ({expected[1].lower()})" if expected else ""
        where = f"at {at.text!r}" if self._curr or token else "at its end"
        error = errors.ParseError(f"the query cannot be read {where}{wanted}")
        error.errors = [{"offset": at.start}]
        return error


_PLACED = "unary table join types order limit group select field_def constraint unnest lateral"
for _name in _PLACED.split():
    setattr(_Parser, f"_parse_{_name}", _stamped(getattr(_Parser, f"_parse_{_name}")))


class Flink(Dialect):
    NULL_ORDERING = "nulls_are_small"
    Parser = _Parser

    class Tokenizer(tokens.Tokenizer):
        IDENTIFIERS: ClassVar[list[Any]] = ["`", '"']
        KEYWORDS: ClassVar[dict[str, TokenType]] = {
            **tokens.Tokenizer.KEYWORDS,
            "TIMESTAMP_LTZ": TokenType.TIMESTAMPLTZ,
            "MATCH_CONDITION": TokenType.MATCH_CONDITION,
            "BYTES": TokenType.VARBINARY,
            "MATCH_RECOGNIZE": TokenType.MATCH_RECOGNIZE,
        }
        COMMANDS: ClassVar[set[TokenType]] = set()


def parse(text: str) -> list[Tree]:
    # It warns of each statement that it keeps as text, and we refuse those.
    logger = logging.getLogger("sqlglot")
    was, logger.disabled = logger.disabled, True
    try:
        dialect = Flink()
        found = dialect.tokenize(text)
        return [
            _regrouped(each) for each in dialect.parser().parse(_with_rows(found), text) if each
        ]
    except errors.ParseError as error:
        raise SqlError(str(error), (error.errors or [{}])[0].get("offset", 0)) from None
    except errors.TokenError:
        closed = re.match(
            r"""(?s)(?:--[^\n]*|/\*.*?\*/|'[^']*'|`[^`]*`|"[^"]*"|[^'`"/]|/(?!\*))*+""", text
        )
        raise SqlError(
            "this quote or comment is not closed", closed.end() if closed else 0
        ) from None
    finally:
        logger.disabled = was


def _regrouped(tree: Tree) -> Tree:
    """Mend the precedence of IS: sqlglot reads `a > b IS TRUE` as `a > (b IS TRUE)`."""
    for comparison in list(tree.find_all(exp.EQ, exp.NEQ, exp.LT, exp.LTE, exp.GT, exp.GTE)):
        outer = comparison.expression
        # It adds parentheses too, which have no place in the text.
        outer = outer.this if isinstance(outer, exp.Paren) and _START not in outer.meta else outer
        if isinstance(test := outer.this if isinstance(outer, exp.Not) else outer, exp.Is):
            comparison.set("expression", test.this)
            comparison.replace(outer)
            test.set("this", comparison)
    return tree


def _with_rows(found: list[Token]) -> list[Token]:
    """The type `ROW<...>` is sqlglot's `STRUCT<...>`."""
    for token, following in pairwise(found):
        if token.token_type == TokenType.ROW and following.text in ("<", "("):
            token.token_type = TokenType.STRUCT
    return found
