"""Running jobs on files in this process, for the tests of readers and writers."""

import json
import signal
from pathlib import Path

from click.testing import CliRunner

import streamjoin as sj
from streamjoin.cli import command
from tests.support import parse


def _invoke(arguments, stdin=None):
    handlers = {each: signal.getsignal(each) for each in (signal.SIGINT, signal.SIGTERM)}
    try:
        done = CliRunner().invoke(command, list(map(str, arguments)), stdin, catch_exceptions=False)
    finally:
        for each, handler in handlers.items():
            signal.signal(each, handler)
    assert done.exit_code == 0, done.stderr
    return done


def peek(*arguments):
    return _invoke(["peek", *arguments]).stdout.splitlines()


def run(*arguments, stdin=None):
    """The command's results and its rejects. What it would report as an error is raised."""
    done = _invoke(arguments, stdin)
    rejects = [json.loads(line) for line in done.stderr.split("\n") if line.startswith("{")]
    return parse(done.stdout), rejects


def read(given, folder, options={}, **source):
    """An input's rows as the job sees them, and its rejects."""
    out, rejects = Path(folder, "rows.out.jsonl"), Path(folder, "rejects.out.jsonl")
    job = sj.Job("read", {"out": sj.source("in", **source)}, timezone=options.get("zone", "UTC"))
    options = {name: value for name, value in options.items() if name != "zone"}
    try:
        job.run(inputs={"in": given}, outputs={"out": out}, rejects=rejects, **options)
    except sj.RunError as error:
        if "more than half" not in str(error):
            raise
    return lines(out), lines(rejects) if rejects.exists() else []


def lines(path):
    return [json.loads(line) for line in path.read_bytes().split(b"\n") if line]


def write(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path
