"""`streamjoin peek`: what an input holds, and how to begin with it."""

from typing import Any

import click

import streamjoin as sj
from streamjoin.cli import reading


@click.command()
@click.argument("given", metavar="IN...", nargs=-1, required=True)
@click.option("-n", "--rows", type=click.IntRange(1), default=10, help="Rows to show. Default: 10.")
@reading.input_forms
def peek(given: tuple[str, ...], rows: int, **settings: Any) -> None:
    """Show an input's latest rows, its columns and types, and a command to start from.

    \b
    Examples:
      streamjoin peek logger.dat
      streamjoin peek kafka://localhost:9092/temperature --schema-registry http://localhost:8081
    """
    from streamjoin.cli import describing
    from streamjoin.cli.execute import run_until_stopped
    from streamjoin.connectors.sink import NullSink
    from streamjoin.errors import RunError
    from streamjoin.runtime.options import Options
    from streamjoin.runtime.sampling import sample

    [(name, places)] = reading.named_inputs(reading.as_one(given))
    settings = {option: value for option, value in settings.items() if value}
    options = Options(inputs={name: places}, outputs={"rows": NullSink()}, **settings)

    async def show() -> None:
        found = await sample(sj.Job("peek", {"rows": sj.source(name)}).plan, options, rows)
        click.echo(describing.report(found, rows, name, places, options))
        if found.unreadable and not len(found.rows):
            raise RunError("no row could be read")

    run_until_stopped(show, lambda: None, patience=0)
