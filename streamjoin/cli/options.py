"""Options that several commands share, and reading their values."""

import math
import os
import re
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import click

from streamjoin.cli import logs
from streamjoin.errors import JobError
from streamjoin.formats.names import split, unquoted

_Command = TypeVar("_Command", bound=Callable[..., Any])


def together(*options: Callable[[Any], Any]) -> Callable[[_Command], _Command]:
    def apply(function: _Command) -> _Command:
        for option in reversed(options):
            function = option(function)
        return function

    return apply


class ListsValues(click.Command):
    """A command whose options take several values, as in `--normalize a=0:1 b=0:9`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        forms = {
            "--normalize": r"[^-].*=(z:|bands:)?[-\d.,e]+:[-\d.,e]+",
            "--weight": r"[^-].*=[\d.]+",
        }
        forms |= dict.fromkeys(["--input", "--output"] if self.name == "run" else [], r"\w[^=]*=.+")
        forms |= {"--input": r"[\w.-]+=\S+"} if self.name == "sql" else {}
        repeated: list[str] = []
        for word in args:
            option = repeated[-2] if repeated[1:] else ""
            repeated += [option, word] if re.fullmatch(forms.get(option, "(?!)"), word) else [word]
        return super().parse_args(ctx, repeated)


def duration(name: str, text: str, default: str | None = None) -> Callable[[Any], Any]:
    return click.option(name, metavar="D", help=text, default=default, show_default=bool(default))


output = click.option(
    "-o", "--output", metavar="OUT", default="-", help="Where results go. Default: standard output."
)
timezone = click.option(
    "--timezone",
    metavar="ZONE",
    help="The zone of times without an offset, and of daily windows. Default: UTC.",
)
rejects = click.option(
    "--rejects", metavar="OUT", help="Where unusable rows go. Default: beside the output."
)
http = click.option(
    "--http",
    metavar="[HOST:]PORT",
    help="Serve a live page, /metrics and /healthz. Default host: 127.0.0.1.",
)


def _use_client_config(_context: click.Context, _option: click.Parameter, path: str | None) -> None:
    # Every Kafka client reads this variable, whichever command makes it.
    if path:
        os.environ["STREAMJOIN_CLIENT_CONFIG"] = path


def _use_log_format(_context: click.Context, _option: click.Parameter, name: str | None) -> None:
    if name == "json":
        logs.use_json()


deployed = together(
    click.option(
        "--client-config",
        metavar="FILE",
        help="Kafka client properties, for TLS and SASL.",
        callback=_use_client_config,
        expose_value=False,
    ),
    click.option(
        "--log-format",
        type=click.Choice(["text", "json"]),
        envvar="STREAMJOIN_LOG_FORMAT",
        help="The format of the log on standard error. Default: text.",
        callback=_use_log_format,
        expose_value=False,
    ),
)

running = together(
    click.option(
        "--lateness",
        metavar="[NAME=]D",
        multiple=True,
        help="How long results wait for rows that are out of order. Default: 1m.",
    ),
    duration("--idle", "How long a silent partition holds the others back. Default: 1m."),
    duration("--max-ahead", "How far in the future a row may be stamped. Default: 1h."),
    duration(
        "--correct-for",
        "How late a row may be and still correct results; 0 rejects late rows. Default: 7d.",
    ),
    click.option(
        "--correct-budget",
        metavar="SIZE",
        help="The most history to keep for corrections. Default: 1GB.",
    ),
    click.option(
        "--retractions",
        metavar="[NAME=]OUT",
        multiple=True,
        help="Where corrected results are retracted. Default: the topic OUTPUT.retractions.",
    ),
    timezone,
    click.option(
        "--origin", metavar="epoch|HH:MM", help="Where time windows start. Default: local midnight."
    ),
    rejects,
    click.option(
        "--max-state",
        metavar="SIZE",
        help="Memory for state, such as 4GB. Default: half the free memory.",
    ),
    click.option(
        "--spill-dir",
        metavar="DIR",
        help="Where state beyond --max-state goes. Default: a temporary folder.",
    ),
    click.option(
        "--name", metavar="JOB", help="The name under which the job is stored and resumes."
    ),
    click.option("--state", metavar="DIR", help="Store the job in this folder, not in Kafka."),
    click.option(
        "--follow", is_flag=True, help="Read standard input live: rows count as they come."
    ),
    click.option(
        "--from",
        "start",
        metavar="TIME|earliest|latest",
        help="Where a new job starts on its topics. Default: earliest.",
    ),
    click.option(
        "--until-end",
        is_flag=True,
        help="Read to the topics' present ends, emit open windows, and finish.",
    ),
    click.option(
        "--catch-up",
        is_flag=True,
        help="Read to the topics' present ends, and stop with windows open.",
    ),
    click.option(
        "--parallelism",
        type=int,
        metavar="N",
        help="The number of tasks, over all workers. Default: --workers.",
    ),
    click.option(
        "--shards",
        type=int,
        metavar="N",
        help="Threads for each busy join or window of a task. Default: half the cores.",
    ),
    click.option(
        "--workers",
        type=click.IntRange(1),
        metavar="N",
        help="Worker processes to start on this machine. Default: 1.",
    ),
    click.option(
        "--guarantee",
        type=click.Choice(["exactly-once", "at-least-once"]),
        help="Default: exactly-once.",
    ),
    click.option(
        "--accept-changes",
        is_flag=True,
        help="Resume after an edit that drops state, moves an output or changes a replay.",
    ),
    click.option(
        "--dry-run",
        is_flag=True,
        help="List the state that a start would keep, add and drop, and exit.",
    ),
    http,
    duration("--stuck-after", "/healthz fails after this long without progress. Default: 1m."),
)


def pairs(option: str, values: Iterable[str], form: str) -> dict[str, str]:
    given = [split(value, "=", 1) for value in values]
    if wrong := ["=".join(each) for each in given if len(each) < 2 or not all(each)]:
        raise JobError(f"{option} takes {form}, not {wrong[0]!r}")
    return {unquoted(name): rest for name, rest in given}


def number(option: str, text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise JobError(f"{option} needs a number, not {text!r}") from None


def speed(option: str, text: str) -> float:
    if (value := math.inf if text == "max" else number(option, text)) > 0:
        return value
    raise JobError(f"{option} is a number above zero, or max, not {text}")


def size(text: str, option: str = "--max-state") -> int:
    found = re.fullmatch(r"(\d+(?:\.\d+)?)\s*([kmgt]?)(i?)b?", text.lower())
    if not found or not float(found[1]):
        raise JobError(f"{option} is a size such as 500MB or 4GB, not {text!r}")
    scale: int = (1024 if found[3] else 1000) ** " kmgt".index(found[2] or " ")
    return math.ceil(float(found[1]) * scale)
