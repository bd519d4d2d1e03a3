"""The benchmark's own arithmetic, on which the published rates rest."""

import pytest

from benchmarks.features import wide
from benchmarks.features.cases import CASES
from benchmarks.timing import RunError, Usage
from benchmarks.topics import Progress, steady_rates
from benchmarks.workloads import WORKLOADS

ROWS, ROWS_A_SECOND, START_UP = 3_000_000, 100_000, 8


def joined(event_seconds):
    return int(event_seconds * 13_000)


def windowed(event_seconds):
    """10,000 results for each slide that a watermark a minute behind has passed."""
    return 10_000 * (35 if event_seconds == 300 else max(0, int(event_seconds - 60) // 10))


@pytest.mark.parametrize(("name", "written"), [("join", joined), ("window", windowed)])
def test_the_steady_rate_is_that_at_which_input_was_read(name, written):
    history = []
    for sample in range(900):
        seconds = sample / 20
        rows_read = min(max(seconds - START_UP, 0) * ROWS_A_SECOND, ROWS)
        history.append(Progress(written(rows_read / 10_000), Usage(seconds, 2 * seconds, 0)))
    rate = ROWS_A_SECOND * len(WORKLOADS[name].inputs)
    assert steady_rates(history, WORKLOADS[name], ROWS) == pytest.approx((rate, rate / 2), rel=0.01)


@pytest.mark.parametrize("wrong", ["value + 0.01 * (i = 7)::INT", "if(i = 7, NULL, value)"])
def test_one_wrong_value_fails_a_feature_benchmark(wrong):
    query = "SELECT sensor, ts, {} AS value FROM a UNION ALL SELECT sensor, ts, value FROM b"
    with wide.runner() as runs:
        runs.run(CASES["union"]._replace(query=query.format("value")), 2_000)
        with pytest.raises(RunError, match="DuckDB"):
            runs.run(CASES["union"]._replace(query=query.format(wrong)), 2_000)
