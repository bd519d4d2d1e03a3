"""What a plan asks of each of its inputs: the columns that it needs and uses, and how to read."""

from dataclasses import replace

from streamjoin.connectors.source import Request
from streamjoin.formats.source import Reading
from streamjoin.plan.plan import Plan
from streamjoin.runtime.graph import Graph
from streamjoin.runtime.options import Options, for_input


def requests(plan: Plan, options: Options) -> dict[str, Request]:
    """By the names of the plan's source nodes."""
    checks = Graph(plan).column_checks
    used = frozenset(name for check in checks.values() for name in check.missing)
    later_keys = {key for node in plan.names if not node.source for key in node.key}
    made = {}
    for node, name in plan.names.items():
        if not (source := node.source):
            continue
        declared = replace(
            source,
            time_unit=source.time_unit or options.time_unit,
            time_format=source.time_format or for_input(options.time_format, source.name),
            readings=source.readings or for_input(options.readings, source.name),
        )
        own = checks[node].missing if node in checks else ()
        needed, keys = dict.fromkeys([*source.key, *source.time, *own]), {*source.key, *later_keys}
        # After a join, a column goes by `<input>_<column>`.
        named = {column.removeprefix(f"{source.name}_") for column in used | keys}
        reading = Reading(
            tuple(needed),
            frozenset({*named, *needed, *source.columns}),
            frozenset(keys | {column for column, kind in source.columns.items() if kind is str}),
            for_input(options.encoding, source.name),
            for_input(options.decimal, source.name),
        )
        made[name] = Request(declared, reading, used, plan.timezone)
    return made
