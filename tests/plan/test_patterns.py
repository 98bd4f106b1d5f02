import pytest

from onnx_text import graph
from tierbench.models.spec import load_model
from tierbench.plan.patterns import find_attention, find_functions, internal_tensors, merge


def test_only_a_known_wiring_becomes_one_layer():
    graphs = [load_model(f"generic-phrases-{number}") for number in range(6)]
    found = {pattern.spelling: (each, pattern) for each in graphs for pattern in find_functions(each)}
    assert {pattern.merged.operator for _, pattern in found.values()} == {"Gelu"}
    assert len(found) == 3
    spelling, (source, pattern) = found.popitem()
    merged = merge(source, find_functions(source, [spelling])).layers
    assert pattern.merged in merged and not any(part in merged for part in pattern.parts)
    assert set(pattern.parts) <= set(merge(source, find_functions(source, found)).layers)


@pytest.mark.parametrize(("outputs", "operators"), [("float[] y", ["Swish"]), ("float[] y, float[] s", [])])
def test_a_function_is_merged_only_if_nothing_else_reads_its_parts(outputs, operators):
    source = graph(f"(float[4,8] x) => ({outputs}) {{ s = Sigmoid(x) y = Mul(x, s) }}")
    assert [pattern.merged.operator for pattern in find_functions(source)] == operators


def test_attention_is_one_layer_that_never_stores_its_scores():
    bert = load_model("bert-base")
    merged = merge(bert, find_attention(bert))
    assert sum(layer.kind == "attention" for layer in merged.layers) == 12
    assert merged.macs == bert.macs
    softmaxes = [layer for layer in bert.layers if layer.operator == "Softmax"]
    assert {value.name for each in softmaxes for value in (*each.inputs, *each.outputs)} <= internal_tensors(
        bert
    )
