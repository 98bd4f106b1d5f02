"""Generates the small random networks that calibration times, from names such as `generic-stem-12`.

Their sizes are drawn from general ranges, not from any published network. Profiles store these names and are
fitted again from them, so neither a family's name nor the networks that it gives may change.
"""

import itertools
import math
import re
from collections.abc import Iterator
from functools import lru_cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tierbench.models.builder import NetworkBuilder

# Each of these is another family as a quantizer would leave it, and is named after the two.
_INT8_FORMS = {
    f"{form}{family}": (form, family)
    for form, families in (("dynamic", "encoder long stack"), ("static", "encoder mobile detector"))
    for family in families.split()
}
# The precisions of the families that are built in their own; the rest are fp32.
QUANTIZED_FAMILIES = {name: name for name in ("int8", "ternary", "binary")} | dict.fromkeys(
    _INT8_FORMS, "int8"
)
# Each family is built by the function of the same name in a module of this folder.
FAMILIES = (
    *("stem", "spatial", "pointwise", "separable", "grouped", "residual", "branches", "pools", "tiny"),
    *("large", "deep", "signal", "tower", "medley", "pairs", "rarepairs", "elementwise", "movement"),
    *("dense", "wide", "transformer", "cached", "recurrent", "phrases"),
    *("encoder", "long", "stack", "mobile", "detector", *QUANTIZED_FAMILIES),
)

# Calibration repeats this cycle. Families that take most of real networks' time appear more often.
_CYCLE = """
    stem spatial pointwise separable dense transformer residual pairs grouped branches pools tiny wide
    recurrent elementwise movement signal rarepairs deep spatial separable transformer stem branches
    residual tiny dense wide large cached medley medley medley medley phrases
""".split()  # noqa: SIM905
# These are spread through the cycle, by precision. Those that a slash joins take turns.
_FLOAT_ADDITIONS = "mobile encoder detector long mobile encoder stack mobile"
_ADDITIONS = {
    "int8": "staticmobile dynamicencoder detector dynamiclong staticmobile dynamicencoder "
    "mobile/staticdetector dynamicstack staticmobile encoder/staticencoder",
    **dict.fromkeys(("fp32", "bf16", "fp16"), _FLOAT_ADDITIONS),
}
_NARROW_ADDITIONS = "mobile encoder detector"
# Kits use this cycle, since they have no profiler to show fusions, and each network is a file to send.
_KIT_CYCLE = """
    tower stem spatial tower pointwise separable tower dense transformer residual tower grouped branches
    tower pools tiny tower elementwise movement tower recurrent signal transformer tower dense medley
""".split()  # noqa: SIM905
_KIT_CYCLES = 13
_KIT_RARE_FAMILIES = ("wide", "deep", "wide", "large")  # each cycle ends with the next of these
_MAX_NETWORK_MEGABYTES = {"tower": 12, "transformer": 12, "large": 12, "deep": 40, "wide": 140}
_DEFAULT_MAX_NETWORK_MEGABYTES = 5
_QUANTIZED_PER_CYCLE = 4
_NUMBERS_PER_SEED = 10_000
_NAME = re.compile(r"generic-([a-z0-9]+)-([0-9]{1,24})")


def generic_names(seed: int = 0, precision: str = "fp32") -> Iterator[str]:
    """Yields the names to calibrate on. Families are interleaved, so that a slow device can stop early."""
    cycle = [*_CYCLE, *[precision] * _QUANTIZED_PER_CYCLE] if precision in QUANTIZED_FAMILIES else [*_CYCLE]
    additions = _ADDITIONS.get(precision, _NARROW_ADDITIONS).split()
    for index, addition in reversed(list(enumerate(additions, 1))):
        cycle.insert(index * len(_CYCLE) // len(additions), addition)
    turns = [itertools.cycle(entry.split("/")) for entry in cycle]
    numbers = {family: itertools.count(seed * _NUMBERS_PER_SEED) for family in FAMILIES}
    for family in map(next, itertools.islice(itertools.cycle(turns), _NUMBERS_PER_SEED)):
        yield f"generic-{family}-{next(numbers[family])}"


def family_of(name: str) -> str | None:
    """Returns the family in a generic network's name, or None for any other name."""
    match = _NAME.fullmatch(name)
    return match[1] if match and match[1] in FAMILIES else None


@lru_cache(maxsize=1)
def generic_network(name: str) -> "NetworkBuilder":
    # These import onnx.
    from tierbench.models.generic import encoders, gated, images, operators, quantized, sampling, sequences

    _, family, number = name.split("-")
    form, family = _INT8_FORMS.get(family, ("", family))
    module = next(each for each in (images, operators, sequences, encoders, gated) if hasattr(each, family))
    net: sampling.RandomNetwork
    if form == "static":
        net = quantized.StaticNetwork(name, int(number), products_only=module is encoders)
    else:
        net = (quantized.DynamicNetwork if form else sampling.RandomNetwork)(name, int(number))
    output = getattr(module, family)(net)
    return net.output(output, *output.shape[1:])


def kit_names(seed: int = 0) -> list[str]:
    """Returns the names of a kit's networks, interleaved so that any prefix covers the families evenly."""
    numbers = {family: itertools.count(seed * _NUMBERS_PER_SEED) for family in FAMILIES}

    def next_name(family: str) -> str:
        max_bytes = 1e6 * _MAX_NETWORK_MEGABYTES.get(family, _DEFAULT_MAX_NETWORK_MEGABYTES)
        names = (f"generic-{family}-{number}" for number in numbers[family])
        return next(name for name in names if _disk_bytes(name) <= max_bytes)

    rare = itertools.islice(itertools.cycle(_KIT_RARE_FAMILIES), _KIT_CYCLES)
    return [next_name(family) for last in rare for family in (*_KIT_CYCLE, last)]


def _disk_bytes(name: str) -> int:
    """Returns the size of a network's weights and inputs, at four bytes a value."""
    graph = generic_network(name).outline().graph
    shapes = [[side.dim_value for side in value.type.tensor_type.shape.dim] for value in graph.input]
    return 4 * sum(map(math.prod, [*shapes, *(tensor.dims for tensor in graph.initializer)]))
