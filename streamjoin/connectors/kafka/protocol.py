"""The parts of Kafka's protocol that aiokafka lacks: topic ids, leader epochs and newer errors.

A request here becomes aiokafka's own on a broker that is too old for it. `layouts` and `answers`
read either response.
"""

import base64
from collections.abc import Iterator, Mapping, Sequence
from io import BytesIO
from typing import Any, NamedTuple

from aiokafka import errors
from aiokafka.protocol.api import RequestStruct, Response
from aiokafka.protocol.fetch import FetchRequest
from aiokafka.protocol.metadata import MetadataRequest
from aiokafka.protocol.types import (
    Array,
    Boolean,
    Bytes,
    CompactArray,
    CompactBytes,
    CompactString,
    Int8,
    Int16,
    Int32,
    Int64,
    Schema,
    String,
    TaggedFields,
    UnsignedVarInt32,
)

READ_COMMITTED = 1
TOPIC_RESOURCE = 2
NO_EPOCH = -1
INVALID_RECORD = 87
# What Kafka's Java client tries again when it reads, and aiokafka does not.
_PASSING_FOR_READS = {
    -1: "UnknownServerError",
    9: "ReplicaNotAvailableError",
    72: "ListenerNotFoundError",
    74: "FencedLeaderEpochError",
    75: "UnknownLeaderEpochError",
    78: "OffsetNotAvailableError",
    100: "UnknownTopicIdError",
    103: "InconsistentTopicIdError",
}
_DIVERGING_EPOCH_TAG = 0

_Versions = Mapping[int, tuple[int, int]]


class PassingError(errors.KafkaError):  # type: ignore[misc]
    retriable = True

    def __str__(self) -> str:
        return str(self.args[0])


def raise_for(code: int, subject: str, *, reading: bool = False) -> None:
    if reading and code in _PASSING_FOR_READS:
        raise PassingError(f"{_PASSING_FOR_READS[code]}: {subject}")
    if code:
        known = code in errors.kafka_errors
        raise errors.for_code(code)(subject if known else f"{subject} (error code {code})")


class _Tagged(Schema):  # type: ignore[misc]
    """A structure that ends in tagged fields, of which we send none and need none."""

    def encode(self, item: Sequence[Any]) -> bytes:
        return bytes(super().encode(item)) + b"\0"

    def decode(self, data: BytesIO) -> Any:
        fields = super().decode(data)
        TaggedFields.decode(data)
        return fields


class _TopicId:
    """As Kafka's tools print it; empty for none."""

    @staticmethod
    def encode(value: str) -> bytes:
        return base64.urlsafe_b64decode(value + "==") if value else bytes(16)

    @staticmethod
    def decode(data: BytesIO) -> str:
        raw = data.read(16)
        return base64.urlsafe_b64encode(raw).decode().rstrip("=") if any(raw) else ""

    repr = staticmethod(repr)


class _RecordBatches(CompactBytes):  # type: ignore[misc]
    repr = Bytes.repr

    @classmethod
    def decode(cls, data: BytesIO) -> memoryview:
        """Decode bytes as a view of the response, without a copy."""
        length, start = max(UnsignedVarInt32.decode(data) - 1, 0), data.tell()
        return memoryview(data.getvalue())[start : data.seek(start + length)]


_TEXT, _NUMBERS = CompactString(), CompactArray(Int32)


def _each(**fields: Any) -> Any:
    return CompactArray(_Tagged(*fields.items()))


def _api(key: int, version: int, request: Any, **response: Any) -> Any:
    both = {"API_KEY": key, "API_VERSION": version}
    name, schema = f"Api{key}_v{version}", Schema(*response.items())
    own = {"SCHEMA": request, "FLEXIBLE_VERSION": isinstance(request, _Tagged)}
    own["RESPONSE_TYPE"] = type(f"{name}Response", (Response,), both | {"SCHEMA": schema})
    return type(f"{name}Request", (RequestStruct,), both | own)


def _offered(api: Any, versions: _Versions) -> bool:
    lowest, highest = versions.get(api.API_KEY, (0, -1))
    return bool(lowest <= api.API_VERSION <= highest)


_METADATA = _api(
    3,
    10,
    _Tagged(
        ("topics", _each(id=_TopicId, name=_TEXT)),
        *((flag, Boolean) for flag in ("create", "cluster_operations", "topic_operations")),
    ),
    throttle_time_ms=Int32,
    brokers=_each(node=Int32, host=_TEXT, port=Int32, rack=_TEXT),
    cluster_id=_TEXT,
    controller_id=Int32,
    topics=_each(
        error=Int16,
        name=_TEXT,
        id=_TopicId,
        internal=Boolean,
        partitions=_each(
            error=Int16,
            partition=Int32,
            leader=Int32,
            epoch=Int32,
            replicas=_NUMBERS,
            in_sync=_NUMBERS,
            offline=_NUMBERS,
        ),
        operations=Int32,
    ),
)


class Metadata(NamedTuple):
    """Asks after topics, or with None after all, and never makes them."""

    topics: Sequence[str] | None

    def prepare(self, versions: _Versions) -> Any:
        if self.topics is None:
            return MetadataRequest(None).prepare(versions)
        if _offered(_METADATA, versions):
            return _METADATA([("", name) for name in self.topics], False, False, False)
        return MetadataRequest(list(self.topics), False).prepare(versions)


