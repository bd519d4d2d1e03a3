"""Partitioned logs with transactions, in one SQLite file. Only one thread may use it at a time.

- A batch takes its offsets when it is appended, and is pending until its writer ends.
- Only what is on the disk is ever read, so an offset that a reader has seen is never used again.
- Opening the file for writing drops what was pending.
"""

import secrets
import sqlite3
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from streamjoin.connectors.base import Extent
from streamjoin.errors import RunError

_FORMAT = 1
_TABLES = """
CREATE TABLE IF NOT EXISTS topics (name TEXT PRIMARY KEY, id TEXT) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS partitions (
    topic TEXT, number INTEGER, first INTEGER, next INTEGER, PRIMARY KEY (topic, number)
) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS batches (
    id INTEGER PRIMARY KEY, topic TEXT, number INTEGER, first INTEGER, next INTEGER,
    timestamp INTEGER, headers BLOB, content BLOB
);
CREATE INDEX IF NOT EXISTS by_offset ON batches (topic, number, next);
CREATE TABLE IF NOT EXISTS pending (
    batch INTEGER PRIMARY KEY, writer INTEGER, topic TEXT, number INTEGER, first INTEGER
);
"""
# Free pages are used again, so the file is only made smaller after a backlog has gone.
_MOST_FREE_BYTES = 64 << 20


class Packed(NamedTuple):
    partition: int
    messages: int
    headers: bytes
    content: bytes


class Stored(NamedTuple):
    first: int
    next: int
    timestamp: int
    headers: bytes
    content: bytes


class Database:
    def __init__(self, path: Path, *, durable: bool = True, read_only: bool = False) -> None:
        mode = "rw" if read_only else "rwc"
        self._db = db = sqlite3.connect(f"{path.resolve().as_uri()}?mode={mode}", uri=True)
        if (found := self._one("PRAGMA user_version")) > _FORMAT:
            raise RunError(f"{path} was stored in format {found} by a later streamjoin: upgrade")
        if read_only:
            # One view of the file throughout, whatever a running job writes or deletes.
            db.execute("BEGIN")
            return
        db.execute(f"PRAGMA page_size = {4096 if durable else 65536}")
        db.execute("PRAGMA auto_vacuum = INCREMENTAL")
        db.execute(f"PRAGMA journal_mode = {'WAL' if durable else 'OFF'}")
        db.execute(f"PRAGMA journal_size_limit = {_MOST_FREE_BYTES}")
        db.execute(f"PRAGMA synchronous = {'FULL' if durable else 'OFF'}")
        # Some builds would overwrite all that is deleted.
        db.execute("PRAGMA secure_delete = OFF")
        db.executescript(f"BEGIN; {_TABLES} PRAGMA user_version = {_FORMAT}; COMMIT")
        for (writer,) in db.execute("SELECT DISTINCT writer FROM pending").fetchall():
            self.end(writer, commit=False)

    def close(self) -> None:
        self._db.close()

    def _one(self, query: str, *values: object) -> int:
        return int(self._db.execute(query, values).fetchone()[0])

    def partition_counts(self) -> dict[str, int]:
        return dict(self._db.execute("SELECT topic, count(*) FROM partitions GROUP BY topic"))

    def topic_id(self, topic: str) -> str:
        found = self._db.execute("SELECT id FROM topics WHERE name = ?", [topic]).fetchone()
        return str(found[0]) if found else ""

    def extents(self, topic: str) -> dict[int, Extent]:
        found = self._db.execute(
            """SELECT number, first, coalesce((
                   SELECT min(first) FROM pending WHERE topic = p.topic AND number = p.number
               ), next), next FROM partitions p WHERE topic = ?""",
            [topic],
        )
        return {number: Extent(*offsets) for number, *offsets in found}

    def offsets_at(self, topic: str, milliseconds: int) -> dict[int, int]:
        query = """SELECT coalesce(min(first), ?) FROM batches
                   WHERE topic = ? AND number = ? AND timestamp >= ?"""
        return {
            number: min(max(self._one(query, end, topic, number, milliseconds), first), end)
            for number, (first, end, _) in self.extents(topic).items()
        }

    def grow(self, topic: str, partitions: int) -> None:
        self._db.execute(
            "INSERT OR IGNORE INTO topics VALUES (?, ?)", [topic, secrets.token_hex(8)]
        )
        self._db.executemany(
            "INSERT OR IGNORE INTO partitions VALUES (?, ?, 0, 0)",
            [(topic, number) for number in range(partitions)],
        )
        self._db.commit()

    def append(
        self, writer: int | None, topic: str, batches: Sequence[Packed], timestamp: int
    ) -> dict[int, int]:
        """Returns the first offset taken in each partition. Without a writer, it commits."""
        db, ends = self._db, {n: extent.end for n, extent in self.extents(topic).items()}
        firsts: dict[int, int] = {}
        for number, count, headers, content in batches:
            first = ends[number]
            ends[number] += count
            firsts.setdefault(number, first)
            row = db.execute(
                "INSERT INTO batches VALUES (NULL, ?, ?, ?, ?, ?, ?, ?)",
                [topic, number, first, ends[number], timestamp, headers, content],
            ).lastrowid
            if writer is not None:
                db.execute(
                    "INSERT INTO pending VALUES (?, ?, ?, ?, ?)",
                    [row, writer, topic, number, first],
                )
        db.executemany(
            "UPDATE partitions SET next = ? WHERE topic = ? AND number = ?",
            [(ends[number], topic, number) for number in firsts],
        )
        if writer is None:
            db.commit()
        return firsts

    def end(self, writer: int, *, commit: bool) -> None:
        if not commit:
            self._db.execute(
                "DELETE FROM batches WHERE id IN (SELECT batch FROM pending WHERE writer = ?)",
                [writer],
            )
        self._db.execute("DELETE FROM pending WHERE writer = ?", [writer])
        self._db.commit()

    def read(
        self, topic: str, number: int, start: int, stop: int, most_messages: int, most_bytes: int
    ) -> tuple[list[Stored], int]:
        """The batches from the one that holds `start`, and the offset that they reach."""
        found: list[Stored] = []
        rows = self._db.execute(
            """SELECT first, next, timestamp, headers, content FROM batches
               WHERE topic = ? AND number = ? AND next > ? ORDER BY next""",
            [topic, number, start],
        )
        for batch in map(Stored._make, rows if start < stop else ()):
            if batch.first >= stop:
                break
            found.append(batch)
            most_messages -= batch.next - batch.first
            most_bytes -= len(batch.content)
            if min(most_messages, most_bytes, stop - batch.next) <= 0:
                stop = min(stop, batch.next)
                break
        rows.close()
        return found, stop

    def delete_before(self, topic: str, number: int, offset: int) -> None:
        db, values = self._db, [offset, topic, number]
        db.execute(
            "UPDATE partitions SET first = max(first, ?) WHERE topic = ? AND number = ?", values
        )
        db.execute("DELETE FROM batches WHERE next <= ? AND topic = ? AND number = ?", values)
        db.commit()
        free = self._one("PRAGMA freelist_count")
        if free * self._one("PRAGMA page_size") > _MOST_FREE_BYTES and (
            free > 0.9 * self._one("PRAGMA page_count")
        ):
            db.executescript("PRAGMA incremental_vacuum")
