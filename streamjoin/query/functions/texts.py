"""Functions of text, and of the JSON and arrays that a column may hold."""

import re
from functools import partial

import polars as pl

from streamjoin.query import literals
from streamjoin.query.dialect import Tree, refuse
from streamjoin.query.functions.base import Function, if_all
from streamjoin.query.functions.casts import text_of
from streamjoin.query.functions.numbers import is_positive
from streamjoin.query.values import Type

_STRING, _INTEGER, _BOOLEAN = Type.STRING, Type.INTEGER, Type.BOOLEAN


def regex(tree: Tree) -> str:
    try:
        pl.Series([""]).str.contains(found := literals.text(tree))
    except pl.exceptions.PolarsError as error:
        why = re.search(r"^error: (.*)", str(error), re.MULTILINE)
        refuse(tree, f"this pattern cannot be used{f': {why[1]}' if why else ''}")
    return found


def _path(tree: Tree) -> str:
    found = re.sub(r"^\s*(lax|strict)\s+", "", literals.text(tree))
    try:
        pl.Series(["{}"]).str.json_path_match(found)
    except pl.exceptions.PolarsError:
        refuse(tree, f"{found!r} is no JSON path, as '$.meters[0].power' is")
    return found


def like(text: pl.Expr, pattern: str, escape: str | None) -> pl.Expr:
    """LIKE, as a plain search where possible: that is several times faster than a regex."""
    escaped = f"{re.escape(escape)}.|" if escape else ""
    tokens = re.findall(f"{escaped}.", pattern, re.DOTALL)
    opens, closes = tokens[:1] == ["%"], tokens[1:][-1:] == ["%"]
    inner = tokens[opens : len(tokens) - closes]
    if not {"%", "_"} & {*inner}:
        plain = "".join(each[-1] for each in inner)
        if opens and closes:
            return text.str.contains(plain, literal=True)
        if opens or closes:
            return text.str.ends_with(plain) if opens else text.str.starts_with(plain)
    wild = {"%": ".*", "_": "."}
    return text.str.contains(
        f"(?s)^{''.join(wild.get(t) or pl.escape_regex(t[-1]) for t in tokens)}$"
    )


def _substring(text: pl.Expr, start: pl.Expr, length: pl.Expr | None = None) -> pl.Expr:
    """SUBSTRING counts from 1 (0 is taken for 1), or from the end if the start is negative."""
    size = text.str.len_chars().cast(pl.Int64)
    offset = pl.when(start + size < 0).then(size).otherwise(start - (start > 0).cast(pl.Int64))
    if length is None:
        return text.str.slice(offset)
    return pl.when(length >= 0).then(text.str.slice(offset, length.clip(0)))


def _position(part: pl.Expr, text: pl.Expr) -> pl.Expr:
    """From 1, in characters. Polars finds a place only in bytes."""
    before = text.str.split(part).list.first().str.len_chars().cast(pl.Int64)
    found = pl.when(part == "").then(1).when(text.str.contains(part, literal=True)).then(before + 1)
    return if_all([part, text], found.otherwise(0))


def _padding(text: pl.Expr, length: int, pad: str) -> pl.Expr:
    missing = (length - text.str.len_chars().cast(pl.Int64)).clip(0)
    return pl.lit((pad * length)[:length] if pad and length >= 0 else None, pl.String).str.head(
        missing
    )


def _length(tree: Tree) -> int:
    if (length := literals.whole(tree)) > 65_536:
        refuse(tree, "a text cannot be padded to over 65,536 characters")
    return length


def _split_index(text: pl.Expr, separator: pl.Expr, index: pl.Expr) -> pl.Expr:
    part = text.str.split(separator).list.get(index, null_on_oob=True)
    if is_positive(index):
        return part
    return pl.when((index >= 0) & (text != "")).then(part)


def _replace(text: pl.Expr, old: str, new: pl.Expr) -> pl.Expr:
    made = text.str.replace_all(old, new, literal=True) if old else text
    is_known = new.meta.is_literal() and pl.select(new).item() is not None
    return made if is_known else if_all([new], made)


def _overlay(text: pl.Expr, new: pl.Expr, start: pl.Expr, length: pl.Expr | None = None) -> pl.Expr:
    end = start - 1 + (new.str.len_chars() if length is None else length)
    return text.str.head((start - 1).clip(0)) + new + text.str.slice(end.clip(0))


def _json(text: pl.Expr, path: str, *, nested: bool) -> pl.Expr:
    """An object or an array if `nested`, and otherwise any other value."""
    found = text.str.json_path_match(path)
    has_members = text.str.json_path_match(f"{path}[*]").is_not_null() | found.is_in(["[]", "{}"])
    return pl.when(has_members == nested).then(found)


