from dataclasses import replace

import pytest

from tierbench.measure.records.layers import places
from tierbench.models.spec import load_model


def members(graph, level):
    """The number of products in each block or stage."""
    found, counts = places(graph), {}
    for layer in graph.layers:
        if layer.macs and (name := getattr(found[layer.name], level)):
            counts[name] = counts.get(name, 0) + 1
    return counts


def renamed(graph, name):
    layers = (replace(layer, name=name(index, layer.name)) for index, layer in enumerate(graph.layers))
    return replace(graph, layers=tuple(layers))


def test_names_give_blocks_and_stages():
    graph = load_model("resnet18")
    assert members(graph, "stage") == {"layer1": 4, "layer2": 5, "layer3": 5, "layer4": 5}
    assert members(graph, "block")["layer2.0"] == 3


@pytest.mark.parametrize(
    ("pattern", "block", "stage"),
    [
        ("/encoder/layer.{}/attention/output.0/{}", "encoder/layer.1", "encoder/layer"),
        ("/layer1/layer1.{}/conv1/{}", "layer1/layer1.1", "layer1/layer1"),
        ("model/block{}/inner/{}", "model/block1", None),
    ],
)
def test_exporters_names(pattern, block, stage):
    graph = renamed(load_model("cnv"), lambda index, _: pattern.format(index // 10, index))
    assert places(graph)[graph.layers[10].name] == (block, stage)


@pytest.mark.parametrize("pattern", ["node_{}", "model/conv2d_{}/BiasAdd", "model/all/node{}"])
def test_structure_speaks_where_names_say_nothing(pattern):
    graph = renamed(load_model("resnet18"), lambda index, _: pattern.format(index))
    assert list(members(graph, "block").values()) == [2, 2, 3, 2, 3, 2, 3, 2]
    assert list(members(graph, "stage").values()) == [1, 4, 5, 5, 5]


def test_a_mask_that_every_layer_reads_does_not_hide_the_blocks():
    graph = renamed(load_model("bert-base"), lambda index, _: f"node_{index}")
    assert len(members(graph, "block")) == 24
