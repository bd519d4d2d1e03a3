"""Compiles every kernel before its first call, for the types that its annotations declare."""

from concurrent.futures import ProcessPoolExecutor
from glob import glob
from importlib import import_module
from pathlib import Path

import numba

from streamjoin.kernels import signatures
from streamjoin.kernels.compiling import KERNELS

_PACKAGE = Path(__file__).parent.parent


def _modules() -> list[str]:
    # Path.glob would not follow the links to `windows/` and `sensors/` in a clone.
    paths = map(Path, glob("**/*.py", root_dir=_PACKAGE, recursive=True))  # noqa: PTH207
    return [
        ".".join(("streamjoin", *path.with_suffix("").parts))
        for path in paths
        if b"\n@kernel" in (_PACKAGE / path).read_bytes()
    ]


def _compile(module: str) -> list[str]:
    import_module(module)
    names = []
    for kernel in [each for each in KERNELS if each.__module__ == module]:
        arguments = signatures.declared(kernel.py_func)
        kernel.compile(arguments)
        names.append(kernel._cache.file_name(arguments))
    return names


def compile_all() -> list[str]:
    """Returns the names of the kernels' files. Those that are compiled already are only loaded."""
    # Each process takes some 400 MB.
    with ProcessPoolExecutor(min(numba.config.NUMBA_NUM_THREADS, 4)) as pool:
        return [name for names in pool.map(_compile, _modules()) for name in names]