class Layout(NamedTuple):
    # Empty before Kafka 2.8.
    id: str
    # For each partition: its leader, or -1, and the leader's epoch.
    leaders: dict[int, int]
    epochs: dict[int, int]


def layouts(response: Any) -> Iterator[tuple[str, int, Layout]]:
    """Each topic's name, error code and layout."""
    new = isinstance(response, _METADATA.RESPONSE_TYPE)
    for error, name, *rest in response.topics:
        partitions = rest[2] if new else rest[-1]
        leaders = {each[1]: each[2] for each in partitions}
        epochs = {each[1]: each[3] if new else NO_EPOCH for each in partitions}
        yield name, error, Layout(rest[0] if new else "", leaders, epochs)


_FETCH = _api(
    1,
    13,
    _Tagged(
        *((name, Int32) for name in ("replica", "wait_ms", "min_bytes", "max_bytes")),
        ("isolation", Int8),
        ("session", Int32),
        ("session_epoch", Int32),
        (
            "topics",
            _each(
                id=_TopicId,
                partitions=_each(
                    partition=Int32,
                    leader_epoch=Int32,
                    offset=Int64,
                    last_epoch=Int32,
                    log_start=Int64,
                    max_bytes=Int32,
                ),
            ),
        ),
        ("forgotten", _NUMBERS),
        ("rack", _TEXT),
    ),
    throttle_time_ms=Int32,
    error_code=Int16,
    session=Int32,
    topics=_each(
        id=_TopicId,
        partitions=CompactArray(
            ("partition", Int32),
            ("error", Int16),
            *((name, Int64) for name in ("end", "stable_end", "log_start")),
            ("aborted", _each(producer=Int64, first_offset=Int64)),
            ("read_replica", Int32),
            ("batches", _RecordBatches),
            ("tags", TaggedFields),
        ),
    ),
)


class FetchCommitted(NamedTuple):
    """Since Kafka 3.1, the broker checks the topic's id, and that its log has what we last read."""

    topic: str
    layout: Layout
    # (partition, offset, the epoch of the message before that offset, bytes at most)
    spans: Sequence[tuple[int, int, int, int]]
    wait_ms: int
    max_bytes: int

    def prepare(self, versions: _Versions) -> Any:
        limits = self.wait_ms, 1, self.max_bytes, READ_COMMITTED
        if self.layout.id and _offered(_FETCH, versions):
            epochs = self.layout.epochs
            spans = [(p, epochs[p], offset, last, -1, size) for p, offset, last, size in self.spans]
            return _FETCH(-1, *limits, 0, -1, [(self.layout.id, spans)], [], "")
        plain = [(partition, offset, size) for partition, offset, _, size in self.spans]
        return FetchRequest(*limits, [(self.topic, plain)]).prepare(versions)


class Answer(NamedTuple):
    partition: int
    error: int
    end: int
    # The producer and the first offset of each aborted transaction.
    aborted: Sequence[tuple[int, int]]
    batches: bytes | memoryview
    # The offset from which the broker's log is not the one that we read, if there is one.
    diverges_at: int | None


def answers(response: Any) -> Iterator[Answer]:
    new = isinstance(response, _FETCH.RESPONSE_TYPE)
    for _, partitions in response.topics:
        for partition, error, end, _, _, aborted, *rest in partitions:
            batches = rest[-2 if new else -1]
            diverging = rest[-1].get(_DIVERGING_EPOCH_TAG) if new else None
            offset = Int64.decode(BytesIO(diverging[4:])) if diverging else -1
            yield Answer(
                partition,
                error,
                end,
                aborted or (),
                batches or b"",
                offset if offset >= 0 else None,
            )


_RESOURCE = ("type", Int8), ("name", String())
_SET_CONFIGS = _api(
    44,
    0,
    Schema(
        (
            "resources",
            Array(
                *_RESOURCE, ("configs", Array(("name", String()), ("op", Int8), ("to", String())))
            ),
        ),
        ("validate_only", Boolean),
    ),
    throttle_time_ms=Int32,
    resources=Array(("error", Int16), ("message", String()), *_RESOURCE),
)


class SetConfigs(NamedTuple):
    """Leaves a topic's other settings alone, which aiokafka's request would reset."""

    topic: str
    configs: Mapping[str, str]

    def prepare(self, versions: _Versions) -> Any:
        if not _offered(_SET_CONFIGS, versions):
            raise errors.IncompatibleBrokerVersion("it cannot change single settings")
        configs = [(name, 0, value) for name, value in self.configs.items()]
        return _SET_CONFIGS([(TOPIC_RESOURCE, self.topic, configs)], False)


# Only the start of the response, for one group.
_DESCRIBE_GROUP = _api(
    69,
    0,
    _Tagged(("groups", CompactArray(_TEXT)), ("operations", Boolean)),
    throttle_time_ms=Int32,
    count=UnsignedVarInt32,
    error_code=Int16,
    message=_TEXT,
    group=_TEXT,
    state=_TEXT,
)


class DescribeConsumerGroup(NamedTuple):
    """For a group of Kafka 4's consumer protocol, which the older request does not show."""

    group: str

    def prepare(self, versions: _Versions) -> Any:
        if not _offered(_DESCRIBE_GROUP, versions):
            raise errors.IncompatibleBrokerVersion("it has no such groups")
        return _DESCRIBE_GROUP([self.group], False)
