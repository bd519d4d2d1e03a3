"""The commands that look after a job: `explain`, `status` and `reset`."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from streamjoin.cli import compute, options, sql
from streamjoin.connectors.locations import topic_at
from streamjoin.errors import JobError


@click.command(context_settings={"ignore_unknown_options": True})
@click.option(
    "--rate",
    type=click.FloatRange(0),
    default=1000,
    metavar="N",
    help="Rows a second of each input. Default: 1000.",
)
@click.option(
    "--keys",
    type=click.IntRange(1),
    default=1000,
    metavar="N",
    help="Distinct keys. Default: 1000.",
)
@click.argument(
    "call", metavar="FILE.py[:JOB] | COMMAND ...", nargs=-1, required=True, type=click.UNPROCESSED
)
def explain(call: Sequence[str], rate: float, keys: int) -> None:
    """Show a job's graph, its join algorithms and its expected state, without running it.

    \b
    Examples:
      streamjoin explain comfort.py --rate 50000 --keys 10000 --parallelism 4
      streamjoin explain join a.jsonl b.jsonl --key room --time ts --within 2s
      streamjoin explain sql hourly.sql --input readings=readings.jsonl --time ts
    """
    commands = {
        each.name: each
        for each in (compute.join, compute.reduce, compute.fuse, compute.run, sql.sql)
    }
    is_sql = call[0].endswith(".sql") or re.match(r"(?i)\s*(select|with|create|insert)\s", call[0])
    name, *rest = call if call[0] in commands else ("sql" if is_sql else "run", *call)
    with commands[name].make_context(
        f"streamjoin explain {name}", rest, obj={"rate": rate, "keys": keys}
    ) as context:
        commands[name].invoke(context)


_which_job = options.together(
    click.argument("job", required=False),
    click.option("--name", metavar="JOB", help="The job's name, in place of the argument."),
    click.option("--brokers", metavar="HOST:PORT,...", help="The Kafka that stores the job."),
    click.option("--state", metavar="DIR", type=Path, help="The folder that stores the job."),
)


def _find(
    job: str | None, name: str | None, brokers: str | None, state: Path | None
) -> tuple[str | Path, str]:
    """A job's store and name. The job may be given by its Python file or its output topic."""
    if place := topic_at(job or ""):
        return place.brokers, name or place.name
    if job and ".py" in job and not name:
        name = compute.load_job(job).name
    name = name or job
    if state and not name:
        from streamjoin.connectors.local.cluster import jobs_in

        if len(found := jobs_in(state)) != 1:
            raise JobError(f"name a job: {state} has {', '.join(found) or 'none'}")
        name = found[0]
    if not ((home := state or brokers) and name):
        raise JobError("name a job and its --brokers or --state, or give kafka://HOST:PORT/JOB")
    return home, name


@click.command()
@_which_job
@click.option("--json", "as_json", is_flag=True, help="A line of JSON for each task.")
def status(as_json: bool, **which: Any) -> None:
    """Show each task's owner, lag, watermark, state and rejects, and why it has no output.

    \b
    Examples:
      streamjoin status comfort --brokers localhost:9092
      streamjoin status kafka://localhost:9092/comfort --json
      streamjoin status --state state
    """
    import asyncio

    from streamjoin.runtime import control
    from streamjoin.runtime.stats import lasting, moment
    from streamjoin.windows.durations import START

    tasks = asyncio.run(control.status(*_find(**which)))
    if as_json:
        click.echo("\n".join(map(json.dumps, tasks)))
        return
    table = [["task", "owner", "lag", "watermark", "state", "rows in", "rows out", "rejects"]]
    table[0] += ["late", "retracted", "horizon"]
    for task in tasks:
        totals = [
            sum(task["totals"].get(name, {}).values())
            for name in ("rows_in", "rows_out", "rejects", "late", "retracted")
        ]
        state = f"{sum(task.get('state', {}).values()) / 1e6:,.1f} MB"
        watermark = moment(task.get("watermark", START))
        table.append(
            [str(task["task"]), task["owner"] or "none", f"{task['lag']:,}", watermark, state]
        )
        table[-1] += [f"{total:,}" for total in totals]
        table[-1].append(lasting(task["horizon"]) if task.get("horizon") else "0")
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for row in table:
        click.echo("  ".join(map(str.ljust, row, widths)).rstrip())
    for task in tasks:
        whose = f" from task {task['task']}" if len(tasks) > 1 else ""
        if task.get("held_by"):
            click.echo(f"The watermark follows {task['held_by']}.")
        for output, why in task.get("why", {}).items():
            click.echo(f"No output to {output}{whose}: {why['text']}")
        if not task["owner"] and task["lag"]:
            click.echo(f"No output{whose}: no worker is running it")
    for each in tasks[0].get("destinations", {}).values():
        behind = f"{each['lag_seconds']:.0f} s behind, with {each['waiting']:,} waiting"
        rejected = f", and has rejected {each['rejected']:,}" * bool(each["rejected"])
        click.echo(f"{each['place']} is {behind if each['waiting'] else 'up to date'}{rejected}.")
        if each["trouble"] and tasks[0]["owner"]:
            click.echo(f"The job waits for it: {each['trouble']}")


@click.command()
@_which_job
@click.option("-y", "--yes", is_flag=True, help="Do not ask.")
def reset(yes: bool, **which: Any) -> None:
    """Forget a job's state and offsets, so that it starts anew. Its outputs stay.

    \b
    Example:
      streamjoin reset comfort --brokers localhost:9092
    """
    import asyncio

    from streamjoin.runtime import control

    home, name = _find(**which)
    question = (
        f"Forget {name}? Its open windows and undelivered rows are lost, and a new run writes its "
        "results again"
    )
    if yes or click.confirm(question, abort=True, err=True):
        asyncio.run(control.reset(home, name))
        click.echo(f"{name} is forgotten.", err=True)
