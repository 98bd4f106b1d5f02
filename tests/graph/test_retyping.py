import pytest

from tierbench.errors import InputError
from tierbench.graph.retyping import retype
from tierbench.models.spec import load_model
from tierbench_kernels.precision import NETWORK_PRECISIONS


@pytest.mark.parametrize("precision", NETWORK_PRECISIONS)
@pytest.mark.parametrize("name", ["resnet18", "cnv", "lstm"])
def test_counts_stay_and_widths_change(name, precision):
    original, types = load_model(name), NETWORK_PRECISIONS[precision]
    graph = retype(original, precision)
    assert (graph.macs, graph.weights) == (original.macs, original.weights)
    products = [layer for layer in graph.layers if layer.macs]
    assert {work.problem.precision for layer in products for work in layer.work} == {precision}
    assert {layer.inputs[0].bits for layer in products} == {types.activations.bits}
    stored_bits = 8 * sum(value.dense_bytes for layer in products for value in layer.matrices)
    assert stored_bits == graph.weights * types.weights.bits


@pytest.mark.parametrize("precision", NETWORK_PRECISIONS)
def test_an_activation_among_the_operands_is_still_found_among_the_inputs(precision):
    def activations(graph):
        return [[value in layer.inputs for value in layer.operands] for layer in graph.layers]

    original = load_model("resnet18")
    assert activations(retype(original, precision)) == activations(original)


def test_bytes_of_a_layer():
    first, *_, last = retype(load_model("mlp"), "int4-int8").layers
    assert (first.weight_bytes, first.activation_bytes) == (784 * 2048 // 2 + 4 * 2048, 784 + 2048)
    assert last.activation_bytes == 2048 + 4 * 10


def test_a_float_form_of_a_quantized_network_has_no_quantizers():
    graph = retype(load_model("cnv"), "fp32")
    assert {layer.kind for layer in graph.layers if "Quant" in layer.operator} == {"view"}


def test_token_ids_keep_their_type_and_attention_has_no_weights_to_narrow():
    graph = retype(load_model("bert-base"), "ternary-int8")
    assert {value.bits for value in graph.inputs} == {64}
    kinds = {(bool(layer.weights), layer.precision) for layer in graph.layers if layer.macs}
    assert kinds == {(True, "ternary-int8"), (False, "int8")}


def test_an_unknown_precision_lists_the_known():
    with pytest.raises(InputError, match=r"--precision.*'int3'.*ternary"):
        retype(load_model("mlp"), "int3")
