"""A message of JSON for each row, at QoS 1. A batch is delivered once all are acknowledged."""

import re
import secrets
import time

import numpy as np
import polars as pl

from streamjoin.connectors.destination import Destination, Layout, rejected
from streamjoin.connectors.files.blocking import abandonable
from streamjoin.connectors.mqtt import kernels
from streamjoin.connectors.mqtt.session import MOST_IN_FLIGHT, Broker, Session
from streamjoin.connectors.outage import UnavailableError
from streamjoin.connectors.retractions import marked
from streamjoin.connectors.urls import Url
from streamjoin.data import columns, json_objects
from streamjoin.data.batch import Rejects
from streamjoin.errors import JobError, RunError
from streamjoin.formats.json import json_rows
from streamjoin.kernels.arrays import Ints

_COLUMN = r"\{([^{}]+)\}"
_FRAMING = 10
# A broker hangs up on a topic with a wildcard, a control character or a noncharacter.
_FORBIDDEN = r"[+#\p{Cc}\p{Noncharacter_Code_Point}]|^$"
_NOT_AUTHORISED = 135
# The reason codes that reject one message. Any other failure is retried.
_FAULTS = {
    _NOT_AUTHORISED: "not authorised",
    144: "invalid topic",
    149: "too large",
    153: "invalid payload",
}
# It sends no pings between batches, so a connection that has been idle for this long is renewed.
_IDLE_SECONDS = 10


class MqttDestination(Destination):
    transactional = False
    as_text = True

    def __init__(self, url: Url) -> None:
        self._url, self._broker = url, Broker(url, ["retain"])
        # Fixed text and the names of columns, by turns.
        self._parts = re.split(_COLUMN, url.path)
        if re.search("[+#]", "".join(self._parts[::2])):
            raise JobError(f"{url} is an output, so it can have no wildcard")
        if url.options.get("retain", "true") not in ("true", "false"):
            raise JobError(f"retain is true or false, not {url.options['retain']!r}")
        self._retains = url.options.get("retain") == "true"
        self._session: Session | None = None

    def __str__(self) -> str:
        return str(self._url)

    def describe(self) -> str:
        return f"MQTT topic {self._url.path}"

    async def open(self, layout: Layout, log: str) -> None:
        await self._connect()

    async def _connect(self) -> Session:
        name = "streamjoin" + secrets.token_hex(6)
        session = await abandonable(lambda: Session(self._broker, name, persistent=False))
        self._session, self._used_at = session, time.monotonic()
        return session

    async def write(self, rows: pl.DataFrame, *, retracts: bool) -> list[Rejects]:
        if time.monotonic() - self._used_at > _IDLE_SECONDS:
            await self.close()
        session, rejects = self._session or await self._connect(), []
        for some in (marked(rows) if retracts else rows).iter_slices(MOST_IN_FLIGHT):
            rejects += await abandonable(
                self._publish, session, some, self._retains and not retracts
            )
        self._used_at = time.monotonic()
        return rejects

    def _topics(self, rows: pl.DataFrame) -> pl.Series:
        topics = columns.repeated(self._parts[0], len(rows))
        for name, text in zip(self._parts[1::2], self._parts[2::2], strict=True):
            topics = topics + columns.text(json_rows.column(rows, name)).cast(pl.String) + text
        return topics

    def _publish(self, session: Session, rows: pl.DataFrame, retain: bool) -> list[Rejects]:
        topics, payloads = self._topics(rows), json_objects.encode(rows)
        named = topics.str.len_bytes()
        faults = {
            f"no MQTT topic: a value for {self._url.path} is missing or has a wildcard": (
                topics.str.contains(_FORBIDDEN) | (named > 65_535)
            )
            .fill_null(True)
            .to_numpy(),
            f"too large: the broker takes {session.longest:,} bytes": columns.flags(
                named + payloads.str.len_bytes() + _FRAMING > session.longest
            ),
        }
        rejects, left = rejected(rows, faults)
        rows, parts = (
            rows.filter(left),
            [columns.buffers(c.filter(left)) for c in (topics, payloads)],
        )
        out = np.empty(sum(len(data) for _, data in parts) + _FRAMING * len(rows), np.uint8)
        ends = np.empty(len(rows) + 1, np.int64)
        kernels.publishes(*parts[0], *parts[1], int(retain), int(session.is_5), out, ends)
        codes = _send(session, out.data, ends)
        if len(self._parts) == 1 and (codes == _NOT_AUTHORISED).any():
            raise RunError(f"cannot write {self}: the broker does not allow it")
        if len(others := np.setdiff1d(codes[codes >= 128], list(_FAULTS))):
            raise UnavailableError(f"it did not take a message, with reason {others[0]}")
        refusals = {f"refused by the broker: {why}": codes == code for code, why in _FAULTS.items()}
        return rejects + rejected(rows, refusals)[0]

    async def close(self) -> None:
        if session := self._session:
            self._session = None
            await abandonable(session.close)


def _send(session: Session, packets: memoryview, ends: Ints) -> Ints:
    """Publish, with no more messages in flight than the broker allows.

    Returns their reason codes.
    """
    codes = np.zeros(len(ends), np.int64)
    sent = answered = 0
    while answered < len(ends) - 1:
        # Few enough that neither side's socket fills with answers while it is still sending.
        if (more := min(answered + min(session.window, 4_096), len(ends) - 1)) > sent:
            session.send(packets[ends[sent] : ends[more]])
            sent = more
        kinds, ids, parts = session.read(1)
        answers = np.flatnonzero(kinds == kernels.PUBACK)
        starts, data = columns.buffers(parts)
        with_code = answers[starts[4 * answers + 3] > starts[4 * answers + 2]]
        codes[ids[with_code]] = data[starts[4 * with_code + 2]]
        answered += len(answers)
    return codes[1:]
