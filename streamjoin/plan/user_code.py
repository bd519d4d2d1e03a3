"""The code of a user's function as text, by which an edit to it is noticed.

Only the function's own code counts: not what it calls, nor the values that it closes over, which
may differ in every run.
"""

import ast
import copyreg
import inspect
import linecache
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from types import CodeType
from typing import Any

import polars as pl

_NOTING = threading.Lock()


def spelled(part: object) -> str:
    """A function's code as text that is the same in every process."""
    if isinstance(part, CodeType):
        return _source(part) or repr((part.co_code, part.co_names, [*map(spelled, part.co_consts)]))
    if isinstance(part, frozenset):
        return repr(sorted(map(spelled, part)))
    if isinstance(part, partial):
        return spelled(part.func)
    if not callable(part):
        return repr(part)
    function = inspect.unwrap(part)
    if str(getattr(function, "__module__", "")).startswith("polars.") and (
        cells := getattr(function, "__closure__", None)
    ):
        return " ".join(spelled(c.cell_contents) for c in cells if callable(c.cell_contents))
    code = getattr(function, "__code__", getattr(type(function).__call__, "__code__", None))
    return spelled(code) if code else getattr(function, "__name__", "")


@cache
def _source(code: CodeType) -> str | None:
    """A function's syntax tree as text. Unlike bytecode, that outlasts an upgrade of Python."""
    linecache.checkcache(code.co_filename)
    found = None
    with suppress(SyntaxError, ValueError):
        for node in ast.walk(ast.parse("".join(linecache.getlines(code.co_filename)))):
            # Of lambdas within each other, the innermost comes last.
            if isinstance(node, ast.Lambda) and _is_lambda_of(node, code):
                found = ast.unparse(node)
            elif isinstance(node, ast.FunctionDef) and node.name == code.co_name:
                first = min([node.lineno, *(each.lineno for each in node.decorator_list)])
                if first == code.co_firstlineno:
                    body = node.body[ast.get_docstring(node) is not None :]
                    found = "\n".join(map(ast.unparse, (node.args, *body)))
    return found


def _is_lambda_of(node: ast.Lambda, code: CodeType) -> bool:
    """Whether this is the function's own lambda, since a line may have several."""
    start, end = (node.lineno, node.col_offset), (node.end_lineno or 0, node.end_col_offset or 0)
    places = [(line or 0, at or 0) for line, _, at, until in code.co_positions() if until]
    begins_alike = (code.co_name, code.co_firstlineno) == ("<lambda>", node.lineno)
    return begins_alike and bool(places) and all(start <= each < end for each in places)


@contextmanager
def noted() -> Iterator[list[str]]:
    """The code of the functions in the expressions that this thread serialises meanwhile.

    Polars shows those only to pickle, which may fail on them, or copy all that they refer to.
    """
    found: list[str] = []
    own_thread = threading.get_ident()
    wrapper = pl.functions.lazy._map_batches_wrapper

    def reduce(wrapped: Any) -> Any:
        if threading.get_ident() != own_thread:
            return wrapped.__reduce_ex__(2)
        found.append(spelled(wrapped.function))
        return tuple, ()

    with _NOTING:
        copyreg.pickle(wrapper, reduce)
        try:
            yield found
        finally:
            del copyreg.dispatch_table[wrapper]
