"""The benchmark's verdicts on invented rows, and its sets of networks."""

import importlib
from pathlib import Path

import pytest

from tierbench.models.builder import NetworkBuilder
from tierbench.models.spec import load_model
from tierbench.results.predictions import Prediction
from tierbench.roofline.bound import Ceilings, Level


@pytest.fixture
def module(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return importlib.import_module


def row(module, estimated, measured=1.0, bound=0.5):
    interval = estimated / 1.1, estimated * 1.1
    estimate = Prediction.model_construct(
        bound_seconds=bound, estimate_seconds=estimated, interval_seconds=interval
    )
    return module("predictions").Row("any", measured, estimate, 0.75)


@pytest.mark.parametrize(
    ("last", "verdict"),
    [
        ([(1.09,), (1.5,)], "met"),
        ([(1.11,), (1.5,)], "**missed**"),
        ([(1.0, None), (1.5,)], "**missed**"),
        ([(1.0, 1.0, 1.02), (1.0,)], "met"),
        ([(1.0, 1.0, 1.04), (1.0,)], "**missed**"),
    ],
)
def test_the_verdict_needs_the_median_the_share_and_the_bound(module, last, verdict):
    rows = [row(module, *each) for each in [(0.96,)] * 8 + last]
    _, median, _, _, plain, _, said = module("predictions").summary_cells("set", rows)
    assert (median, plain, said) == ("4.0%", "25%", verdict)
    assert len(module("predictions").details(rows).splitlines()) == 12


def test_the_plain_roofline_counts_products_alone(module):
    graph = load_model("resnet18")
    ceilings = Ceilings({"fp32": 2e9}, (Level("DRAM", 1e18, None),))
    assert module("predictions").plain_roofline(graph, ceilings) == pytest.approx(graph.macs / 1e9)


def test_absent_outside_data_is_named_and_seeds_give_other_architectures(module, tmp_path, monkeypatch):
    sets = module("prediction_sets")
    monkeypatch.setattr(sets, "MODELS", tmp_path)
    found = sets.judged("onnxruntime", "fp32", tmp_path, seed=0, fresh=2)
    assert "expected.csv is absent" in found.skipped[0]
    assert len(found.models["outside networks"]) == 9
    assert [model.graph.uncounted for model in found.models["fresh architectures"]] == [(), ()]
    drawn = (module("architectures").architectures(seed, 7, with_encoders=True) for seed in (0, 1))
    assert len({net.outline().SerializeToString() for each in drawn for net in each.values()}) == 14


def test_a_model_from_the_hub_is_named_after_its_repository(module, tmp_path, monkeypatch):
    sets, path = module("prediction_sets"), tmp_path / "model.onnx"
    net = NetworkBuilder()
    path.write_bytes(net.output(net.node("Relu", net.input("x", 8)), 8).model(0).SerializeToString())
    (tmp_path / "expected.csv").write_text("file,input_shapes\nhf:owner/MiniLM/onnx/model.onnx,x=1x8\n")
    monkeypatch.setattr(sets, "MODELS", tmp_path)
    monkeypatch.setattr(sets, "_locate", lambda name: path)
    monkeypatch.setattr(sets, "PACKAGED", [])
    (model,) = sets.judged("onnxruntime", "fp32", tmp_path, seed=0, fresh=0).models["outside networks"]
    assert model.graph.name == "MiniLM"
