"""Writes a proxy's design as a plain ONNX model with seeded random weights, one fused layer at a time."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx

from tierbench.features.proxy import layers
from tierbench.features.proxy.builder import (
    FLOAT_TYPES,
    Activation,
    ProxyBuilder,
    check_size,
    coarse_round,
    rms,
)
from tierbench.features.proxy.layers import Design, FusedLayer, Step, Window
from tierbench.models.builder import GATES
from tierbench_kernels.precision import FORMATS, PRECISIONS, Array, Precision
from tierbench_kernels.problem import Shape

_EPILOGUE_ORDER = ("BatchNormalization", "Scale", "Bias", "Residual", "Relu", "Clip", "Quantize")
_MULTI_INPUT = layers.BINARY | {"Attention", "Concat", "MatMul", "Where"}
_KEEP_QPARAMS = layers.MOVEMENTS - {"Resize"} | {"MaxPool", "GlobalMaxPool", "ReduceMax", "ReduceMin"}
# The largest input that leaves an operator's results clear of overflow and of denormals, with room to spare.
_MAX_INPUT_BY_OPERATOR = {
    **dict.fromkeys(("Softmax", "Sigmoid", "Softplus", "Swish", "Mish"), 32.0),
    **dict.fromkeys(("Mul", "Pow", "MatMul", "Attention", "RMSNormalization", "ReduceSumSquare"), 64.0),
    "Exp": 6.0,
}
_MAX_INPUT = 1024.0
_MIN_INPUT = 1 / 4096
_MAX_SCORE = 16.0  # a softmax gives denormals once scores lie 87 apart
_STATE_GAIN = 0.5  # under 1, so that a recurrence settles
_POSITIVE_ONLY = ("Log", "Reciprocal", "Sqrt")
_MIN_TABLE_ROWS = 1024
_CONSTANT_VECTORS_BY_PART = {"Bias": 1, "Scale": 1, "BatchNormalization": 4}


def build(design: Design, seed: int = 0) -> onnx.ModelProto:
    """Builds the model, which has the same bytes for the same design and seed.

    Raises InputError if it needs over 2 GB of weights.
    """
    steps = [_data_operands_only(step) for step in design.steps]
    check_size(sum(_stored_bytes(step.layer) for step in steps))
    last_readers = {source: index for index, step in enumerate(steps) for source in step.sources}
    net, results = ProxyBuilder(seed), dict[int, Activation]()
    for index, step in enumerate(steps):
        sources = [None if each is None else results[each] for each in step.sources]
        reader = _precision(steps[last_readers.get(index, index)].layer)
        net.reader_integer_type = "ternary" if reader.activations.name == "ternary" else "int8"
        results[index] = _write_layer(
            net, _in_source_type(step.layer, sources) if step.glue else step.layer, sources
        )
        if index not in last_readers:
            net.add_output(results[index])
        results = {each: tensor for each, tensor in results.items() if last_readers.get(each, 0) > index}
        net.free_values_except(results.values())
    return net.finish_model()


def _data_operands_only(step: Step) -> Step:
    """Drops the operands that are only indices, sizes, scales or bounds; the proxy supplies its own."""
    layer = step.layer
    if layer.operator in _MULTI_INPUT:
        return step
    n_inputs = 0 if _is_lookup(layer) else 1
    sources = step.sources[:n_inputs] + step.sources[len(layer.inputs) :]
    return replace(step, layer=replace(layer, inputs=layer.inputs[:n_inputs]), sources=sources)


def _stored_bytes(layer: FusedLayer) -> int:
    """Returns the size of the weights in the file, where a weight of under 8 bits takes a whole byte."""
    return layer.weight_bytes * max(8 // FORMATS[layer.precision].weights.bits, 1)


def _in_source_type(glue: FusedLayer, sources: Sequence[Activation | None]) -> FusedLayer:
    """Gives a joining layer its inputs' float type, since a Cast would cost more than the layer itself."""
    elements = {x.element for x in sources if x}
    return replace(glue, precision=elements.pop()) if elements in ({"fp16"}, {"bf16"}) else glue


def _precision(layer: FusedLayer) -> Precision:
    return PRECISIONS[layers.SUBSTITUTE_PRECISIONS.get(layer.precision, layer.precision)]


