"""Well-known networks, generated with seeded weights so that nothing needs downloading."""

from typing import TYPE_CHECKING

from tierbench.models.generic import family_of, generic_network

if TYPE_CHECKING:
    from tierbench.models.builder import NetworkBuilder

# Each name, with underscores for its dashes, is a function in networks.py.
BUILTIN_NAMES = (
    *("resnet18", "resnet50", "mobilenet-v1", "mobilenet-v2", "googlenet", "vgg16", "alexnet", "cnv", "mlp"),
    *("bert-base", "lstm", "bitnet-decode", "vit-base", "yolo-n"),
)


def builtin_network(name: str) -> "NetworkBuilder":
    """Builds the network with a built-in or generic name. Random weights keep its activations near 1."""
    from tierbench.models.builtin import networks  # imports onnx, which is slow

    if family_of(name):
        return generic_network(name)
    network: NetworkBuilder = getattr(networks, name.replace("-", "_"))()
    return network
