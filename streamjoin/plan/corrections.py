"""Which steps correct their results, which streams may retract, and what their consumers can do.

`live` fits a plan to a run: only that knows which inputs go on, and which outputs can be amended.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from urllib.parse import quote

from streamjoin.errors import JobError
from streamjoin.plan import rowwise
from streamjoin.plan.arrays import Merge, Normalize, Readings
from streamjoin.plan.events import Events
from streamjoin.plan.joins import Join
from streamjoin.plan.keyed import Keyed, Reduce
from streamjoin.plan.nodes import Node, in_order
from streamjoin.plan.optimiser import rebuilt
from streamjoin.plan.plan import CORRECT_FOR, Plan, is_table
from streamjoin.plan.reshaping import Project, ShiftTime
from streamjoin.plan.unmatched import MatchedRows, Unmatched
from streamjoin.plan.updating import Rank, RegularJoin, Remember, Totals, Updating, updates
from streamjoin.windows.cumulating import Cumulating
from streamjoin.windows.durations import nanoseconds

# The name of an output's ledger begins so.
LEDGER_OF = "ledger of "


@dataclass(frozen=True, eq=False)
class Ledger(Keyed):
    """Remembers rows as they were passed on, so that a retraction is just the same row."""

    # Whether rows wait until nothing can retract them, so that no retraction is passed on.
    holds: bool
    kind = "ledger"

    @property
    def settings(self) -> str:
        return "until rows are final" if self.holds else ""


@dataclass(frozen=True)
class Run:
    # By the names of source nodes: those that may still grow, and those that may retract.
    unbounded: Collection[str]
    retracting: Collection[str] = ()
    # The outputs that take only final rows.
    final: Collection[str] = ()
    # A job that began in format 1 has no corrections, or tables that follow time, unless it asks
    # for them.
    began_in_format_1: bool = False
    # Where each output goes.
    places: Mapping[str, str] = field(default_factory=dict)
    # The outputs for which the stored job holds results back, whether or not it still corrects.
    held: Collection[str] = ()
    # Whether it goes to the end of its input, and is never resumed.
    ends: bool = False


def live(plan: Plan, run: Run) -> Plan:
    untold = run.began_in_format_1 and plan.correct_for is CORRECT_FOR
    length = 0 if untold else nanoseconds(plan.correct_for, "correct_for")
    # On the new nodes, which `fitted` gets in order.
    endless: set[Node] = set()
    retracting: set[Node] = set()
    corrected: set[Node] = set()

    def fitted(old: Node, node: Node) -> Node:
        if node.source:
            name = plan.names[old]
            endless.update([node] if name in run.unbounded else [])
            retracting.update([node] if length and name in run.retracting else [])
            return node
        streams = [each for each in node.inputs if not is_table(each)]
        is_endless = any(each in endless for each in streams)
        retracts = any(each in retracting for each in streams)
        corrects = bool(length) and node.stateful and is_endless and _is_timed(node)
        if isinstance(node, Events):
            corrects = retracts = False
        elif isinstance(node, MatchedRows) and retracts:
            node, retracts = replace(node, inputs=(Ledger(node.inputs, True),)), False
        elif isinstance(node, Updating):
            node, retracts = _updating(node, run.ends, retracting)
        elif isinstance(node, Join):
            tables = node.inputs[len(streams) :]
            follows = tuple(_is_timed(node) and _follows(t, t in endless, run) for t in tables)
            whole = tuple(i for i, t in enumerate(tables) if is_endless and t not in endless)
            node = replace(node, follows_time=follows, whole_tables=whole)
            if node.plan.window.kind == "lookup":
                changing = any(f and t in endless for f, t in zip(follows, tables, strict=True))
                corrects &= (retracts or changing) and not isinstance(node, Unmatched)
                node = replace(node, placed_by_key=corrects and retracts)
            elif node.plan.window.kind == "bounded" and not (retracts and updates(node)):
                held = (Ledger((i,), True) if i in retracting else i for i in node.inputs)
                node, corrects, retracts = replace(node, inputs=tuple(held)), False, False
        endless.update([node] if is_endless else [])
        corrected.update([node] if corrects else [])
        retracting.update([node] if corrects or retracts else [])
        return node

    plan = rebuilt(plan, fitted)
    plan = replace(plan, corrected=frozenset(corrected), retracting=frozenset(retracting))
    outputs, names = dict(plan.outputs), dict(plan.names)
    for name, end in sorted(plan.outputs.items()):
        exact = _is_retracted_exactly(end, corrected) or not _is_timed(end)
        holds = name in run.final and (end in retracting or name in run.held)
        by = tuple(_upsert_columns(end, plan) or ())
        if holds and updates(end):
            raise JobError(
                f"the results of {name} update for as long as the job runs, and so never become "
                "final for a file: write to a topic or a database, use a window, or add --until-end"
            )
        if holds or (end in retracting and not exact):
            ledger = outputs[name] = Ledger((end,), holds)
            names[ledger] = LEDGER_OF + quote(name, safe="")
            retracting.update([] if ledger.holds else [ledger])
        elif end in retracting and updates(end) and (by or end.schema.rest):
            place = run.places.get(name, "")
            kept = outputs[name] = Remember((end,), by, place, takes_retractions=True)
            names[kept] = LEDGER_OF + quote(name, safe="")
            retracting.add(kept)
    return replace(
        plan,
        outputs=outputs,
        names={node: names[node] for node in in_order(outputs.values())},
        horizon=length if retracting else 0,
        retracting=frozenset(retracting),
        late_gaps=frozenset(n for n in endless if _has_late_gaps(n, n in corrected, untold)),
        places=run.places,
    )


def _has_late_gaps(node: Node, corrects: bool, as_in_format_1: bool) -> bool:
    """Whether results wait for their key's next row, and later steps do not wait with them."""
    if isinstance(node, Reduce) and node.spec.fills_gaps:
        # In format 1 only a fill held later steps back.
        return corrects or (as_in_format_1 and not node.spec.fill)
    window = node.plan.window if isinstance(node, Join) else None
    return bool(corrects and window and window.direction != "backward" and not window.timed)


