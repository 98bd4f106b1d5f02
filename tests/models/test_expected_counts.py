"""Real models against counts that were worked out independently."""

import csv
from pathlib import Path

import onnx
import pytest

from support import shared_file
from tierbench.models.spec import load_model


def pytest_generate_tests(metafunc):
    if "row" not in metafunc.fixturenames:
        return
    try:
        with shared_file("models/expected.csv").open(newline="") as file:
            rows = [pytest.param(row, id=row["file"].split("/")[-1]) for row in csv.DictReader(file)]
    except pytest.skip.Exception as absent:
        rows = [pytest.param(None, marks=pytest.mark.skip(reason=absent.msg))]
    metafunc.parametrize("row", rows)


def locate(name):
    if name.startswith("onnx:"):
        return Path(onnx.__file__).parent / name.removeprefix("onnx:")
    if not name.startswith("hf:"):
        return shared_file(f"models/{name}")
    hub = pytest.importorskip("huggingface_hub")
    owner, repository, file = name.removeprefix("hf:").split("/", 2)
    try:
        return hub.hf_hub_download(f"{owner}/{repository}", file, etag_timeout=5)
    except Exception as error:  # its errors depend on the HTTP library that it was built on
        pytest.skip(f"outside: Hugging Face is unreachable: {type(error).__name__}")


def test_counts_are_exact(row):
    pairs = (item.split("=") for item in row["input_shapes"].split(";"))
    inputs = {name: tuple(map(int, shape.split("x"))) for name, shape in pairs}
    graph = load_model(locate(row["file"]), inputs=inputs)
    assert (graph.macs, graph.weights) == (int(row["macs"]), int(row["weights"]))
    assert graph.uncounted == ()


@pytest.mark.parametrize(
    ("name", "precision", "weight_bits"),
    [("TFC_1W1A", "binary", 1), ("TFC_1W2A", "ternary", 1), ("TFC_2W2A", "ternary", 2)],
)
def test_trained_low_bit_models_have_their_real_widths(name, precision, weight_bits):
    graph = load_model(shared_file(f"models/qonnx_zoo/{name}.onnx"))
    products = [layer for layer in graph.layers if layer.macs]
    assert {layer.precision for layer in products} == {precision}
    assert sum(layer.weight_bytes for layer in products) == 59008 * weight_bits // 8


@pytest.mark.parametrize("name", ["resnet50", "shufflenet"])
def test_a_model_with_its_batch_baked_into_reshapes_is_rebatched(name):
    path = locate(f"onnx:backend/test/data/light/light_{name}.onnx")
    graph = load_model(path, batch=4)
    assert graph.macs == 4 * load_model(path).macs
    assert graph.outputs[0].shape == (4, 1000)