def _write_layer(net: ProxyBuilder, layer: FusedLayer, sources: Sequence[Activation | None]) -> Activation:
    element = _precision(layer).activations.name
    net.element = element if element in FLOAT_TYPES else "fp32"
    net.opset = max(net.opset, 22 if element == "bf16" else 0)  # opset 22 is the first with bf16 convolutions
    if _is_lookup(layer):
        y = Activation(_lookup(net, layer), net.element)
    else:
        operands = [_operand(net, layer, sources[index], shape) for index, shape in enumerate(layer.inputs)]
        y = _write_operator(net, layer, operands)
    if math.prod(net.shape(y.name)) != math.prod(layer.output):
        raise ValueError(f"{layer} gives {net.shape(y.name)}")
    for part in _remaining_epilogue(layer):
        if part == "Quantize":
            return net.quantized(net.in_fp32(y), net.reader_integer_type)
        added = (
            _residual(net, y.name, sources[-1])
            if part == "Residual"
            else _epilogue_part(net, layer, part, y.name)
        )
        y = Activation(added, net.element)
    return y


def _operand(net: ProxyBuilder, layer: FusedLayer, source: Activation | None, shape: Shape) -> Activation:
    """Returns the source, or else a new input, in the shape and type that the layer reads."""
    element = "fp32" if layer.is_dynamic_int8 else _precision(layer).activations.name
    if layer.window and _is_1d(layer):
        shape = (*shape[:2], shape[3])
    elif layer.operator == "MatMul" and len(layer.inputs) == 1 and len(shape) == 2:
        shape = _row_shape(layer, net.shape(source.name) if source else ())
    if source is None:
        return net.random_input(shape, element)
    if layer.is_dynamic_int8 and source.integers:
        if net.shape(source.name) == shape:
            return source
        name, integers = net.reshape(source.name, *shape), net.reshape(source.integers, *shape)
        return source._replace(name=name, integers=integers)
    x = net.reshaped(net.as_floats(source), shape)
    return _rescale_into_range(net, layer, net.convert(x, element))


def _rescale_into_range(net: ProxyBuilder, layer: FusedLayer, x: Activation) -> Activation:
    """Rescales values that layers without weights have pushed towards overflow or denormals."""
    if x.element not in FLOAT_TYPES or (layer.macs and len(layer.inputs) == 1):
        return x
    peak = net.max_abs(x.name)
    if not peak or _MIN_INPUT < peak < _MAX_INPUT_BY_OPERATOR.get(layer.operator, _MAX_INPUT):
        return x
    return Activation(net.node("Mul", x.name, net.constant(coarse_round(min(2 / peak, 2**15)))), x.element)


def _write_operator(net: ProxyBuilder, layer: FusedLayer, operands: Sequence[Activation]) -> Activation:
    x = operands[0]
    if layer.operator == "QuantizeLinear":
        return net.quantized(net.in_fp32(x), net.reader_integer_type)
    if layer.operator == "DynamicQuantizeLinear":
        return net.dynamically_quantized(net.in_fp32(x))
    if layer.operator == "DequantizeLinear":
        return Activation(x.name)
    if layer.operator == "Cast":
        net.element = "fp16" if net.element == "fp32" else "fp32"
        return Activation(net.cast(x.name), net.element)
    name = _WRITERS[layer.operator](net, layer, operands)
    copies_values = layer.operator in _KEEP_QPARAMS and not layer.epilogue
    if copies_values and len({each.qparams for each in operands}) == 1:
        return net.requantized(name, x)
    return Activation(name, net.element)


def _remaining_epilogue(layer: FusedLayer) -> Sequence[str]:
    if layer.operator == "Attention":
        return [part for part in layer.epilogue if part not in ("Scale", "Mask")]
    written = "Scale" if layer.is_dynamic_int8 else "Bias" if _has_own_bias(layer) else None
    return sorted((part for part in layer.epilogue if part != written), key=_EPILOGUE_ORDER.index)


def _residual(net: ProxyBuilder, x: str, source: Activation | None) -> str:
    other = net.as_floats(source) if source else net.random_input(net.shape(x), net.element)
    return net.node("Add", x, net.convert(net.reshaped(other, net.shape(x)), net.element).name)


