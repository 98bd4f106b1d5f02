"""The Python examples, the commands and the example backend of release 0.1.0 work unchanged.

They are read from the repository's history, so nobody can adapt them to a change.
"""

import io
import os
import re
import shlex
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
from typer.main import get_command

from doc_examples import python_examples, run_example
from tierbench.cli.app import app

RELEASE = "299ec20"
ARCHIVE = subprocess.run(
    ["git", "archive", RELEASE, "README.md", "docs", "examples"],
    cwd=Path(__file__).parents[2],
    capture_output=True,
    check=False,
)
if ARCHIVE.returncode:
    pytest.skip(f"outside: this checkout lacks the history of {RELEASE}", allow_module_level=True)

with tarfile.open(fileobj=io.BytesIO(ARCHIVE.stdout)) as archive:
    FILES = {each.name: archive.extractfile(each).read() for each in archive if each.isfile()}
PAGES = {name: content.decode() for name, content in FILES.items() if name.endswith(".md")}


def command_lines():
    blocks = [block for text in PAGES.values() for block in re.findall(r"(?ms)^```\w*\n(.*?)^```", text)]
    lines = [line for block in blocks for line in re.split(r"\n| && ", block.replace("\\\n", " "))]
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("tierbench ")]


@pytest.mark.parametrize("example", python_examples(PAGES))
def test_a_python_example_runs(example, tmp_path, monkeypatch):
    run_example(example, tmp_path, monkeypatch)


def test_every_command_line_is_still_understood():
    commands, lines = get_command(app).commands, command_lines()
    assert len(lines) > 90
    for name, *arguments in lines:
        commands[name].make_context(name, arguments[: [*arguments, ">"].index(">")])


def test_the_example_backend_passes_its_tests(tmp_path):
    for name in ("tierbench_example.py", "tests/test_example.py"):
        (tmp_path / Path(name).name).write_bytes(FILES[f"examples/vendor/{name}"])
    installed = tmp_path / "tierbench_example-0.dist-info"
    installed.mkdir()
    (installed / "METADATA").write_text("Name: tierbench-example\nVersion: 0\n")
    (installed / "entry_points.txt").write_text("[tierbench.backends]\nexample = tierbench_example\n")
    path = os.pathsep.join([str(tmp_path), *sys.path])
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-k", "not NOTSET"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": path},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0 and " passed" in done.stdout, done.stdout
