"""What one worker can tell a page: of itself and its tasks, its results, and any step's rows.

While no page asks, it only holds on to recent batches and notes when counts change.
"""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

from streamjoin.data.batch import Batch
from streamjoin.kernels.compiling import is_compiling
from streamjoin.plan.corrections import advice
from streamjoin.runtime.diagnosis import places, slowest
from streamjoin.runtime.task import Task
from streamjoin.runtime.traffic import LATEST_ROWS
from streamjoin.service import cells
from streamjoin.service.health import Health
from streamjoin.service.keys import KeyIndex
from streamjoin.service.rates import Rate
from streamjoin.service.recent import Recent, of_keys
from streamjoin.windows.durations import END, START, nanoseconds

Json = dict[str, Any]


def known(instant: int) -> int | None:
    """An instant in epoch milliseconds, or None for START and END."""
    return instant // 1_000_000 if START < instant < END else None


def _flows(task: Task) -> Counter[str]:
    """The rows so far of each step and output, and of all inputs."""
    traffic, names = task.graph.traffic, task.graph.names
    made = {node: traffic.made[node] - traffic.retracted[node] for node in names}
    flows = Counter({f"step {name}": made[node] for node, name in names.items()})
    flows.update({f"output {name}": made[node] for name, node in task.plan.outputs.items()})
    for node, reports in {feed.node: feed.reports for feed in task.inputs}.items():
        # Every task reads all of a table.
        flows[f"step {names[node]}"] *= reports
        flows["in"] += (made[node] + traffic.rejected[names[node]]) * reports
    return flows


class Observer:
    def __init__(self, health: Health, clock: Callable[[], float] = time.monotonic) -> None:
        self._health, self._worker, self._clock = health, health.worker, clock
        self._context = context = health.worker.context
        self._rates: WeakKeyDictionary[Task, dict[str, Rate]] = WeakKeyDictionary()
        self._recent = {name: Recent() for name in context.job.outputs}
        idle = nanoseconds(context.job.idle, "idle")
        self._keys = {name: KeyIndex(idle) for name in context.job.outputs}
        # By output: the serial up to which its keys are indexed.
        self._indexed, self._indexing = Counter[str](), asyncio.Lock()
        # Tells this run's serials from those of an earlier one.
        self.run = f"{context.worker} {context.started_at}"

    @contextmanager
    def watching(self) -> Iterator[None]:
        stats = self._context.stats
        stats.listeners.append(self._remember)
        stats.step_listeners.append(self._sample)
        for index in self._worker.working:
            self._sample(index)
        try:
            yield
        finally:
            stats.listeners.remove(self._remember)
            stats.step_listeners.remove(self._sample)

    async def _remember(self, output: str, batch: Batch) -> None:
        self._recent[output].add(batch)

    def _sample(self, index: int) -> None:
        task, now = self._worker.working[index].task, self._clock()
        flows = _flows(task)
        if task not in self._rates:
            self._rates[task] = {name: Rate(count) for name, count in flows.items()}
            task.graph.traffic.latest = {}
        for name, rate in self._rates[task].items():
            rate.see(now, flows[name])

    def _tasks(self) -> list[Task]:
        """The tasks that have committed a step since they last recovered."""
        working, committed = self._worker.working, self._context.stats.tasks
        return [agents.task for index, agents in working.items() if index in committed]

    async def answer(self, question: Json) -> Json:
        """Raises KeyError if the job has no such output or step."""
        match question["about"]:
            case "keys":
                found = await self._tell_keys(question["output"], question["search"])
            case "results":
                after = question["after"].get(self.run, 0)
                found = await self._tell_results(question["output"], question["keys"], after)
            case "rows":
                found = await self._tell_rows(question["step"])
            case _:
                found = self._tell_worker()
        return found | {"run": self.run, "tasks": sorted(self._worker.assigned)}

    async def _tell_keys(self, output: str, search: str) -> Json:
        recent, index = self._recent[output], self._keys[output]
        async with self._indexing:
            batches, self._indexed[output] = recent.since(self._indexed[output]), recent.serial
            await asyncio.to_thread(index.add, batches)
        return await asyncio.to_thread(index.tell, search)

    async def _tell_results(self, output: str, keys: list[str], after: int) -> Json:
        job, recent = self._context.job, self._recent[output]
        batches, serial, schema = recent.since(after), recent.serial, job.outputs[output].schema
        found = asyncio.to_thread(lambda: cells.table(of_keys(batches, keys), schema, job.timezone))
        return await found | {"serial": serial}

    async def _tell_rows(self, step: str) -> Json:
        job = self._context.job
        node = {name: node for node, name in job.names.items()}[step]
        batches = [
            batch.slice(max(len(batch) - LATEST_ROWS, 0), len(batch))
            for graph in (task.graph for task in self._tasks())
            for own, name in graph.names.items()
            if name == step
            for batch in (graph.traffic.latest or {}).get(own, ())
        ]
        return await asyncio.to_thread(cells.table, batches, node.schema, job.timezone)

    def _tell_worker(self) -> Json:
        stats, outage = self._context.stats, self._health.outage()
        return {
            "name": self._context.worker,
            "role": self._health.role(),
            "problem": self._health.problem(),
            "outage": outage and str(outage),
            "waits": list(map(str, stats.waits())),
            "deliveries": {
                name: {"waiting": each.waiting, "lag": each.lag_seconds, "down": bool(each.trouble)}
                for name, each in stats.deliveries.items()
            },
            "undeliverable": dict(stats.undeliverable),
            "compiling": is_compiling(),
            "reports": [self._report(task) for task in self._tasks()],
            "rejects": {reason: list(rows) for reason, rows in stats.latest_rejects.items()},
        }

    def _report(self, task: Task) -> Json:
        status, now = self._context.stats.tasks[task.index], self._clock()
        rates = self._rates.get(task, {})
        holding, idle = slowest(task), nanoseconds(task.plan.idle, "idle")
        return {
            "task": task.index,
            "totals": vars(task.totals),
            "rates": {name: rate.per_second(now) for name, rate in rates.items()},
            "heard": {feed.name: known(feed.heard_at) for feed in task.inputs},
            "watermark": known(status["watermark"]),
            "low": task.coordinator.summary.low,
            **{n: status[n] for n in ("state", "spilled", "why", "horizon", "history", "lag")},
            "correct_for": task.plan.horizon,
            "advice": {name: advice(task.plan, name) for name in task.plan.outputs},
            "partitions": [
                {
                    "source": source,
                    "number": number,
                    "time": known(partition.time),
                    "lag": max(partition.end - partition.position, 0),
                    "idle": partition.silence >= idle,
                    "holds": holding is not None and partition is holding.partition,
                }
                for source, number, partition in places(task)
            ],
        }
