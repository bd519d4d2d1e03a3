"""What the live page shows of a worker, apart from its results."""

import time
from collections import Counter
from typing import Any

from streamjoin.runtime.diagnosis import holder, places
from streamjoin.runtime.worker import Worker
from streamjoin.service.health import Health
from streamjoin.windows.durations import END, START, nanoseconds

_PARTITIONS_SHOWN = 16


def _milliseconds(instant: int) -> int | None:
    return instant // 1_000_000 if START < instant < END else None


def overview(health: Health) -> dict[str, Any]:
    worker = health.worker
    context, stats = worker.context, worker.context.stats
    statuses = stats.tasks.values()
    return {
        "job": context.job.name,
        "worker": context.worker,
        "role": health.role(),
        "problem": health.problem(),
        "tasks": sorted(worker.assigned),
        "parallelism": context.options.parallelism,
        "timezone": context.job.timezone,
        "seconds": time.monotonic() - stats.began,
        "now": _milliseconds(context.clusters.now() or START),
        "watermark": _milliseconds(min((each["watermark"] for each in statuses), default=START)),
        "rows_in": stats.counts.rows_in.total(),
        "rows_out": {name: stats.counts.rows_out[name] for name in context.job.outputs},
        "rejected": stats.counts.rejects.total(),
        "late": stats.counts.late.total(),
        "retracted": stats.counts.retracted.total(),
        "horizon": min((each["horizon"] // 1_000_000 for each in statuses), default=0),
        "lag": sum(each["lag"] for each in statuses),
        "why": [
            why | {"output": output, "task": index}
            for index, each in stats.tasks.items()
            for output, why in each["why"].items()
        ],
        "nodes": _nodes(worker),
        **_partitions(worker),
        "rejects": [row for rows in stats.latest_rejects.values() for row in rows],
        "rejects_place": stats.rejects_place,
    }


def _nodes(worker: Worker) -> list[dict[str, Any]]:
    job, statuses = worker.context.job, worker.context.stats.tasks.values()
    made = Counter[str]()
    for graph in (agents.task.graph for agents in worker.working.values()):
        made.update({name: graph.traffic.made[node] for node, name in graph.names.items()})
    names = job.names
    return [
        {
            "name": name,
            "text": node.text,
            "source": node.source and node.source.name,
            "inputs": [names[each] for each in node.inputs],
            "outputs": [output for output, end in job.outputs.items() if end is node],
            "key": node.key,
            "rows": made[name],
            "state": sum(s["state"].get(name, 0) for s in statuses) if node.stateful else None,
        }
        for node, name in names.items()
    ]


def _partitions(worker: Worker) -> dict[str, Any]:
    """Those furthest behind, if there are many."""
    idle, rows = nanoseconds(worker.context.job.idle, "idle"), []
    for agents in worker.working.values():
        holding = holder(agents.task)
        rows += [
            {
                "source": source,
                "number": number,
                "time": _milliseconds(partition.time),
                "lag": max(partition.end - partition.position, 0),
                "idle": partition.silence >= idle,
                "holds": holding is not None and partition is holding.partition,
            }
            for source, number, partition in places(agents.task)
        ]
    behind = sorted(rows, key=lambda row: (not row["holds"], row["idle"], row["time"] or START))
    shown = sorted(behind[:_PARTITIONS_SHOWN], key=lambda row: (row["source"], row["number"]))
    return {"partitions": shown, "more_partitions": len(rows) - len(shown)}
