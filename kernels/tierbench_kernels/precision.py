"""The number formats: the element types that tensors hold, and how a product stores and multiplies them.

`FORMATS` is the only table of formats, and a row is enough for a format to be counted and bounded.
`PRECISIONS` are the rows that some backend's kernels implement, `NETWORK_PRECISIONS` are those in which whole
networks run and are calibrated, and `ARITHMETICS` are those for which a device can have a peak rate.
"""

import importlib
import math
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

Array: TypeAlias = npt.NDArray[Any]

_LARGEST_FP8 = 448


@dataclass(frozen=True)
class Element:
    """An element type. It takes `bits` when stored densely, and has `dtype` in a host array."""

    name: str
    bits: int
    dtype_name: str
    limits: tuple[int, int] | None = None  # None for floats
    within: tuple[str, ...] = ()  # the next wider types that hold all of its values exactly

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        if not hasattr(np, self.dtype_name):
            importlib.import_module("ml_dtypes")  # registers it with NumPy, and can take most of a second
        return np.dtype(self.dtype_name)

    def dense_bytes(self, count: int) -> int:
        return -(-count * self.bits // 8)

    def holds(self, values: Array) -> bool:
        """Whether this type can represent every one of the values, whatever their dtype."""
        if self.limits is None or values.size == 0:
            return True
        if values.dtype == self.dtype and self.bits == 8 * self.dtype.itemsize:
            return True
        if values.dtype.kind not in "iu" and not np.array_equal(values, np.rint(values)):
            return False
        low, high = self.limits
        in_range = low <= float(values.min()) and float(values.max()) <= high
        return in_range and (self.name != "binary" or int(np.count_nonzero(values)) == values.size)

    def convert(self, values: npt.ArrayLike, role: str) -> Array:
        """Returns the values as a contiguous host array of this type.

        A float type rounds them. An integer type raises ValueError unless it holds them exactly.
        """
        array = np.asarray(values)
        if array.dtype.kind not in "biuf" and not array.dtype.name.startswith(("bfloat", "float")):
            raise ValueError(f"{role} must be real numbers, not {array.dtype}")
        # E4M3 has no infinity, so a larger value would silently become NaN.
        becomes_fp8 = self.name == "fp8" and array.dtype != self.dtype
        if becomes_fp8 and (np.abs(array.astype(np.float64)) > _LARGEST_FP8).any():
            raise ValueError(f"fp8 {role} must be within {_LARGEST_FP8} of zero; scale them first")
        if not self.holds(array):
            allowed = (
                "-1 or 1" if self.name == "binary" else "integers from {} to {}".format(*self.limits or ())
            )
            raise ValueError(f"{self.name} {role} must be {allowed}; quantize them first")
        return np.require(array, self.dtype, ["C_CONTIGUOUS", "ALIGNED", "ENSUREARRAY"])


# Widest first.
ELEMENTS = {
    element.name: element
    for element in (
        Element("fp32", 32, "float32"),
        Element("fp16", 16, "float16", within=("fp32",)),
        Element("bf16", 16, "bfloat16", within=("fp32",)),
        Element("int32", 32, "int32", (-(2**31), 2**31 - 1)),
        # E4M3 and E5M2 take the same bytes and the same time, so this stands for both.
        Element("fp8", 8, "float8_e4m3fn", within=("fp16", "bf16")),
        Element("e8m0", 8, "float8_e8m0fnu", within=("bf16",)),  # a power of two, used as a scale
        Element("int8", 8, "int8", (-128, 127), within=("fp16", "bf16")),
        Element("nf4", 4, "float16", within=("fp16", "bf16")),  # an index into 16 of the model's floats
        Element("fp4", 4, "float4_e2m1fn", within=("fp8",)),
        Element("int4", 4, "int8", (-8, 7), within=("int8", "fp8")),
        Element("int2", 2, "int8", (-2, 1), within=("int4", "fp4")),
        Element("ternary", 2, "int8", (-1, 1), within=("int2",)),
        Element("binary", 1, "int8", (-1, 1), within=("ternary",)),
    )
}
BYTE = Element("uint8", 8, "uint8", (0, 255))  # the element type of weights that are given as raw GGUF blocks


@cache
def element_holds(wide: str, narrow: str) -> bool:
    """Whether every value of the element type `narrow` is also a value of `wide`."""
    wider = ELEMENTS[narrow].within if narrow in ELEMENTS else ()
    return wide == narrow or any(element_holds(wide, each) for each in wider)


def common_element(*elements: str) -> str:
    """Returns the narrowest element type that holds all of these. Integers of over 8 bits give fp32."""
    holding = (
        name
        for name in reversed(ELEMENTS)
        if name != "int32" and all(element_holds(name, each) for each in elements)
    )
    return next(holding, "fp32") if elements else "fp32"


@dataclass(frozen=True)
class Scales:
    """What a matrix of weights stores for each of its blocks, besides the weights."""

    element: Element
    block: int | None  # consecutive weights of one output that share a scale; None for all of them
    extra_bits: float = 0  # of a block's zero point, minimum or further scales
    outputs: int = 1  # the number of outputs that one block spans

    def matrix_bits(self, depth: int, outputs: int) -> float:
        blocks = math.ceil(depth / (self.block or depth)) * math.ceil(outputs / self.outputs)
        return blocks * (self.element.bits + self.extra_bits)


@dataclass(frozen=True)
class Precision:
    """A number format: the types of a product's two operands and of its sums, and how weights are stored."""

    name: str
    weights: Element
    activations: Element
    result: Element
    scales: Scales | None = None
    packed_bits: float | None = None  # the stored bits per weight, if fewer than its element has
    has_kernels: bool = False  # whether some backend has a GEMM or convolution for it
    # Whether our executor runs whole networks in it; every processor then has kernels and a roof for it.
    runs_networks: bool = False
    # Set only for GGUF's formats, whose weights are the blocks of blocks.py. Their kernels take float
    # activations and quantize them, and this many activations share a scale.
    activation_block: int | None = None

    @property
    def max_depth(self) -> int | None:
        """The most products that one sum can take and never overflow; None for floats."""
        if not (self.weights.limits and self.activations.limits and self.result.limits):
            return None
        return (2**31 - 1) // (self.weights.limits[0] * self.activations.limits[0])

    @property
    def inputs(self) -> Element:
        """The type in which a product is given its activations."""
        return ELEMENTS["fp32"] if self.activation_block else self.activations

    @property
    def depth_multiple(self) -> int:
        """The number that the length of a row of weights must be a multiple of."""
        return self.scales.block or 1 if self.activation_block and self.scales else 1

    @property
    def weight_bits(self) -> float:
        """The stored bits of one weight, without its share of the scales."""
        return self.packed_bits or self.weights.bits

    @property
    def weight_only(self) -> bool:
        """Whether its weights are widened to floats of 16 bits or more before they are multiplied."""
        return self.activations.name in FLOATS and self.weights.name not in FLOATS

    @property
    def arithmetic(self) -> str:
        """The member of `ARITHMETICS` in which this format's operands are multiplied."""
        return _narrowest(self.activations.name, self.weights.name, ARITHMETICS)

    def matrix_bytes(self, depth: int, outputs: int) -> int:
        """The stored size of a matrix of weights, with its scales and zero points."""
        scale_bits = self.scales.matrix_bits(depth, outputs) if self.scales else 0
        return math.ceil((depth * outputs * self.weight_bits + scale_bits) / 8)

    def with_activations(self, element: str) -> "Precision":
        """Returns a format with the same stored weights, multiplied by activations of another type."""
        activations = ELEMENTS[element]
        return replace(self, activations=activations, result=_accumulator_type(activations))


def _accumulator_type(activations: Element) -> Element:
    return ELEMENTS["int32" if activations.limits else "fp32"]


def _format(name: str, weights: str, activations: str, **rest: Any) -> Precision:
    return Precision(
        name, ELEMENTS[weights], ELEMENTS[activations], _accumulator_type(ELEMENTS[activations]), **rest
    )


def _scales(element: str, block: int | None, extra_bits: float = 0, outputs: int = 1) -> Scales:
    return Scales(ELEMENTS[element], block, extra_bits, outputs)


def _gguf(name: str, weights: str, block: int, activation_block: int, extra_bits: float = 0) -> Precision:
    types = ELEMENTS[weights], ELEMENTS["int8"], ELEMENTS["fp32"]
    scales = _scales("fp16", block, extra_bits)
    return Precision(name, *types, scales, activation_block=activation_block, has_kernels=True)


# Each row gives the format's name, the weights' element type and the activations' element type.
FORMATS = {
    row.name: row
    for row in (
        # Plain formats, widest first.
        _format("fp32", "fp32", "fp32", has_kernels=True, runs_networks=True),
        _format("fp16", "fp16", "fp16", has_kernels=True, runs_networks=True),
        _format("bf16", "bf16", "bf16", has_kernels=True, runs_networks=True),
        _format("fp8", "fp8", "fp8", has_kernels=True),
        _format("int8", "int8", "int8", has_kernels=True, runs_networks=True),
        _format("int4-int8", "int4", "int8", has_kernels=True, runs_networks=True),
        _format("ternary-int8", "ternary", "int8", has_kernels=True, runs_networks=True),
        _format("fp4", "fp4", "fp4"),
        _format("int4", "int4", "int4"),
        _format("int2", "int2", "int2"),
        _format("ternary", "ternary", "ternary", has_kernels=True, runs_networks=True),
        _format("binary", "binary", "binary", has_kernels=True, runs_networks=True),
        # Block-scaled formats, with their usual blocks. fp16 activations stand for a model's own 16-bit type.
        _format("awq", "int4", "fp16", scales=_scales("fp16", 128, extra_bits=4)),
        _format("gptq", "int4", "fp16", scales=_scales("fp16", 128, extra_bits=4)),
        _format("mlx", "int4", "fp16", scales=_scales("fp16", 64, extra_bits=16)),
        _format("nf4", "nf4", "fp16", scales=_scales("fp32", 64)),
        _format("mxfp8", "fp8", "fp8", scales=_scales("e8m0", 32)),
        _format("mxfp4-fp4", "fp4", "fp4", scales=_scales("e8m0", 32)),
        _format("nvfp4", "fp4", "fp4", scales=_scales("fp8", 16)),
        # GGUF's block formats. The numbers are the weights per block and the activations per scale.
        _gguf("q8_0", "int8", 32, 32),
        _gguf("q4_0", "int4", 32, 32),
        _gguf("q4_k", "int4", 256, 256, extra_bits=16 + 8 * 2 * 6),
        _gguf("tq2_0", "ternary", 256, 256),
    )
}
PRECISIONS = {name: row for name, row in FORMATS.items() if row.has_kernels}
NETWORK_PRECISIONS = {name: row for name, row in FORMATS.items() if row.runs_networks}
BLOCK_PRECISIONS = tuple(name for name, row in PRECISIONS.items() if row.activation_block)
ARITHMETICS = tuple(name for name, row in FORMATS.items() if row.scales is None)
# FLOATS and QUANTIZED are the element types that networks multiply. Each type in QUANTIZED can represent all
# the values of the types before it.
FLOATS = tuple(name for name, row in NETWORK_PRECISIONS.items() if row.weights.limits is None)
HALF_FLOATS = tuple(name for name in FLOATS if ELEMENTS[name].bits == 16)
QUANTIZED = tuple(
    name
    for name, element in reversed(ELEMENTS.items())
    if element.limits and any(row.weights is element for row in NETWORK_PRECISIONS.values())
)
SMALL_FLOATS = tuple(
    name for name in ARITHMETICS if name not in FLOATS and FORMATS[name].weights.limits is None
)
# The precisions that a network's layer can have. Integer activations of 2 to 4 bits are treated as int8, as
# they are in the kernels.
LAYER_PRECISIONS = tuple(name for name in ARITHMETICS if name in NETWORK_PRECISIONS or name in SMALL_FLOATS)


def precision_named(name: str) -> Precision:
    """Returns the precision of this name. Raises ValueError unless some kernel implements it."""
    if name not in PRECISIONS:
        raise ValueError(f"unknown precision {name!r}; choose from {', '.join(PRECISIONS)}")
    return PRECISIONS[name]


def precision_for(activations: str, weights: str) -> str:
    """Returns the narrowest precision for a layer with these operands."""
    return _narrowest(activations, weights, LAYER_PRECISIONS)


def arithmetics_holding(name: str) -> tuple[str, ...]:
    """Returns the `ARITHMETICS` that can multiply a format's operands exactly, narrowest first.

    The result is empty for an unknown format.
    """
    row = FORMATS.get(name)
    return _formats_holding(row.activations.name, row.weights.name, ARITHMETICS) if row else ()


def narrower_arithmetics(name: str) -> tuple[str, ...]:
    """Returns the other layer precisions whose operands this one can multiply exactly."""
    return tuple(each for each in LAYER_PRECISIONS if each != name and name in arithmetics_holding(each))


@cache
def _formats_holding(activations: str, weights: str, names: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(
        name
        for name in reversed(names)
        if element_holds(FORMATS[name].activations.name, activations)
        and element_holds(FORMATS[name].weights.name, weights)
    )


def _narrowest(activations: str, weights: str, names: tuple[str, ...]) -> str:
    return next(iter(_formats_holding(activations, weights, names)), "fp32")
