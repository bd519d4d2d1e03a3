"""Waiting for a server that is down, and saying so."""

import asyncio
import logging
import time
from dataclasses import dataclass
from math import inf

from streamjoin.errors import without_passwords

log = logging.getLogger("streamjoin")

_SECONDS_BETWEEN_WARNINGS = 30
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.05, 2.0


class UnavailableError(Exception):
    """The other side failed in a way that may pass. It is to be opened anew and tried again."""


class RefusedError(UnavailableError):
    """It refuses the login. That is a mistake in the call, unless the run has logged in before."""


@dataclass
class Outage:
    # Without any password.
    place: str
    # Why it is being waited for, while it is.
    trouble: str | None = None
    _since: float = 0.0
    _told: float = -inf

    @property
    def trouble_seconds(self) -> float:
        return time.monotonic() - self._since if self.trouble else 0.0

    def __str__(self) -> str:
        return f"waiting for {self.place} for {self.trouble_seconds:.0f} s: {self.trouble}"

    def begin(self, cause: str) -> None:
        now = time.monotonic()
        if not self.trouble:
            self._since, self._told = now, -inf
        self.trouble = without_passwords(" ".join(cause.split()))[:300]
        if now - self._told >= _SECONDS_BETWEEN_WARNINGS:
            self._told = now
            log.warning("Waiting for %s: %s", self.place, self.trouble)

    async def pause(self) -> None:
        """Sleep before the next attempt, for longer the longer the outage has lasted."""
        await asyncio.sleep(min(_SHORTEST_PAUSE + self.trouble_seconds / 2, _LONGEST_PAUSE))

    def end(self) -> None:
        if self.trouble:
            log.info("%s is back, after %.0f s", self.place, self.trouble_seconds)
        self.trouble = None
