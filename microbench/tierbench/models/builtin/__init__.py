"""Well-known networks, generated with seeded weights so that nothing needs downloading."""

from typing import TYPE_CHECKING

from tierbench.errors import InputError
from tierbench.models.generic import family_of, generic_network

if TYPE_CHECKING:
    import onnx

    from tierbench.models.builder import NetworkBuilder

# Each is a function of `networks`, with underscores for the dashes.
BUILTIN_NAMES = (
    *("resnet18", "resnet50", "mobilenet-v1", "mobilenet-v2", "googlenet", "vgg16", "alexnet", "cnv", "mlp"),
    *("bert-base", "lstm", "bitnet-decode"),
)


def builtin_network(name: str) -> "NetworkBuilder":
    from tierbench.models.builtin import networks  # imports onnx, which is slow

    if family_of(name):
        return generic_network(name)
    if name not in BUILTIN_NAMES:
        raise InputError(f"{name!r} is not a built-in network; choose from {', '.join(BUILTIN_NAMES)}")
    network: NetworkBuilder = getattr(networks, name.replace("-", "_"))()
    return network


def builtin_model(name: str, seed: int = 0) -> "onnx.ModelProto":
    """A built-in network as ONNX, with random weights scaled to keep its activations near unit size."""
    model = builtin_network(name).model(seed)
    model.graph.name = name
    return model
