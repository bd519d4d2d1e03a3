"""Connecting to PostgreSQL, and telling the errors that may pass from those that will not."""

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import psycopg
from psycopg import errors, sql

from streamjoin.connectors.outage import RefusedError, UnavailableError
from streamjoin.connectors.urls import Url
from streamjoin.errors import JobError, RunError

Connection = psycopg.AsyncConnection[Any]

# A server that has vanished is noticed within about half a minute.
_DEFAULTS = {
    "connect_timeout": "10",
    "keepalives_idle": "15",
    "keepalives_interval": "5",
    "keepalives_count": "3",
    "fallback_application_name": "streamjoin",
}
# A failure to connect has no error code.
_REFUSAL = re.compile(
    "authentication failed|no password supplied|pg_hba|does not exist|certificate|"
    "does not support SSL|invalid .* value|permission denied|not permitted to log in"
)
# The server has become a standby or dropped us, or another session has changed the table.
_PASSING = (
    psycopg.OperationalError,
    psycopg.InterfaceError,
    errors.ReadOnlySqlTransaction,
    errors.IdleInTransactionSessionTimeout,
    errors.DuplicateTable,
    errors.DuplicateObject,
    errors.UniqueViolation,
)


class Server:
    def __init__(self, url: Url, ours: Collection[str]) -> None:
        """Options other than `ours` are libpq's, such as `sslmode`."""
        self._url, parts = url, url.options.get("table", "").split(".", 1)
        if not all(parts):
            raise JobError(f"{url} needs a table: add ?table=NAME, or ?table=SCHEMA.NAME")
        self.table, self.schema = sql.Identifier(*parts), parts[:-1]
        theirs = {name: value for name, value in url.options.items() if name not in ours}
        known = {each.keyword.decode() for each in psycopg.pq.Conninfo.get_defaults()}
        if unknown := theirs.keys() - known:
            raise JobError(
                f"{url} takes no option {unknown.pop()!r} here, only {', '.join(ours)} and libpq's"
            )
        named = {"dbname": url.path or None, "user": url.user, "password": url.password}
        self._settings: dict[str, Any] = _DEFAULTS | named | theirs | {"client_encoding": "UTF8"}

    async def connect(self) -> Connection:
        try:
            connection = await Connection.connect(
                f"postgresql://{self._url.host}", prepare_threshold=None, **self._settings
            )
        except psycopg.Error as error:
            cause = str(error).partition("\n")[0].rpartition("failed: ")[2].removeprefix("FATAL:")
            kind = RefusedError if _REFUSAL.search(str(error)) else UnavailableError
            raise kind(cause.strip()) from None
        return connection

    @contextmanager
    def explained(self, verb: str) -> Iterator[None]:
        try:
            yield
        except psycopg.Error as error:
            cause = error.diag.message_primary or str(error).partition("\n")[0]
            if isinstance(error, _PASSING) and not is_limit(error):
                raise UnavailableError(cause) from None
            raise RunError(f"cannot {verb} {self._url}: {cause}") from None


def is_limit(error: psycopg.Error) -> bool:
    """Whether a row is past one of the server's limits, such as a value too long for an index."""
    return (error.sqlstate or "").startswith("54")
