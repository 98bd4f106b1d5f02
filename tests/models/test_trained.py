"""The shipped models and images, and the figures that the docs give for them."""

import re
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from support import shared_file
from tierbench.errors import InputError
from tierbench.measure.scores import accuracy, agreement, top_hits
from tierbench.models import trained
from tierbench.models.datasets import load_dataset
from tierbench.models.feeds import feeds
from tierbench.models.spec import ModelSpec, load_model
from tierbench.models.trained import TRAINED_NAMES, expand_family
from tierbench.runtimes.reference import Reference
from tierbench.runtimes.registry import open_session
from tierbench_kernels.registry import open_backend

PAGE = Path(__file__).parents[2] / "docs" / "reference" / "networks.md"
DATA = load_dataset(trained.TEST_DATA)


@cache
def reference_scores(name):
    spec = ModelSpec(name, batch=125)
    DATA.check(feeds(spec), spec.graph().outputs[0].shape)
    return DATA.outputs(feeds(spec), Reference(spec, 0).outputs)


def test_everything_shipped_is_under_5_mb_and_has_its_notice():
    files = [path for path in trained.FOLDER.iterdir() if path.is_file()]
    assert sum(path.stat().st_size for path in files) < 5_000_000
    assert {path.stem for path in files if path.suffix == ".onnx"} == set(TRAINED_NAMES)
    assert "Zalando SE" in (trained.FOLDER / "NOTICE").read_text()


def test_the_images_are_the_first_of_the_test_set():
    assert DATA.count == 2000
    original = Path("/usr/share/datasets/fashion-mnist")
    if not original.exists():
        pytest.skip("outside: Debian's dataset-fashion-mnist is not installed")
    whole, first = load_dataset(original), feeds(ModelSpec("fashion-mlp-64-fp32", batch=2000))
    np.testing.assert_array_equal(next(whole.batches(first)), next(DATA.batches(first)))
    np.testing.assert_array_equal(whole.labels[:2000], DATA.labels)


def test_the_family_name_stands_for_all():
    assert (expand_family("cnv"), expand_family("fashion")) == (("cnv",), TRAINED_NAMES)
    assert len(expand_family(ModelSpec.of(Path("fashion")).model)) == 1
    with pytest.raises(InputError, match="16 models"):
        load_model("fashion")
    with pytest.raises(InputError, match=r"fashion-\{mlp-64"):
        load_model("fashion-cnn")


@pytest.mark.parametrize("name", TRAINED_NAMES)
def test_layers_have_the_precision_in_the_name(name):
    graph, precision = load_model(name, batch=3), name.rsplit("-", 1)[1]
    first, *rest = (layer.precision for layer in graph.layers if layer.macs)
    assert first == ("ternary-int8" if precision in ("ternary", "binary") else precision)
    assert set(rest) == {precision}
    assert (graph.name, graph.outputs[0].shape, graph.uncounted) == (name, (3, 10), ())


@pytest.mark.parametrize("name", TRAINED_NAMES)
def test_the_docs_give_what_the_reference_scores(name):
    network, precision = name.rsplit("-", 1)
    row = re.search(rf"^\| `{network}` \|(.*)\|$", PAGE.read_text(), re.MULTILINE)[1].split("|")
    cell = row[2 + ["fp32", "int8", "ternary", "binary"].index(precision)]
    assert 100 * accuracy(reference_scores(name), DATA.labels, 1)[0] == pytest.approx(float(cell), abs=0.11)
    assert int(row[0].replace(",", "")) == load_model(name).macs


@pytest.mark.parametrize("name", TRAINED_NAMES)
def test_native_scores_what_the_reference_scores(name):
    spec = ModelSpec(name, batch=48)  # leaves a partial batch
    scores = DATA.outputs(feeds(spec), open_session(open_backend("native"), spec).run)
    # A value within rounding of a quantizer's step may fall on either side of it.
    assert agreement(scores, reference_scores(name)) >= (DATA.count - 2) / DATA.count


@pytest.mark.parametrize(("name", "hits"), [("TFC_1W1A", 9296), ("TFC_1W2A", 9474), ("TFC_2W2A", 9660)])
def test_mnist_gives_the_known_accuracy_of_outside_models(name, hits):
    spec = ModelSpec(str(shared_file(f"models/qonnx_zoo/{name}.onnx")), batch=500)
    mnist = load_dataset(shared_file("mnist"))
    scores = mnist.outputs(feeds(spec), Reference(spec, 0).outputs)
    assert top_hits(scores, mnist.labels) == pytest.approx(hits, abs=5)
