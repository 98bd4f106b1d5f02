import hashlib

import pytest

from tierbench.models.builder import NetworkBuilder
from tierbench.models.builtin import builtin_network

# Saved results, profiles and kits refer to these networks by name and digest.
HASHES = """
    resnet18=536423f6 resnet50=c195297e mobilenet-v1=057a335f mobilenet-v2=0bc37808 googlenet=1d252c02
    vgg16=2acf2fd3 alexnet=2fe978db cnv=76558ec7 mlp=52633ae3 bert-base=ba3f3868 lstm=61dc2366
    bitnet-decode=2f475101 generic-binary-7=2a4fd0c4 generic-branches-7=a876f1b7
    generic-cached-7=2a74a8b0 generic-deep-7=211a1891 generic-dense-7=d93d6b3b
    generic-elementwise-7=bc87533a generic-grouped-7=2ef26e64 generic-int8-7=951e7b5c
    generic-large-7=999b3718 generic-medley-7=315c0bb4 generic-movement-7=ba37016d
    generic-pairs-7=87c8e91a generic-phrases-7=ce99bc6c generic-pointwise-7=18455109
    generic-pools-7=5321e5b5 generic-rarepairs-7=f2c3d8d8 generic-recurrent-7=1d70077a
    generic-residual-7=1ec4906f generic-separable-7=ff36f4fa generic-signal-7=9e6de8d3
    generic-spatial-7=4ef0a2e6 generic-stem-7=b9455850 generic-ternary-7=8b27bda6
    generic-tiny-7=5af0ee8b generic-tower-7=7f454afa generic-transformer-7=2a8229bc
    generic-wide-7=d5bb7aac
"""


@pytest.mark.parametrize("entry", HASHES.split())
def test_a_name_gives_the_graph_that_saved_files_refer_to(entry):
    name, expected = entry.split("=")
    assert hashlib.sha256(builtin_network(name).outline().SerializeToString()).hexdigest()[:8] == expected


def test_a_tensor_knows_its_shape_with_named_axes_at_their_defaults():
    net = NetworkBuilder(side=9)
    x = net.qonnx_quant(net.input("x", 3, "side", "side"), 1, 8)
    y = net.pool("MaxPool", net.convolution(x, 4, (3, 3), 1, bias=True, gain=1), 2, ceil=True)
    assert (y.shape, y.channels, y.side, y.size) == ((1, 4, 4, 4), 4, 4, 64)
    assert net.reshape(y, 0, -1).shape == (1, 64)
