"""The whole job as the page shows it, put together from what each worker has told."""

import time
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from streamjoin.runtime.context import Context
from streamjoin.runtime.stats import REJECTS_A_REASON, Counts
from streamjoin.service.observer import known
from streamjoin.windows.durations import START

Json = dict[str, Any]

_PARTITIONS_SHOWN, _REASONS_SHOWN = 16, 50


def _summed(each: Iterable[Mapping[str, Any]]) -> Counter[str]:
    total = Counter[str]()
    for counts in each:
        total.update(counts)
    return total


class Overview:
    def __init__(self, context: Context) -> None:
        self._context = context
        # By task: its last report, which stands in while its worker does not answer.
        self._reports: dict[int, Json] = {}

    def of(self, workers: Sequence[Json]) -> Json:
        """The overview, from the workers' answers. This worker's answer comes first."""
        context = self._context
        fresh = {report["task"]: report for each in workers for report in each["reports"]}
        still: dict[int, Json] = {
            task: report | {"rates": {}, "why": {}} for task, report in self._reports.items()
        }
        self._reports = dict(sorted((still | fresh).items()))
        reports, totals = list(self._reports.values()), Counts()
        for report in reports:
            totals.add(Counts.of(report["totals"]))
        totals.rejects.update(_summed(each["undeliverable"] for each in workers))
        rates = _summed(report["rates"] for report in reports)
        owned = {task for each in workers for task in each["tasks"]}
        watermarks = [report["watermark"] for report in reports]
        told = ("name", "tasks", "role", "problem", "outage", "waits", "compiling")
        return {
            "job": context.job.name,
            "run": workers[0]["run"],
            "workers": [{name: each[name] for name in told} for each in workers],
            "parallelism": context.options.parallelism,
            "missing": sorted(set(range(context.options.parallelism)) - owned),
            "timezone": context.job.timezone,
            "seconds": time.monotonic() - context.stats.began,
            "clock": time.time(),
            "now": known(context.clusters.now() or START),
            "watermark": None if None in watermarks else min(watermarks, default=None),
            "rows_in": totals.rows_in.total(),
            "rate_in": rates["in"],
            "rejected": totals.rejects.total(),
            "lag": sum(report["lag"] for report in reports),
            "why": _reasons(reports),
            "corrections": self._corrections(reports),
            "max_state": context.budget.limit,
            "nodes": self._nodes(reports, totals, rates),
            "outputs": self._outputs(reports, totals, rates),
            "deliveries": {n: d for each in workers for n, d in each["deliveries"].items()},
            **_partitions(reports),
            "rejects": _rejects(workers, totals),
            "rejects_place": context.stats.rejects_place,
        }

    def _corrections(self, reports: Sequence[Json]) -> Json | None:
        if not (correct_for := max((report["correct_for"] for report in reports), default=0)):
            return None
        return {
            "correct_for": known(correct_for),
            "horizon": known(min(report["horizon"] for report in reports)),
            "history": sum(report["history"] for report in reports),
            "budget": self._context.options.correct_budget,
        }

    def _nodes(self, reports: Sequence[Json], totals: Counts, rates: Counter[str]) -> list[Json]:
        names = self._context.job.names
        state, spilled = (_summed(each[name] for each in reports) for name in ("state", "spilled"))
        return [
            {
                "name": name,
                "text": node.text,
                "source": node.source and node.source.name,
                "inputs": [names[each] for each in node.inputs],
                "key": node.key,
                "rate": rates[f"step {name}"],
                "heard": max(filter(None, (r["heard"].get(name) for r in reports)), default=None),
                "state": state[name] if node.stateful else None,
                "spilled": spilled[name],
                "late": totals.late[name],
            }
            for node, name in names.items()
        ]

    def _outputs(self, reports: Sequence[Json], totals: Counts, rates: Counter[str]) -> list[Json]:
        job, sinks = self._context.job, self._context.binding.outputs
        return [
            {
                "name": name,
                "step": job.names[node],
                "place": str(sinks[name]),
                "rate": rates[f"output {name}"],
                "rows": totals.rows_out[name],
                "retracted": totals.retracted[name],
                "advice": reports[0]["advice"].get(name) if reports else None,
            }
            for name, node in job.outputs.items()
        ]


def _reasons(reports: Sequence[Json]) -> list[Json]:
    """Why there is no output. Tasks and outputs that have the same to say, say it once."""
    merged: dict[str, Json] = {}
    silences: dict[str, Json] = {}
    for report in reports:
        for output, why in report["why"].items():
            # A silence concerns the whole job, so show one task's text: their start times differ.
            why = silences.setdefault(output, why) if why["cause"] == "silence" else why
            reason = merged.setdefault(why["text"], why | {"outputs": set(), "tasks": set()})
            reason["outputs"].add(output)
            reason["tasks"].add(report["task"])
    return [r | {n: sorted(r[n]) for n in ("outputs", "tasks")} for r in merged.values()]


def _partitions(reports: Sequence[Json]) -> Json:
    """The partitions to list: if there are many, those that are furthest behind."""
    # What a task has heard of the others is a moment old, so each would think another slower.
    slowest = min(reports, key=lambda report: report["low"], default=None)
    rows = [
        row | {"task": report["task"], "holds": row["holds"] and report is slowest}
        for report in reports
        for row in report["partitions"]
    ]
    behind = sorted(rows, key=lambda row: (not row["holds"], row["idle"], row["time"] or START))
    shown = sorted(behind[:_PARTITIONS_SHOWN], key=lambda row: (row["source"], row["number"]))
    return {"partitions": shown, "more_partitions": len(rows) - len(shown)}


def _rejects(workers: Sequence[Json], totals: Counts) -> list[Json]:
    def latest(reason: str) -> list[Json]:
        rows = [row for each in workers for row in reversed(each["rejects"].get(reason, ()))]
        return sorted(rows, key=lambda row: -row["at"])[:REJECTS_A_REASON]

    return [
        {"reason": reason, "count": count, "latest": latest(reason)}
        for reason, count in totals.rejects.most_common(_REASONS_SHOWN)
    ]
