"""How each engine is started. Its job and its settings are in `jobs/`."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.environments import JOBS, classpath_of, jars_of, python_of
from benchmarks.timing import Command
from benchmarks.traffic import TIDY, Traffic
from benchmarks.workloads import WORKLOADS, Workload, read_json

FILES, TOPICS = "files", "topics"


@dataclass(frozen=True)
class Task:
    """On files, `source` and `output` are folders. On topics, a broker and a topic."""

    workload: Workload
    medium: str
    source: str
    output: str
    traffic: Traffic = TIDY
    commit_seconds: float = 0.1
    live: bool = False

    def arguments(self) -> list[str]:
        places = [self.workload.name, self.source, self.output]
        on_topics = [self.traffic.name, str(self.commit_seconds)]
        return places + on_topics if self.medium == TOPICS else places


@dataclass(frozen=True)
class Engine:
    name: str
    title: str
    media: tuple[str, ...]
    command: Callable[[Task], Command]
    workloads: tuple[str, ...] = tuple(WORKLOADS)
    env: Mapping[str, str] = field(default_factory=dict)
    # Of each input, for a run of 20 s or more. The window on tidy input is the cheapest by far.
    rows: int = 3_000_000
    tidy_window_rows: int | None = None
    processes: int = 1
    # Whether several of its consumers divide the partitions through a consumer group.
    shares_partitions: bool = False
    # Whether it is run at several commit intervals, for the best to be shown.
    has_commit_interval: bool = False
    is_ours: bool = False

    def rows_for(self, workload: Workload, traffic: Traffic) -> int:
        is_cheap = workload.name == "window" and traffic is TIDY
        return (is_cheap and self.tidy_window_rows) or self.rows


def _streamjoin(task: Task) -> Command:
    """At its default settings."""
    if task.medium == FILES:
        inputs = {name: f"{task.source}/{name}.jsonl" for name in task.workload.inputs}
        places = [f"--input={name}={path}" for name, path in inputs.items()]
        places += [f"--output=out={task.output}/out.jsonl"]
    else:
        places = ["--brokers", task.source, f"--output=out=kafka://{task.source}/{task.output}"]
        places += ["--name", task.output, *([] if task.live else ["--until-end"])]
    job = f"{JOBS / 'streamjoin_job.py'}:{task.workload.name.replace('-', '_')}"
    streamjoin = Path(sys.executable).with_name("streamjoin")
    return ["env", f"TRAFFIC={task.traffic.name}", streamjoin, "run", job, *places]


def _duckdb(task: Task) -> Command:
    tables = {name: read_json(Path(task.source, f"{name}.jsonl")) for name in task.workload.inputs}
    query = task.workload.sql(tables)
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


def _spark(task: Task) -> Command:
    arguments = [task.workload.name, task.source, task.output, task.traffic.name, jars_of("spark")]
    return [python_of("spark"), JOBS / "spark_job.py", *arguments]


def _python_job(peer: str) -> Callable[[Task], Command]:
    return lambda task: [python_of(peer), JOBS / f"{peer}_job.py", *task.arguments()]


_FASTEST = {"rows": 15_000_000, "tidy_window_rows": 50_000_000}
_IN_A_GROUP = {"shares_partitions": True, "has_commit_interval": True}
ENGINES = {
    engine.name: engine
    for engine in (
        Engine("streamjoin", "streamjoin", (FILES, TOPICS), _streamjoin, is_ours=True, **_FASTEST),
        Engine(
            "flink",
            "Flink SQL",
            (FILES, TOPICS),
            _flink,
            tidy_window_rows=10_000_000,
            has_commit_interval=True,
        ),
        Engine("kafka-streams", "Kafka Streams", (TOPICS,), _kafka_streams, **_IN_A_GROUP),
        Engine(
            "spark",
            "Spark (at least once)",
            (TOPICS,),
            _spark,
            workloads=("join", "window"),
            rows=2_000_000,
        ),
        Engine("bytewax", "Bytewax", (FILES,), _python_job("bytewax"), rows=1_500_000),
        Engine("pathway", "Pathway", (FILES,), _python_job("pathway"), rows=1_500_000),
        Engine(
            "quix",
            "Quix Streams",
            (TOPICS,),
            _python_job("quix"),
            rows=300_000,
            processes=2,
            **_IN_A_GROUP,
        ),
        Engine(
            "faust",
            "Faust",
            (TOPICS,),
            _python_job("faust"),
            workloads=("join", "join3"),
            rows=300_000,
            processes=2,
            **_IN_A_GROUP,
        ),
        Engine("duckdb", "DuckDB (batch)", (FILES,), _duckdb, **_FASTEST),
    )
}
