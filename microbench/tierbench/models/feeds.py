"""Describes a model's inputs, and generates seeded values that are valid for them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tierbench.models.spec import ModelSpec
from tierbench_kernels.precision import Array
from tierbench_kernels.problem import Shape


@dataclass(frozen=True)
class Feed:
    """Describes one input of a model."""

    name: str
    shape: Shape
    dtype: np.dtype[Any]
    batch_axis: int | None = 0  # None if the input is not divided between the items of the batch


def feeds(spec: ModelSpec) -> tuple[Feed, ...]:
    """Returns the model's inputs, in its own order and with its own types. `spec.retyped` is ignored."""
    if not spec.format.has_onnx:
        types = {"index": np.int64, "int8": np.int8}
        inputs = spec.format.graph().inputs
        return tuple(
            Feed(each.name, each.shape, np.dtype(types.get(each.element, np.float32))) for each in inputs
        )
    from tierbench.models.onnx.feeds import input_tensors

    outline = spec.format.outline()
    return tuple(
        Feed(t.name, t.shape, t.numpy_dtype, outline.binding.batch_axis(t.name))
        for t in input_tensors(outline)
    )


def generated_inputs(spec: ModelSpec, seed: int = 0) -> list[Array]:
    """Generates valid inputs: indices lie within their tables, and masks hide nothing.

    Floats are random and dense, since zeros can run faster.
    """
    if not spec.format.has_onnx:
        generator = np.random.default_rng([seed, 1])  # a different random stream from the weights'
        return [
            np.zeros(feed.shape, feed.dtype)
            if feed.dtype == np.int64
            else generator.standard_normal(feed.shape).astype(feed.dtype)
            for feed in feeds(spec)
        ]
    from tierbench.models.onnx.feeds import valid_inputs

    return valid_inputs(spec.format.outline(), seed)


def other_inputs(spec: ModelSpec, inputs: Sequence[Array]) -> list[Array]:
    """Reorders `inputs` to give different outputs, while they stay valid and need the same work."""
    if not spec.format.has_onnx:
        return [np.roll(values, 1) for values in inputs]
    from tierbench.models.onnx.feeds import shuffled_inputs

    return shuffled_inputs(spec.format.outline(), inputs)
