from dataclasses import replace

import numpy as np
import onnxruntime
import pytest

from decoder_configs import LLAMA, LLAMA_70B, SMALL, saved
from saved_specs import library_model
from tierbench.errors import InputError
from tierbench.features.fleet.jobs import model_upload
from tierbench.graph.retyping import retype
from tierbench.models.decoders import read_architecture
from tierbench.models.decoders.forward_pass import read_pass
from tierbench.models.feeds import generated_inputs
from tierbench.models.onnx import read_trace
from tierbench.models.spec import ModelSpec, load_model


@pytest.mark.parametrize("name", ["qwen2", "qwen3", "gpt2"])
@pytest.mark.parametrize("dims", [{"sequence": 9}, {"past": 9}])
def test_copied_blocks_equal_traced_ones(name, dims, tmp_path):
    request = read_pass(saved(tmp_path, SMALL[name]), {}, dims)
    traced = read_trace(request.source(), {}, {}, 2).graph()
    assert replace(request.graph(2), digest=traced.digest, family=traced.family, weights_only=False) == traced


def test_the_digest_tells_depths_and_sizes_apart(tmp_path):
    path = saved(tmp_path, LLAMA)
    graphs = [load_model(path, dims=dims) for dims in ({}, {"blocks": 2}, {"past": 1}, {"batch": 2})]
    assert len({graph.digest for graph in graphs}) == 4
    assert graphs[3].family == graphs[0].family != graphs[1].family


@pytest.mark.parametrize(
    ("precision", "head"), [("int8", "int8"), ("int4-int8", "int4-int8"), ("ternary-int8", "int8")]
)
def test_integers_reach_only_the_weight_products(precision, head, tmp_path):
    path = saved(tmp_path, LLAMA)
    graph = load_model(path, dims={"past": 9})
    narrow = retype(graph, precision)
    assert [layer.precision for layer in narrow.layers if layer.matrices] == [precision] * 21 + [head]
    assert {layer.precision for layer in narrow.layers if not layer.matrices} == {"fp32"}
    assert (narrow.macs, narrow.inputs, narrow.outputs) == (graph.macs, graph.inputs, graph.outputs)
    assert sum(layer.operator == "QuantizeLinear" for layer in narrow.layers) == 3 * 4 + 1
    stored = {
        v for layer in narrow.layers for v in (*layer.matrices, *layer.constants) if "weights" in v.name
    }
    assert (
        sum(value.dense_bytes for value in stored)
        == read_architecture(path).converted(precision).weight_bytes
    )


def test_half_floats_reach_the_cache_too(tmp_path):
    graph = retype(load_model(saved(tmp_path, LLAMA), dims={"past": 9}), "bf16")
    assert {value.element for value in graph.outputs} == {"bf16"}


@pytest.mark.parametrize(("name", "retyped"), [("gpt2", None), ("qwen2", None), ("llama", "int8")])
def test_it_runs_with_seeded_weights(name, retyped, tmp_path):
    spec = ModelSpec(str(saved(tmp_path, SMALL[name])), dims=(("past", 9),), batch=2, retyped=retyped)
    model = library_model(spec)
    feeds = {value.name: x for value, x in zip(model.graph.input, generated_inputs(spec), strict=True)}
    results = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)
    assert [each.shape for each in results] == [value.shape for value in spec.graph().outputs]
    assert 0.3 < np.std(results[0]) < 3
    dequantized = {node.output[0] for node in model.graph.node if node.op_type == "DequantizeLinear"}
    integer = [n for n in model.graph.node if n.op_type == "MatMul" and set(n.input) <= dequantized]
    assert len(integer) == (22 if retyped else 0)


def test_a_large_model_is_counted_but_not_made_into_one_file(tmp_path):
    spec = ModelSpec(str(saved(tmp_path, LLAMA_70B)), dims=(("sequence", 131072),), batch=64)
    assert spec.graph().uncounted == ()
    with pytest.raises(InputError, match="at most 2 GiB"):
        library_model(spec)


def test_past_the_longest_context(tmp_path):
    assert "65 tokens exceed" in load_model(saved(tmp_path, LLAMA), dims={"past": 64}).notes[-1]
    with pytest.raises(InputError, match="65 tokens exceed its longest context, 64"):
        load_model(saved(tmp_path, SMALL["gpt2"]), dims={"past": 64})


@pytest.mark.parametrize(
    "dims", [{"sequence": 0}, {"past": -1}, {"past": 2**40}, {"blocks": 4}, {"logits": 65}, {"length": 1}]
)
def test_sizes_that_make_no_pass(dims, tmp_path):
    with pytest.raises(InputError, match=f"--dim .*{next(iter(dims))}"):
        load_model(saved(tmp_path, LLAMA), dims=dims)


def test_a_config_travels_to_a_fleet_under_its_name(tmp_path):
    path = saved(tmp_path / "tiny", LLAMA)
    shipment = model_upload(str(path.parent), None, "0")
    assert shipment.name.endswith("tiny.json") and shipment.files == {shipment.name: path}
