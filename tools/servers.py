"""Real, empty servers on loopback for the connectors: mosquitto, PostgreSQL and an S3 server.

`python -m tools.servers [MQTT_PORT POSTGRES_PORT]` starts mosquitto (1883) and PostgreSQL (5432).
"""

import os
import select
import shutil
import signal
import socket
import socketserver
import sys
import threading
import urllib.request
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from tools.processes import Server, UnavailableError, free_port


def program(name: str, package: str) -> str:
    """Debian keeps these where an ordinary user's PATH does not look."""
    folders = [os.environ["PATH"], "/usr/sbin", *Path("/usr/lib/postgresql").glob("*/bin")]
    if found := shutil.which(name, path=os.pathsep.join(map(str, folders))):
        return found
    raise UnavailableError(f"`{name}` is not installed: on Debian, apt install {package}")


class Mosquitto(Server):
    """At its default settings, but for these lines and the users' passwords."""

    _refuses_root = True

    def __init__(
        self, port: int | None = None, lines: Sequence[str] = (), users: Mapping[str, str] = {}
    ) -> None:
        super().__init__(port)
        self._lines, self._users = lines, users

    def _prepare(self) -> None:
        lines = [f"listener {self.port} 127.0.0.1", *self._lines]
        lines.append("password_file passwords" if self._users else "allow_anonymous true")
        (self.folder / "mosquitto.conf").write_text("".join(f"{line}\n" for line in lines))
        for number, login in enumerate(self._users.items()):
            flags = ["-b"] if number else ["-c", "-b"]
            self._run(program("mosquitto_passwd", "mosquitto"), *flags, "passwords", *login)

    def _command(self) -> list[str]:
        return [program("mosquitto", "mosquitto"), "-c", "mosquitto.conf"]


class Postgres(Server):
    """Its user and its database are `postgres`. Without a password, it trusts whoever connects."""

    _refuses_root = True

    def __init__(self, port: int | None = None, password: str | None = None) -> None:
        super().__init__(port)
        self._password = password

    def _prepare(self) -> None:
        login = ["--auth=trust"]
        if self._password:
            (self.folder / "password").write_text(self._password)
            login = ["--auth=scram-sha-256", "--pwfile=password"]
        initdb = program("initdb", "postgresql")
        self._run(initdb, "-D", "data", "-U", "postgres", "-E", "UTF8", "--no-locale", "-N", *login)

    def _command(self) -> list[str]:
        place = ["-h", "127.0.0.1", "-p", str(self.port), "-k", ""]
        return [program("postgres", "postgresql"), "-D", "data", *place]

    def _is_ready(self) -> bool:
        status = self.folder / "data" / "postmaster.pid"
        words = status.read_text().split() if status.exists() else []
        return words[:1] == [str(self.process.pid)] and words[-1] == "ready"

    def stop(self, how: signal.Signals = signal.SIGQUIT) -> None:
        """By default as in a crash: all its processes end at once, and it recovers from its log."""
        super().stop(how)


class _Moto(Server):
    def _command(self) -> list[str]:
        return [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(self.port)]


class S3:
    """A context manager: moto, with the bucket `lake`.

    Its objects are in memory, so `stop` does to clients what a crash would, and leaves it running:
    it cuts their connections, wherever their requests have got to, and refuses new ones.
    """

    def __init__(self) -> None:
        self.port, self._moto = free_port(), _Moto()
        self.environment = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.port}",
            "AWS_ACCESS_KEY_ID": "tests",
            "AWS_SECRET_ACCESS_KEY": "no-real-secret",
            "AWS_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    def __enter__(self) -> Self:
        self._moto.__enter__()
        bucket = urllib.request.Request(f"http://{self._moto.address}/lake", method="PUT")
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(bucket).close()
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
        self._moto.__exit__()

    def start(self) -> None:
        self._relay = _Relay(self.port, self._moto.port)
        threading.Thread(target=self._relay.serve_forever, args=[0.02], daemon=True).start()

    def stop(self) -> None:
        self._relay.is_down = True
        self._relay.shutdown()
        self._relay.server_close()


class _Relay(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True
    request_queue_size = 128
    is_down = False

    def __init__(self, port: int, target: int) -> None:
        super().__init__(("127.0.0.1", port), socketserver.BaseRequestHandler)
        self._target = target

    def finish_request(self, request: Any, client_address: Any) -> None:
        with suppress(OSError), socket.create_connection(("127.0.0.1", self._target)) as server:
            other = {request: server, server: request}
            for each in other:
                each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while not self.is_down:
                for ready in select.select(other, [], [], 0.05)[0]:
                    if self.is_down or not (content := ready.recv(1 << 18)):
                        return
                    other[ready].sendall(content)


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    first, second = map(int, sys.argv[1:] or (1883, 5432))
    try:
        with suppress(KeyboardInterrupt), Mosquitto(first) as mqtt, Postgres(second) as postgres:
            places = f"mqtt://{mqtt.address} and postgresql://postgres@{postgres.address}/postgres"
            print(f"{places} are ready; Ctrl-C stops and erases them.", flush=True)
            mqtt.process.wait()
    except UnavailableError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
