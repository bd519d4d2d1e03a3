"""The commands that run a job. Each only declares it, with the public API."""

import re
import runpy
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

import streamjoin as sj
from streamjoin.cli import aggregates, options, reading
from streamjoin.cli.execute import execute
from streamjoin.cli.options import duration
from streamjoin.connectors.locations import job_name, output_name
from streamjoin.errors import JobError, checking
from streamjoin.formats.names import listed, unquoted


def _execute(
    outputs: Sequence[tuple[str, "sj.Stream"]], inputs: dict[str, Any], settings: dict[str, Any]
) -> None:
    places = {output_name(out): out for out, _ in outputs}
    if len(places) < len(outputs):
        raise JobError("each output needs a place of its own")
    job = sj.Job(job_name(places.values()), {output_name(out): each for out, each in outputs})
    execute(job, settings, inputs=inputs, outputs=places)


def _take(settings: dict[str, Any], *names: str) -> dict[str, Any]:
    """Remove these settings, and return those of them that were given."""
    return {name: value for name in names if (value := settings.pop(name)) is not None}


@click.command()
@click.argument("inputs", metavar="IN IN [IN...]", nargs=-1, required=True)
@reading.columns
@duration("--within", "Match rows whose times all lie within this of each other.")
@duration("--before", "Match the second input's rows from this before the first's...")
@duration("--after", "...to this after. Either may be negative: --before=-1s.")
@duration("--slide", "Move the --within window in steps of this.")
@click.option("--last", type=int, metavar="N", help="Meet the last N rows of each other input.")
@click.option(
    "--scope",
    type=click.Choice(["key", "stream"]),
    help="Whether --last counts a key's rows or the stream's. Default: key.",
)
@click.option("--asof", is_flag=True, help="Each row of the first input meets the others' latest.")
@click.option(
    "--asof-direction",
    type=click.Choice(["backward", "forward", "nearest"]),
    help="As --asof, but also: the others' next row, or their nearest.",
)
@duration("--forget", "Drop what --last or --asof keeps of a key after this much silence.")
@click.option("--band", metavar="COL=E", multiple=True, help="Values of COL differ by at most E.")
@click.option("--how", type=click.Choice(["inner", "left", "full"]), help="Default: inner.")
@click.option("--table", metavar="NAME=IN", multiple=True, help="A table to look keys up in.")
@click.option(
    "--table-latest/--no-table-latest",
    default=None,
    help="Look up a table's latest version, not the one at the row's time.",
)
@click.option(
    "--algorithm",
    metavar="A",
    help="auto, symmetric-hash, mjoin, amjoin, handshake, sort-merge or nested-loop.",
)
@click.option(
    "--remedy",
    type=click.Choice(["twice", "gaps"]),
    help="How the handshake join avoids missed pairs.",
)
@click.option(
    "--threads", type=int, metavar="N", help="Threads of the handshake join. Default: the cores."
)
@options.output
@reading.forms
@options.running
def join(
    inputs: Sequence[str], table: Sequence[str], band: Sequence[str], output: str, **settings: Any
) -> None:
    """Join inputs on a key, within a window.

    \b
    Examples:
      streamjoin join temperature.jsonl humidity.jsonl --key room --time ts --within 2s
      streamjoin join a.csv b.csv --key a=room --key b=place --time ts --asof -o out.parquet
      streamjoin join kafka://localhost:9092/temperature kafka://localhost:9092/humidity \\
          --key room --time ts --within 2s -o kafka://localhost:9092/comfort
    """
    declared, places = reading.declare(inputs, settings, table)
    widths = options.pairs("--band", band, "COL=E")
    settings["asof"] = settings.pop("asof_direction") or settings["asof"]
    window = _take(
        settings, "within", "before", "after", "slide", "last", "scope", "asof", "forget"
    )
    method = _take(settings, "how", "algorithm", "remedy", "threads")
    bands = {column: options.number("--band", width) for column, width in widths.items()}
    _execute([(output, sj.join(*declared, band=bands, **window, **method))], places, settings)


