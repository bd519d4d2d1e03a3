"""One connection to a broker. Its calls block, and only one thread may make them at a time.

paho connects, logs in and subscribes. It would then spend 30 µs of Python on each message, so from
there on we read and write its socket ourselves, in batches.
"""

import os
import select
import socket
import ssl
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, cast

import numpy as np
import pyarrow as pa
from paho.mqtt import client as paho
from paho.mqtt.enums import CallbackAPIVersion
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties
from paho.mqtt.subscribeoptions import SubscribeOptions

from streamjoin.connectors.mqtt import kernels
from streamjoin.connectors.outage import RefusedError, UnavailableError
from streamjoin.connectors.urls import Url
from streamjoin.errors import JobError
from streamjoin.formats import chunks
from streamjoin.kernels.arrays import Ints

MOST_IN_FLIGHT = 65_535
_OPTIONS = ("version", "cafile", "certfile", "keyfile")
_KEEPALIVE_SECONDS, _ANSWER_SECONDS, _SESSION_SECONDS = 20, 10, 7 * 86_400
_BYTES_AT_ONCE = 4 << 20
_PING, _DISCONNECT = b"\xc0\x00", b"\xe0\x00"
_UNSUPPORTED_VERSION, _TAKEN_OVER = 132, 142
# A bad client id, password or method of authentication; not authorised; banned.
_REFUSALS = (133, 134, 135, 138, 140)


class Packets(NamedTuple):
    kinds: Ints
    ids: Ints
    # An Arrow array of bytes, with four for each packet: its topic first and its payload third.
    parts: Any


class Broker:
    """Where it is, and how to log in."""

    def __init__(self, url: Url, more_options: Collection[str]) -> None:
        url.check_options([*more_options, *_OPTIONS])
        options, is_secure = url.options, url.scheme == "mqtts"
        host, colon, port = url.host.rpartition(":")
        if not colon or url.host.endswith("]"):
            host, port = url.host, "8883" if is_secure else "1883"
        if not (host and url.path) or "," in host or not 0 < int(port) < 65_536:
            raise JobError(f"{url} is not written {url.scheme}://HOST:PORT/TOPIC")
        if options.get("version", "5") not in ("5", "3.1.1"):
            raise JobError(f"MQTT's version is 5 or 3.1.1, not {options['version']!r}")
        if not is_secure and options.keys() & set(_OPTIONS[1:]):
            raise JobError(f"certificates are for mqtts://, and {url} is not encrypted")
        self.host, self.port, self.user = host.strip("[]"), int(port), url.user
        self.password = url.password or os.environ.get("STREAMJOIN_MQTT_PASSWORD")
        self.versions = [v for v in ("5", "3.1.1") if options.get("version", v) == v]
        self.tls = _tls(url) if is_secure else None


def _tls(url: Url) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=url.options.get("cafile"))
        if "certfile" in url.options:
            context.load_cert_chain(url.options["certfile"], url.options.get("keyfile"), "")
    except OSError as error:
        raise JobError(f"cannot load the certificates for {url}: {error.strerror}") from None
    return context


class _VersionError(UnavailableError):
    """A broker that does not know a version says so, or just hangs up."""


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except ssl.SSLCertVerificationError as error:
        raise RefusedError(f"{error.verify_message}: give the authority's as ?cafile=") from None
    except ssl.SSLError as error:
        lasting = any(word in (error.reason or "") for word in ("CERTIFICATE", "_CA", "VERSION"))
        raise (RefusedError if lasting else UnavailableError)(f"TLS: {error.reason}") from None
    except OSError as error:
        raise UnavailableError(error.strerror or str(error)) from None


