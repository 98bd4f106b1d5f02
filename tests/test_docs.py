"""The Python examples in the docs run."""

from pathlib import Path

import pytest

from doc_examples import python_examples, run_example

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


@pytest.mark.parametrize("example", python_examples({page: page.read_text() for page in PAGES}))
def test_example_runs(example, tmp_path, monkeypatch):
    run_example(example, tmp_path, monkeypatch)
