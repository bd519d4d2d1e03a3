"""A real, empty Apache Kafka on loopback: `python -m tools.broker [PORT]` starts one broker."""

import fcntl
import hashlib
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Self

POM = Path(__file__).with_name("pom.xml")
CACHE = Path(__file__).parent.parent / ".cache"
# For brokers that are often started and little used.
QUICK_START = ("-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC")


class UnavailableError(Exception):
    """No broker can start on this machine."""


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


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


class Broker:
    """A context manager. Within it, `stop` and `start` restart the broker on the same data.

    In between, its `port` may be changed, and its `data` edited or erased.
    """

    def __init__(
        self,
        port: int | None = None,
        settings: Mapping[str, object] = {},
        java_options: Sequence[str] = (),
    ) -> None:
        self.port, self.controller = port or free_port(), f"127.0.0.1:{free_port()}"
        self.settings, self._java_options = dict(settings), java_options

    @property
    def address(self) -> str:
        return f"127.0.0.1:{self.port}"

    def __enter__(self) -> Self:
        if not shutil.which("java"):
            raise UnavailableError("Kafka needs Java 17 or later, and `java` is not on PATH")
        if listens(self.port):
            raise UnavailableError(f"something already listens on {self.address}")
        self._java = ["java", "-Xmx1g", *self._java_options, "-Dlog4j2.level=WARN"]
        self._java += ["-cp", f"{jars(POM)}/*"]
        self._folder = Path(tempfile.mkdtemp(prefix="streamjoin-kafka-"))
        self.data = self._folder / "data"
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        if hasattr(self, "process"):
            self.stop()
        if hasattr(self, "_folder"):
            shutil.rmtree(self._folder, ignore_errors=True)

    def start(self) -> None:
        config, log = self._configure(), self._folder / "broker.log"
        if not self.data.exists():
            self._format(config)
        with log.open("ab") as out:
            command = [*self._java, "kafka.Kafka", str(config)]
            self.process = subprocess.Popen(command, stdout=out, stderr=out)
        deadline = time.monotonic() + 120
        while not listens(self.port):
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise UnavailableError(f"Kafka did not start:\n{log.read_text()[-2000:]}")
            time.sleep(0.1)

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()

    def _configure(self) -> Path:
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
        config = self._folder / "server.properties"
        config.write_text("".join(f"{name}={value}\n" for name, value in settings.items()))
        return config

    def _format(self, config: Path) -> None:
        command = [*self._java, "kafka.tools.StorageTool", "format", "-c", str(config)]
        command += ["-t", "c3RyZWFtam9pbi1sb2NhbA"]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode:
            raise UnavailableError(f"Kafka could not format its storage:\n{done.stderr[-2000:]}")


class ThreeBrokers:
    """A context manager. Each topic is on all three, and any one of them may be down."""

    def __init__(self, settings: Mapping[str, object] = {}) -> None:
        self.brokers = {node: Broker(java_options=QUICK_START) for node in (1, 2, 3)}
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
