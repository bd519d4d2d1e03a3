"""An installed copy works away from the checkout, under one name, and compiles nothing."""

import os
import re
import shutil
import subprocess
import sys
import zipfile

from streamjoin.kernels.cache import WRITABLE
from tests.support import ROOT


def test_the_wheel_is_whole_even_where_git_checks_links_out_as_files(tmp_path):
    checkout, site = tmp_path / "checkout", tmp_path / "site"
    shutil.copytree(
        ROOT,
        checkout,
        symlinks=True,
        ignore=shutil.ignore_patterns(".*", "__pycache__", "build", "*.egg-info"),
    )
    for link in [path for path in (checkout / "streamjoin").iterdir() if path.is_symlink()]:
        link.unlink()
        link.write_text(f"../{link.name}")
    build = [
        sys.executable,
        "-m",
        "build",
        "--wheel",
        "--no-isolation",
        "--outdir",
        tmp_path,
        checkout,
    ]
    # The build may take the kernels that the tests have compiled.
    known = os.environ | {"NUMBA_CACHE_DIR": str(WRITABLE.parent)}
    built = subprocess.run(build, env=known, capture_output=True, text=True, check=False)
    assert built.returncode == 0, built.stdout[-3000:] + built.stderr[-3000:]
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site)
    assert [path.name for path in site.iterdir() if path.suffix != ".dist-info"] == ["streamjoin"]

    def files(folder):
        found = (path for each in folder.iterdir() for path in [each, *each.rglob("*")])
        return {
            path.relative_to(folder)
            for path in found
            if path.is_file() and "__pycache__" not in path.parts
        }

    sources = files(ROOT / "streamjoin")
    kernels = {path for path in files(site / "streamjoin") if path.suffix == ".nbc"}
    assert files(site / "streamjoin") - kernels == sources
    code = b"".join((ROOT / "streamjoin" / path).read_bytes() for path in sources)
    assert len(kernels) == len(re.findall(rb"^ *@kernel\b", code, re.MULTILINE))

    empty = {"PYTHONPATH": str(site), "NUMBA_CACHE_DIR": str(tmp_path / "kernels")}
    subprocess.run([sys.executable, "-m", "streamjoin.kernels"], cwd=site, env=empty, check=True)
    assert list((tmp_path / "kernels").rglob("*.nbc")) == []

    (tmp_path / "sensors.py").write_text("raise SystemExit('shadowed')")
    code = "import streamjoin as sj; print(sj.Range(0, 4)(1), sj.sensors.__file__)"
    printed = subprocess.check_output(
        [sys.executable, "-c", code], cwd=tmp_path, env={"PYTHONPATH": str(site)}, text=True
    )
    assert printed.split() == ["0.25", str(site / "streamjoin" / "sensors" / "__init__.py")]
