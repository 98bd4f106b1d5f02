"""Makes constants for a network that was retyped to integers, and so has none of its own.

Data can change a kernel's speed, so the scales are chosen to keep each tensor's values varied.
"""

import math
from statistics import NormalDist

import numpy as np

from tierbench.graph import QParams
from tierbench.plan import Launch
from tierbench_kernels.activations import activated
from tierbench_kernels.backend import Constants
from tierbench_kernels.precision import ELEMENTS, FLOATS, QUANTIZED, Array
from tierbench_kernels.problem import (
    Activation,
    AttentionProblem,
    ElementwiseProblem,
    GatherProblem,
    Operand,
    PoolProblem,
)
from tierbench_kernels.reference import random_values

# The root mean square (RMS) of each type's activations, and the target RMS before clipping and rounding.
# The target errs high, because saturation limits a gain above 1, but nothing restores a faded signal.
_ACTIVATION_RMS = {"int8": 32.0, "ternary": 0.8, "binary": 1.0, "fp32": 1.0, "int32": 1.0}
_TARGET_RMS = {"int8": 48.0, "ternary": 1.5, "binary": 1.0, "fp32": 1.0}
_WEIGHT_RMS = {"int8": 73.9, "int4": 4.6, "ternary": 0.82, "binary": 1.0}
_TERNARY_THRESHOLD = 0.35  # in standard deviations of the sums; about a quarter of the outputs are then zero
_ARGUMENT_RMS = 2.0  # of an activation's argument; most activations bend within this range
_NORMAL_SAMPLE = np.array([NormalDist().inv_cdf((index + 0.5) / 64) for index in range(64)])
_SLOPES = (0.1, 0.4)


def seeded_input(element: str, size: int) -> Array:
    """Returns a constant that a launch takes as an input. Indices are 0, which every table has."""
    rng = np.random.default_rng(size)
    if element in QUANTIZED:
        return random_values(Operand((size,), ELEMENTS[element]), rng)
    return np.zeros(size, np.int32) if element == "int32" else rng.random(size, np.float32)


def seeded_constants(launch: Launch, rng: np.random.Generator) -> Constants:
    problem, epilogue = launch.problem, launch.problem.epilogue
    weights = random_values(problem.weights, rng) if problem.weights else None
    if weights is not None and problem.types.weights.name == "int4":
        weights[weights == -8] = 0  # else their mean is -1/2, and all sums after a ReLU are negative
    qparams = _input_qparams(launch) if isinstance(problem, ElementwiseProblem) else ()
    if isinstance(problem, AttentionProblem) and problem.precision == "int8":
        qparams = _attention_qparams(launch, problem)
    if epilogue is None:
        return Constants(weights, grids=qparams)

    channels, deviation = problem.output.shape[-1], _deviation(launch)
    if epilogue.thresholds:
        edge = _TERNARY_THRESHOLD * deviation
        edges = [0] if epilogue.output == "binary" else [-int(edge), int(edge) + 1]
        return Constants(weights, thresholds=np.repeat(np.array(edges, np.int32)[:, None], channels, 1))

    target, activation = _TARGET_RMS[epilogue.output], epilogue.activation
    quantizes = launch.inputs[0].element in FLOATS and epilogue.output not in FLOATS
    rescales = quantizes or isinstance(problem, AttentionProblem | GatherProblem)
    gain = target / deviation if (launch.product or launch).problem.depth or rescales else 1.0
    if isinstance(problem, PoolProblem) and problem.operation == "average" and epilogue.output == "ternary":
        gain = target / deviation * math.sqrt(math.prod(problem.kernel))
    slopes, rescale = None, (1.0, 0.0)
    if activation:
        gain = _ARGUMENT_RMS / deviation
        rescale = (target / _result_rms(activation, _ARGUMENT_RMS if epilogue.scale else deviation), 0.0)
        slopes = rng.uniform(*_SLOPES, channels).astype(np.float32) if activation.name == "prelu" else None
    return Constants(
        weights,
        scale=np.full(channels, gain, np.float32) if epilogue.scale else None,
        bias=rng.uniform(-0.25, 0.25, channels).astype(np.float32) if epilogue.bias else None,
        grids=qparams,
        slopes=slopes,
        rescale=rescale,
    )


def _input_qparams(launch: Launch) -> tuple[QParams, ...]:
    """Returns scales for an elementwise operation's inputs that leave its result as large as they are."""
    assert isinstance(launch.problem, ElementwiseProblem)
    elements = [stored.element for stored in launch.inputs]
    scale = len(elements) ** -0.5
    if launch.problem.operation == "mul":
        scale = _ACTIVATION_RMS["int8"] ** -0.5 if elements == ["int8", "int8"] else 1.0
    return tuple(QParams(1.0 if element == "fp32" else scale, 0) for element in elements)


def _attention_qparams(launch: Launch, problem: AttentionProblem) -> tuple[QParams, ...]:
    """Returns scales that give the scores and the values an RMS of 1."""
    unit = 1 / _ACTIVATION_RMS[launch.inputs[0].element]
    scores = QParams(unit / math.sqrt(problem.scale * math.sqrt(problem.key_depth)), 0)
    return scores, scores, QParams(unit, 0)


def _deviation(launch: Launch) -> float:
    """Returns the RMS of the values that enter a launch's epilogue."""
    launch = launch.product or launch
    problem = launch.problem
    if isinstance(problem, AttentionProblem):  # such scores average about keys / e values
        return math.sqrt(min(math.e / problem.keys, 1))
    if isinstance(problem, GatherProblem):
        return _WEIGHT_RMS[problem.table.element.name]
    if not problem.depth:
        return _ACTIVATION_RMS[launch.inputs[0].element]
    if problem.weights:
        sizes = _ACTIVATION_RMS[problem.types.activations.name] * _WEIGHT_RMS[problem.types.weights.name]
    else:
        sizes = math.prod(_ACTIVATION_RMS[stored.element] for stored in launch.inputs[:2])
    return sizes * math.sqrt(problem.depth)


def _result_rms(activation: Activation, argument_rms: float) -> float:
    slope = np.mean(_SLOPES, keepdims=True) if activation.name == "prelu" else None
    results: Array = activated(activation, argument_rms * _NORMAL_SAMPLE, slope)
    return math.sqrt(np.mean(results**2)) or 1.0
