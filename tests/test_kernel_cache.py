"""A compiled kernel is used again wherever it is still right, and nowhere else."""

import logging
import sys
import types

import numpy as np
import pytest

from streamjoin.kernels import cache, compiling, signatures

PARTS = """
from streamjoin.kernels.compiling import inlined
FACTOR = 2

@inlined
def scaled(number):
    return FACTOR * number
"""
KERNELS = """
from streamjoin.kernels.arrays import Ints
from streamjoin.kernels.compiling import kernel
from streamjoin.parts import scaled

@kernel
def first(numbers: Ints) -> int:
    return scaled(numbers[0])

@kernel
def outer(numbers: Ints) -> int:
    return first(numbers) + 1
"""
NUMBERS = np.array([21, 0, 0])


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Imports two modules anew, as another process would."""
    monkeypatch.setattr(cache, "INSTALLED", tmp_path / "installed")
    monkeypatch.setattr(cache, "WRITABLE", tmp_path / "writable")
    monkeypatch.setattr(compiling, "KERNELS", [])

    def load(parts=PARTS, kernels=KERNELS, folder="here"):
        for name, source in {"streamjoin.parts": parts, "streamjoin.sample": kernels}.items():
            monkeypatch.setitem(sys.modules, name, module := types.ModuleType(name))
            exec(compile(source, f"{folder}/{name}.py", "exec"), vars(module))
        return module

    return load


def call(kernel, numbers=NUMBERS):
    """The result, and whether the kernel had to be compiled."""
    return kernel(numbers), bool(kernel.stats.cache_misses)


def test_an_installed_kernel_is_found_from_another_path_and_for_a_read_only_array(load):
    kernel = load().first
    kernel.compile(signatures.declared(kernel.py_func))
    cache.WRITABLE.rename(cache.INSTALLED)
    moved = load("# A comment.\n" + PARTS, "\n\n" + KERNELS, folder="there")
    read_only = np.frombuffer(NUMBERS.tobytes(), np.int64)
    assert call(moved.first) == call(moved.first, read_only) == (42, False)
    assert not cache.WRITABLE.exists()
    assert call(moved.outer, read_only) == (43, True)


def test_an_edit_in_another_file_is_noticed(load):
    assert call(load().first) == (42, True)
    assert call(load(PARTS.replace("= 2", "= 3")).first) == (63, True)
    assert call(load(PARTS.replace("*", "+")).first) == (23, True)
    assert call(load().first) == (42, False)


def test_another_numba_or_processor_and_a_damaged_file_cost_a_compilation(load, monkeypatch):
    call(kernel := load().first)
    (file,) = cache.WRITABLE.iterdir()
    file.write_bytes(file.read_bytes()[:100])
    assert call(load().first) == (42, True)
    monkeypatch.setattr(cache.numba, "__version__", "0.1")
    assert call(load().first) == (42, True)
    monkeypatch.setattr(kernel.targetctx.codegen(), "magic_tuple", lambda: ("another",))
    assert call(load().first) == (42, True)


def test_kernels_work_where_nothing_can_be_written(load, caplog):
    cache.WRITABLE.touch()  # Permissions would not stop root.
    with caplog.at_level(logging.INFO, "streamjoin"):
        assert call(load().first) == (42, True)
    assert "set NUMBA_CACHE_DIR" in caplog.text


def test_a_call_that_the_annotations_do_not_declare_works_and_is_noticed(load):
    kernel = load().first
    assert call(kernel) == (42, True) and signatures.mismatches(kernel) == []
    assert kernel(NUMBERS[::2]) == 42
    assert signatures.mismatches(kernel) == [
        "streamjoin.sample.first: numbers is declared as array(int64, 1d, C), "
        "but was array(int64, 1d, A)"
    ]
