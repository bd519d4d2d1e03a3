"""Where an input or an output is: a path, `-`, or `kafka://HOST:PORT/TOPIC`."""

import re
from dataclasses import dataclass
from pathlib import Path

from streamjoin.errors import JobError

STANDARD = Path("-")
_FORMATS = {
    **dict.fromkeys([".jsonl", ".ndjson", ".json", ""], "json"),
    ".csv": "csv",
    ".parquet": "parquet",
}
_HOST = r"(\[[0-9A-Fa-f:]+\]|[\w.-]+)(:(?P<port>\d{1,5}))?"


@dataclass(frozen=True)
class Topic:
    brokers: str
    name: str

    def __post_init__(self) -> None:
        hosts = [re.fullmatch(_HOST, host) for host in self.brokers.split(",")]
        if not all(host and int(host["port"] or 0) < 65_536 for host in hosts):
            # Not repeated, since what is wrong with it may be that it holds a password.
            raise JobError("brokers are written HOST:PORT, separated by commas")
        if not re.fullmatch(r"[A-Za-z0-9._-]{1,249}", self.name):
            raise JobError(
                f"{self.name!r} cannot name a topic, which takes letters, digits and . _ -; "
                "a topic is written kafka://HOST:PORT/TOPIC"
            )

    def __str__(self) -> str:
        return f"kafka://{self.brokers}/{self.name}"


def locate(place: str | Path | Topic) -> Path | Topic:
    if not isinstance(place, str) or "://" not in place:
        return place if isinstance(place, Topic) else Path(place)
    scheme, _, rest = place.partition("://")
    if scheme != "kafka":
        raise JobError(f"{scheme}:// is unknown: give a path, - or kafka://HOST:PORT/TOPIC")
    brokers, _, name = rest.partition("/")
    return Topic(brokers, name)


def _uncompressed(path: Path) -> Path:
    return path.with_suffix("") if path.suffix == ".gz" else path


def default_name(place: Path | Topic) -> str:
    if isinstance(place, Topic):
        return place.name
    return "stdin" if place == STANDARD else _uncompressed(place).stem


def file_format(path: Path) -> str:
    suffix = _uncompressed(path).suffix.lower()
    if suffix not in _FORMATS:
        raise JobError(f"{path}: a file's name must end in {', '.join(filter(None, _FORMATS))}")
    return _FORMATS[suffix]
