"""Runs each Nexmark query that a line of standard input asks for, all in one JVM."""

import json
import os
import re

from flink_job import ENVIRONMENT, SETTINGS, clause
from pyflink.common import Configuration
from pyflink.datastream import StreamExecutionEnvironment
from pyflink.table import StreamTableEnvironment

# Steps whose results update take their rows in bundles, and emit once for each.
BUNDLED = {
    "table.exec.mini-batch.enabled": "true",
    "table.exec.mini-batch.allow-latency": "2 s",
    "table.exec.mini-batch.size": "50000",
    "table.optimizer.distinct-agg.split.enabled": "true",
}


def run(declarations: str, query: str, inputs: str, output: str, form: str, updates: bool) -> None:
    configuration = Configuration()
    for name, value in (SETTINGS | (BUNDLED if updates else {})).items():
        configuration.set_string(name, value)
    streams = StreamExecutionEnvironment.get_execution_environment(configuration)
    tables = StreamTableEnvironment.create(streams)
    for table in filter(str.strip, declarations.split(";")):
        path = f"{inputs}/{re.findall(r'[a-z]+', table)[0]}.parts"
        source = {"connector": "filesystem", "path": path, "format": "json"}
        tables.execute_sql(f"{table} {clause(source)}")
    sink = {"connector": "filesystem", "path": output, "format": form}
    sink = sink if form else {"connector": "blackhole"}
    tables.execute_sql(f"CREATE TABLE results {clause(sink)} AS {query}").wait()


if __name__ == "__main__":
    os.environ.update(ENVIRONMENT)
    # The JVM inherits standard input, so it gets another.
    requests = os.fdopen(os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for line in requests:
        run(**json.loads(line))
        print("done", flush=True)
