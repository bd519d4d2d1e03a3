"""How a job is run, apart from what it computes."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from streamjoin.errors import JobError
from streamjoin.runtime.exchange import KEY_GROUPS

GUARANTEES = ("exactly-once", "at-least-once")


@dataclass(frozen=True)
class Options:
    # Where an input or output that is not bound below is the topic of its own name.
    brokers: str | None = None
    # By name: a path, "-" or "kafka://HOST:PORT/TOPIC". An input may also be a DataFrame.
    inputs: Mapping[str, Any] = field(default_factory=dict)
    outputs: Mapping[str, Any] = field(default_factory=dict)
    rejects: Any = None
    # Of epoch times, for sources that do not say.
    time_unit: str | None = None
    # Stop at the offsets that are last now: as the end of the job, or to be resumed.
    until_end: bool = False
    catch_up: bool = False
    # Where a new job starts on its topics: "earliest", "latest" or a time.
    start: str = "earliest"
    parallelism: int = 1
    guarantee: str = "exactly-once"
    accept_changes: bool = False
    # In bytes. The default is half the available memory.
    max_state: int | None = None
    # A Kafka client's properties, or the path of a file of them.
    client_config: Any = field(default=None, repr=False)
    commit_seconds: float = 0.1

    def __post_init__(self) -> None:
        if self.until_end and self.catch_up:
            raise JobError(
                "--until-end finishes a job and --catch-up leaves it to resume: give one"
            )
        if not 1 <= self.parallelism <= KEY_GROUPS:
            raise JobError(f"parallelism is from 1 to {KEY_GROUPS}, not {self.parallelism}")
        if self.guarantee not in GUARANTEES:
            raise JobError(f"guarantee is {' or '.join(GUARANTEES)}, not {self.guarantee!r}")
