"""How long we have been waiting for a cluster, and for what: for the log and the health check.

Whatever waits for Kafka says so here, whether it is refused or simply gets no answer.
"""

import asyncio
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from math import inf

log = logging.getLogger("streamjoin")

_WORTH_TELLING_SECONDS = 3.0
_TICK_SECONDS = 0.25
_NOTE_SECONDS = 5


@dataclass
class Wait:
    cause: str
    since: float = field(default_factory=time.monotonic)
    until: float = inf


class Outage:
    def __init__(self, brokers: str) -> None:
        self._brokers = brokers
        self._waits: dict[object, Wait] = {}

    @contextmanager
    def waiting(self, cause: str) -> Iterator[Wait]:
        key = object()
        self._waits[key] = Wait(cause)
        try:
            yield self._waits[key]
        finally:
            del self._waits[key]

    def note(self, who: object, since: float | None, cause: str = "") -> None:
        """Note a wait on behalf of a poller.

        The note expires, since the poller may stop without saying so.
        """
        if since is None:
            self._waits.pop(who, None)
        else:
            self._waits[who] = Wait(cause, since, time.monotonic() + _NOTE_SECONDS)

    def longest(self) -> tuple[float, str] | None:
        """The seconds and the cause of the longest wait, if it is longer than is usual."""
        now = time.monotonic()
        waits = [(now - w.since, w.cause) for w in self._waits.values() if now < w.until]
        return max((each for each in waits if each[0] > _WORTH_TELLING_SECONDS), default=None)

    async def tell(self) -> None:
        """Log each outage's beginning and end, for ever."""
        told, before = False, None
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            # Twice in a row, since after a pause of our own the answer may be there unread.
            wait = self.longest()
            if wait and before and not told:
                told = True
                log.warning("Waiting for Kafka at %s (%s)", self._brokers, wait[1])
            elif told and not (wait or before):
                told = False
                log.info("Kafka at %s is back", self._brokers)
            before = wait
