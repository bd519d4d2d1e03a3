"""Rows and watermarks between a job's tasks, through a topic with a partition for each task.

A message's key is JSON that says what its value is: rows for an edge, as Arrow IPC, or the
sender's summary. A sender's summary follows the rows that it covers, so none of them is late.
"""

import json
from dataclasses import asdict, dataclass, field, replace

import polars as pl

from streamjoin.connectors.base import Fetch
from streamjoin.data import columns
from streamjoin.data.batch import Batch, Origin
from streamjoin.operators.window.grid import FOLDED
from streamjoin.runtime.journal import STATE_TOPIC_CONFIG
from streamjoin.runtime.parts import Envelope
from streamjoin.runtime.progress import Summary
from streamjoin.runtime.routing import Sent

EXCHANGE_TOPIC_CONFIG = STATE_TOPIC_CONFIG | {"cleanup.policy": "delete"}
# Most then fit a broker's default limit. The rest travel in parts.
_BYTES_A_MESSAGE = 900_000


def exchange_topic(job: str) -> str:
    return f"{job}.exchange"


def pack_rows(sent: Sent, tasks: int) -> list[Envelope]:
    origin = sent.batch.origin
    told = {"edge": sent.edge, "form": sent.batch.form, "origin": origin and asdict(origin)}
    marks = {name: True for name in ("corrects", "retracts") if getattr(sent.batch, name)}
    envelopes = []
    for task, batch in sent.split(tasks):
        # Under a header of their own, so that they are not joined with plain rows.
        panes = {"panes": True} if FOLDED in batch.rows else {}
        header = json.dumps(told | panes | marks)
        table = batch.to_table()
        pieces = 1 + int(table.estimated_size()) // _BYTES_A_MESSAGE
        for rows in table.iter_slices(1 + len(table) // pieces) if len(table) else [table]:
            arrow = columns.detached(rows).write_ipc_stream(
                None, compat_level=pl.CompatLevel.oldest()
            )
            envelopes.append((task, header, arrow.getvalue()))
    return envelopes


def pack_summary(summary: Summary, sender: int, tasks: int) -> list[Envelope]:
    header, value = json.dumps({"sender": sender}), json.dumps(summary.stored()).encode()
    return [(task, header, value) for task in range(tasks)]


@dataclass
class Received:
    fetch: Fetch
    batches: list[tuple[str, Batch]] = field(default_factory=list)
    summaries: dict[int, Summary] = field(default_factory=dict)

    @property
    def rows(self) -> int:
        return sum(len(batch) for _, batch in self.batches)


def unpack(fetch: Fetch) -> Received:
    received = Received(fetch)
    if not len(fetch.positions):
        return received
    # Messages are joined by their header, but no row may pass a retraction, nor the reverse.
    by_header: dict[tuple[int, bytes], list[bytes]] = {}
    turn = 0
    for key, value in zip(fetch.keys.to_pylist(), fetch.content.to_pylist(), strict=True):
        turn += key.endswith(b'"retracts": true}') != turn % 2
        by_header.setdefault((turn, key), []).append(value)
    for (_, key), values in by_header.items():
        header = json.loads(key)
        if "sender" in header:
            received.summaries[header["sender"]] = Summary.of(json.loads(values[-1]))
        else:
            batch = Batch.from_table(columns.concat([pl.read_ipc_stream(each) for each in values]))
            origin = header["origin"] and Origin(**header["origin"])
            batch = replace(
                batch, origin=origin, form=header["form"], corrects="corrects" in header
            )
            received.batches.append((header["edge"], replace(batch, retracts="retracts" in header)))
    return received
