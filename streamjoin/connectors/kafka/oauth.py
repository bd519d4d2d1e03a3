"""Tokens for SASL/OAUTHBEARER: by OAuth's client credentials grant, or from a file."""

import asyncio
import base64
import json
import time
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import quote_plus, unquote, urlsplit

from aiokafka.abc import AbstractTokenProvider

from streamjoin.connectors.kafka.protocol import PassingError
from streamjoin.errors import JobError

_SECONDS_TO_ANSWER = 4
# A token is used for this much of its life, as Kafka's own clients do.
_SHARE_OF_LIFE = 0.8
_SECONDS_IF_UNSAID = 60


class TokenError(PassingError):
    """No token could be had. That ends a run at its start, and is waited out later."""


class Tokens(AbstractTokenProvider):  # type: ignore[misc]
    """aiokafka's token provider.

    Each new connection asks it, so a reconnection gets a fresh token.
    """

    def __init__(self, given: Mapping[str, str], jaas: Mapping[str, str]) -> None:
        def setting(name: str, in_jaas: str = "") -> str:
            return given.get(f"sasl.oauthbearer.{name}", "").strip() or jaas.get(in_jaas, "")

        self._url = urlsplit(setting("token.endpoint.url"))
        self._client = setting("client.id", "clientId"), setting("client.secret", "clientSecret")
        self._scope = setting("scope", "scope")
        if self._url.scheme not in ("https", "http", "file") or "@" in self._url.netloc:
            raise JobError(
                "OAUTHBEARER needs sasl.oauthbearer.token.endpoint.url, as https://HOST/PATH, or "
                "as file:PATH for a file that holds a token"
            )
        if self._url.scheme != "file" and not all(self._client):
            raise JobError(
                "OAUTHBEARER needs sasl.oauthbearer.client.id and sasl.oauthbearer.client.secret, "
                "or sasl.jaas.config with a clientId and a clientSecret"
            )
        pairs = (each.partition("=") for each in setting("extensions").split(",") if each.strip())
        self._extensions = {name.strip(): value.strip() for name, _, value in pairs} | {
            name.removeprefix("extension_"): value
            for name, value in jaas.items()
            if name.startswith("extension_")
        }
        self._token, self._good_until, self._lock = "", 0.0, asyncio.Lock()

    def extensions(self) -> dict[str, str]:
        return self._extensions

    async def token(self) -> str:
        if self._url.scheme == "file":
            return await asyncio.to_thread(self._read, Path(unquote(self._url.path)))
        async with self._lock:
            if time.monotonic() >= self._good_until:
                began = time.monotonic()
                self._token, seconds = await self._request()
                self._good_until = began + _SHARE_OF_LIFE * seconds
        return self._token

    @staticmethod
    def _read(path: Path) -> str:
        try:
            return path.read_text("ascii", "replace").strip()
        except OSError as error:
            raise TokenError(f"cannot read the OAuth token in {path}: {error.strerror}") from None

    async def _request(self) -> tuple[str, float]:
        import aiohttp

        where = f"the OAuth token endpoint at {self._url.netloc}"
        form = {"grant_type": "client_credentials"} | (
            {"scope": self._scope} if self._scope else {}
        )
        login = ":".join(map(quote_plus, self._client)).encode()
        headers = {"Authorization": f"Basic {base64.b64encode(login).decode()}"}
        try:
            async with (
                asyncio.timeout(_SECONDS_TO_ANSWER),
                aiohttp.ClientSession(headers=headers) as session,
                session.post(self._url.geturl(), data=form, allow_redirects=False) as response,
            ):
                status, body = response.status, await response.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            # Only the kind of error, since its text may repeat the request's headers.
            raise TokenError(f"{where} cannot be reached: {type(error).__name__}") from None
        try:
            answer = json.loads(body)
            return str(answer["access_token"]), float(answer.get("expires_in", _SECONDS_IF_UNSAID))
        except (ValueError, KeyError, TypeError):
            raise TokenError(
                f"{where} gave no token (HTTP {status}): check the client's id, secret and scope"
            ) from None