def _epilogue_part(net: ProxyBuilder, layer: FusedLayer, part: str, x: str) -> str:
    """Adds a Bias, Scale, BatchNormalization, Clip or Relu of the layer's epilogue."""
    if part in ("Bias", "Scale"):
        centre = coarse_round(_target_rms(layer) / net.rms(x)) if part == "Scale" else 0
        constant = net.random_near(centre, *_epilogue_shape(net, layer, net.shape(x)))
        return net.node("Mul" if centre else "Add", x, constant)
    if part == "BatchNormalization":
        return _batch_norm(net, x, _target_rms(layer))
    return net.relu6(x) if part == "Clip" else net.node(part, x)


def _target_rms(layer: FusedLayer) -> float:
    """Returns the RMS to give the output. A small residual branch keeps a sum of many blocks from growing."""
    return 0.25 if "Residual" in layer.epilogue else 1.0


# Layers with MACs


def _is_1d(layer: FusedLayer) -> bool:
    """Whether the layer is written in one dimension, for which runtimes have separate kernels."""
    shape, window = layer.inputs[0], layer.window or Window()
    return len(shape) == 4 and shape[2] == window.kernel[0] == layer.output[2] == 1 < shape[3]


def _window_attributes(layer: FusedLayer) -> dict[str, Any]:
    window, first = layer.window or Window(), int(_is_1d(layer))
    attributes = {
        "kernel_shape": window.kernel[first:],
        "strides": window.stride[first:],
        "pads": window.padding[1::2] if first else window.padding,
    }
    return attributes | ({"dilations": window.dilation[first:]} if max(window.dilation) > 1 else {})


def _has_own_bias(layer: FusedLayer) -> bool:
    """Whether the bias is written as part of the Conv or MatMul, and not of the epilogue."""
    weighted = layer.kind in ("conv", "gemm") and len(layer.inputs) == 1
    return weighted and layer.epilogue[:1] == ("Bias",) and not layer.is_dynamic_int8


def _row_shape(layer: FusedLayer, source_shape: Shape) -> Shape:
    """Returns the input shape for a MatMul on constant weights."""
    rows, depth = layer.inputs[0]
    has_int8_bias = layer.precision == "int8" and _has_own_bias(layer)  # ONNX Runtime fuses it only in a Gemm
    if rows == 1 or has_int8_bias or "BatchNormalization" in layer.epilogue:
        return rows, depth
    return source_shape if len(source_shape) > 2 and source_shape[-1] == depth else (1, rows, depth)


