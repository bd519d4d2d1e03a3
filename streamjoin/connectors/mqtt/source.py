"""Messages of a topic filter, at QoS 1. Each is acknowledged only once the inbox has it."""

import asyncio
import hashlib
import logging
import re
import time
from typing import Any

import numpy as np
import polars as pl
from paho.mqtt.packettypes import PacketTypes

from streamjoin.connectors.base import Fetch
from streamjoin.connectors.files.blocking import abandonable
from streamjoin.connectors.inbox import POLL_SECONDS, InboxSource
from streamjoin.connectors.mqtt.session import Broker, Session
from streamjoin.connectors.outage import RefusedError, UnavailableError
from streamjoin.connectors.source import Request
from streamjoin.connectors.topics import Clusters
from streamjoin.connectors.urls import Url
from streamjoin.data import columns
from streamjoin.errors import JobError
from streamjoin.kernels.arrays import Ints

log = logging.getLogger("streamjoin")

_FILTER = r"(([^/+#]*|\+)/)*([^/+#]*|\+|#)"
_SECONDS_TO_SUBSCRIBE = 10
# Messages are gathered for a moment, since each batch costs a write to the disk. A broker that
# stops at a limit of unacknowledged messages, which is at least 10, is not kept waiting.
_LOWEST_LIMIT, _SECONDS_TO_GATHER = 10, 0.01
_FRAMING, _BYTES_SHOWN = 256, 1_000


def _expression(topics: str) -> str:
    """The regular expression of a topic filter."""
    levels = ("[^/]*" if each == "+" else pl.escape_regex(each) for each in topics.split("/"))
    whole = re.sub(r"/\\#$", "(/.*)?", "/".join(levels))
    return "" if topics == "#" else f"(?s)^{whole}$"


def _part(parts: Any, packets: Ints, which: int) -> Any:
    return parts.take(columns.index(4 * packets + which).to_arrow())


class MqttSource(InboxSource):
    def __init__(self, url: Url, request: Request, clusters: Clusters) -> None:
        super().__init__(str(url), request, clusters)
        self._url, self._broker = url, Broker(url, ["client_id"])
        if not re.fullmatch(_FILTER, url.path):
            raise JobError(f"in {url}, + must be a whole level, and # the whole of the last")
        self._is_subscribed = False
        # A session under the user's id may still have the subscriptions of an earlier job.
        self._wanted = _expression(url.unshared) if "client_id" in url.options else None
        # The largest batch so far. If it comes again, it is taken for the broker's limit.
        self._largest, self._is_limited, self._gathers = 0, False, False

    @property
    def uses_keys(self) -> bool:
        """A message's key in the inbox is its topic."""
        return super().uses_keys or "_topic" in self.metadata

    def topics(self, fetch: Fetch) -> pl.Series:
        return pl.Series(fetch.keys).cast(pl.String)

    async def _client_id(self) -> str:
        """A client id made from the inbox and the filter, so it takes no other job's session."""
        inbox = self.topic.name, await self._cluster.topic_id(self.topic.name), self._url.path
        # Every broker takes 23 letters and digits.
        own = "streamjoin" + hashlib.sha256(repr(inbox).encode()).hexdigest()[:13]
        return own if self.listen_seconds else self._url.options.get("client_id") or own

    @property
    def _filter(self) -> str:
        """The filter to subscribe to.

        `peek` leaves `$share/GROUP` out, or it would take the group's messages.
        """
        return self._url.unshared if self.listen_seconds else self._url.path

    async def connect(self) -> None:
        name, has_read = await self._client_id(), (await self.extents())[0].end > 0
        self._session = await abandonable(
            lambda: Session(self._broker, name, persistent=self.is_kept)
        )
        self._is_subscribed, deadline = False, time.monotonic() + _SECONDS_TO_SUBSCRIBE
        try:
            await abandonable(self._session.subscribe, self._filter)
            while not self._is_subscribed:
                if await self.receive():
                    deadline = time.monotonic() + _SECONDS_TO_SUBSCRIBE
                elif time.monotonic() > deadline:
                    raise UnavailableError("it does not answer the subscription")
        except BaseException:
            await self.disconnect()
            raise
        if self.is_kept and has_read and not self._session.was_kept:
            log.warning(
                "%s has no session of this job's, so it has not kept what was published while "
                "the job was away",
                self._url,
            )

    async def receive(self) -> int:
        session = self._session
        if self._gathers:
            await asyncio.sleep(_SECONDS_TO_GATHER)
        kinds, ids, parts = await asyncio.to_thread(session.read, POLL_SECONDS)
        for at in np.flatnonzero(kinds == PacketTypes.SUBACK):
            if (code := parts[4 * int(at) + 2].as_py()[-1]) >= 128:
                raise RefusedError(f"it refuses the subscription, with reason {code}")
            self._is_subscribed = True
        published = np.flatnonzero(kinds == PacketTypes.PUBLISH)
        if (count := len(published)) >= self._largest:
            self._largest, self._is_limited = count, count == self._largest
        self._gathers = count > 0 and (count < _LOWEST_LIMIT or not self._is_limited)
        if count:
            ids = ids[published]
            if self._wanted:
                named = pl.Series(_part(parts, published, 0)).cast(pl.String)
                published = published[named.str.contains(self._wanted).to_numpy()]
            if len(published):
                topics, payloads = (_part(parts, published, at) for at in (0, 2))
                await self.store(topics, self._storable(topics, payloads))
            await asyncio.to_thread(session.acknowledge, ids[ids > 0])
        return count

    def _storable(self, topics: Any, payloads: Any) -> Any:
        """An empty message, which clears a retained one, is a tombstone.

        Of one that the store cannot take, it keeps the start: that is unreadable, and rejected.
        """
        sizes = np.diff(columns.buffers(payloads)[0])
        too_long = sizes + np.diff(columns.buffers(topics)[0]) > self.limit - _FRAMING
        if sizes.all() and not too_long.any():
            return payloads
        values = pl.Series(payloads)
        cut = pl.Series([b"too long for the job's store: "]) + values.bin.slice(0, _BYTES_SHOWN)
        return columns.without(cut.zip_with(pl.Series(too_long), values), sizes == 0)

    async def disconnect(self) -> None:
        await abandonable(self._session.close)
