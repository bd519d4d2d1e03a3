"""Where an input or an output is: a path, `-`, `kafka://HOST:PORT/TOPIC`, or a `Url`."""

import glob
import hashlib
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from streamjoin.connectors.urls import Url, is_url, plain_name
from streamjoin.errors import JobError
from streamjoin.formats.suffixes import uncompressed

STANDARD = Path("-")
# In place of brokers: the store in a job's `--state` folder, and one that lasts only for the run.
LOCAL, TEMPORARY = "local.invalid", "temporary.invalid"
# The endings of the topics in which a job keeps what it has received, and has yet to deliver.
INBOX, OUTBOX = ".inbox", ".outbox"
TOPIC_NAME = r"[A-Za-z0-9._-]{1,249}"
# In an output's topic: a column whose value goes there.
PLACEHOLDER = r"\{([^{}]+)\}"
_WILDCARD = r"[*?\[]"
_HOST = r"(\[[0-9A-Fa-f:]+\]|[\w.-]+)(:(?P<port>\d{1,5}))?"


@dataclass(frozen=True)
class Topic:
    brokers: str
    name: str

    def __post_init__(self) -> None:
        hosts = [re.fullmatch(_HOST, host) for host in self.brokers.split(",")]
        if not all(host and int(host["port"] or 0) < 65_536 for host in hosts):
            # The message does not quote the text, which may hold a password.
            raise JobError("brokers are written HOST:PORT, separated by commas")
        if self.is_pattern and not (re.search(r"[*+?|\[{]", self.name) and self._expression()):
            raise JobError(
                f"{self.name!r} cannot name a topic, which takes letters, digits and . _ -; "
                "a topic is written kafka://HOST:PORT/TOPIC, and a pattern as in plant.*"
            )

    @property
    def plain_name(self) -> str:
        """The name without pattern characters: `alerts.site` for `alerts.{site}`."""
        return re.sub(r"[^A-Za-z0-9._-]", "", self.name)

    @property
    def is_pattern(self) -> bool:
        """Whether it stands for several topics, as `plant.*` and `alerts.{site}` do."""
        return not re.fullmatch(TOPIC_NAME, self.name)

    def _expression(self) -> re.Pattern[str] | None:
        """A regular expression, as in Kafka; but `plant-*` is taken for `plant-.*`."""
        try:
            return re.compile(re.sub(r"(?:^|(?<=[\w-])(?<!\\\w))\*", ".*", self.name))
        except re.error:
            return None

    def matches(self, name: str) -> bool:
        return bool((expression := self._expression()) and expression.fullmatch(name))

    def stands_for(self, name: str) -> bool:
        fixed = re.split(PLACEHOLDER, self.name)[::2]
        return bool(re.fullmatch(".+".join(map(re.escape, fixed)), name))

    def __str__(self) -> str:
        return f"kafka://{self.brokers}/{self.name}"


def box_name(job: str, name: str, ending: str) -> str:
    """The topic name of an input's inbox or an output's outbox."""
    plain = re.sub(r"[^A-Za-z0-9_-]", "_", name)[:30]
    if plain != name:
        plain += "-" + hashlib.sha256(name.encode()).hexdigest()[:8]
    return f"{job}.{plain}{ending}"


def locate(place: str | Path | Topic) -> Path | Topic | Url:
    if isinstance(place, str) and is_url(place):
        return Url.of(place)
    if not isinstance(place, str) or "://" not in place:
        return place if isinstance(place, Topic) else Path(place)
    scheme, _, rest = place.partition("://")
    if scheme != "kafka":
        raise JobError(
            f"{scheme}:// is unknown: give a path, -, kafka://HOST:PORT/TOPIC, mqtt://..., "
            "postgresql://... or delta:PATH"
        )
    brokers, _, name = rest.partition("/")
    return Topic(brokers, name)


def topic_at(given: str) -> Topic | None:
    place = locate(given)
    return place if isinstance(place, Topic) else None


def _is_pattern(path: Path) -> bool:
    return bool(re.search(_WILDCARD, str(path))) and not path.exists()


def expand(path: Path) -> list[Path]:
    """The files that a pattern such as `logs/*.csv` matches, in the order of their names."""
    if not _is_pattern(path):
        return [path]
    # Path.glob takes no absolute pattern, and takes hidden files too, as a shell would not.
    if found := sorted(glob.glob(str(path), recursive=True)):  # noqa: PTH207
        return [Path(name) for name in found]
    raise JobError(f"there is no file {path}")


def output_name(given: str) -> str:
    """The name of a command's output. It is shown and stored, so it has no password or host."""
    if isinstance(place := locate(given), Url):
        return str(place) if place.kind == "delta" else f"{place.kind} {place.target}"
    return given.partition("?")[0] if "*" in given else given


def job_name(outputs: Iterable[str]) -> str:
    """A command's default job name: its first output topic, or else its first table or folder."""
    places = sorted(map(locate, outputs), key=lambda place: not isinstance(place, Topic))
    for place in places:
        if not isinstance(place, Path):
            return place.plain_name if isinstance(place, Topic) else place.name
        if "*" in place.name:
            return plain_name(str(place).partition("*")[0]) or "files"
    return "job"


def default_name(given: str) -> str:
    """A pattern is named by what comes before its first wildcard."""
    place = locate(given)
    if isinstance(place, Url):
        return place.name
    if isinstance(place, Topic):
        fixed = re.split(r"[^\w.-]", place.name.replace("\\.", "."))[0]
        return fixed.rstrip("._-") or "input" if place.is_pattern else place.name
    if _is_pattern(place):
        fixed = re.split(_WILDCARD, str(uncompressed(place).with_suffix("")))[0]
        return Path(fixed.rstrip("/._- ")).name or "input"
    return "stdin" if place == STANDARD else uncompressed(place).stem
