"""What the rules for convolution, matrix, attention and recurrent layers have in common."""

from dataclasses import dataclass

from tierbench.graph import Work
from tierbench.models.onnx.tensors import Node, Tensor, UncountableError
from tierbench_kernels.precision import precision_for
from tierbench_kernels.problem import GemmProblem

_INT8_ACCURACY = 4  # the level at which MatMulNBits rounds its activations to int8


@dataclass(frozen=True)
class Products:
    """A node's multiply-accumulates."""

    precision: str
    work: tuple[Work, ...]
    matrices: tuple[Tensor, ...]  # its weights, be they constant or not
    direct: bool = False  # one problem's result is the node's output, so that an epilogue can act on it
    channel_axis: int | None = None  # the output axis that matches the last axis of that result


def product_precision(node: Node, activations: Tensor, weights: Tensor) -> str:
    return precision_for("int8" if quantizes_input(node) else activations.element, weights.element)


def quantizes_input(node: Node) -> bool:
    if node.operator.startswith("MatMulNBits"):
        return node.attributes.get("accuracy_level") == _INT8_ACCURACY
    return node.operator.startswith("DynamicQuantize")


def gemm(
    precision: str, *, m: int, n: int, k: int, batch: int = 1, constant: bool = True, calls: int = 1
) -> tuple[Work, ...]:
    """No work at all where an axis is empty, as that of a language model's first cache is."""
    if min(m, n, k, batch, calls) < 0:
        raise UncountableError("its attributes give it a negative size")
    if 0 in (m, n, k, batch, calls):
        return ()
    return (Work(GemmProblem(precision=precision, m=m, n=n, k=k, batch=batch, constant=constant), calls),)
