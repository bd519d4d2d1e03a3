"""Declaring a join."""

from collections.abc import Mapping

import polars as pl

from streamjoin.api.arguments import checked
from streamjoin.api.sources import Table
from streamjoin.api.stream import Stream
from streamjoin.errors import JobError, checking
from streamjoin.plan import terms
from streamjoin.plan.joins import (
    Algorithm,
    Direction,
    How,
    Join,
    JoinPlan,
    JoinWindow,
    Remedy,
    Scope,
)
from streamjoin.plan.unmatched import full_join
from streamjoin.plan.updating import regular_join
from streamjoin.windows.durations import Duration


@checked
def join(
    *inputs: Stream | Table,
    within: Duration | None = None,
    before: Duration | None = None,
    after: Duration | None = None,
    slide: Duration | None = None,
    last: int | None = None,
    scope: Scope = "key",
    asof: bool | Direction = False,
    forget: Duration | None = None,
    how: How = "inner",
    band: Mapping[str, float] = {},
    where: pl.Expr | None = None,
    algorithm: Algorithm = "auto",
    remedy: Remedy = "twice",
    threads: int | None = None,
    updating: bool = False,
    id: str | None = None,
) -> Stream:
    """One row from each input, with equal keys, within a window.

    The columns are the key, the latest of the rows' times, and the rest as `<input>_<column>`,
    which are also the names that `where` uses. `remedy` and `threads` are the handshake's.
    With `updating`, a join without a window also runs on topics, and keeps every row for ever.
    """
    if not all(isinstance(each, Stream | Table) for each in inputs):
        raise JobError("join takes streams and tables, and its options by name")
    streams = [each for each in inputs if isinstance(each, Stream)]
    ordered: list[Stream | Table] = [
        *streams,
        *(each for each in inputs if isinstance(each, Table)),
    ]
    with checking():
        window = JoinWindow.of(
            len(streams),
            within=within,
            before=before,
            after=after,
            slide=slide,
            last=last,
            scope=scope,
            asof=asof,
            forget=forget,
        )
    untimed = [stream.name for stream in streams if stream.time is None]
    if untimed and window.kind not in ("bounded", "lookup"):
        raise JobError(f"a join {window.text} needs event time: give {untimed[0]} a time column")
    plan = JoinPlan(
        tuple(each.name for each in ordered),
        tuple(each.key for each in ordered),
        len(streams),
        None if untimed or not streams else streams[0].time,
        window,
        how,
        dict(band),
        None if where is None else terms.check(where),
        algorithm,
        remedy,
        threads,
        of_windows=any(stream.time == "window_end" for stream in streams),
    )
    plan.check()
    nodes = tuple(each.node for each in ordered)
    if updating:
        return Stream(regular_join(nodes, plan, id), "_".join(plan.names), None)
    emits_tables = how == "full" and len(streams) == 1
    node = full_join(nodes, plan, id) if emits_tables else Join(nodes, plan, id=id)
    return Stream(node, "_".join(plan.names), plan.time)
