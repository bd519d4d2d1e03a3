"""The address of a server or a lake, such as `mqtt://user:password@host:1883/plant/#?version=5`.

`#` and `+` are MQTT's wildcards, so they mean nothing here. Shown, it has no password or options.
"""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from urllib.parse import unquote

from streamjoin.errors import JobError

# Each scheme's connector, which is also the name of its extra.
KINDS = {
    "mqtt": "mqtt",
    "mqtts": "mqtt",
    "postgresql": "postgres",
    "postgres": "postgres",
    "delta": "delta",
}
_SERVER = r"(?:(?P<user>[^/?]*)@)?(?P<host>[^/?@]*)(?:/(?P<path>[^?@]*))?(?:\?(?P<query>.*))?"
_HOST = r"(\[[0-9A-Fa-f:]+\]|[\w.%-]*)(:\d{1,5})?"


@dataclass(frozen=True)
class Url:
    scheme: str
    # HOST:PORT. Empty for a Delta table, which has only a path.
    host: str
    path: str
    options: Mapping[str, str] = field(default_factory=dict, repr=False)
    user: str | None = None
    password: str | None = field(default=None, repr=False)

    @staticmethod
    def of(text: str) -> "Url":
        scheme, _, rest = text.partition(":")
        if scheme == "delta":
            path, _, query = rest.partition("?")
            if not path or re.match(r"\w+://[^/]*@", path):
                raise JobError(
                    "a Delta table is written delta:PATH or delta:s3://BUCKET/PATH, with its "
                    "credentials in the environment"
                )
            return Url(scheme, "", path, options_of(query))
        found = re.fullmatch(f"//{_SERVER}", rest, re.DOTALL)
        if (
            not found
            or not all(re.fullmatch(_HOST, each) for each in found["host"].split(","))
            or re.match("[^=]*@", found["query"] or "")
        ):
            # The message does not quote the address, which may hold a password.
            raise JobError(
                f"an address is written {scheme}://[USER[:PASSWORD]@]HOST[:PORT]/...; "
                "in a password or a path, write / as %2F, ? as %3F and @ as %40"
            )
        user, colon, password = map(unquote, (found["user"] or "").partition(":"))
        options = options_of(found["query"] or "")
        secret = options.pop("password", password if colon else None)
        path = unquote(found["path"] or "")
        return Url(scheme, found["host"], path, options, user or None, secret)

    @property
    def kind(self) -> str:
        return KINDS[self.scheme]

    @property
    def name(self) -> str:
        """What an input or a job is called by default. It stays when the server moves."""
        if self.kind == "postgres":
            words = self.options.get("table", "").rpartition(".")[2]
        elif self.kind == "delta":
            words = PurePosixPath(self.path).name
        else:
            words = self.unshared
        return plain_name(words) or self.kind

    @property
    def unshared(self) -> str:
        """MQTT's filter, without the group of a shared subscription."""
        return re.sub(r"^\$share/[^/]*/", "", self.path)

    @property
    def target(self) -> str:
        """The table, topic or path."""
        return self.options.get("table", "") if self.kind == "postgres" else self.path

    def __str__(self) -> str:
        if self.kind == "delta":
            return f"delta:{self.path}"
        table = f"?table={self.options['table']}" if "table" in self.options else ""
        return f"{self.scheme}://{self.host}/{self.path}{table}"

    def check_options(self, known: Collection[str]) -> None:
        if unknown := [name for name in self.options if name not in known]:
            raise JobError(f"{self} takes no option {unknown[0]!r} here, only {', '.join(known)}")


def plain_name(text: str) -> str:
    return "_".join(re.findall(r"[\w-]+", text, re.ASCII))[-100:]


def is_url(text: str) -> bool:
    return text.partition(":")[0] in KINDS and ("://" in text or text.startswith("delta:"))


def options_of(query: str) -> dict[str, str]:
    pairs = (each.partition("=") for each in query.split("&") if each)
    return {unquote(name): unquote(value) for name, _, value in pairs}
