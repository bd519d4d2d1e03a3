"""Kernels where no folder can be written, as in a read-only container."""

import subprocess
import sys

from tests.support import ENV

PROGRAM = """
import logging, os, sys
logging.basicConfig(level="INFO")

def read_only(event, arguments):
    # Permissions would not stop root.
    writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
    if writes or event == "os.mkdir":
        raise OSError(30, "Read-only file system")

if sys.argv[1] == "read-only":
    sys.addaudithook(read_only)

from streamjoin.kernels.compiling import kernel

@kernel
def double(number):
    return 2 * number

double.__module__ = "streamjoin.test"
print(double(21), sum(double.stats.cache_hits.values()))
"""


def test_kernels_are_compiled_without_a_cache_and_loaded_from_a_read_only_one(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)

    def run(mode):
        command = [sys.executable, tmp_path / "program.py", mode]
        env = ENV | {"NUMBA_CACHE_DIR": str(tmp_path / "kernels")}
        return subprocess.run(command, env=env, capture_output=True, text=True, check=True)

    first = run("read-only")
    assert first.stdout == "42 0\n" and "set NUMBA_CACHE_DIR" in first.stderr
    assert run("writable").stdout == "42 0\n"
    assert run("read-only").stdout == "42 1\n"
