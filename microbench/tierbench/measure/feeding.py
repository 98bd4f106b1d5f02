"""Feeds a data set to a model whose inputs may be quantized, as those of a full-integer TFLite file are."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from tierbench.errors import InputError
from tierbench.models.feeds import Feed, feeds
from tierbench.models.spec import ModelSpec
from tierbench_kernels.precision import Array

if TYPE_CHECKING:
    from tierbench.models.datasets.dataset import Dataset


def data_feeds(spec: ModelSpec, dataset: "Dataset") -> tuple[Feed, ...]:
    """Returns the inputs that the data must fill: the model's own if it fits them, or else real values."""
    own, quantized = feeds(spec), spec.format.input_quantization()
    try:
        if quantized:
            dataset.preprocessing(own)
    except InputError:
        return tuple(
            replace(each, dtype=np.dtype(np.float32)) if each.name in quantized else each for each in own
        )
    return own


def outputs_on(dataset: "Dataset", spec: ModelSpec, run: Callable[[list[Array]], Sequence[Array]]) -> Array:
    """Returns the first output of `run` for every input of the data set."""
    own, quantized = feeds(spec), spec.format.input_quantization()

    def converted(values: Array, feed: Feed) -> Array:
        if feed.name not in quantized or values.dtype == feed.dtype:
            return values
        (scale, zero_point), limits = quantized[feed.name], np.iinfo(feed.dtype)
        return np.asarray(np.clip(np.rint(values / scale) + zero_point, limits.min, limits.max), feed.dtype)

    return dataset.outputs(data_feeds(spec, dataset), lambda inputs: run(list(map(converted, inputs, own))))
