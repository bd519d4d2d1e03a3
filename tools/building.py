"""The build backend: setuptools, and a step that compiles the kernels into a wheel.

An editable install skips that step, and compiles each kernel at its first call.
"""

import os
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

from setuptools.build_meta import *  # noqa: F403
from setuptools.command.build_py import build_py


def get_requires_for_build_wheel(config_settings: object = None) -> list[str]:
    """Compiling a kernel imports its module, and so needs what the package needs."""
    return list(tomllib.loads(Path("pyproject.toml").read_text())["project"]["dependencies"])


class BuildWithKernels(build_py):  # type: ignore[misc]
    def run(self) -> None:
        super().run()
        if not self.editable_mode:
            with tempfile.TemporaryDirectory() as scratch:
                command = [sys.executable, "-B", "-m", "streamjoin.kernels", "--install"]
                environment = {"NUMBA_CACHE_DIR": scratch, **os.environ}
                subprocess.run(command, cwd=self.build_lib, env=environment, check=True)
