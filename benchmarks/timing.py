"""Wall time, CPU time and peak memory of a command and all that it starts. Linux only.

The figures are sampled from /proc, because `wait4` misses children that outlive their parent,
as PyFlink's JVM does, and reports the largest process where we want the sum.
"""

import os
import select
import signal
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

SAMPLE_SECONDS = 0.05

Command = Sequence[str | Path]


class RunError(Exception):
    """A run crashed, took too long or gave the wrong output."""


@dataclass(frozen=True)
class Usage:
    wall_seconds: float
    cpu_seconds: float
    peak_bytes: int
    # Without pages of files, which the kernel takes back when memory is short.
    peak_anonymous_bytes: int = 0


def measure(
    command: Command,
    cwd: Path | None = None,
    env: Mapping[str, str] = {},
    timeout: float = 3600,
) -> Usage:
    """Run a command to its end. `env` adds to the environment."""
    with Processes([command], cwd, env, timeout) as processes:
        while processes.running():
            pass
        return processes.usage()


class Processes:
    """Commands that run side by side and are measured as one. Leaving the block kills them."""

    def __init__(
        self,
        commands: Sequence[Command],
        cwd: Path | None = None,
        env: Mapping[str, str] = {},
        timeout: float = 3600,
    ) -> None:
        self._commands, self._cwd, self._env, self._timeout = commands, cwd, env, timeout
        self._cpu_ticks: dict[int, int] = {}
        self._peak_bytes = self._peak_anonymous_bytes = 0

    def __enter__(self) -> Self:
        self._log = tempfile.TemporaryFile()
        self._started = time.perf_counter()
        # Each leads a process group, by which its descendants are found and killed.
        self._leaders = [
            subprocess.Popen(
                command,
                cwd=self._cwd,
                env={**os.environ, **self._env},
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                process_group=0,
            )
            for command in self._commands
        ]
        self._alive = {os.pidfd_open(leader.pid): leader for leader in self._leaders}
        return self

    def __exit__(self, *_: object) -> None:
        for leader in self._leaders:
            with suppress(ProcessLookupError):
                os.killpg(leader.pid, signal.SIGKILL)
            leader.wait()
        for descriptor in self._alive:
            os.close(descriptor)
        self._log.close()

    def running(self, wait: float = SAMPLE_SECONDS) -> bool:
        """Wait a moment, take a sample, and raise if a command has failed."""
        ended, _, _ = select.select(list(self._alive), [], [], wait)
        self._sample()  # Before reaping, while an ended process still shows its CPU time.
        for descriptor in ended:
            os.close(descriptor)
            if status := self._alive.pop(descriptor).wait():
                raise self.failure(f"exit status {status}")
        if self.usage().wall_seconds > self._timeout:
            raise self.failure(f"not done after {self._timeout:.0f} s")
        return bool(self._alive)

    def usage(self) -> Usage:
        cpu_seconds = sum(self._cpu_ticks.values()) / os.sysconf("SC_CLK_TCK")
        peaks = self._peak_bytes, self._peak_anonymous_bytes
        return Usage(time.perf_counter() - self._started, cpu_seconds, *peaks)

    def failure(self, reason: str) -> RunError:
        """An error that carries the end of what the commands printed."""
        self._log.seek(0)
        return RunError(f"{reason}\n{self._log.read()[-6000:].decode(errors='replace')}")

    def _sample(self) -> None:
        groups = {leader.pid for leader in self._leaders}
        resident = anonymous = 0
        for pid in (int(entry.name) for entry in os.scandir("/proc") if entry.name.isdigit()):
            with suppress(ProcessLookupError, FileNotFoundError):
                if os.getpgid(pid) in groups:
                    self._cpu_ticks[pid] = _cpu_ticks(pid)
                    now, highest = _resident_bytes(pid)
                    resident += now
                    self._peak_bytes = max(self._peak_bytes, highest, resident)
                    anonymous += anonymous_bytes(pid)
        self._peak_anonymous_bytes = max(self._peak_anonymous_bytes, anonymous)


def _cpu_ticks(pid: int) -> int:
    after_name = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    user, system = after_name[11:13]
    return int(user) + int(system)


def _resident_bytes(pid: int) -> tuple[int, int]:
    """Now, and at the highest so far. A process that has ended has neither."""
    sizes = _sizes(pid)
    return sizes.get("VmRSS:", 0), sizes.get("VmHWM:", 0)


def anonymous_bytes(pid: int) -> int:
    sizes = _sizes(pid)
    return sizes.get("RssAnon:", 0) + sizes.get("RssShmem:", 0)


def _sizes(pid: int) -> dict[str, int]:
    lines = map(str.split, Path(f"/proc/{pid}/status").read_text().splitlines())
    return {words[0]: int(words[1]) * 1024 for words in lines if words[-1] == "kB"}
