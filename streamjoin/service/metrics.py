"""Prometheus metrics, read off the worker when they are asked for and at no other time."""

from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import accumulate
from operator import attrgetter
from typing import Any

from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from streamjoin.runtime.diagnosis import places
from streamjoin.runtime.stats import COMMIT_BUCKETS
from streamjoin.service.health import Health
from streamjoin.windows.durations import END, SECOND, START


class Metrics(Collector):
    def __init__(self, health: Health) -> None:
        self._health, self._context = health, health.worker.context

    def collect(self) -> Iterator[Metric]:
        yield from self._counts()
        yield from self._gauges()
        stats = self._context.stats
        commits = HistogramMetricFamily(
            "streamjoin_commit_seconds", "How long commits take.", labels=["job_name"]
        )
        buckets = zip(map(floatToGoString, COMMIT_BUCKETS), accumulate(stats.commits), strict=True)
        commits.add_metric([self._context.job.name], list(buckets), stats.commit_seconds)
        yield commits

    def _family(self, name: str, text: str, labels: str, values: Mapping[Any, float]) -> Metric:
        kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
        # Prometheus has a label `job` of its own.
        family = kind(f"streamjoin_{name}", text, labels=["job_name", *labels.split()])
        for key, value in values.items():
            own = key if isinstance(key, tuple) else (key,)
            family.add_metric([self._context.job.name, *map(str, own)], value)
        return family

    def _counts(self) -> Iterator[Metric]:
        counts, binding = self._context.stats.counts, self._context.binding
        inputs = [each.source.origin.source for each in binding.inputs.values()]
        steps = [name for node, name in self._context.job.names.items() if node.stateful]
        # Only the kind of a reason is a label: its details, such as a sensor's name, are unbounded.
        rejects = Counter({"late": 0, "future": 0})
        for reason, count in counts.rejects.items():
            rejects[reason.partition(":")[0]] += count
        for name, text, label, counter, known in (
            ("rows_in", "Rows read.", "input", counts.rows_in, inputs),
            ("rows_out", "Results committed.", "output", counts.rows_out, binding.outputs),
            ("retractions", "Results retracted.", "output", counts.retracted, binding.outputs),
            ("late_rows", "Late rows that counted.", "operator", counts.late, steps),
            ("rejects", "Rows rejected.", "reason", rejects, rejects),
            ("tombstones", "Tombstones skipped.", "input", counts.tombstones, inputs),
            ("overlap", "Rows skipped in a backfill.", "input", counts.overlap, inputs),
        ):
            yield self._family(f"{name}_total", text, label, {key: counter[key] for key in known})

    def _gauges(self) -> Iterator[Metric]:
        worker, tasks = self._health.worker, self._context.stats.tasks
        lag = {
            (source, number): max(partition.end - partition.position, 0)
            for agents in worker.working.values()
            for source, number, partition in places(agents.task)
        }
        delay = {
            index: (self._context.clusters.now() - task["watermark"]) / SECOND
            for index, task in tasks.items()
            if START < task["watermark"] < END and self._context.clusters
        }
        state = {(i, name): n for i, task in tasks.items() for name, n in task["state"].items()}
        quiet = {
            (index, output, why["cause"]): 1
            for index, task in tasks.items()
            for output, why in task["why"].items()
        }
        yield self._family("lag_messages", "Offsets not yet read.", "input partition", lag)
        yield self._family(
            "watermark_delay_seconds", "How far the watermark is behind the clock.", "task", delay
        )
        horizon = {index: task["horizon"] / SECOND for index, task in tasks.items()}
        history = {index: task["history"] for index, task in tasks.items()}
        yield self._family("horizon_seconds", "How late a row may be, and count.", "task", horizon)
        yield self._family("history_bytes", "What is kept for corrections.", "task", history)
        yield self._family("state_bytes", "The size of the state.", "task operator", state)
        spilled = {(i, name): n for i, task in tasks.items() for name, n in task["spilled"].items()}
        yield self._family("spilled_bytes", "State on disk.", "task operator", spilled)
        yield self._family("no_output", "1 while no rows go out.", "task output cause", quiet)
        waited = outage.seconds if (outage := self._health.outage()) else 0
        yield self._family("outage_seconds", "How long Kafka has not answered.", "", {(): waited})
        stats = self._context.stats
        for name, text, read in (
            ("lag_seconds", "The age of the oldest undelivered row.", attrgetter("lag_seconds")),
            ("waiting_rows", "Rows committed and not yet delivered.", attrgetter("waiting")),
            ("outage_seconds", "How long it has been down.", attrgetter("trouble_seconds")),
        ):
            values = {output: read(each) for output, each in stats.deliveries.items()}
            yield self._family(f"destination_{name}", text, "output", values)
        down = {name: each.trouble_seconds for name, each in stats.receivers.items()}
        yield self._family("input_outage_seconds", "How long its server is down.", "input", down)
        yield self._family("tasks", "Tasks at work here.", "", {(): len(worker.working)})
        yield self._family("healthy", "0 if stuck.", "", {(): not self._health.problem()})
