"""Installs each peer, once, apart from the project and from the other peers."""

import hashlib
import shutil
import subprocess
import sys
from pathlib import Path

from benchmarks.timing import Command, RunError
from tools.broker import CACHE, jars

JOBS = Path(__file__).with_name("jobs")
REQUIREMENTS = Path(__file__).with_name("requirements")


def python_of(peer: str) -> Path:
    """The interpreter of a virtual environment that holds `requirements/<peer>.txt`."""
    requirements = REQUIREMENTS / f"{peer}.txt"
    folder = _folder_for(peer, requirements)
    python = folder / "bin" / "python"
    _build_once(
        folder,
        [sys.executable, "-m", "venv", "--without-pip", folder],
        [sys.executable, "-m", "pip", "--python", python, "install", "-q", "-r", requirements],
    )
    return python


def jars_of(peer: str) -> Path:
    """The folder of the jars in `requirements/<peer>.xml`."""
    return jars(REQUIREMENTS / f"{peer}.xml")


def classpath_of(peer: str, source: Path) -> str:
    """Compiles a Java job against a peer's jars, so that compiling is never timed."""
    libraries = f"{jars_of(peer)}/*"
    folder = _folder_for(peer, source)
    _build_once(folder, ["javac", "-proc:none", "-cp", libraries, "-d", folder, source])
    return f"{folder}:{libraries}"


def _folder_for(peer: str, recipe: Path) -> Path:
    return CACHE / "peers" / f"{peer}-{hashlib.sha256(recipe.read_bytes()).hexdigest()[:12]}"


def _build_once(folder: Path, *steps: Command) -> None:
    finished = folder / "finished"
    if finished.exists():
        return
    print(f"Installing {folder.name}", file=sys.stderr)
    shutil.rmtree(folder, ignore_errors=True)
    for step in steps:
        done = subprocess.run(step, capture_output=True, text=True, check=False)
        if done.returncode:
            raise RunError(f"could not be installed\n{done.stderr[-2000:]}")
    finished.touch()
