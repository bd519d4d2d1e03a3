"""How each engine is started. Its job and its settings are in `jobs/`."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.environments import JOBS, classpath_of, jars_of, python_of
from benchmarks.timing import Command
from benchmarks.workloads import WORKLOADS, Workload

FILES, TOPICS = "files", "topics"


@dataclass(frozen=True)
class Task:
    """On files, `source` and `output` are folders. On topics, a broker and a topic."""

    workload: Workload
    medium: str
    source: str
    output: str
    live: bool = False

    def arguments(self) -> list[str]:
        return [self.workload.name, self.source, self.output]


@dataclass(frozen=True)
class Engine:
    name: str
    title: str
    media: tuple[str, ...]
    command: Callable[[Task], Command]
    workloads: tuple[str, ...] = tuple(WORKLOADS)
    env: Mapping[str, str] = field(default_factory=dict)
    # Rows an input, for an engine that would take too long over the whole.
    max_rows: int = sys.maxsize
    processes: int = 1
    # Whether several of its consumers divide the partitions through a consumer group.
    shares_partitions: bool = False


def _streamjoin(task: Task) -> Command:
    if task.medium == FILES:
        inputs = {name: f"{task.source}/{name}.jsonl" for name in task.workload.inputs}
        output, ending = f"{task.output}/out.jsonl", []
    else:
        inputs = {name: f"kafka://{task.source}/{name}" for name in task.workload.inputs}
        output = f"kafka://{task.source}/{task.output}"
        # The inputs are in order, and the peers' watermarks are told so too.
        ending = ["--lateness", "1s", *([] if task.live else ["--until-end"])]
    common = [*inputs.values(), "--key", "sensor", "--time", "ts", "-o", output]
    match task.workload.name:
        case "join" | "join3":
            arguments = ["join", *common, "--within", "500ms"]
        case "window":
            arguments = ["reduce", *common, "--window", "60s", "--slide", "10s"]
            arguments += ["--agg", "count,mean:value,min:value,max:value"]
        case _:
            arguments = ["run", str(JOBS / "streamjoin_job.py"), "--output", f"out={output}"]
            arguments += [f"--input={name}={place}" for name, place in inputs.items()]
            arguments += ["--name", task.output] if task.medium == TOPICS else []
    return [Path(sys.executable).with_name("streamjoin"), *arguments, *ending]


def _duckdb(task: Task) -> Command:
    query = task.workload.sql(Path(task.source))
    return [sys.executable, JOBS / "duckdb_job.py", query, f"{task.output}/out.jsonl"]


def _flink(task: Task) -> Command:
    command = [python_of("flink"), JOBS / "flink_job.py", *task.arguments()]
    if task.medium == TOPICS:
        [connector] = jars_of("flink").iterdir()
        command += ["--kafka-jar", connector]
    return [*command, "--live"] if task.live else command


def _kafka_streams(task: Task) -> Command:
    classpath = classpath_of("kafka-streams", JOBS / "KafkaStreamsJob.java")
    options = ["-Xmx4g", "-XX:+UseParallelGC", "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn"]
    return ["java", *options, "-cp", classpath, "KafkaStreamsJob", *task.arguments()]


def _python_job(peer: str) -> Callable[[Task], Command]:
    return lambda task: [python_of(peer), JOBS / f"{peer}_job.py", *task.arguments()]


ENGINES = {
    engine.name: engine
    for engine in (
        Engine("streamjoin", "streamjoin", (FILES, TOPICS), _streamjoin),
        Engine("flink", "Flink SQL", (FILES, TOPICS), _flink),
        Engine("kafka-streams", "Kafka Streams", (TOPICS,), _kafka_streams, shares_partitions=True),
        Engine("bytewax", "Bytewax", (FILES,), _python_job("bytewax"), max_rows=1_000_000),
        Engine("pathway", "Pathway", (FILES,), _python_job("pathway"), max_rows=1_000_000),
        Engine(
            "quix",
            "Quix Streams",
            (TOPICS,),
            _python_job("quix"),
            max_rows=200_000,
            processes=2,
            shares_partitions=True,
        ),
        Engine(
            "faust",
            "Faust",
            (TOPICS,),
            _python_job("faust"),
            workloads=("join", "join3"),
            max_rows=200_000,
            processes=2,
            shares_partitions=True,
        ),
        Engine("duckdb", "DuckDB (batch)", (FILES,), _duckdb),
    )
}
