"""Installs the last commit in each way that a user can, and runs it. `make test-packages` names this file.

Each route compiles the kernels and fills an environment from the package index, so `make test` leaves it out.
"""

import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGES = ("kernels/tierbench_kernels", "microbench/tierbench")
COMPILED_AT_BUILD = "tierbench_kernels/backends/cython/"
RUN = ["run", "fashion-mlp-64-fp32", "--backend", "native,cython,onnxruntime", "--budget", "1", "-o", "out"]


def call(*command, cwd, **variables):
    inherited = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=inherited | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clone")
    call("git", "clone", ROOT, ".", cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(clone):
    """`build` makes the sdist, and then the wheel from that."""
    call(sys.executable, "-m", "build", cwd=clone)
    (path,) = clone.glob("dist/*.whl")
    return path


@pytest.fixture
def pip(tmp_path):
    call(sys.executable, "-m", "venv", "venv", cwd=tmp_path)
    return lambda *arguments, **variables: call("venv/bin/pip", *arguments, cwd=tmp_path, **variables)


def assert_that_it_reports(folder):
    call(folder / "venv/bin/tierbench", *RUN, cwd=folder, TIERBENCH_CACHE=str(folder / "cache"))
    results = json.loads((folder / "out/results.json").read_text())
    assert results["complete"]
    assert not [record for record in results["records"] if record["status"] == "failed"]
    timed = {record["backend"] for record in results["records"] if record["status"] == "ok"}
    assert {"native", "cython", "onnxruntime"} <= {name.partition(":")[0] for name in timed}
    page = (folder / "out/report.html").read_text()
    assert "fashion-mlp-64-fp32" in page and "<svg" in page


def test_the_wheel_holds_every_tracked_file_of_the_packages_and_no_other(clone, wheel):
    tracked = {name.partition("/")[2] for name in call("git", "ls-files", *PACKAGES, cwd=clone).splitlines()}
    sources = {n for n in tracked if n.startswith(COMPILED_AT_BUILD) and not n.endswith((".py", ".pyi"))}
    with zipfile.ZipFile(wheel) as archive:
        held = {name for name in archive.namelist() if ".dist-info/" not in name and not name.endswith(".so")}
    assert held - sources == tracked - sources


def test_from_a_wheel_with_no_index(wheel, pip, tmp_path):
    pip("wheel", "--wheel-dir", "wheels", wheel)
    offline = {"PIP_CONFIG_FILE": os.devnull, "PIP_FIND_LINKS": ""}
    pip("install", "--no-index", "--find-links", "wheels", "tierbench", **offline)
    assert_that_it_reports(tmp_path)


def test_from_an_sdist(wheel, pip, tmp_path):
    pip("install", *wheel.parent.glob("*.tar.gz"))
    assert_that_it_reports(tmp_path)


def test_from_a_git_url(clone, pip, tmp_path):
    pip("install", f"git+{clone.as_uri()}")
    assert_that_it_reports(tmp_path)
