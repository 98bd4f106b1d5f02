"""Finding the tools, and building once whatever happens to a build."""

import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from fpga_support import needs_verilator
from tierbench_kernels.backend import UnavailableError
from tierbench_kernels.backends.fpga import verilator
from tierbench_kernels.backends.fpga.design import Design, Platform
from tierbench_kernels.backends.fpga.harness import Harness

LOOPBACK = Path(__file__).with_name("loopback.v")


def test_a_missing_verilator_names_its_packages(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(UnavailableError, match=r"apt install verilator.*conda-forge"):
        verilator.find_tools()


def test_an_old_verilator_is_refused(monkeypatch, tmp_path):
    (tmp_path / "verilator").write_text("#!/bin/sh\necho Verilator 4.038 2020-07-11\n")
    (tmp_path / "verilator").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CXX", sys.executable)  # never run
    with pytest.raises(UnavailableError, match=r"needs Verilator 5.*4\.038"):
        verilator.find_tools()


@needs_verilator
@pytest.mark.parametrize(("compiler", "message"), [("no-such-c++", "apt install g"), ("false", "CXX picks")])
def test_a_missing_or_broken_compiler_has_a_cure(monkeypatch, compiler, message):
    monkeypatch.setenv("CXX", compiler)
    with pytest.raises(UnavailableError, match=message):
        verilator.find_tools()


@needs_verilator
def test_finding_the_tools_builds_nothing(monkeypatch, tmp_path):
    monkeypatch.setenv("TIERBENCH_CACHE", str(tmp_path))
    assert verilator.find_tools().version.startswith("Verilator")
    assert not list(tmp_path.iterdir())


@needs_verilator
def test_a_failed_build_quotes_the_tool(tmp_path):
    (tmp_path / "broken.v").write_text("module tierbench_engine(;")
    with pytest.raises(UnavailableError, match=r"verilator failed.*broken\.v:1"):
        verilator.build(Design(), [tmp_path / "broken.v"])


@needs_verilator
def test_it_builds_once_under_a_path_with_spaces(monkeypatch, tmp_path):
    runtime = verilator._runtime(verilator.find_tools()).parent
    folder = tmp_path / "my files"
    shutil.copytree(runtime, folder / runtime.name)  # which saves seconds
    monkeypatch.setenv("TIERBENCH_CACHE", str(folder))
    design, sources = Design(stream_bits=128), [Path(shutil.copy(LOOPBACK, folder))]
    harness = Harness(design, Platform(), sources=sources)
    harness.write(0, 7)
    assert harness.read(0) == 7
    monkeypatch.setattr(verilator, "_run", None)
    assert verilator.build(design, sources).is_relative_to(folder)


def test_builders_at_the_same_time_share_one_build(tmp_path):
    builds = []

    def make(work):
        builds.append(work)
        time.sleep(0.1)
        (work / "made").write_text("whole\n")
        return work / "made"

    with ThreadPoolExecutor(3) as pool:  # each opens the lock for itself, as a process would
        made = pool.map(lambda _: verilator._build_once(tmp_path / "made", make).read_text(), range(3))
    assert (list(made), len(builds)) == (["whole\n"] * 3, 1)


def test_a_killed_build_leaves_nothing_in_the_way(tmp_path):
    script = """
import os, pathlib, sys
from tierbench_kernels.backends.fpga.verilator import _build_once
def make(work):
    (work / "made").write_text("half")
    os.kill(os.getpid(), 9)
_build_once(pathlib.Path(sys.argv[1]), make)
"""
    assert subprocess.run([sys.executable, "-c", script, tmp_path / "made"], timeout=60).returncode == -9

    def make(work):
        (work / "made").write_text("whole")
        return work / "made"

    assert verilator._build_once(tmp_path / "made", make).read_text() == "whole"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["lock", "made"]
