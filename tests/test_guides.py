"""Each guide's commands run in order, as written, but that those with a --budget get a tiny one.

What a guide sets in bold is a quotation, which the commands of that section must print or put on a page.
"""

import html
import re
import shlex
import shutil
import subprocess
import sysconfig
import textwrap
from itertools import pairwise
from pathlib import Path

import pytest
import typer

from fpga_support import needs_verilator
from tierbench.cli import main
from tierbench.cli.app import app

FOLDER = Path(__file__).parents[1] / "docs" / "guides"
GUIDES = sorted(set(FOLDER.glob("*.md")) - {FOLDER / "installing.md"})  # that one changes the system


def commands(text):
    blocks = re.findall(r"```sh\n(.*?)```", text, re.DOTALL)
    return [shlex.split(line) for block in blocks for line in block.splitlines()]


def simulates(guide):
    pairs = (pair for words in commands(guide.read_text()) for pair in pairwise(words))
    return any(flag == "--backend" and "fpga" in value for flag, value in pairs)


def hurried(arguments):
    flags = {flag for each in typer.main.get_command(app).commands[arguments[0]].params for flag in each.opts}
    measures = "--budget" in flags and "--device" not in arguments
    return [*arguments, "--budget", "0.03"] if measures else arguments


def download(arguments):
    program = shutil.which("hf", path=sysconfig.get_path("scripts"))
    if not program:
        pytest.skip("needs huggingface_hub")
    try:
        done = subprocess.run([program, *arguments], capture_output=True, text=True, timeout=120, check=False)
    except subprocess.TimeoutExpired:
        pytest.skip("outside: Hugging Face did not answer in time")
    assert done.returncode != 2, done.stderr  # the guide's own mistake
    if done.returncode:
        pytest.skip(f"outside: no download from Hugging Face: {done.stderr.strip()[-200:]}")


def run(program, *arguments):
    """Gives the text of the pages that it wrote."""
    if program == "hf":
        download(arguments)
        return ""
    assert program == "tierbench"
    earlier = set(Path().rglob("*.html"))
    assert main(hurried(arguments)) == 0, arguments
    if "-o" in arguments:
        assert Path(arguments[arguments.index("-o") + 1]).exists()
    return "".join(html.unescape(page.read_text("utf-8")) for page in set(Path().rglob("*.html")) - earlier)


def is_shown(quotation, text):
    """On one line, or wrapped as the heading of a column of numbers, whose lines end at the same place."""
    lines = text.splitlines()

    def ends(part, line):
        return {match.end() for match in re.finditer(re.escape(part), line)}

    wrappings = (
        textwrap.wrap(quotation, width, break_long_words=False) for width in range(1, len(quotation))
    )
    return quotation in text or any(
        set.intersection(*map(ends, parts, lines[at:]))
        for parts in wrappings
        for at in range(len(lines) - len(parts) + 1)
    )


@pytest.mark.parametrize(
    "guide", [pytest.param(each, id=each.stem, marks=[needs_verilator] * simulates(each)) for each in GUIDES]
)
def test_a_guide_runs_and_shows_what_it_quotes(guide, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "120")
    assert commands(guide.read_text())
    for section in guide.read_text().split("\n## "):
        shown = "".join(run(*words) for words in commands(section)) + capfd.readouterr().out
        assert not [each for each in re.findall(r"\*\*(.+?)\*\*", section) if not is_shown(each, shown)]