_TWO = [_STRING, _STRING]
FUNCTIONS = {
    "UPPER": Function([_STRING], _STRING, lambda s: s.str.to_uppercase()),
    "LOWER": Function([_STRING], _STRING, lambda s: s.str.to_lowercase()),
    "INITCAP": Function([_STRING], _STRING, lambda s: s.str.to_titlecase()),
    "REVERSE": Function([_STRING], _STRING, lambda s: s.str.reverse()),
    "CHAR_LENGTH": Function([_STRING], _INTEGER, lambda s: s.str.len_chars().cast(pl.Int64)),
    "BTRIM": Function(_TWO, _STRING, lambda s, these=" ": s.str.strip_chars(these), 1),
    "LTRIM": Function(_TWO, _STRING, lambda s, these=" ": s.str.strip_chars_start(these), 1),
    "RTRIM": Function(_TWO, _STRING, lambda s, these=" ": s.str.strip_chars_end(these), 1),
    "SUBSTRING": Function([_STRING, _INTEGER, _INTEGER], _STRING, _substring, 1),
    "LEFT": Function([_STRING, _INTEGER], _STRING, lambda s, n: s.str.head(n.clip(0))),
    "RIGHT": Function([_STRING, _INTEGER], _STRING, lambda s, n: s.str.tail(n.clip(0))),
    "OVERLAY": Function([*_TWO, _INTEGER, _INTEGER], _STRING, _overlay, 1),
    "LPAD": Function(
        [_STRING, _length, literals.text],
        _STRING,
        lambda s, n, pad: _padding(s, n, pad) + s.str.head(n),
    ),
    "RPAD": Function(
        [_STRING, _length, literals.text],
        _STRING,
        lambda s, n, pad: s.str.head(n) + _padding(s, n, pad),
    ),
    "REPEAT": Function(
        [_STRING, _length], _STRING, lambda s, n: if_all([s], s.repeat_by(max(n, 0)).list.join(""))
    ),
    "REPLACE": Function([_STRING, literals.text, _STRING], _STRING, _replace),
    "POSITION": Function(_TWO, _INTEGER, _position),
    "INSTR": Function(_TWO, _INTEGER, lambda text, part: _position(part, text)),
    "STARTSWITH": Function(_TWO, _BOOLEAN, lambda s, part: s.str.starts_with(part)),
    "ENDSWITH": Function(_TWO, _BOOLEAN, lambda s, part: s.str.ends_with(part)),
    "CONCAT": Function(
        [Type.ANY], _STRING, lambda *all_: pl.concat_str(map(text_of, all_)), repeats=True
    ),
    "CONCAT_WS": Function(
        [literals.text, Type.ANY],
        _STRING,
        lambda by, *all_: pl.concat_str(map(text_of, all_), separator=by, ignore_nulls=True),
        repeats=True,
    ),
    "SPLIT": Function(_TWO, Type.ARRAY, lambda s, by: s.str.split(by)),
    "SPLIT_INDEX": Function([*_TWO, _INTEGER], _STRING, _split_index),
    "REGEXP": Function([_STRING, regex], _BOOLEAN, lambda s, found: s.str.contains(found)),
    "REGEXP_EXTRACT": Function(
        [_STRING, regex, literals.whole], _STRING, lambda s, p, n=0: s.str.extract(p, abs(n)), 1
    ),
    "REGEXP_REPLACE": Function(
        [_STRING, regex, literals.text],
        _STRING,
        lambda s, found, new: s.str.replace_all(found, new.replace("$", "$$")),
    ),
    "TO_BASE64": Function([_STRING], _STRING, lambda s: s.str.encode("base64")),
    "FROM_BASE64": Function([_STRING], _STRING, lambda s: s.str.decode("base64").cast(pl.String)),
    "JSON_VALUE": Function([_STRING, _path], _STRING, partial(_json, nested=False)),
    "JSON_QUERY": Function([_STRING, _path], _STRING, partial(_json, nested=True)),
    "JSON_EXISTS": Function(
        [_STRING, _path],
        _BOOLEAN,
        lambda s, at: if_all([s], s.str.json_path_match(at).is_not_null()),
    ),
    "CARDINALITY": Function([Type.ARRAY], _INTEGER, lambda a: a.list.len().cast(pl.Int64)),
    "ARRAY_CONTAINS": Function(
        [Type.ARRAY, Type.ANY], _BOOLEAN, lambda a, member: a.list.contains(member.expression)
    ),
    "ARRAY_JOIN": Function([Type.ARRAY, _STRING], _STRING, lambda a, by: a.list.join(by)),
}
