"""What a job stores in its state topic. `docs/recovery.md` gives the format.

Partition 0 holds the job's record; partition i + 1 holds task i's latest snapshot and the
checkpoints since. Keys are used again and again, so compaction clears old snapshots even where
we may not delete them. Each record names the one before it, so without transactions a reader
still finds an unbroken history.
"""

import io
import json
import secrets
import zipfile
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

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
_CHUNK_BYTES = 900_000
_CHUNKS_A_TRANSACTION = 32
_ID_LENGTH = 16

Json = dict[str, Any]


def state_topic(job: str) -> str:
    return f"{job}.state"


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
    """If we `wait`, until the transactions that are ending have ended."""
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
    """Also if the job was a mistake, and its record says to forget it."""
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
    """One that has a format keeps it."""
    value = json.dumps(record and {"format": FORMAT} | record).encode()
    await parts.send(cluster, writer, state_topic(job), [(0, "job", value)])


@dataclass(frozen=True)
class History:
    snapshot: bytes
    # The first is the snapshot's own, and has no steps.
    checkpoints: list[Json]


class Journal:
    def __init__(self, cluster: Cluster, job: str, task: int) -> None:
        self._cluster, self._job = cluster, job
        self._topic, self._partition = state_topic(job), task + 1
        self._generation = self._count = 0
        self._last = ""
        self._snapshot_start: int | None = None
        # The last two that it loaded or wrote, since the very last may be uncommitted.
        self._snapshots: deque[str] = deque(maxlen=2)

    async def load(self, *, wait: bool = True) -> History | None:
        chunks: dict[bytes, list[bytes]] = {}
        history = None
        for _, key, value in await read(self._cluster, self._topic, self._partition, wait=wait):
            assert key and value
            if key.startswith(b"chunk"):
                chunks.setdefault(value[:_ID_LENGTH], []).append(value[_ID_LENGTH:])
                continue
            entry = json.loads(value)
            if (
                key == b"snapshot"
                and len(pieces := chunks.pop(entry["id"].encode(), [])) == entry["chunks"]
            ):
                history, self._generation = History(b"".join(pieces), []), entry["generation"]
                self._snapshots.append(entry["id"])
            elif not (history and entry.get("after") == self._last):
                continue
            history.checkpoints.append(entry)
            self._last, self._count = entry["id"], len(history.checkpoints)
        return history

    async def overtaken(self) -> bool:
        """Whether another worker has since stored a snapshot of this task."""
        latest = await Journal(self._cluster, self._job, self._partition - 1).load(wait=False)
        return latest is not None and latest.checkpoints[0]["id"] not in self._snapshots

    async def write_checkpoint(self, writer: Writer, checkpoint: Json) -> None:
        entry = checkpoint | {"after": self._last, "id": secrets.token_hex(_ID_LENGTH // 2)}
        await self._send(writer, f"checkpoint/{self._count}", json.dumps(entry).encode())
        self._last, self._count = entry["id"], self._count + 1

    async def write_snapshot(
        self, writer: Writer, snapshot: bytes, checkpoint: Json, *, apart: bool = False
    ) -> None:
        """If nothing else is in the transaction, the chunks may be committed `apart`."""
        self._generation, self._count = self._generation + 1, 1
        self._last = secrets.token_hex(_ID_LENGTH // 2)
        self._snapshots.append(self._last)
        starts = range(0, len(snapshot), _CHUNK_BYTES)
        await writer.flush()
        for number, start in enumerate(starts):
            # Two sets of keys take turns, so an unfinished snapshot never compacts the last away.
            chunk = self._last.encode() + snapshot[start : start + _CHUNK_BYTES]
            await self._send(writer, f"chunk/{self._generation % 2}/{number}", chunk)
            if not number:
                self._snapshot_start = (await writer.flush())[self._topic, self._partition]
            elif apart and number % _CHUNKS_A_TRANSACTION == 0:
                await writer.commit()
        await writer.flush()
        entry = checkpoint | {
            "id": self._last,
            "generation": self._generation,
            "chunks": len(starts),
        }
        await self._send(writer, "snapshot", json.dumps(entry).encode())

    async def _send(self, writer: Writer, key: str, value: bytes) -> None:
        await parts.send(self._cluster, writer, self._topic, [(self._partition, key, value)])

    async def trim(self) -> None:
        """Delete what came before the latest snapshot, once that is committed."""
        if self._snapshot_start:
            await self._cluster.delete_before(self._topic, self._partition, self._snapshot_start)
