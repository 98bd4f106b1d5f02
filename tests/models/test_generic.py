import itertools
from collections import Counter

import numpy as np
import onnx
import pytest

from tierbench.errors import InputError
from tierbench.models.builtin import builtin_network
from tierbench.models.feeds import generated_inputs
from tierbench.models.generic import FAMILIES, QUANTIZED_FAMILIES, family_of, generic_names, kit_names
from tierbench.models.generic.sampling import Sampler
from tierbench.models.spec import ModelSpec, load_model
from tierbench.runtimes.reference import Reference


def names(count, *arguments):
    return list(itertools.islice(generic_names(*arguments), count))


@pytest.fixture(scope="module")
def graphs():
    return [load_model(name) for name in names(230) if family_of(name) not in ("medley", "phrases")]


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_is_valid_onnx_with_finite_varied_outputs(family):
    number = int(family.endswith(("long", "stack")))  # the smallest of their sizes
    spec = ModelSpec(f"generic-{family}-{number}")
    if family not in ("binary", "ternary"):  # which are QONNX
        onnx.checker.check_model(builtin_network(spec.model).model(0))
    (output,) = Reference(spec).outputs(generated_inputs(spec))
    assert output.shape == spec.graph().outputs[0].shape
    assert np.isfinite(output).all() and output.std() > 0


def test_a_name_always_gives_the_same_network():
    first, other, again = (builtin_network(f"generic-tiny-{number}").model(0) for number in (3, 4, 3))
    assert first == again != other
    assert [Sampler("tierbench").size(1, 1000) for _ in "12"] == [568] * 2


def test_seeds_share_no_network_and_an_early_stop_misses_no_family():
    assert set(names(500, 0)).isdisjoint(names(500, 1))
    assert set(map(family_of, names(45))) == set(FAMILIES) - {*QUANTIZED_FAMILIES, "tower"}
    in_int8 = {family for family, precision in QUANTIZED_FAMILIES.items() if precision == "int8"}
    assert set(map(family_of, names(100, 0, "int8"))) & set(QUANTIZED_FAMILIES) == in_int8
    assert set(map(family_of, names(45, 0, "binary"))) & set(QUANTIZED_FAMILIES) == {"binary"}


@pytest.mark.parametrize("name", ["generic-nothing-1", "generic-stem", "generic-stem--1", "generic-stem-٣"])
def test_other_names_are_not_generic(name):
    assert family_of(name) is None
    with pytest.raises(InputError, match="neither a file nor a built-in"):
        load_model(name)


def test_they_cover_every_class_of_kernel(graphs):
    assert not any(graph.uncounted for graph in graphs)
    operators = Counter(layer.operator for graph in graphs for layer in graph.layers)
    wanted = """Conv ConvTranspose Gemm MatMul LSTM GRU RNN MaxPool AveragePool GlobalAveragePool ReduceMean
        BatchNormalization LayerNormalization LRN Softmax Gelu Erf Sigmoid HardSwish Clip Sum Concat Transpose
        Slice Split Pad Resize Gather"""
    assert [name for name in wanted.split() if not operators[name]] == []
    convs = [layer.work[0].problem for graph in graphs for layer in graph.layers if layer.operator == "Conv"]
    for holds in (
        lambda conv: conv.channels == 3,
        lambda conv: conv.groups == conv.channels > 1,
        lambda conv: 1 < conv.groups < conv.channels,
        lambda conv: conv.filters % 4,
        lambda conv: conv.batch > 1,
        lambda conv: conv.stride == (2, 2),
        lambda conv: max(conv.dilation) > 1,
        lambda conv: min(conv.height, conv.width) == 1 < max(conv.kernel),
    ):
        assert sum(map(bool, map(holds, convs))) >= 5


def test_their_weights_run_from_the_nearest_cache_to_main_memory(graphs):
    octaves = {(4 * graph.weights).bit_length() for graph in graphs}
    assert octaves >= set(range(15, 28))


def test_a_binary_network_starts_as_real_ones_do():
    precisions = [layer.precision for layer in load_model("generic-binary-1").layers if layer.macs]
    assert precisions[0] == "ternary-int8"
    assert set(precisions[1:]) == {"binary"}


def test_a_kit_starts_evenly_and_stays_small():
    kit = kit_names()
    assert len(set(kit)) == len(kit) > 300
    assert set(map(family_of, kit[:110])) == set(map(family_of, kit))
    assert all(4 * load_model(name).weights < 12e6 for name in kit[:26])