@click.command()
@click.argument("given", metavar="IN...", nargs=-1, required=True)
@reading.columns
@click.option("--window", metavar="W", help="Such as 1h, 1d, 1mo, 100rows or all.")
@click.option("--slide", metavar="S", help="Such as 10m, 10rows or 1row. Default: the window.")
@duration("--gap", "Session windows, which a longer silence ends.")
@click.option(
    "--agg",
    metavar="AGG[:COL],...",
    multiple=True,
    required=True,
    help=f"{aggregates.NAMES} p95 approx_p95",
)
@duration("--early", "On topics, also emit open windows this often, with final=false.")
@click.option(
    "--fill",
    type=click.Choice(["null", "previous", "linear"]),
    help="Also emit empty windows, filled in this way.",
)
@duration("--max-gap", "The longest gap to fill, and the longest that a value holds.")
@duration("--forget", "Start a key anew after this much silence.")
@click.option("--rollup", metavar="W=OUT", multiple=True, help="Also merge into longer windows.")
@click.option("--drop-duplicates", is_flag=True, help="Keep one row for each key and time.")
@options.output
@reading.forms
@options.running
def reduce(
    given: Sequence[str],
    agg: Sequence[str],
    rollup: Sequence[str],
    drop_duplicates: bool,
    output: str,
    **settings: Any,
) -> None:
    """Aggregate an input over windows.

    \b
    Examples:
      streamjoin reduce temperature.jsonl --key room --time ts --window 1m --agg count,mean:value
      streamjoin reduce readings.csv --time ts --window 1h --agg p95:value -o hourly.csv \\
          --rollup 1d=daily.csv --timezone Europe/Berlin
      streamjoin reduce kafka://localhost:9092/temperature --key room --time ts \\
          --window all --slide 10s --agg mean:value,max:value
    """
    (stream,), places = reading.declare(reading.as_one(given), settings)
    stream = stream.drop_duplicates() if drop_duplicates else stream
    window = _take(settings, "window", "slide", "gap", "early", "fill", "max_gap", "forget")
    levels = [(output, stream.reduce(**window, **aggregates.parse(agg)))]
    for longer, out in options.pairs("--rollup", rollup, "W=OUT").items():
        levels.append((out, levels[-1][1].rollup(longer)))
    _execute(levels, places, settings)


def _scale(rule: str) -> Any:
    def numbers(text: str) -> list[float]:
        return [options.number("--normalize", each) for each in text.split(",")]

    with checking():
        match rule.split(":"):
            case ["bands", edges, scores]:
                return sj.Bands(numbers(edges), numbers(scores))
            case ["z", mean, deviation]:
                return sj.ZScore(
                    options.number("--normalize", mean), options.number("--normalize", deviation)
                )
            case [low, high]:
                return sj.Range(
                    options.number("--normalize", low), options.number("--normalize", high)
                )
    raise JobError(
        f"--normalize takes LOW:HIGH, z:MEAN:DEVIATION or bands:EDGES:SCORES, not {rule!r}"
    )


