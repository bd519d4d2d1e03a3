"""The `streamjoin` command. Nothing heavy is imported until a command runs."""

import gc
import os
import sys
from contextlib import suppress
from typing import Any

import click

from streamjoin.cli import compute, demo, feed, logs, manage, options, peek, sql
from streamjoin.errors import JobError, RunError, without_passwords

# glibc's M_ARENA_MAX, M_MMAP_THRESHOLD and M_TRIM_THRESHOLD. Memory that a batch has freed stays
# for the next, since the kernel would zero it again page by page.
_MALLOC_OPTIONS = {-8: 1, -3: 32 << 20, -1: 256 << 20}


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except click.ClickException as error:
            # Click's message may quote an argument, such as an address with a password.
            error.message = without_passwords(error.message)
            raise


@click.group(
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="streamjoin")
def command() -> None:
    """Join, window and aggregate sensor streams, on Kafka and on files.

    IN and OUT are a path (.jsonl, .csv, .parquet), - for standard input or output,
    kafka://HOST:PORT/TOPIC, mqtt://HOST:PORT/FILTER, postgresql://HOST/DB?table=T or delta:PATH.
    `streamjoin COMMAND --help` has examples; try `streamjoin demo`.
    """
    _share_one_heap()


for each in (
    *(compute.join, compute.reduce, compute.fuse, sql.sql, compute.run),
    *(peek.peek, feed.simulate, feed.replay, demo.demo),
    *(manage.explain, manage.status, manage.reset),
):
    # `explain` passes options that it does not know on to the command that it explains.
    command.add_command(each if each in (manage.explain, demo.demo) else options.deployed(each))


def _share_one_heap() -> None:
    """Use one malloc arena, since batches are allocated on one thread and freed on another.

    With an arena for each thread, a third of our memory would be free but unusable.
    """
    import ctypes

    # Polars and Arrow read these when they are imported. The rest is glibc's, where there is one.
    os.environ.setdefault("_RJEM_MALLOC_CONF", "narenas:1")
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    with suppress(AttributeError, OSError, TypeError):
        for option in _MALLOC_OPTIONS.items():
            ctypes.CDLL(None).mallopt(*option)


def main() -> None:
    # Until a job runs: collecting while modules load finds nothing, and is a sixth of start-up.
    gc.set_threshold(500_000)
    # Otherwise each thread of NumPy's OpenBLAS spins for a while before it first sleeps.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "16")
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