class Session:
    def __init__(self, broker: Broker, name: str, *, persistent: bool) -> None:
        self._buffer = bytearray()
        for version in broker.versions:
            try:
                with _explained():
                    self._connect(broker, name, version == "5", persistent)
                break
            except _VersionError:
                if version == broker.versions[-1]:
                    raise
        self._sent_at = self._heard_at = time.monotonic()

    def _connect(self, broker: Broker, name: str, is_5: bool, persistent: bool) -> None:
        self.is_5, answers = is_5, list[Any]()
        self._client = client = paho.Client(
            CallbackAPIVersion.VERSION2,
            name,
            clean_session=None if is_5 else not persistent,
            protocol=paho.MQTTv5 if is_5 else paho.MQTTv311,
            reconnect_on_failure=False,
        )
        client.connect_timeout = _ANSWER_SECONDS
        client.on_connect = lambda _client, _data, *answer: answers.extend(answer)
        if broker.user:
            client.username_pw_set(broker.user, broker.password)
        if broker.tls:
            client.tls_set_context(broker.tls)
        settings: dict[str, Any] = {}
        if is_5:
            # Without this, mosquitto waits for an acknowledgement after every 20 messages.
            asked: Any = Properties(PacketTypes.CONNECT)  # type: ignore[no-untyped-call]
            asked.ReceiveMaximum = MOST_IN_FLIGHT
            asked.SessionExpiryInterval = _SESSION_SECONDS * persistent
            settings = {"clean_start": not persistent, "properties": asked}
        client.connect(broker.host, broker.port, _KEEPALIVE_SECONDS, **settings)
        self._socket = cast(Any, client.socket())
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        deadline = time.monotonic() + _ANSWER_SECONDS
        while not answers and client.socket():
            self._flush_paho()
            if time.monotonic() > deadline:
                self._socket.close()
                raise UnavailableError(f"no answer in {_ANSWER_SECONDS} s")
            self._await_bytes(0.1)
            client.loop_read()
        if not answers or answers[1].value == _UNSUPPORTED_VERSION:
            self._socket.close()
            raise _VersionError("it hung up at the login: does it want mqtts://, or a certificate?")
        flags, reason, granted = answers
        if reason.is_failure:
            self._socket.close()
            raise (RefusedError if reason.value in _REFUSALS else UnavailableError)(str(reason))
        self.was_kept = bool(flags.session_present)
        # The default is the usual limit under MQTT 3.1.1, whose brokers cannot announce theirs.
        self.window = getattr(granted, "ReceiveMaximum", MOST_IN_FLIGHT if is_5 else 20)
        self.longest = getattr(granted, "MaximumPacketSize", (1 << 28) - 1)
        self._keepalive = getattr(granted, "ServerKeepAlive", 0) or _KEEPALIVE_SECONDS

    def _flush_paho(self) -> None:
        while self._client.socket() and self._client.want_write():
            self._poll(select.POLLOUT, 0.1)
            self._client.loop_write()

    def _await_bytes(self, seconds: float) -> bool:
        is_buffered = isinstance(self._socket, ssl.SSLSocket) and self._socket.pending()
        return bool(is_buffered) or self._poll(select.POLLIN, seconds)

    def _poll(self, event: int, seconds: float) -> bool:
        polling = select.poll()
        polling.register(self._socket, event)
        return bool(polling.poll(1_000 * seconds))

    def subscribe(self, topics: str) -> None:
        """The answer comes among the packets, perhaps after messages that were waiting."""
        # Retained messages only for a new subscription, so that reconnecting repeats none.
        once = SubscribeOptions(1, retainHandling=SubscribeOptions.RETAIN_SEND_IF_NEW_SUB)
        self._client.subscribe((topics, once) if self.is_5 else (topics, 1))
        self._flush_paho()
        if not self._client.socket():
            raise UnavailableError("the connection was lost")

    def read(self, wait: float) -> Packets:
        """Wait for bytes, and return all the whole packets that have arrived."""
        with _explained():
            now = time.monotonic()
            if now - min(self._sent_at, self._heard_at) > self._keepalive / 2 and (
                now - self._sent_at > self._keepalive / 4
            ):
                self.send(_PING)
            most = len(self._buffer) + _BYTES_AT_ONCE
            if self._await_bytes(wait):
                with suppress(BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError):
                    while len(self._buffer) < most:
                        if not (more := self._socket.recv(1 << 18)):
                            if len(self._buffer) + _BYTES_AT_ONCE > most:
                                break
                            raise UnavailableError("it closed the connection")
                        self._buffer += more
                        self._heard_at = now
            elif now - self._heard_at > 1.5 * self._keepalive:
                raise UnavailableError(f"no answer in {now - self._heard_at:.0f} s")
        return self._split()

    def _split(self) -> Packets:
        content = bytes(self._buffer)
        room = len(content) // 2
        kinds, ids = np.empty((2, room), np.int64)
        spans = np.empty(4 * room + 1, np.int64)
        data = np.frombuffer(content, np.uint8)
        count, used = kernels.split(data, int(self.is_5), kinds, ids, spans)
        if count == kernels.MALFORMED:
            raise UnavailableError("it sent a packet that is not MQTT")
        del self._buffer[:used]
        spans[4 * count] = used
        parts = chunks.messages(pa.py_buffer(content), spans[: 4 * count + 1])
        for at in np.flatnonzero(kinds[:count] == PacketTypes.DISCONNECT):
            code = (parts[4 * int(at) + 2].as_py() or b"\0")[0]
            taken = ": another client has connected under this one's id" * (code == _TAKEN_OVER)
            raise UnavailableError(f"it ended the session, with reason {code}{taken}")
        return Packets(kinds[:count], ids[:count], parts)

    def send(self, content: Any) -> None:
        rest = memoryview(content)
        with _explained():
            while rest:
                try:
                    rest = rest[self._socket.send(rest[: 1 << 18]) :]
                except (BlockingIOError, ssl.SSLWantWriteError, ssl.SSLWantReadError):
                    if not self._poll(select.POLLOUT, 1.5 * self._keepalive):
                        raise UnavailableError("it takes no more bytes") from None
        self._sent_at = time.monotonic()

    def acknowledge(self, ids: Ints) -> None:
        packets = np.empty((len(ids), 2), ">u2")
        packets[:, 0], packets[:, 1] = kernels.PUBACK << 12 | 2, ids
        if len(ids):
            self.send(packets.tobytes())

    def close(self) -> None:
        """Closing with bytes unread would reset the connection, and lose what we sent last."""
        with suppress(OSError, ValueError):
            self._socket.send(_DISCONNECT)
            deadline = time.monotonic() + 1
            while time.monotonic() < deadline and self._await_bytes(0.5):
                with suppress(ssl.SSLWantReadError):
                    if not self._socket.recv(1 << 18):
                        break
        self._socket.close()
