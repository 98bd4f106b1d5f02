"""The search's promises that need no timing: MACs, validity, repeatability and plain warnings."""

import math
from collections import Counter
from dataclasses import replace
from functools import cache

import onnx
import pytest

from tierbench.errors import InputError
from tierbench.features.proxy.chains import is_representable, resized, unread_steps, width_of
from tierbench.features.proxy.costs import OTHER_CLUSTER, clusters_of
from tierbench.features.proxy.layers import FusedLayer, LayerCount, Statistics
from tierbench.features.proxy.onnx_layers import build
from tierbench.features.proxy.search import search
from tierbench.features.proxy.workload import statistics_of
from tierbench.models.builtin import BUILTIN_NAMES
from tierbench.models.spec import load_model

CLASSIC = ("alexnet", "vgg16", "googlenet")
LANGUAGE = ("bert-base", "lstm", "mobilenet-v2")


@cache
def workload(models, weight=1):
    return statistics_of([(load_model(model), weight) for model in models])


@cache
def design(models):
    return search(workload(models), generations=6)


def dense(rows, depth, columns, runs=1, precision="fp32"):
    layer = FusedLayer(
        "MatMul",
        "gemm",
        ((rows, depth),),
        (rows, columns),
        precision,
        macs=rows * depth * columns,
        weight_bytes=4 * depth * columns,
        activation_bytes=4 * rows * (depth + columns),
    )
    return LayerCount(layer, runs, runs, footprint_bytes=runs * layer.weight_bytes)


def macs_by_cluster(statistics, clusters):
    macs = Counter()
    for counted in statistics.counts:
        macs[clusters.name_of(counted.layer)] += counted.runs * counted.layer.macs
    return +macs


@pytest.mark.parametrize("models", [CLASSIC, LANGUAGE], ids=["classic", "language"])
def test_the_file_has_each_clusters_macs_in_proportion(models, tmp_path):
    onnx.save(build(design(models), 0), path := tmp_path / "proxy.onnx")
    clusters = clusters_of(workload(models))
    wanted = macs_by_cluster(workload(models), clusters)
    made = macs_by_cluster(statistics_of([(load_model(path), design(models).scale)]), clusters)
    assert design(models).scale == pytest.approx(10)
    assert made == pytest.approx(wanted, rel=0.03)
    assert made.total() == pytest.approx(wanted.total(), rel=0.01)


@pytest.mark.parametrize("models", [CLASSIC, LANGUAGE], ids=["classic", "language"])
def test_every_step_leads_to_the_one_output(models):
    steps = design(models).steps
    assert unread_steps(steps) == [len(steps) - 1]
    for index, step in enumerate(steps):
        for source, shape in zip(step.sources, (*step.layer.inputs, step.layer.output), strict=False):
            if source is not None:
                assert source < index
                assert math.prod(steps[source].layer.output) == math.prod(shape)


def test_slow_layers_with_few_macs_are_kept_in_proportion():
    def amounts(pairs):
        lrn = sum(runs * math.prod(layer.output) for layer, runs in pairs if layer.operator == "LRN")
        return lrn, sum(runs * layer.weight_bytes for layer, runs in pairs)

    made = amounts([(step.layer, 10) for step in design(CLASSIC).steps])
    wanted = amounts([(counted.layer, counted.runs) for counted in workload(CLASSIC).counts])
    assert made == pytest.approx(wanted, rel=0.25)


def test_aligned_channels_stay_aligned():
    convs = [step.layer for step in design(CLASSIC).steps if step.layer.kind == "conv"]
    assert sum(layer.macs for layer in convs if layer.output[1] % 16) < 0.05 * sum(
        layer.macs for layer in convs
    )


def test_a_seed_gives_one_design_and_another_seed_another():
    first, again, other = (search(workload(("resnet18",)), seed=seed, generations=1) for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize("model", [name for name in BUILTIN_NAMES if name != "yolo-n"])  # it has Splits
def test_a_product_resized_to_its_own_sizes_is_itself(model):
    for layer in (counted.layer for counted in workload((model,)).counts):
        assert is_representable(layer)
        if layer.macs:
            assert resized(layer, layer.inputs[0], width_of(layer)) == layer


def test_clusters_part_precisions_and_intensities_and_merge_the_small():
    counts = (
        dense(512, 1024, 1024),
        dense(16, 1024, 1024, runs=20),
        dense(512, 1024, 512, precision="int8"),
        dense(1, 64, 64),
        dense(1, 64, 64, precision="int8"),
    )
    clusters = clusters_of(Statistics(counts))
    names = [clusters.name_of(counted.layer) for counted in counts]
    assert names == ["gemm, from 8 op/B", "gemm, under 8 op/B", "gemm int8", OTHER_CLUSTER, OTHER_CLUSTER]


def test_a_tiny_workload_is_called_too_small():
    assert any("too small" in note for note in search(Statistics((dense(8, 8, 8),)), generations=1).warnings)
    assert design(CLASSIC).warnings == ()


def test_weights_that_would_fit_a_cache_are_pointed_out():
    (note,) = search(Statistics((dense(1, 2048, 2048, runs=8),)), generations=1).warnings
    assert "a shared cache" in note


def test_heavy_weights_never_make_a_proxy_larger_than_the_models():
    made = search(workload(("mlp",), 1000), generations=1)
    assert made.scale == pytest.approx(1000)
    assert any("running each model once" in note for note in made.warnings)


def test_an_operator_that_cannot_be_written_is_left_out_and_listed():
    known = dense(64, 512, 512, runs=20)
    unknown = replace(
        known, layer=FusedLayer("TopK", "pool", ((64, 512),), (64, 5), activation_bytes=1 << 17)
    )
    assert search(Statistics((known, unknown)), generations=1).omitted == (unknown.layer,)
    with pytest.raises(InputError, match="only TopK"):
        search(Statistics((unknown,)))


def test_a_workload_of_too_few_layers_is_pointed_out():
    assert any("too few layers" in note for note in search(workload(("lstm",)), generations=2).warnings)
