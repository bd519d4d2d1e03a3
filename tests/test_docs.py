"""The manual's examples run, and it names every command, option and export."""

import ast
import asyncio
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

import streamjoin as sj
from streamjoin.cli import command
from tests.support import ENV, ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MANUAL = "\n".join(page.read_text() for page in PAGES)


def blocks(page):
    found = re.findall(r"(<!-- not run -->\n)?```(python|sh)\n(.*?)```", page.read_text(), re.S)
    return [(language, code) for skipped, language, code in found if not skipped]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def runs_here(script):
    """Shell examples run if they are our commands on files that the page has made."""
    lines = script.replace("\\\n", " ").splitlines()
    return all(line.startswith("streamjoin") for line in lines) and not re.search(
        "kafka:|mqtt:|postgresql:|--brokers|demo", script
    )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    env = ENV | {"PATH": f"{Path(sys.executable).parent}:{ENV['PATH']}"}
    defined = {"__name__": "example"}
    for language, code in blocks(page):
        if language == "python":
            # A block that begins with `# job.py` is one that the reader saves under that name.
            if name := re.match(r"# (\w+\.py)\n", code):
                Path(name[1]).write_text(code)
            compiled = compile(code, page.name, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
            if waiting := eval(compiled, defined):
                asyncio.run(waiting)
        elif runs_here(code):
            subprocess.run(["sh", "-ec", code], env=env, check=True, capture_output=True)
    for name, test in defined.items():
        if name.startswith("test_") and not inspect.signature(test).parameters:
            asyncio.run(test()) if inspect.iscoroutinefunction(test) else test()
    for link, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([\w-]*)\)", page.read_text()):
        target = page.parent / link if link else page
        assert target.exists() and (not anchor or anchor in anchors(target)), (link, anchor)


def test_commands_that_need_a_server_have_only_options_that_exist():
    scripts = "".join(re.findall(r"```sh\n(.*?)```", MANUAL, re.S)).replace("\\\n", " ")
    calls = re.findall(r"^streamjoin (?!explain)(\w+)(.*)", scripts, re.M)
    assert calls
    for name, rest in calls:
        known = {option for each in command.commands[name].params for option in each.opts}
        assert set(re.findall(r" (--[a-z-]+)", rest)) <= known, rest


def test_every_command_option_and_export_is_in_the_manual():
    wanted = [f"streamjoin {name}" for name in command.commands]
    wanted += [
        o
        for each in command.commands.values()
        for p in each.params
        for o in p.opts
        if o.startswith("--")
    ]
    assert [
        name for name in [*wanted, *sj.__all__] if not re.search(rf"{re.escape(name)}\b", MANUAL)
    ] == []
