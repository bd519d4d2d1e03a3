"""A real, empty Apache Kafka on loopback: `python -m tools.broker [PORT]` starts one broker."""

import fcntl
import hashlib
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Self

from tools.processes import Server, UnavailableError, free_port

POM = Path(__file__).with_name("pom.xml")
CACHE = Path(__file__).absolute().parent.parent / ".cache"


def jars(pom: Path) -> Path:
    """The folder of a POM's dependencies, which Maven fetches once."""
    folder = CACHE / f"jars-{hashlib.sha256(pom.read_bytes()).hexdigest()[:12]}"
    CACHE.mkdir(exist_ok=True)
    # Tests run in several processes, of which one should fetch.
    with (CACHE / "jars.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if folder.exists():
            return folder
        if not shutil.which("mvn"):
            raise UnavailableError("Kafka's jars are fetched with Maven, and `mvn` is not on PATH")
        with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
            shutil.copy(pom, Path(scratch, "pom.xml"))
            command = ["mvn", "-q", "-B", "dependency:copy-dependencies", "-DoutputDirectory=jars"]
            done = subprocess.run(command, cwd=scratch, capture_output=True, text=True, check=False)
            if done.returncode:
                raise UnavailableError(f"Maven could not fetch the jars:\n{done.stdout[-2000:]}")
            Path(scratch, "jars").rename(folder)
    return folder


class Broker(Server):
    """While it is stopped, its `port` may be changed, and its `data` edited or erased."""

    java_options: Sequence[str] = ()

    def __init__(self, port: int | None = None, settings: Mapping[str, object] = {}) -> None:
        super().__init__(port)
        self.controller = f"127.0.0.1:{free_port()}"
        self.settings = dict(settings)

    def _prepare(self) -> None:
        if not shutil.which("java"):
            raise UnavailableError("Kafka needs Java 17 or later, and `java` is not on PATH")
        self._java = ["java", "-Xmx1g", *self.java_options, "-Dlog4j2.level=WARN"]
        self._java += ["-cp", f"{jars(POM)}/*"]
        self.data = self.folder / "data"

    def _command(self) -> list[str]:
        return [*self._java, "kafka.Kafka", "server.properties"]

    def start(self) -> None:
        self._configure()
        if not self.data.exists():
            tool = [*self._java, "kafka.tools.StorageTool"]
            self._run(*tool, "format", "-c", "server.properties", "-t", "c3RyZWFtam9pbi1sb2NhbA")
        super().start()

    def _configure(self) -> None:
        settings = {
            "process.roles": "broker,controller",
            "node.id": 1,
            "controller.quorum.voters": f"1@{self.controller}",
            "controller.listener.names": "CONTROLLER",
            "listeners": f"PLAINTEXT://{self.address},CONTROLLER://{self.controller}",
            "log.dirs": self.data,
            "offsets.topic.replication.factor": 1,
            "offsets.topic.num.partitions": 1,
            "transaction.state.log.replication.factor": 1,
            "transaction.state.log.min.isr": 1,
            "transaction.state.log.num.partitions": 1,
            "group.initial.rebalance.delay.ms": 0,
            **self.settings,
        }
        config = self.folder / "server.properties"
        config.write_text("".join(f"{name}={value}\n" for name, value in settings.items()))


class LightBroker(Broker):
    """For little traffic, where Java's optimising compiler costs more than it saves."""

    java_options = ("-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC")


class ThreeBrokers:
    """A context manager. Each topic is on all three, and any one of them may be down."""

    def __init__(self, settings: Mapping[str, object] = {}) -> None:
        self.brokers = {node: LightBroker() for node in (1, 2, 3)}
        self.address = ",".join(each.address for each in self.brokers.values())
        voters = ",".join(f"{node}@{each.controller}" for node, each in self.brokers.items())
        for node, broker in self.brokers.items():
            broker.settings = {
                "node.id": node,
                "controller.quorum.voters": voters,
                "default.replication.factor": 3,
                "min.insync.replicas": 2,
                "offsets.topic.replication.factor": 3,
                "transaction.state.log.replication.factor": 3,
                "transaction.state.log.min.isr": 2,
                **settings,
            }

    def __enter__(self) -> Self:
        if shutil.which("java"):
            jars(POM)
        try:
            # None listens until two have elected a controller.
            with ThreadPoolExecutor(len(self.brokers)) as threads:
                list(threads.map(Broker.__enter__, self.brokers.values()))
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        for broker in self.brokers.values():
            broker.__exit__()


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with Broker(int(sys.argv[1]) if sys.argv[1:] else 9092) as broker:
            print(f"Kafka is ready at kafka://{broker.address}; Ctrl-C stops and erases it.")
            sys.stdout.flush()
            sys.exit(broker.process.wait())
    except UnavailableError as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        pass


if __name__ == "__main__":
    main()
