"""Runs the Python examples of Markdown pages as written, but for a shorter budget and search."""

import re
from functools import partial
from pathlib import Path

import pytest

import tierbench
from tierbench.features.proxy import command


def python_examples(pages):
    """Takes each page's text by its path."""
    return [
        pytest.param(example, id=Path(path).stem, marks=[pytest.mark.torch] * ("import torch" in example))
        for path, text in pages.items()
        for example in re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    ]


def run_example(example, folder, monkeypatch):
    if "import torch" in example:
        pytest.importorskip("torch")
    monkeypatch.chdir(folder)
    monkeypatch.setattr(command, "search", partial(command.search, generations=1))
    if "out/results.json" in example:
        tierbench.network(
            "fashion-mlp-64-fp32", backends=["native"], budget_seconds=0.03, output="out/results.json"
        )
    names = {}
    exec(re.sub(r"budget_seconds=\d+", "budget_seconds=0.03", example), names)
    if "y" in names:
        assert names["y"].shape == (8, 256)
    if "results" in names:
        statuses = {record.status for record in names["results"].records}
        assert "ok" in statuses and "failed" not in statuses
