"""A schema registry's REST API. An outage is waited out, and the password is never shown."""

import asyncio
import base64
import json
import logging
import re
import time
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote, unquote, urlsplit

import aiohttp

from streamjoin.errors import JobError, RunError
from streamjoin.formats.avro import avro_rows

log = logging.getLogger("streamjoin")

_MEDIA_TYPE = "application/vnd.schemaregistry.v1+json"
_TIMEOUT = aiohttp.ClientTimeout(total=15)
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS, _SECONDS_BETWEEN_WARNINGS = 0.1, 5.0, 30.0
# The registry's own codes for no such subject, version and schema. Any other 404 is a proxy's.
_NOT_FOUND = (40401, 40402, 40403)
_INCOMPATIBLE, _INVALID = 409, 422


class RefusedSchemaError(RunError):
    """The registry will not take a schema."""


@dataclass(frozen=True)
class Registered:
    # AVRO, JSON or PROTOBUF; and for Avro, the schema, parsed.
    kind: str
    schema: Any = None


class Registry:
    def __init__(self, url: str) -> None:
        try:
            parts = urlsplit(url)
            valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            valid = False
        # An unescaped / ? or # would leave part of a password where it would be shown.
        if not valid or "@" in parts.path or re.search("[?#]", url):
            raise JobError(
                "a schema registry is written http[s]://[USER:PASSWORD@]HOST:PORT, with any "
                "/ ? # @ in the password percent-encoded"
            )
        user, _, host = parts.netloc.rpartition("@")
        self._url = f"{parts.scheme}://{host}{parts.path.rstrip('/')}"
        headers = {"Accept": _MEDIA_TYPE, "Content-Type": _MEDIA_TYPE}
        if user:
            headers["Authorization"] = f"Basic {base64.b64encode(unquote(user).encode()).decode()}"
        self._headers = headers
        # Made at the first request, since it needs a running event loop.
        self._session: aiohttp.ClientSession | None = None
        self._known: dict[int, Registered] = {}
        self._warning_due = 0.0

    async def close(self) -> None:
        if self._session:
            await self._session.close()

    async def by_id(self, schema_id: int) -> Registered | None:
        """None if the registry says that it has no such schema."""
        if schema_id not in self._known:
            if schema_id >= 2**31 or not (found := await self._ask(f"/schemas/ids/{schema_id}")):
                return None
            kind = found.get("schemaType", "AVRO")
            try:
                schema = await self._parsed(found, {}) if kind == "AVRO" else None
            except ValueError as error:
                raise RunError(f"schema {schema_id} at {self._url}: {error}") from None
            self._known[schema_id] = Registered(kind, schema)
        return self._known[schema_id]

    async def _parsed(self, found: dict[str, Any], named: dict[str, Any]) -> Any:
        for each in found.get("references") or ():
            if each["name"] not in named:
                path = f"{_versions(each['subject'])}/{each['version']}?deleted=true"
                if not (inner := await self._ask(path)):
                    raise ValueError(f"it refers to {each['name']}, which is gone")
                await self._parsed(inner, named)
        return avro_rows.parse(json.loads(found["schema"]), named)

    async def latest(self, subject: str) -> dict[str, Any] | None:
        """The subject's newest schema, if it is an Avro record."""
        found = await self._ask(f"{_versions(subject)}/latest")
        if not found or found.get("schemaType", "AVRO") != "AVRO":
            return None
        schema = json.loads(found["schema"])
        return schema if isinstance(schema, dict) and "fields" in schema else None

    async def register(self, subject: str, schema: dict[str, Any]) -> int:
        """Looks it up first, since a job may be allowed to use a schema but not to add one."""
        body = {"schema": json.dumps(schema)}
        found = await self._ask(_versions(subject).removesuffix("/versions"), body)
        found = found or await self._ask(_versions(subject), body)
        if not found:
            raise RefusedSchemaError(f"the schema registry at {self._url} has no subject {subject}")
        return int(found["id"])

    async def _ask(self, path: str, body: object = None) -> dict[str, Any] | None:
        pause = _FIRST_PAUSE_SECONDS
        while True:
            try:
                status, answer = await self._request(path, body)
            except aiohttp.ClientConnectorCertificateError as error:
                cause = error.certificate_error
                raise RunError(
                    f"cannot trust the schema registry at {self._url}: {cause}"
                ) from None
            except (aiohttp.ClientError, TimeoutError) as error:
                # Only the kind of error, since its text may repeat the request's headers.
                trouble = type(error).__name__
            else:
                if status == 200 and ("schema" in answer or "id" in answer):
                    return answer
                if status == 404 and answer.get("error_code") in _NOT_FOUND:
                    return None
                self._raise_if_final(status, answer)
                trouble = f"HTTP {status}"
            if time.monotonic() >= self._warning_due:
                self._warning_due = time.monotonic() + _SECONDS_BETWEEN_WARNINGS
                log.warning("Waiting for the schema registry at %s: %s", self._url, trouble)
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)

    async def _request(self, path: str, body: object) -> tuple[int, dict[str, Any]]:
        method, data = ("GET", None) if body is None else ("POST", json.dumps(body))
        if not self._session:
            self._session = aiohttp.ClientSession(headers=self._headers, timeout=_TIMEOUT)
        async with self._session.request(method, self._url + path, data=data) as response:
            try:
                answer = json.loads(await response.read())
            except ValueError:
                answer = None
        return response.status, answer if isinstance(answer, dict) else {}

    def _raise_if_final(self, status: int, answer: dict[str, Any]) -> None:
        if status in (401, 403):
            raise RunError(
                f"the schema registry at {self._url} refused access (HTTP {status}): "
                "check the user and password in its URL, and what they may do"
            )
        if status in (_INCOMPATIBLE, _INVALID):
            raise RefusedSchemaError(
                f"the schema registry at {self._url} refused the results' schema: "
                f"{str(answer.get('message'))[:500]!r}. Give --output-schema, or another topic"
            )


def _versions(subject: str) -> str:
    return f"/subjects/{quote(subject, safe='')}/versions"
