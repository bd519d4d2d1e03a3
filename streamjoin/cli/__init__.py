"""The `streamjoin` command. Nothing heavy is imported until a command runs."""

import os
import sys

import click

from streamjoin.cli import compute, demo, feed, logs, manage, options
from streamjoin.errors import JobError, RunError


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="streamjoin")
def command() -> None:
    """Join, window and aggregate sensor streams, on Kafka and on files.

    IN and OUT are a path (.jsonl, .csv, .parquet), - for standard input or output, or
    kafka://HOST:PORT/TOPIC. `streamjoin COMMAND --help` has examples; try `streamjoin demo`.
    """


for each in (
    *(compute.join, compute.reduce, compute.fuse, compute.run),
    *(feed.simulate, feed.replay, demo.demo),
    *(manage.explain, manage.status, manage.reset),
):
    # `explain` passes options that it does not know on to the command that it explains.
    command.add_command(each if each in (manage.explain, demo.demo) else options.deployed(each))


def main() -> None:
    logs.start()
    try:
        command(prog_name="streamjoin")
    except (JobError, RunError) as error:
        logs.log.error("Error: %s", error)
        sys.exit(2 if isinstance(error, JobError) else 1)
    except BrokenPipeError:
        # Whoever read our output has had enough. Python must not try to flush it at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
