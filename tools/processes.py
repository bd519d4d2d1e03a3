"""What the real servers of the tests share: a port, a scratch folder and a process."""

import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self


class UnavailableError(Exception):
    """The server cannot start on this machine."""


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Server(ABC):
    """A context manager. Within it, `stop` and `start` restart the server on the same data."""

    _refuses_root = False

    def __init__(self, port: int | None = None) -> None:
        self.port = port or free_port()
        as_nobody = self._refuses_root and os.geteuid() == 0
        self._as_user: dict[str, Any] = {"user": "nobody"} if as_nobody else {}

    @property
    def address(self) -> str:
        return f"127.0.0.1:{self.port}"

    def __enter__(self) -> Self:
        if listens(self.port):
            raise UnavailableError(f"something already listens on {self.address}")
        self.folder = Path(tempfile.mkdtemp(prefix="streamjoin-server-"))
        try:
            if self._as_user:
                shutil.chown(self.folder, **self._as_user)
            self._prepare()
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        if hasattr(self, "process"):
            self.stop()
        if hasattr(self, "folder"):
            shutil.rmtree(self.folder, ignore_errors=True)

    def _prepare(self) -> None:  # noqa: B027
        pass

    @abstractmethod
    def _command(self) -> Sequence[str | Path]: ...

    def _is_ready(self) -> bool:
        return listens(self.port)

    def _run(self, *command: str | Path) -> None:
        done = subprocess.run(
            command, cwd=self.folder, capture_output=True, text=True, check=False, **self._as_user
        )
        if done.returncode:
            raise UnavailableError(f"{command[0]} failed:\n{done.stderr[-2000:]}")

    def start(self) -> None:
        log = self.folder / "log"
        with log.open("ab") as out:
            self.process = subprocess.Popen(
                self._command(), cwd=self.folder, stdout=out, stderr=out, **self._as_user
            )
        deadline = time.monotonic() + 120
        while not self._is_ready():
            if self.process.poll() is not None or time.monotonic() > deadline:
                name = type(self).__name__
                raise UnavailableError(f"{name} did not start:\n{log.read_text()[-2000:]}")
            time.sleep(0.05)

    def stop(self, how: signal.Signals = signal.SIGKILL) -> None:
        self.process.send_signal(how)
        self.process.wait()