def _convolution(net: ProxyBuilder, layer: FusedLayer, operands: Sequence[Activation]) -> str:
    attributes: dict[str, Any] = {**_window_attributes(layer), "group": layer.groups}
    channels, filters, kernel = layer.inputs[0][1], layer.output[1], attributes["kernel_shape"]
    depth = channels // layer.groups * math.prod(kernel)
    if layer.operator == "Conv":
        shape = (filters, channels // layer.groups, *kernel)
        return _layer_with_weights(net, layer, operands[0], shape, depth, attributes)
    window, sides = layer.window or Window(), layer.inputs[0][2:]
    reached = [(side - 1) * window.stride[axis] + window.span(axis) for axis, side in enumerate(sides)]
    attributes["output_padding"] = np.subtract(layer.output[2:], reached).tolist()[-len(kernel) :]
    return _layer_with_weights(
        net, layer, operands[0], (channels, filters // layer.groups, *kernel), depth, attributes
    )


def _matrix_product(net: ProxyBuilder, layer: FusedLayer, operands: Sequence[Activation]) -> str:
    if len(operands) == 2:
        return net.node("MatMul", operands[0].name, operands[1].name)
    depth, width = layer.inputs[0][-1], layer.output[-1]
    return _layer_with_weights(net, layer, operands[0], (depth, width), depth, {})


def _attention(net: ProxyBuilder, layer: FusedLayer, operands: Sequence[Activation]) -> str:
    """Writes attention as PyTorch exports it."""

    def heads(x: Activation, *order: int) -> str:
        batch, tokens, width = net.shape(x.name)
        split = net.reshaped(x, (batch, tokens, layer.groups, width // layer.groups))
        return net.requantized(net.transpose(split.name, *order), x).name

    query, key, value = operands
    scores = net.node("MatMul", heads(query, 0, 2, 1, 3), heads(key, 0, 2, 3, 1))
    peak, scale = net.max_abs(scores), None
    if "Scale" in layer.epilogue or peak > 2 * _MAX_SCORE:
        usual = (layer.inputs[0][2] // layer.groups) ** -0.5
        scale = usual if peak * usual < _MAX_SCORE else coarse_round(_MAX_SCORE / peak)
        scale = min(scale, 0.9)  # a runtime would drop a multiplication by 1
    mask = net.mask((layer.inputs[1][0], 1, 1, layer.inputs[1][1])) if "Mask" in layer.epilogue else None
    probabilities = net.convert(Activation(net.softmax(scores, scale, mask), net.element), value.element)
    return net.merge_heads(net.node("MatMul", probabilities.name, heads(value, 0, 2, 1, 3)), *layer.output)


def _recurrence(net: ProxyBuilder, layer: FusedLayer, operands: Sequence[Activation]) -> str:
    x, precision, directions = operands[0].name, _precision(layer), layer.groups
    features, hidden = layer.inputs[0][2], layer.output[2] // directions
    rows = GATES[layer.operator] * hidden

    def weights(depth: int, gain: float) -> str:
        values = net.random_weights((directions, rows, depth), precision.weights.name)
        return net.add_weights(
            values, coarse_round(gain / math.sqrt(depth) / _sampled_rms(values)), precision
        )

    stored = weights(features, 1 / net.rms(x)), weights(hidden, _STATE_GAIN), net.random(directions, 2 * rows)
    states = net.recurrent(layer.operator, x, *stored, hidden=hidden, directions=directions)
    if directions == 1:
        return net.node("Squeeze", states, net.indices(1))
    return net.merge_heads(states, *layer.output)


def _layer_with_weights(
    net: ProxyBuilder, layer: FusedLayer, x: Activation, shape: Shape, depth: int, attributes: dict[str, Any]
) -> str:
    """Writes a layer with weights that give its output the target RMS, and that a Relu will not all zero."""
    precision = _precision(layer)
    weights = net.random_weights(shape, precision.weights.name)
    trial = net.trial_output(layer.operator, x, weights, **attributes)
    expected_rms = math.sqrt(depth) * net.rms(x.name) * _sampled_rms(weights)
    output_rms = min(max(rms(trial), expected_rms / 2), expected_rms * 4)
    if trial.mean(dtype=np.float64) < -0.3 * output_rms:
        np.negative(weights, out=weights)
    scale = coarse_round(_target_rms(layer) / output_rms)
    if layer.is_dynamic_int8:
        return net.dynamic_int8(layer.operator, x, weights, scale, **attributes)
    matrix = net.add_weights(weights, scale, precision)
    bias = [net.bias(layer.output[1], x, scale, precision)] if _has_own_bias(layer) else []
    if layer.operator == "MatMul" and bias:
        return net.node("Add", net.node("MatMul", x.name, matrix), *bias)
    return net.node(layer.operator, x.name, matrix, *bias, **attributes)


def _sampled_rms(weights: Array) -> float:
    return rms(weights.ravel()[:4096].astype(np.float32))


# Layers without MACs


def _pool(net: ProxyBuilder, layer: FusedLayer, operands: Sequence[Activation]) -> str:
    attributes = {} if layer.operator.startswith("Global") else _window_attributes(layer)
    return net.node(layer.operator, operands[0].name, **attributes)


def _reduction(net: ProxyBuilder, layer: FusedLayer, operands: Sequence[Activation]) -> str:
    shape = layer.inputs[0]
    keeps = len(layer.output) == len(shape)
    axes = layer.axes or [axis for axis, size in enumerate(shape) if not keeps or layer.output[axis] != size]
    # `axes` is empty if only axes of size 1 are reduced, and by default ONNX would then reduce all axes.
    attributes: dict[str, Any] = {"keepdims": int(keeps), "noop_with_empty_axes": None if axes else 1}
    return net.node(layer.operator, operands[0].name, net.indices(*axes), **attributes)


def _norm(net: ProxyBuilder, layer: FusedLayer, operands: Sequence[Activation]) -> str:
    x, shape, operator = operands[0].name, layer.inputs[0], layer.operator
    axis = layer.axes[0] if layer.axes else -1
    if operator == "LRN":
        return net.node(operator, x, size=layer.axes[0] if layer.axes else 5)
    # Older opsets normalize over all axes from `axis` onwards.
    if operator == "Softmax" and len(layer.axes) > 1:
        return net.node(operator, net.reshape(x, math.prod(shape[:axis]), -1))
    if operator in ("Softmax", "LogSoftmax", "LpNormalization"):
        return net.node(operator, x, axis=axis)
    if operator == "BatchNormalization":
        return _batch_norm(net, x, 1.0)
    if operator == "LayerNormalization":
        return net.layer_norm(x, *shape[axis:], axis=axis)
    if operator == "RMSNormalization":
        return net.node(
            "Mul", net.node("Div", x, net.root_mean_square(x, 1e-4)), net.random_near(1, shape[-1])
        )
    if operator == "GroupNormalization":
        net.opset = max(net.opset, 21)
        return net.node(operator, x, *net.gain_and_bias(shape[1]), num_groups=layer.groups)
    return net.node(operator, x, *net.gain_and_bias(shape[1]))


def _batch_norm(net: ProxyBuilder, x: str, target_rms: float) -> str:
    """Writes a batch norm that brings the root mean square of x to `target_rms`."""
    count, size = net.shape(x)[1], coarse_round(net.rms(x))
    # Half of the correction goes in the gain, since the square of a large RMS would overflow fp16.
    gain, variance = net.random_near(target_rms / math.sqrt(size), count), net.random_near(size, count)
    mean = net.random(count, deviation=0.05 * size)
    return net.node("BatchNormalization", x, gain, net.random(count), mean, variance)


def _unary(net: ProxyBuilder, layer: FusedLayer, operands: Sequence[Activation]) -> str:
    x = operands[0].name
    if layer.operator == "Swish":
        return net.swish(x)
    if layer.operator == "Clip":
        return net.relu6(x)
    if layer.operator == "Pow":
        return net.node("Pow", x, net.constant(2))
    return net.node(layer.operator, _clip_to_positive(net, x) if layer.operator in _POSITIVE_ONLY else x)


def _binary(net: ProxyBuilder, layer: FusedLayer, operands: Sequence[Activation]) -> str:
    names = [x.name for x in operands]
    if len(names) == 1 and layer.operator == "Mul" and not layer.weight_bytes:
        names *= 2
    elif len(names) == 1:
        size = coarse_round(net.rms(names[0]))
        centre = {"Mul": 1 / size, "Div": size, "PRelu": 0.25}.get(layer.operator, 0)
        names.append(net.random_near(centre, *_constant_shape(net, layer, layer.output)))
    elif layer.operator == "Div":
        names[1] = _clip_to_positive(net, names[1])
    return net.node(layer.operator, *names)


def _where(net: ProxyBuilder, layer: FusedLayer, operands: Sequence[Activation]) -> str:
    names = [x.name for x in operands[-2:]] if operands[1:] else [operands[0].name, net.random()]
    shape = layer.output if layer.output not in layer.inputs else layer.output[-2:]
    condition = np.arange(math.prod(shape)).reshape(shape) % 8 < 7  # a constant, as a causal mask is
    return net.node("Where", net.constant(condition, np.bool_), *names)


def _constant_shape(net: ProxyBuilder, layer: FusedLayer, shape: Shape) -> Shape:
    """Returns the broadcast shape (per channel, last axes or scalar) that best fits the weight bytes."""
    own_constants = 4 if layer.operator == "BatchNormalization" else len(layer.inputs) == 1
    constants = own_constants + sum(_CONSTANT_VECTORS_BY_PART.get(part, 0) for part in layer.epilogue)
    size_each = layer.weight_bytes / np.dtype(FLOAT_TYPES[net.element]).itemsize / max(constants, 1)
    by_channel = [(shape[1], *[1] * (len(shape) - 2))] if len(shape) > 2 else []
    forms = [*by_channel, *(shape[start:] for start in range(len(shape), -1, -1))]
    return min(forms, key=lambda form: abs(math.log(math.prod(form) / max(size_each, 1))))


def _epilogue_shape(net: ProxyBuilder, layer: FusedLayer, shape: Shape) -> Shape:
    """Returns the shape of the constant for a Scale or Bias that follows an output of this shape."""
    if layer.kind == "conv" or layer.operator == "BatchNormalization":
        return (shape[1], *[1] * (len(shape) - 2))
    return shape[-1:] if layer.macs and len(layer.inputs) == 1 else _constant_shape(net, layer, shape)


def _movement(net: ProxyBuilder, layer: FusedLayer, operands: Sequence[Activation]) -> str:
    x, operator, before, after = operands[0].name, layer.operator, layer.inputs[0], layer.output
    if operator == "Concat":
        return net.node(operator, *(x.name for x in operands), axis=layer.axes[0] if layer.axes else 1)
    if operator == "Transpose":
        return net.node(operator, x, perm=layer.axes or range(len(before))[::-1])
    if operator == "Slice":
        return net.node(operator, x, net.indices(*[0] * len(after)), net.indices(*after))
    if operator == "Resize":
        return net.node(operator, x, "", "", net.indices(*after), mode="nearest")
    if operator == "Expand":
        return net.node(operator, x, net.indices(*after))
    if operator == "Tile":
        return net.node(operator, x, net.indices(*np.floor_divide(after, before)))
    if operator == "Pad":
        added = np.subtract(after, before)
        return net.node(operator, x, net.indices(*added // 2, *(added - added // 2)))
    if operator == "Gather":
        return _gather(net, x, before, after)
    return net.node(operator, x, blocksize=max(after[2] // before[2], before[2] // after[2]))


def _is_lookup(layer: FusedLayer) -> bool:
    """Whether it is a Gather from an embedding table, and not from an activation."""
    return layer.operator == "Gather" and (not layer.inputs or layer.weight_bytes >= math.prod(layer.output))


def _lookup(net: ProxyBuilder, layer: FusedLayer) -> str:
    """Writes an embedding lookup. A run reads only the rows that it picks, so the table can be short."""
    *picks, width = layer.output
    rows, precision = max(2 * math.prod(picks), _MIN_TABLE_ROWS), _precision(layer)
    indices = net.add_input(net.generator.integers(0, rows, picks or [1], np.int64))
    if precision.weights.name in FLOAT_TYPES:
        return net.node("Gather", net.constant(net.random_weights((rows, width))), indices)
    integers = net.node("Gather", net.constant(net.random_weights((rows, width), "int8"), np.int8), indices)
    return net.node("DequantizeLinear", integers, net.constant(1 / 32), net.constant(0, np.int8))


def _gather(net: ProxyBuilder, x: str, before: Shape, after: Shape) -> str:
    """Writes a Gather along the last axis that can give `after`. It picks backwards, so it is not a copy."""
    for axis in reversed(range(len(before))):
        end = len(after) - (len(before) - axis - 1)
        if end >= axis and (before[:axis], before[axis + 1 :]) == (after[:axis], after[end:]):
            shape = after[axis:end]
            picks = (-1 - np.arange(math.prod(shape)).reshape(shape)) % before[axis]
            return net.node("Gather", x, net.constant(picks, np.int64), axis=axis)
    raise ValueError(f"no Gather makes {after} of {before}")


def _clip_to_positive(net: ProxyBuilder, x: str) -> str:
    return net.node("Clip", x, net.constant(0.25), net.constant(4))


_WRITERS: dict[str, Callable[[ProxyBuilder, FusedLayer, Sequence[Activation]], str]] = {
    **dict.fromkeys(("Conv", "ConvTranspose"), _convolution),
    **dict.fromkeys(("Gemm", "MatMul"), _matrix_product),
    "Attention": _attention,
    **dict.fromkeys(GATES, _recurrence),
    **dict.fromkeys(layers.POOLS, _pool),
    **dict.fromkeys(layers.REDUCTIONS, _reduction),
    **dict.fromkeys(layers.NORMS, _norm),
    **dict.fromkeys(layers.UNARY, _unary),
    **dict.fromkeys(layers.BINARY, _binary),
    "Where": _where,
    **dict.fromkeys(layers.MOVEMENTS, _movement),
}