@click.command(cls=options.ListsValues)
@click.argument("inputs", metavar="IN [IN...]", nargs=-1, required=True)
@reading.columns
@click.option(
    "--sensor",
    metavar="COL",
    help="The sensor's name. Default: each input or value column is a sensor.",
)
@click.option(
    "--value", metavar="COLS", required=True, help="The column or columns of the readings."
)
@click.option("--window", metavar="W", required=True, help="Such as 1m or 1d.")
@click.option("--slide", metavar="S", help="Default: the window.")
@click.option(
    "--order",
    metavar="O",
    required=True,
    help="reduce-merge, merge-reduce, reduce-normalize-merge or normalize-merge-reduce.",
)
@duration("--align", "Merge readings that fall in the same interval of this length.")
@click.option(
    "--reduce", "reducer", metavar="AGG", default="mean", help="Over each window. Default: mean."
)
@click.option("--merge", metavar="M", help="mean (the default), median, weighted, min or max.")
@click.option("--weight", metavar="SENSOR=W", multiple=True, help="For the weighted merge.")
@click.option(
    "--normalize",
    metavar="SENSOR=RULE",
    multiple=True,
    help="LOW:HIGH, z:MEAN:DEVIATION, or bands:EDGES:SCORES as in bands:18,24:1,5,1.",
)
@click.option("--outliers", type=float, metavar="K", help="Reject sensors K deviations off.")
@click.option(
    "--tolerance", type=float, metavar="T", help="Never reject a sensor this close to the median."
)
@click.option("--drop-duplicates", is_flag=True, help="Keep one reading for each sensor and time.")
@options.output
@reading.forms
@options.running
def fuse(
    inputs: Sequence[str],
    value: str,
    reducer: str,
    weight: Sequence[str],
    normalize: Sequence[str],
    output: str,
    **settings: Any,
) -> None:
    """Merge the sensors of each array (the key) into one value a window.

    \b
    Examples:
      streamjoin fuse temperature.jsonl --key room --sensor sensor --value value --time ts \\
          --window 1m --order reduce-merge --merge median
      streamjoin fuse temperature.jsonl humidity.jsonl --key room --value value --time ts \\
          --window 1m --order reduce-normalize-merge \\
          --normalize temperature=15:30 --normalize humidity=20:80
    """
    declared, places = reading.declare(inputs, settings)
    settings["sensor"] = settings["sensor"] and unquoted(settings["sensor"])
    weights = options.pairs("--weight", weight, "SENSOR=W")
    rules = options.pairs("--normalize", normalize, "SENSOR=RULE")
    fused = sj.fuse(
        *declared,
        value=listed(value),
        reduce=aggregates.maker(reducer),
        weights={sensor: options.number("--weight", w) for sensor, w in weights.items()} or None,
        normalize={sensor: _scale(rule) for sensor, rule in rules.items()},
        **_take(settings, "sensor", "window", "slide", "order", "align", "merge"),
        **_take(settings, "outliers", "tolerance", "drop_duplicates"),
    )
    _execute([(output, fused)], places, settings)


def load_job(target: str) -> "sj.Job":
    found = re.fullmatch(r"(.+\.py):([\w.-]+)", target)
    path, wanted = (Path(found[1]), found[2]) if found else (Path(target), None)
    if not path.is_file():
        raise JobError(f"there is no file {path}")
    sys.path.insert(0, str(path.resolve().parent))
    try:
        defined = runpy.run_path(str(path), run_name=path.stem)
    except Exception as error:
        lines = [
            f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == str(path)
        ]
        cause = error if isinstance(error, JobError) else f"{type(error).__name__}: {error}"
        raise JobError(f"{path}{f', line {lines[-1]}' if lines else ''}: {cause}") from error
    jobs = {name: each for name, each in defined.items() if isinstance(each, sj.Job)}
    chosen = {id(job): job for name, job in jobs.items() if wanted in (None, name, job.name)}
    if len(chosen) != 1:
        raise JobError(f"name one job as {path}:JOB; it defines {', '.join(jobs) or 'no sj.Job'}")
    return chosen.popitem()[1]


@click.command(cls=options.ListsValues)
@click.argument("target", metavar="FILE.py[:JOB]")
@click.option(
    "--brokers",
    metavar="HOST:PORT,...",
    help="The Kafka that has the job's topics and stores its state.",
)
@click.option(
    "--input",
    "inputs",
    metavar="NAME=IN",
    multiple=True,
    help="Where a source is. Default: the topic NAME.",
)
@click.option(
    "--output",
    "outputs",
    metavar="NAME=OUT",
    multiple=True,
    help="Where an output goes. Default: the topic NAME.",
)
@reading.forms
@options.running
def run(
    target: str, brokers: str | None, inputs: Sequence[str], outputs: Sequence[str], **settings: Any
) -> None:
    """Run a job that a Python file defines.

    \b
    Examples:
      streamjoin run comfort.py --brokers localhost:9092
      streamjoin run comfort.py --brokers localhost:9092 --workers 4
      streamjoin run comfort.py --input temperature=t.jsonl --input humidity=h.csv \\
          --output comfort=comfort.parquet
    """
    execute(
        load_job(target),
        settings,
        brokers=brokers,
        inputs=dict(reading.named_inputs(inputs)),
        outputs=options.pairs("--output", outputs, "NAME=OUT"),
    )