def held_outputs(plan: Plan) -> list[str]:
    return sorted(n for n, end in plan.outputs.items() if isinstance(end, Ledger) and end.holds)


def _updating(node: Updating, ends: bool, retracting: Collection[Node]) -> tuple[Node, bool]:
    """An updating step, set up for this run; and whether it retracts."""
    takes = any(each in retracting for each in node.inputs)
    if ends and isinstance(node, RegularJoin):
        held = tuple(Ledger((each,), True) if each in retracting else each for each in node.inputs)
        return Join(held, node.plan, id=node.id), False
    checks = any(each.source and each in retracting for each in in_order(node.inputs))
    fitted = replace(node, holds=ends, takes_retractions=takes, checks_retractions=checks)
    return fitted, not ends and (takes or node.retracts)


def _is_timed(node: Node) -> bool:
    if node.source:
        return bool(node.source.time) or node.source.is_table
    return not isinstance(node, Updating) and all(map(_is_timed, node.inputs))


def _follows(table: Node, unbounded: bool, run: Run) -> bool:
    """Whether rows meet the version of a table that was in force at their time."""
    assert table.source
    if table.source.time or table.source.latest:
        return bool(table.source.time)
    return unbounded and (table.source.latest is False or not run.began_in_format_1)


def _is_retracted_exactly(node: Node, corrected: Collection[Node]) -> bool:
    """Whether a retraction will equal its row.

    It may not if columns depend on the batch, as a source's do.
    """
    if node in corrected or isinstance(node, Events):
        return True
    if node.source or isinstance(node, rowwise.Map):
        return False
    return all(_is_retracted_exactly(each, corrected) for each in node.inputs)


def advice(plan: Plan, output: str) -> str:
    """What a consumer must do about the output's corrections."""
    if not _withdraws(plan.outputs[output], plan):
        return "its rows are never retracted"
    if not (names := _upsert_columns(plan.outputs[output], plan)):
        return "a consumer must subtract its retractions, since a row may go with no replacement"
    return f"a consumer may upsert by {', '.join(names)}, and ignore its retractions"


def _is_monotonic(node: Node) -> bool:
    """A further row only adds to the results of an inner join in a time window."""
    if not isinstance(node, Join) or any(map(is_table, node.inputs)):
        return False
    return node.plan.how == "inner" and node.plan.window.kind == "time"


def only_adds(node: Node, plan: Plan) -> bool:
    """Whether a step takes late rows, but none of its inputs or results is ever retracted."""
    return _is_monotonic(node) and not any(each in plan.retracting for each in node.inputs)


def _withdraws(node: Node, plan: Plan) -> bool:
    if node not in plan.retracting:
        return False
    if node.source or (node in plan.corrected and not _is_monotonic(node)):
        return True
    if isinstance(node, Updating) and not isinstance(node, Remember) and node.retracts:
        return True
    return any(_withdraws(each, plan) for each in node.inputs)


def _upsert_columns(node: Node, plan: Plan) -> list[str] | None:
    """Columns that no two rows share, if a retracted row is always replaced by one that does."""
    if isinstance(node, Reduce):
        # A late row moves the start of a running window back, and may shorten a gap to fill.
        stays = node.spec.window.kind == "time" and not node.spec.fill
        grows = isinstance(node.spec.window, Cumulating)
        names = [*node.key, "window_end" if grows else "window_start"]
        return names if stays and _only_gains(node.inputs[0], plan) else None
    if isinstance(node, Totals | Rank):
        numbered = isinstance(node, Totals) or node.numbering == "row_number"
        place = [node.name] if isinstance(node, Rank) and node.limit != 1 else []
        return [*node.key, *place] if numbered and not _withdraws(node.inputs[0], plan) else None
    if isinstance(node, Project):
        names, named = _upsert_columns(node.inputs[0], plan) or [], node.names
        return [named[each] for each in names] if names and named.keys() >= {*names} else None
    if not isinstance(node, Ledger | Remember | ShiftTime | rowwise.KeyBy | rowwise.WithColumns):
        return None
    names = _upsert_columns(node.inputs[0], plan) or []
    carried = all(node.origins(name) or name in _kept_key(node) for name in names)
    return names if names and carried else None


def _kept_key(node: Node) -> tuple[str, ...]:
    return () if node.changes_key else node.key


def _only_gains(node: Node, plan: Plan) -> bool:
    """Whether a key that has had a row at some time always will."""
    if not _withdraws(node, plan):
        return True
    if isinstance(node, Reduce):
        return _upsert_columns(node, plan) is not None
    if isinstance(node, Merge | Normalize | Readings):
        return not (isinstance(node, Merge) and node.merging.outliers) and all(
            _only_gains(each, plan) for each in node.inputs
        )
    if node.kind == "drop_duplicates":
        return not _withdraws(node.inputs[0], plan)
    return False
