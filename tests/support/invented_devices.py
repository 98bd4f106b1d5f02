"""Devices whose every cost is known, for a fit to find again. They share no code with the cost model."""

import functools
import math
import random

from tierbench.models.spec import load_model
from tierbench.plan import make_plan
from tierbench.roofline.bound import BackendKey, Ceilings, Level
from tierbench.roofline.costs import Observation, fit
from tierbench.runtimes import StepFacts
from tierbench_kernels.backends.native.backend import NativeBackend

CEILINGS = Ceilings({"fp32": 100e9, "int8": 400e9}, (Level("L2", 100e9, 2**20), Level("DRAM", 20e9, None)))
KEY = BackendKey("invented", 1, None, "acme", None)
CAPABILITIES = NativeBackend.capabilities
CALL_SECONDS, PROFILER_SECONDS = 2e-6, 5e-6
MAC_SECONDS, VALUE_SECONDS = 2.5e-11, 4e-10
_FAMILIES = ("spatial", "pointwise", "residual", "tiny", "medley", "stem", "dense")


@functools.cache
def graphs(first=0, count=8):
    numbers = range(first, first + count)
    return [load_model(f"generic-{family}-{number}") for number in numbers for family in _FAMILIES]


def library_steps(graph):
    """It fuses ReLU and batch norm into convolutions. Those over multiples of 16 channels run tiled."""
    readers = [value.name for layer in graph.layers for value in layer.inputs]
    readers += [value.name for value in graph.outputs]
    steps, makers, moved = [], {}, set()

    def bring(values, layout):
        for value in values:
            held = makers[value.name]["layout"] if value.name in makers else None
            if held != layout and (value.name, layout) not in moved:
                moved.add((value.name, layout))
                steps.append({"layers": [], "layout": None, "seconds": value.size * VALUE_SECONDS})

    for layer in graph.layers:
        source = layer.inputs[0].name
        step = makers.get(source)
        private = step and readers.count(source) == 1
        if private and layer.operator in step["fuses"]:
            step["layers"].append(layer)
            step["fuses"] = step["fuses"] if layer.operator != "Relu" else ()
        else:
            is_conv = layer.operator == "Conv"
            layout = "tiled" if is_conv and layer.inputs[0].shape[1] % 16 == 0 else None
            bring(layer.inputs, layout)
            seconds = layer.macs * MAC_SECONDS * (1 if layout else 2) or layer.outputs[0].size * VALUE_SECONDS
            fuses = ("BatchNormalization", "Relu") if is_conv else ()
            step = {"layers": [layer], "layout": layout, "seconds": seconds, "fuses": fuses}
            steps.append(step)
        makers[layer.outputs[0].name] = step
    bring(graph.outputs, None)

    def facts(step):
        if not step["layers"]:
            return StepFacts("reorder", "conversion", (), "Reorder")
        lead, names = step["layers"][0], tuple(layer.name for layer in step["layers"])
        return StepFacts(lead.name, lead.kind, names, lead.operator, layout=step["layout"])

    return [(facts(step), CALL_SECONDS + step["seconds"]) for step in steps]


def executor_steps(graph):
    """Its tiles are 32 filters wide, and it uses Winograd's F(4x4) from 32 channels up."""
    steps, weight_rate = [], 20e9 if 4 * graph.weights > 2**20 else 100e9
    for launch in make_plan(graph, CAPABILITIES).program.launches:
        problem, variant, macs = launch.problem, "direct", launch.problem.macs
        if problem.kind == "conv" and problem.channels >= 32 and problem.groups == 1:
            suits = (problem.kernel, problem.stride, problem.dilation) == ((3, 3), (1, 1), (1, 1))
            patches = problem.batch * math.prod(-(-side // 4) for side in problem.out_size)
            if suits:
                variant, macs = "winograd", 36 * patches * problem.channels * problem.filters
        columns = problem.output.shape[-1]
        seconds = macs * MAC_SECONDS * (columns + -columns % 32) / columns
        seconds += problem.output.size * VALUE_SECONDS + problem.weight_bytes / weight_rate
        names = tuple(layer.name for layer in launch.layers)
        if not launch.loading:
            steps.append(
                (StepFacts(launch.name, launch.kind, names, variant, 2 * macs), CALL_SECONDS + seconds)
            )
    return steps


def true_seconds(device, graph):
    return sum(seconds for _, seconds in device(graph))


def observe(device, networks, noise=0.0, seed=0):
    rng = random.Random(seed)
    return [
        Observation(
            graph,
            true_seconds(device, graph) * rng.lognormvariate(0, noise),
            tuple(facts for facts, _ in device(graph)),
            tuple(seconds + PROFILER_SECONDS for _, seconds in device(graph)),
        )
        for graph in networks
    ]


def fitted(observations, capabilities=None):
    return fit(observations, capabilities, CEILINGS, key=KEY, precision="fp32")


@functools.cache
def library_model():
    return fitted(observe(library_steps, graphs()))


@functools.cache
def executor_model():
    return fitted(observe(executor_steps, graphs()), CAPABILITIES)
