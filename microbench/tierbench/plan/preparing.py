"""Rewrites a graph for one backend, so that each layer says what it would add to an epilogue."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from tierbench.graph import Effect, Graph, Layer, Work, operators
from tierbench.graph.retyping import widen_weights, with_float_norms
from tierbench.plan.patterns import Pattern, canonical, fold_padding
from tierbench.plan.patterns.activations import activation_of
from tierbench.plan.patterns.dataflow import is_float, other_operand, substitute
from tierbench.plan.patterns.tables import find_tables
from tierbench_kernels.backend import Capabilities
from tierbench_kernels.precision import FLOATS, QUANTIZED
from tierbench_kernels.problem import (
    THRESHOLD_LEVELS,
    ConversionProblem,
    Epilogue,
    GemmProblem,
    Problem,
    Product,
    TransposedConvProblem,
)


def prepare(graph: Graph, capabilities: Capabilities, wider_weights: Mapping[str, str]) -> Graph:
    graph = with_float_norms(canonical(graph, partial(_is_better_merged, capabilities)))
    if "table" in capabilities.fusions and not graph.retyped:
        graph = substitute(graph, find_tables(graph))
    graph = widen_weights(fold_padding(graph), wider_weights)
    return replace(graph, layers=tuple(_prepared(layer, graph, capabilities) for layer in graph.layers))


def product_problem(layer: Layer) -> Problem:
    """Returns a product's problem, which quantizes its input if the layer does."""
    problem, attributes = layer.work[0].problem, layer.attributes
    dynamic = isinstance(attributes, operators.MatMul | operators.Window) and attributes.quantizes_input
    takes_int8 = problem.types.activations.name == "int8" and not problem.types.activation_block
    is_batched = isinstance(problem, GemmProblem) and problem.batch > 1
    if dynamic and takes_int8 and isinstance(problem, Product) and problem.weights and not is_batched:
        return replace(problem, quantizes_input=True)
    return problem


def _is_better_merged(capabilities: Capabilities, pattern: Pattern) -> bool:
    """Whether a function should be one layer. It should not if the backend has only its parts."""
    activation, operations = activation_of(pattern.merged), capabilities.operations
    if activation is None or activation.name in capabilities.fusions or not operations:
        return True
    return not all(part.effect or part.operator.lower() in operations for part in pattern.parts)


def _prepared(layer: Layer, graph: Graph, capabilities: Capabilities) -> Layer:
    if layer.operator in ("Conv", "MatMul") and layer.effect and "dynamic" in capabilities.fusions:
        return replace(layer, work=(Work(product_problem(layer)),))
    if layer.operator == "ConvTranspose":
        return _transposed_convolution(layer)
    if layer.effect or layer.kind != "elementwise" or len(layer.inputs) != 1:
        return layer
    source, result = layer.inputs[0], layer.outputs[0]
    if not is_float(source) or source.shape != result.shape or source.element not in (*FLOATS, *QUANTIZED):
        return layer
    if layer.operator == "Add":  # a constant for every position, such as an embedding, is a residual
        constant = other_operand(layer, source)
        fits = constant and constant.size == result.size and result.element in FLOATS
        return replace(layer, effect=Effect(Epilogue(residual=True))) if fits else layer
    if (effect := _activation_effect(layer, capabilities)) is None:
        return layer
    if graph.retyped and result.element in THRESHOLD_LEVELS:
        effect = Effect(Epilogue())  # in such a network, the quantizer is the activation
    elif graph.retyped and source.element not in FLOATS:  # its codes have no scale of their own
        effect = replace(effect, epilogue=replace(effect.epilogue, scale=True))
    problem = ConversionProblem(
        precision=layer.precision, shape=source.shape, source=source.element, target=result.element
    )
    return replace(layer, effect=effect, work=(Work(problem),))


def _transposed_convolution(layer: Layer) -> Layer:
    """Gives a ConvTranspose of one or two dimensions its own problem, in place of the GEMM that counts it."""
    (image, weights, bias), window = (*layer.operands, None)[:3], layer.attributes_of(operators.Window)
    if not (image and weights and layer.work) or layer.inputs != (image,) or window.channels_last:
        return layer
    if (rank := len(image.shape) - 2) not in (1, 2) or min(window.pads) < 0 or not layer.outputs[0].size:
        return layer

    def pair(sizes: tuple[int, ...], first: int = 1) -> tuple[int, int]:
        return (first, *sizes)[-2], sizes[-1]

    height, width = pair(image.shape[2:])
    problem = TransposedConvProblem(
        precision=layer.precision,
        batch=image.shape[0],
        height=height,
        width=width,
        channels=image.shape[1],
        filters=layer.outputs[0].shape[1],
        kernel=pair(weights.shape[2:]),
        stride=pair(window.strides),
        dilation=pair(window.dilations),
        padding=(*pair(window.pads[:rank], 0), *pair(window.pads[rank:], 0)),
        output_padding=pair(window.output_padding, 0),
        groups=window.groups,
    )
    if problem.out_size != pair(layer.outputs[0].shape[2:]):
        return layer
    epilogue = Epilogue(scale=layer.precision not in FLOATS, bias=bias is not None)
    return replace(layer, work=(Work(problem),), effect=Effect(epilogue, axis=1))


def _activation_effect(layer: Layer, capabilities: Capabilities) -> Effect | None:
    activation = activation_of(layer)
    if activation is None:
        return None
    if activation.name in ("sigmoid", "tanh") and activation.name not in capabilities.fusions:
        return None  # it is an elementwise operation too
    slopes = layer.operands[1] if activation.name == "prelu" else None
    axes = [axis for axis in range(-len(slopes.shape), 0) if slopes.shape[axis] > 1] if slopes else []
    if len(axes) > 1:
        return None
    return Effect(Epilogue(activation=activation), axes[0] + len(layer.outputs[0].shape) if axes else None)
