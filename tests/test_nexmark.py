"""Nexmark's queries give DuckDB's results, and the check can tell."""

from itertools import product

import pytest

import streamjoin as sj
from benchmarks.nexmark import events
from benchmarks.nexmark.queries import DECLARATIONS, QUERIES, check
from benchmarks.timing import RunError


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nexmark")
    with pytest.MonkeyPatch.context() as patch:
        # So that few events fill many windows.
        patch.setattr(events, "EVENTS_PER_SECOND", 100)
        events.write(folder, 5_000)
    return folder


@pytest.mark.parametrize(
    ("name", "max_state"), [*product(QUERIES, [10**9]), *product(["q4", "q16", "q19"], [100_000])]
)
def test_nexmark(name, max_state, inputs, tmp_path):
    job = sj.Job(name, {"out": sj.sql(DECLARATIONS + QUERIES[name])})
    read = {node.source.name for node in job.plan.names if node.source}
    output = tmp_path / "out.jsonl"
    places = {each: inputs / f"{each}.jsonl" for each in read}
    job.run(inputs=places, outputs={"out": output}, max_state=max_state)
    assert check(name, inputs, tmp_path) > 0
    if name == "q2":
        output.write_text(output.read_text().replace('"price":', '"price":1', 1))
        with pytest.raises(RunError):
            check(name, inputs, tmp_path)
