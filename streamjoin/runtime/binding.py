"""Binding a job's inputs and outputs to places, and refusing what cannot work."""

import os
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import polars as pl

from streamjoin.connectors.locations import (
    STANDARD,
    Topic,
    expand,
    file_format,
    input_format,
    locate,
)
from streamjoin.connectors.sinks import Sink, StreamSink
from streamjoin.errors import JobError
from streamjoin.formats.frames import frame_of
from streamjoin.plan.joins import JoinPlan
from streamjoin.plan.plan import Plan
from streamjoin.runtime.options import Options

Input = list[Path] | Topic | pl.DataFrame
Output = Path | Topic | Sink


@dataclass(frozen=True)
class Binding:
    inputs: Mapping[str, Input]
    outputs: Mapping[str, Output]
    rejects: Output
    # Whether the job's streams go on until it is stopped.
    live: bool
    # Whether partitions that reach their stop have ended for good.
    ending: bool
    # The brokers that its topic outputs are on, and whether it stores its state there.
    home: str | None
    resumable: bool


def bind(job: Plan, options: Options) -> Binding:
    nodes = job.names
    sources = {node.source.name: node.source for node in nodes if node.source}
    for kind, given, known in (
        ("input", options.inputs, sources),
        ("output", options.outputs, job.outputs),
        *(("input", each.keys() - {""}, sources) for each in options.by_input()),
    ):
        if unknown := [name for name in given if name not in known]:
            raise JobError(f"the job has no {kind} {unknown[0]!r}, only {', '.join(known)}")
    inputs = {name: _input(name, options) for name in sources}
    outputs = {name: _output(name, options, alone=len(job.outputs) == 1) for name in job.outputs}
    rejects = _default_rejects(outputs) if options.rejects is None else _located(options.rejects)

    topics = [
        name
        for name, place in inputs.items()
        if isinstance(place, Topic) and not sources[name].is_table
    ]
    live = bool(topics) and not (options.until_end or options.catch_up)
    written = [*outputs.values(), rejects]
    homes = {place.brokers for place in written if isinstance(place, Topic)}
    resumable = bool(topics) and any(isinstance(place, Topic) for place in outputs.values())
    files = [place for place in outputs.values() if isinstance(place, Path) and place != STANDARD]
    if len(homes) > 1:
        raise JobError(
            "outputs and rejects commit together, so their topics must have one --brokers"
        )
    if options.writes_avro and not any(isinstance(place, Topic) for place in outputs.values()):
        raise JobError("Avro is written to topics, and no output is one")
    if files and live:
        raise JobError(
            f"{topics[0]} is a live topic, so {files[0]} would never be whole: "
            "add --until-end, or write to a topic"
        )
    if files and resumable:
        raise JobError(f"a job from topics to topics can resume, which {files[0]} could not")
    if options.parallelism > 1 and not resumable:
        raise JobError(
            "parallelism is for jobs from topics to topics; others use every core as it is"
        )
    bounded = any(
        isinstance(node.plan, JoinPlan) and node.plan.window.kind == "bounded" for node in nodes
    )
    if bounded and topics and not options.until_end:
        raise JobError(
            f"a join without a window would keep all of the topic {topics[0]} for ever: "
            "give --within, --last or --asof, or add --until-end"
        )
    check_apart(list(inputs.values()), written)
    ending = not topics or options.until_end
    return Binding(inputs, outputs, rejects, live, ending, next(iter(homes), None), resumable)


def _located(place: Any) -> Any:
    if not isinstance(place, str | Path | Topic):
        return place
    located = locate(place)
    if isinstance(located, Path):
        file_format(located)
    return located


def _input(name: str, options: Options) -> Input:
    if name not in options.inputs:
        if options.brokers is None:
            raise JobError(
                f"say where the input {name} is: --input {name}=IN, or --brokers for a topic"
            )
        return Topic(options.brokers, name)
    given = options.inputs[name]
    several = given if isinstance(given, list | tuple) and given else [given]
    if not all(isinstance(each, str | Path | Topic) for each in several):
        return frame_of(given, name)
    places = [locate(each) for each in several]
    if len(places) == 1 and isinstance(places[0], Topic):
        return places[0]
    if not all(isinstance(place, Path) for place in places):
        raise JobError(f"the input {name} is one topic, or any number of files")
    files = [file for place in places if isinstance(place, Path) for file in expand(place)]
    for file in files:
        input_format(file)
    return files


def _output(name: str, options: Options, *, alone: bool) -> Output:
    if name in options.outputs:
        place: Output = _located(options.outputs[name])
        return place
    if options.brokers is None and not alone:
        raise JobError(
            f"say where the output {name} goes: --output {name}=OUT, or --brokers for a topic"
        )
    return STANDARD if options.brokers is None else Topic(options.brokers, name)


def _default_rejects(outputs: Mapping[str, Output]) -> Output:
    for place in outputs.values():
        if isinstance(place, Topic):
            return Topic(place.brokers, f"{place.name}.rejects")
    for place in outputs.values():
        if isinstance(place, Path) and place != STANDARD and not is_device(place):
            return place.with_name(f"{place.name}.rejects.jsonl")
    return StreamSink(sys.stderr.buffer, "standard error")


def is_device(path: Path) -> bool:
    """Such as /dev/null or a pipe, which must be written to and never replaced."""
    return path.exists() and not path.is_file() and not path.is_dir()


def check_apart(inputs: list[Input], outputs: list[Output]) -> None:
    places = [each for place in inputs for each in (place if isinstance(place, list) else [place])]
    piped = sum(isinstance(place, Path) and place == STANDARD for place in places)
    if piped > 1:
        raise JobError("standard input can be only one of the inputs")

    def identity(place: object) -> object:
        if not isinstance(place, Path):
            return place if isinstance(place, Topic) else None
        if place == STANDARD or is_device(place):
            return None
        return (place.stat().st_dev, place.stat().st_ino) if place.exists() else place.resolve()

    read, written = set(map(identity, places)) - {None}, set()
    if piped:
        # As in `streamjoin reduce - -o a.jsonl < a.jsonl`.
        with suppress(OSError, ValueError):
            status = os.fstat(sys.stdin.fileno())
            read.add((status.st_dev, status.st_ino))
    for place in outputs:
        if identity(place) in read:
            raise JobError(f"{place} is an input, so it cannot also be written")
        if isinstance(place, Path) and identity(place) in written:
            raise JobError(f"{place} cannot take two outputs")
        written |= {identity(place)} - {None}
