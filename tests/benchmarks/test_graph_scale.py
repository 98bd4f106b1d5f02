"""Work grows in step with a graph. Lines run are counted by function, so a small graph shows a square."""

import importlib
import sys
from collections import Counter
from dataclasses import asdict
from pathlib import Path

import pytest

import tierbench
from fake_results import profile
from tierbench.features.diagnose.predicted import diagnose_prediction
from tierbench.features.predict.command import read_devices
from tierbench.features.report.command import render_page
from tierbench.graph.retyping import retype
from tierbench.models.spec import load_model
from tierbench.plan import make_plan
from tierbench.plan.memory import share_buffers
from tierbench.results.costs import KernelCapabilities
from tierbench_kernels.backends.native.backend import NativeBackend
from views import print_document

SIZES = (20, 40, 60)
# The second step in size adds as much linear work as the first, and 5/3 as much quadratic work.
MOST_GROWTH, SLACK_LINES = 1.25, 150
OURS = (str(Path(tierbench.__file__).parent), "<string>")  # the second holds a dataclass's methods


@pytest.fixture
def large_graphs(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return importlib.import_module("large_graphs")


def work(task, subject):
    """The lines that each of our functions ran, and how deep they called one another."""
    lines, depth, deepest = Counter(), 0, 0

    def within(frame, event, _):
        nonlocal depth
        lines[frame.f_code] += 1
        depth -= event == "return"
        return within

    def called(frame, *_):
        nonlocal depth, deepest
        if not frame.f_code.co_filename.startswith(OURS):
            return None
        depth += 1
        deepest = max(deepest, depth)
        return within

    before = sys.gettrace()
    sys.settrace(called)
    try:
        task(subject)
    finally:
        sys.settrace(before)
    return lines, deepest


def superlinear(task, subjects):
    task(subjects[0])  # for imports and caches
    (small, shallow), (middle, _), (large, deep) = (work(task, subject) for subject in subjects)
    steep = [
        f"{code.co_filename}:{code.co_firstlineno}"
        for code, count in large.items()
        if count - middle[code] > MOST_GROWTH * abs(middle[code] - small[code]) + SLACK_LINES
    ]
    return steep + ["recursion"] * (deep > shallow + 3)


def devices():
    """A datasheet, a library that brings its own runtime, and a backend that the executor drives."""
    library = profile()
    capabilities = KernelCapabilities(**asdict(NativeBackend.capabilities))
    driven = profile(cost_models=[library.cost_models[0].model_copy(update={"capabilities": capabilities})])
    return read_devices(["h100-sxm", library, driven], (), ())[0]


@pytest.mark.parametrize("family", ["chain", "residual", "wide", "absorbed", "inputs"])
def test_no_analysis_grows_faster_than_the_graph(large_graphs, tmp_path, family):
    def analyses(path):
        graph = load_model(path)
        make_plan(retype(graph, "binary"), NativeBackend.capabilities)
        predictions = [device.predict(graph) for device in chosen]
        assert [bool(each.estimate_seconds) for each in predictions] == [False, True, True]
        for prediction, device in zip(predictions, chosen, strict=True):
            diagnose_prediction(prediction, graph, device, [])

    chosen = devices()
    assert not superlinear(analyses, [large_graphs.save(family, size, tmp_path) for size in SIZES])


def test_no_command_or_page_grows_faster_than_the_graph(large_graphs, tmp_path):
    def commands(path):
        predicted, diagnosed = (
            each(path, device=profile()) for each in (tierbench.predict, tierbench.diagnose)
        )
        print_document(tierbench.inspect(path))
        print_document(predicted)
        print_document(diagnosed)
        render_page([predicted, diagnosed])

    assert not superlinear(commands, [large_graphs.save("residual", size, tmp_path) for size in SIZES])


def test_sharing_buffers_does_not_grow_faster_than_the_tensors():
    def two_waves(count):
        return [(first, (first // count + 1) * count - 1, 1 + first % 7) for first in range(2 * count)]

    assert not superlinear(share_buffers, [two_waves(size) for size in SIZES])


def test_a_square_and_a_recursion_are_noticed():
    made = {}
    exec("def square(n): return [a for a in range(n) for _ in range(a)]", made)
    exec("def down(n): return n and down(n - 1)", made)
    assert superlinear(made["square"], SIZES)
    assert superlinear(made["down"], SIZES) == ["recursion"]
