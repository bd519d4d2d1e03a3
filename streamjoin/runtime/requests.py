"""What a plan asks of each of its inputs: the columns that it needs and uses, and how to read."""

from collections.abc import Mapping
from dataclasses import replace

from streamjoin.connectors.source import Request
from streamjoin.errors import JobError, checking
from streamjoin.formats import declared
from streamjoin.formats.source import Reading
from streamjoin.plan.bounds import bounds
from streamjoin.plan.nodes import Node, Scan
from streamjoin.plan.optimiser import rebuilt
from streamjoin.plan.plan import Plan
from streamjoin.plan.schema import NUMBERS
from streamjoin.runtime.options import Options, for_input, listed_for
from streamjoin.windows.durations import nanoseconds


def configured(plan: Plan, options: Options) -> Plan:
    """The plan, with the run's options filled in for the sources that do not set them."""

    def completed(_: Node, node: Node) -> Node:
        if not (source := node.source):
            return node
        types = options.columns.get("", {}), options.columns.get(source.name, {})
        decode = options.decode
        decode = decode.get(source.name, decode.get("")) if isinstance(decode, Mapping) else decode
        if not (source.format or source.decode):
            source = replace(source, format=for_input(options.format, source.name), decode=decode)
        if source.format and source.decode:
            raise JobError(f"give {source.name} a format or a function to decode, not both")
        source = replace(
            source,
            time_unit=source.time_unit or options.time_unit,
            time_format=source.time_format or for_input(options.time_format, source.name),
            readings=source.readings or for_input(options.readings, source.name),
            columns=declared.types_of(types[0])
            | declared.types_of(types[1])
            | dict(source.columns),
        )
        if source.lateness is None and source.name in options.input_lateness:
            with checking():
                lateness = nanoseconds(options.input_lateness[source.name], "lateness")
            source = replace(source, lateness=lateness)
        return Scan((), source)

    return rebuilt(plan, completed)


def requests(plan: Plan, options: Options) -> dict[str, Request]:
    """What the plan asks of each input, by the name of its source node."""
    reads = {
        each for node in plan.names for port in range(len(node.inputs)) for each in node.reads(port)
    }
    made = {}
    for node, name in plan.names.items():
        if not (source := node.source):
            continue
        demand = plan.demands[node]
        # A column may reach a step through a function, and after a join is `<input>_<column>`.
        unseen = {(column.removeprefix(f"{source.name}_"), use) for column, use in reads}
        uses = demand.uses | (unseen if demand.rest else set())
        needed = dict.fromkeys([*source.key, *source.time, *plan.required.get(node, ())])
        named = {*needed, *source.columns, *(column for column, _ in uses)}
        texts = {column for column, kind in source.columns.items() if kind is str}
        numbers = {column for column, use in uses if use in NUMBERS}
        numbers -= {column for column, use in uses if use not in (*NUMBERS, "presence")}
        reading = Reading(
            tuple(needed),
            frozenset(named),
            frozenset({*source.key, *texts, *(column for column, use in uses if use == "key")}),
            frozenset(c for c, use in uses if use != "key" and c not in source.columns),
            None if demand.rest else frozenset({*named, *filter(None, [source.readings])}),
            for_input(options.encoding, source.name),
            for_input(options.decimal, source.name),
            source.format,
            source.decode,
            for_input(options.avro_schema, source.name),
            for_input(options.proto_descriptor, source.name),
            for_input(options.proto_message, source.name),
            options.registry_url,
            source.time,
            frozenset(numbers | {c for c, kind in source.columns.items() if kind in (int, float)}),
            listed_for(options.header, source.name),
            listed_for(options.missing, source.name),
        )
        start = (
            None if source.is_table or options.start in ("earliest", "latest") else options.start
        )
        made[name] = Request(
            source, reading, demand, plan.timezone, plan.key_text, start, bounds(plan, node)
        )
    return made
