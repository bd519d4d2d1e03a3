"""A schema registry's REST API. An outage is waited out, and the password is never shown."""

import asyncio
import base64
import json
import logging
import re
import time
from typing import Any
from urllib.parse import quote, unquote, urlsplit
from uuid import UUID

import aiohttp

from streamjoin.errors import JobError, RunError
from streamjoin.formats.avro import avro_schema
from streamjoin.formats.binary.scan import GUID_BYTES, ID_BYTES
from streamjoin.formats.framed import Name, Registered

log = logging.getLogger("streamjoin")

_MEDIA_TYPE = "application/vnd.schemaregistry.v1+json"
_TIMEOUT = aiohttp.ClientTimeout(total=15)
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS, _SECONDS_BETWEEN_WARNINGS = 0.1, 5.0, 30.0
# The registry's own codes for no such subject, version and schema. Any other 404 is a proxy's.
_NOT_FOUND = (40401, 40402, 40403)
_INCOMPATIBLE, _INVALID = 409, 422
_CONTEXT = r":\.[^:]*:"


class RefusedSchemaError(RunError):
    """The registry will not take a schema."""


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
        self._warning_due = 0.0

    async def find(self, name: Name) -> Registered | None:
        """Look a schema up by its id or GUID.

        None if the registry says that it has no such schema.
        """
        magic, number = name.frame[:1], name.frame[1:]
        if (magic, len(name.frame)) == (b"\1", GUID_BYTES):
            paths = [f"/schemas/guids/{UUID(bytes=number)}?"]
        elif (magic, len(name.frame)) == (b"\0", ID_BYTES) and number < b"\x80":
            # With the subject, the registry also looks in other contexts than its default one.
            path = f"/schemas/ids/{int.from_bytes(number)}?"
            paths = [f"{path}subject={quote(name.subject)}&", path] if name.subject else [path]
        else:
            return None
        for path in paths:
            if found := await self._ask(path.rstrip("?&")):
                try:
                    return await self._parsed(found, path)
                except ValueError as error:
                    return Registered(fault=f"unknown schema: {error}")
        return None

    async def _parsed(self, found: dict[str, Any], path: str) -> Registered:
        kind = found.get("schemaType") or "AVRO"
        if kind == "AVRO":
            texts = await self._with_references(found, "", {})
            *references, own = map(json.loads, texts)
            return Registered(avro_schema.parse(own, references))
        if kind == "PROTOBUF":
            from streamjoin.formats.protobuf.proto_schema import Descriptors

            # As a descriptor, where it would otherwise be the text of a .proto file.
            found = await self._ask(f"{path}format=serialized") or found
            texts = await self._with_references(found, "&format=serialized", {})
            return Registered(protobuf=Descriptors.parse(texts))
        return Registered(fault=None if kind == "JSON" else f"unknown schema: {kind} is not read")

    async def _with_references(
        self, found: dict[str, Any], query: str, seen: dict[str, None], context: str = ""
    ) -> list[str]:
        """The schema's text, after those of all that it refers to."""
        context = own[0] if (own := re.match(_CONTEXT, found.get("subject") or "")) else context
        texts = []
        for each in found.get("references") or ():
            subject = each["subject"]
            subject = subject if re.match(_CONTEXT, subject) else context + subject
            if (path := f"{_versions(subject)}/{each['version']}") not in seen:
                seen[path] = None
                if not (inner := await self._ask(f"{path}?deleted=true{query}")):
                    raise ValueError(f"it refers to {each['name']}, which is gone")
                texts += await self._with_references(inner, query, seen, context)
        return [*texts, found["schema"]]

    async def latest(self, subject: str) -> dict[str, Any] | None:
        """The subject's newest schema, if it is an Avro record."""
        return _record(await self._ask(f"{_versions(subject)}/latest"))

    async def versions(self, subject: str) -> list[tuple[int, dict[str, Any]]]:
        """The id and the schema of each that is an Avro record, the oldest first."""
        latest = await self._ask(f"{_versions(subject)}/latest")
        numbers = range(1, int(latest["version"]) + 1 if latest else 0)
        found = [await self._ask(f"{_versions(subject)}/{number}") for number in numbers]
        return [(int(each["id"]), own) for each in found if each and (own := _record(each))]

    async def register(self, subject: str, schema: dict[str, Any]) -> int:
        """Register a schema.

        It is looked up first, since a job may be allowed to read but not to write.
        """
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
        async with (
            aiohttp.ClientSession(headers=self._headers, timeout=_TIMEOUT) as session,
            session.request(method, self._url + path, data=data) as response,
        ):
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


def _record(found: dict[str, Any] | None) -> dict[str, Any] | None:
    if not found or found.get("schemaType", "AVRO") != "AVRO":
        return None
    schema = json.loads(found["schema"])
    return schema if isinstance(schema, dict) and "fields" in schema else None


def _versions(subject: str) -> str:
    return f"/subjects/{quote(subject, safe='')}/versions"
