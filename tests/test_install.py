"""An installed copy works away from the checkout, under one name."""

import shutil
import subprocess
import sys
import zipfile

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
    subprocess.run(build, check=True, capture_output=True)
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

    assert files(site / "streamjoin") == files(ROOT / "streamjoin")
    (tmp_path / "sensors.py").write_text("raise SystemExit('shadowed')")
    code = "import streamjoin as sj; print(sj.Range(0, 4)(1), sj.sensors.__file__)"
    printed = subprocess.check_output(
        [sys.executable, "-c", code], cwd=tmp_path, env={"PYTHONPATH": str(site)}, text=True
    )
    assert printed.split() == ["0.25", str(site / "streamjoin" / "sensors" / "__init__.py")]
