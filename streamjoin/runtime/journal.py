"""What a job stores in its state topic. `docs/recovery.md` gives the format.

Partition 0 holds the job's record; partition i + 1 holds task i's checkpoints and snapshots. A
snapshot names its base, the checkpoint at which it was taken, and all before that can go. Keys are
used again once they are free, so compaction clears old entries even where we may not delete them.
Each checkpoint names the one before it, so without transactions a reader still finds an unbroken
history.
"""

import io
import json
import secrets
import zipfile
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import count, filterfalse
from typing import Any, NamedTuple

import polars as pl

from streamjoin.connectors.base import Cluster, Message, Writer, read_range
from streamjoin.data import columns
from streamjoin.errors import RunError
from streamjoin.operators.base import State
from streamjoin.runtime import parts

FORMAT = 2
# Only settings that managed clusters allow.
STATE_TOPIC_CONFIG = {
    "cleanup.policy": "compact,delete",
    "retention.ms": "-1",
    "retention.bytes": "-1",
}
_ID_LENGTH = 16

Json = dict[str, Any]


def state_topic(job: str) -> str:
    return f"{job}.state"


def segment_topic(job: str) -> str:
    return f"{job}.segments"


def page_topic(job: str) -> str:
    return f"{job}.live-page"


def pack(meta: Json, states: Mapping[str, State]) -> bytes:
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        archive.writestr("meta.json", json.dumps(meta | {"format": FORMAT}))
        for operator, state in states.items():
            for name, table in state.items():
                arrow = columns.detached(table).write_ipc(None, compression="lz4")
                archive.writestr(f"{operator}/{name}.arrow", arrow.getbuffer())
    return packed.getvalue()


def unpack(snapshot: bytes) -> tuple[Json, dict[str, State]]:
    states: dict[str, State] = {}
    with zipfile.ZipFile(io.BytesIO(snapshot)) as archive:
        for path in archive.namelist():
            if path.endswith(".arrow"):
                operator, name = path.removesuffix(".arrow").split("/")
                states.setdefault(operator, {})[name] = pl.read_ipc(archive.read(path))
        return json.loads(archive.read("meta.json")), states


async def read(cluster: Cluster, topic: str, partition: int, *, wait: bool) -> list[Message]:
    """Read a partition of the state topic. With `wait`, first let closing transactions end."""
    extent = (await cluster.extents(topic)).get(partition)
    if extent is None:
        return []
    reader = await cluster.reader(topic, keys=True)
    try:
        stop = extent.end if wait else extent.stable_end
        return parts.Joiner(await read_range(reader, partition, extent.first, stop)).messages()
    finally:
        await reader.close()


async def was_recorded(cluster: Cluster, job: str) -> bool:
    """Whether a record was ever written, even one that says to forget the job."""
    return bool(await read(cluster, state_topic(job), 0, wait=True))


async def read_record(cluster: Cluster, job: str, *, wait: bool = False) -> Json | None:
    messages = await read(cluster, state_topic(job), 0, wait=wait)
    if not messages:
        return None
    if messages[-1].key != b"job":
        raise RunError(f"the topic {state_topic(job)} is not ours: give the job another --name")
    record: Json | None = json.loads(messages[-1].value or "null")
    if record and record["format"] > FORMAT:
        raise RunError(
            f"{job} was stored in format {record['format']} by a later streamjoin: upgrade"
        )
    return record


async def write_record(cluster: Cluster, writer: Writer, job: str, record: Json | None) -> None:
    """Write the job's record, with the present format unless it names one."""
    value = json.dumps(record and {"format": FORMAT} | record).encode()
    await parts.send(cluster, writer, state_topic(job), [(0, "job", value)])


@dataclass(frozen=True)
class History:
    snapshot: bytes
    snapshot_id: str
    # The first is the snapshot's base, whose own steps are in the snapshot.
    checkpoints: list[Json]
    # By a checkpoint's id: the table updates that its steps took.
    updates: Mapping[str, bytes]

    @property
    def has_steps(self) -> bool:
        """Whether recovery must repeat any, as it need not after a clean stop."""
        return any(each["steps"] for each in self.checkpoints[1:])


