"""How a job is run, apart from what it computes."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any, Literal, get_args

from streamjoin.errors import JobError
from streamjoin.formats import declared, times
from streamjoin.formats.names import listed
from streamjoin.formats.source import Decode, Format
from streamjoin.runtime.routing import KEY_GROUPS
from streamjoin.windows.durations import Duration

DECIMALS = ("point", "comma", "either")

# One value for all inputs, or values by an input's name, with "" for the rest.
ByInput = str | Path | Mapping[str, str | Path] | None
# The same for a list, which may also be one text with commas.
ListByInput = str | Sequence[str | float] | Mapping[str, str | Sequence[str | float]] | None


def for_input(option: ByInput, name: str) -> str | None:
    value = option.get(name, option.get("")) if isinstance(option, Mapping) else option
    return None if value is None else str(value)


def listed_for(option: ListByInput, name: str) -> tuple[str, ...]:
    value = option.get(name, option.get("")) if isinstance(option, Mapping) else option
    return tuple(listed(value) if isinstance(value, str) else map(str, value or ()))


def _all(option: ByInput) -> list[str]:
    values = option.values() if isinstance(option, Mapping) else [option]
    return [str(value) for value in values if value is not None]


@dataclass(frozen=True, kw_only=True)
class Options:
    # Where an input or output that is not bound below is the topic of its own name.
    brokers: str | None = None
    # By name: a path, "-" or an address such as "kafka://HOST:PORT/TOPIC". An input may also be
    # a DataFrame, a pattern such as "logs/*.csv" or a list of paths; and an output, an `sj.sink`.
    inputs: Mapping[str, Any] = field(default_factory=dict, repr=False)
    outputs: Mapping[str, Any] = field(default_factory=dict, repr=False)
    rejects: Any = None
    # A local folder in which the job is stored, in place of Kafka.
    state: str | Path | None = None
    # Read standard input as a live stream.
    follow: bool = False
    # Where a topic's retractions go, for one output or by name. The default is TOPIC.retractions.
    retractions: ByInput = None
    # For sources that do not say: the unit of epoch times, the format of others, and the field
    # whose array holds a message's rows.
    time_unit: times.Unit | None = None
    time_format: ByInput = None
    readings: ByInput = None
    # By an input's name, with "" for all: the types of its columns, as a source's `columns`.
    columns: Mapping[str, declared.Schema] = field(default_factory=dict)
    # By an input's name: its own lateness, for sources that do not say.
    input_lateness: Mapping[str, Duration] = field(default_factory=dict)
    # Of text files, and of the numbers in CSV.
    encoding: ByInput = None
    decimal: ByInput = None
    # The columns of CSV that has no header; and words and numbers that stand for no value.
    header: ListByInput = None
    missing: ListByInput = None
    # For sources that do not say: the format of their messages, or a function that reads them.
    format: ByInput = None
    decode: Decode | Mapping[str, Decode] | None = None
    # The URL of a schema registry. It may hold a user and password, so it is never shown.
    schema_registry: str | None = field(default=None, repr=False)
    # The path of the schema of messages that are Avro without a registry's framing.
    avro_schema: ByInput = None
    # The path of Protobuf's descriptors, and which of their messages is meant.
    proto_descriptor: ByInput = None
    proto_message: ByInput = None
    # How results are written to topics; and for Avro, the path of a schema to keep to.
    output_format: Literal["json", "avro"] | None = None
    output_schema: str | Path | None = None
    # Stop at the offsets that are last now: as the end of the job, or to be resumed.
    until_end: bool = False
    catch_up: bool = False
    # Where a new job starts on its topics: "earliest", "latest" or a time.
    start: str | datetime = "earliest"
    parallelism: int = 1
    # How many threads a busy join or window of one task is spread over. Default: half the cores.
    shards: int | None = None
    guarantee: Literal["exactly-once", "at-least-once"] = "exactly-once"
    accept_changes: bool = False
    # In bytes. The default is half the available memory.
    max_state: float | None = None
    # In bytes, for the history that corrections need, over all tasks. The oldest goes first.
    correct_budget: float = 1e9
    # Where state beyond that goes. The default is a temporary folder.
    spill_dir: str | Path | None = None
    # A Kafka client's properties, or the path of a file of them.
    client_config: Any = field(default=None, repr=False)
    commit_seconds: float = 0.05
    # Where to serve /metrics, /healthz and the live page; and when the job counts as stuck.
    http: int | str | None = None
    stuck_after: Duration = "1m"

    def __post_init__(self) -> None:
        if self.until_end and self.catch_up:
            raise JobError(
                "--until-end finishes a job and --catch-up leaves it to resume: give one"
            )
        if self.follow and (self.until_end or self.catch_up):
            raise JobError("--follow ends when standard input does: give it no other end")
        if not 1 <= self.parallelism <= KEY_GROUPS:
            raise JobError(f"parallelism is from 1 to {KEY_GROUPS}, not {self.parallelism}")
        if self.shards is not None and not 1 <= self.shards <= KEY_GROUPS:
            raise JobError(f"shards is from 1 to {KEY_GROUPS}, not {self.shards}")
        if not self.correct_budget > 0:
            raise JobError("--correct-budget is above 0: --correct-for 0 turns corrections off")
        self._check_forms()

    def _check_forms(self) -> None:
        for layout in (None, *_all(self.time_format)):
            times.check(self.time_unit, layout)
        for encoding in _all(self.encoding):
            try:
                "a".encode(encoding)
            except LookupError:
                raise JobError(f"{encoding!r} is no encoding, as cp1252 and utf-16 are") from None
        if wrong := [each for each in _all(self.decimal) if each not in DECIMALS]:
            raise JobError(f"decimal is one of {', '.join(DECIMALS)}, not {wrong[0]!r}")
        if wrong := [each for each in _all(self.format) if each not in get_args(Format)]:
            raise JobError(f"format is one of {', '.join(get_args(Format))}, not {wrong[0]!r}")
        if self.output_schema is not None and self.output_format == "json":
            raise JobError("--output-schema is for --output-format avro")
        if self.writes_avro and self.output_schema is None and not self.registry_url:
            raise JobError("Avro output needs --schema-registry, or --output-schema, or both")

    def by_input(self) -> list[Mapping[str, Any]]:
        """The options that are given for inputs by name."""
        options = (
            self.columns,
            self.input_lateness,
            self.time_format,
            self.readings,
            self.encoding,
            self.decimal,
            self.header,
            self.missing,
            self.format,
            self.decode,
            self.avro_schema,
            self.proto_descriptor,
            self.proto_message,
        )
        return [option for option in options if isinstance(option, Mapping)]

    @property
    def exactly_once(self) -> bool:
        return self.guarantee == "exactly-once"

    @property
    def registry_url(self) -> str | None:
        return self.schema_registry or os.environ.get("STREAMJOIN_SCHEMA_REGISTRY")

    @property
    def writes_avro(self) -> bool:
        return self.output_format == "avro" or self.output_schema is not None
