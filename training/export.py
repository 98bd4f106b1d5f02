"""Writes a trained network as ONNX: plain for fp32, QDQ for int8, and QONNX for ternary and binary."""

import tempfile
from pathlib import Path

import numpy as np
import onnx
from classifiers import CLASSES, Block

from tierbench.models.builder import NetworkBuilder
from tierbench_kernels.precision import Array

# isort: split
from onnxruntime import quantization  # after tierbench, which turns its telemetry off


def export(blocks: list[Block], *, folded: bool = False) -> onnx.ModelProto:
    """`folded` puts each batch norm into the weights before it, as they must be for quantizing to int8."""
    net, precision = NetworkBuilder(), blocks[0].precision
    x: str = net.input("x", 1, 28, 28) if blocks[0].kernel else net.input("x", 28 * 28)
    if precision != "fp32":
        x = net.qonnx_quant(x, scale=1 / 255, bits=8, signed=False)
    for index, block in enumerate(blocks):
        net.scope = f"conv{index}" if block.kernel else f"fc{index}"
        if index and blocks[index - 1].kernel and not block.kernel:
            x = net.node("Flatten", x)
        x = _folded_layer(net, x, block) if folded else _layer(net, x, block)
        if not block.last:
            x = net.node("Relu", x) if precision == "fp32" else _low_bit(net, x, precision)
        if block.pooled:
            x = net.node("MaxPool", x, kernel_shape=[2, 2], strides=[2, 2])
    return net.output(x, CLASSES).outline()


def export_int8(blocks: list[Block], images: Array) -> onnx.ModelProto:
    """ONNX Runtime's static quantization of an fp32 network, calibrated on `images`."""
    pixels = images.reshape(-1, *((1, 28, 28) if blocks[0].kernel else (28 * 28,)))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        quantization.quantize_static(
            export(blocks, folded=True),
            path,
            _OneBatch((pixels / 255).astype(np.float32)),
            activation_type=quantization.QuantType.QUInt8,
            per_channel=True,
            reduce_range=True,  # 7-bit weights, which no runtime saturates on a processor without VNNI
        )
        return onnx.load(path)


class _OneBatch:
    def __init__(self, x: Array) -> None:
        self._feeds = iter([{"x": x}])

    def get_next(self) -> dict[str, Array] | None:
        return next(self._feeds, None)


def _layer(net: NetworkBuilder, x: str, block: Block) -> str:
    if block.precision == "fp32":
        weights: str = net.constant(block.weights().detach().numpy())
    else:  # QONNX quantizes floats, which would take four times the space
        stored = net.constant(block.weights().detach().numpy(), np.int8)
        weights = _low_bit(net, net.node("Cast", stored, to=onnx.TensorProto.FLOAT), block.precision)
    norm = block.norm
    statistics = (norm.weight, norm.bias, norm.running_mean, norm.running_var)
    return net.node(
        "BatchNormalization",
        _product(net, block, x, weights),
        *(net.constant(values.detach().numpy()) for values in statistics),
        name="norm",
        epsilon=norm.eps,
    )


def _folded_layer(net: NetworkBuilder, x: str, block: Block) -> str:
    norm = block.norm
    scale = norm.weight / (norm.running_var + norm.eps).sqrt()
    weights = block.latent * scale.reshape(-1, *[1] * (block.latent.dim() - 1))
    bias = norm.bias - norm.running_mean * scale
    return _product(net, block, x, *(net.constant(values.detach().numpy()) for values in (weights, bias)))


def _product(net: NetworkBuilder, block: Block, *operands: str) -> str:
    if block.kernel:
        return net.node("Conv", *operands, kernel_shape=[block.kernel] * 2, strides=[block.stride] * 2)
    return net.node("Gemm", *operands, transB=1)


def _low_bit(net: NetworkBuilder, x: str, precision: str) -> str:
    if precision == "binary":
        return net.qonnx_sign(x, net.constant(1), "sign")
    return net.qonnx_quant(x, scale=1, bits=2)