class Base(NamedTuple):
    id: str
    offset: int
    key: str


class _Entry(NamedTuple):
    key: str
    fields: Json
    attached: bytes


def _entries(messages: Iterable[Message]) -> Iterator[_Entry]:
    """Format 1 wrote a snapshot in chunks, and then an entry that was its own base."""
    chunks: dict[str, list[bytes]] = {}
    for _, key, value in messages:
        assert key and value
        if key.startswith(b"chunk"):
            chunks.setdefault(value[:_ID_LENGTH].decode(), []).append(value[_ID_LENGTH:])
            continue
        line, _, attached = value.partition(b"\n")
        fields = json.loads(line)
        yield _Entry(key.decode(), fields, attached)
        if key == b"snapshot" and len(own := chunks.pop(fields["id"], [])) == fields["chunks"]:
            yield _Entry("snapshot", {"id": fields["id"], "base": fields["id"]}, b"".join(own))


class Journal:
    def __init__(self, cluster: Cluster, job: str, task: int) -> None:
        self._cluster, self._job = cluster, job
        self._topic, self._partition = state_topic(job), task + 1
        self._last = ""
        # The keys of the entries from the committed snapshot's base on, in their order.
        self._in_use: dict[str, None] = {}
        # The last few that it loaded or wrote, since the very last may be uncommitted.
        self._snapshots: deque[str] = deque(maxlen=3)

    async def load(self, *, wait: bool = True) -> History | None:
        entries = list(_entries(await read(self._cluster, self._topic, self._partition, wait=wait)))
        places = {
            each.fields["id"]: at for at, each in enumerate(entries) if "base" not in each.fields
        }
        snapshot = next((e for e in reversed(entries) if e.fields.get("base") in places), None)
        if snapshot is None:
            return None
        base, *later = entries[places[snapshot.fields["base"]] :]
        checkpoints: list[Json] = [base.fields]
        updates = {}
        for _, fields, attached in later:
            if fields.get("after") == checkpoints[-1]["id"]:
                checkpoints.append(fields)
                updates[fields["id"]] = attached
        self._last = checkpoints[-1]["id"]
        self._in_use = dict.fromkeys(each.key for each in (base, *later))
        self._snapshots.append(snapshot.fields["id"])
        return History(snapshot.attached, snapshot.fields["id"], checkpoints, updates)

    async def overtaken(self) -> bool:
        """Whether another worker has since stored a snapshot of this task."""
        latest = await Journal(self._cluster, self._job, self._partition - 1).load(wait=False)
        return latest is not None and latest.snapshot_id not in self._snapshots

    async def write_checkpoint(
        self, writer: Writer, checkpoint: Json, updates: bytes = b""
    ) -> None:
        self._last = await self._send(writer, checkpoint | {"after": self._last}, updates)

    async def write_base(self, writer: Writer, checkpoint: Json, updates: bytes = b"") -> Base:
        """A checkpoint that a snapshot is to follow."""
        await writer.flush()
        await self.write_checkpoint(writer, checkpoint, updates)
        offset = (await writer.flush())[self._topic, self._partition]
        return Base(self._last, offset, next(reversed(self._in_use)))

    async def write_snapshot(self, writer: Writer, snapshot: bytes, base: Base) -> None:
        self._snapshots.append(await self._send(writer, {"base": base.id}, snapshot))

    async def _send(self, writer: Writer, fields: Json, attached: bytes) -> str:
        """Returns the entry's id."""
        key = next(filterfalse(self._in_use.__contains__, map("entry/{}".format, count())))
        self._in_use[key], name = None, secrets.token_hex(_ID_LENGTH // 2)
        value = json.dumps(fields | {"id": name}).encode() + b"\n" * bool(attached) + attached
        await parts.send(self._cluster, writer, self._topic, [(self._partition, key, value)])
        return name

    async def trim(self, base: Base) -> None:
        """Delete what came before a snapshot's base, once the snapshot is committed."""
        keys = list(self._in_use)
        self._in_use = dict.fromkeys(keys[keys.index(base.key) :])
        await self._cluster.delete_before(self._topic, self._partition, base.offset)
