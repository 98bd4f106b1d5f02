"""What a model takes, and seeded inputs that are valid for it."""

import math
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from tierbench.errors import InputError
from tierbench.models.pytorch import ExportedModule
from tierbench.models.spec import ModelSpec, outline
from tierbench_kernels.precision import Array
from tierbench_kernels.problem import Shape

if TYPE_CHECKING:
    from tierbench.models.onnx import Outline
    from tierbench.models.uses import Use

MASK = re.compile("mask", re.IGNORECASE)
POSITIONS = re.compile(r"position|(^|_)pos(_|$)", re.IGNORECASE)


@dataclass(frozen=True)
class Feed:
    name: str
    shape: Shape
    dtype: np.dtype[Any]
    batch_axis: int | None = 0  # None if all of it is one input


def feeds(spec: ModelSpec) -> tuple[Feed, ...]:
    """The model's inputs, in its own order and types whatever `spec.retyped` is."""
    return _feeds(outline(spec))


def generated_inputs(spec: ModelSpec, seed: int = 0) -> list[Array]:
    """Dense values, since zeros can run faster. Indices lie within their tables, and masks hide nothing.

    A model whose shapes depend on data gets the inputs that it was counted on, whatever the seed.
    """
    outlined = outline(spec)
    return inputs_for(outlined, examples_of(spec.module), 0 if outlined.binding.settled else seed)


def inputs_for(outlined: "Outline", examples: Mapping[str, Array], seed: int) -> list[Array]:
    """`generated_inputs`, for a caller that has the outline already."""
    from tierbench.models.uses import Uses

    for name in outlined.binding.unset:
        raise InputError(
            f"{outlined.source.label}: the value of input {name!r} sets how much work a run does; "
            f"give it with --value {shlex.quote(name)}=N"
        )
    generator = np.random.default_rng([seed, 1])  # not the stream that draws the weights
    uses, inputs = Uses(outlined), []
    for feed in _feeds(outlined):
        if feed.name in outlined.binding.values:
            values = outlined.binding.values[feed.name].copy()
        elif feed.name in examples:
            values = repeated(examples[feed.name], feed.shape)
        elif feed.dtype.kind == "b":
            selects = feed.name in uses.deciding_sizes()  # false would leave nothing to compute
            values = np.full(feed.shape, selects or bool(MASK.search(feed.name)))
        else:
            use = uses.of(feed.name, arithmetic=feed.dtype.kind in "iu" and not MASK.search(feed.name))
            values = _drawn(feed, use, generator)
            if use.rows is None and _is_embedding(feed, outlined) and feed.name in uses.deciding_sizes():
                # At the usual size, a speaker's embedding makes a sentence up to twenty times too long.
                values = values / math.sqrt(feed.shape[-1])
            values = np.asarray(values, feed.dtype)
        inputs.append(values)
    return inputs


def other_inputs(spec: ModelSpec, inputs: Sequence[Array]) -> list[Array]:
    """Inputs that give other outputs than these do, and that are still valid and need the same work."""
    from tierbench.models.uses import Uses

    outlined = outline(spec)
    if outlined.binding.settled:
        return list(inputs)
    uses, others = Uses(outlined), []
    for name, values in zip(outlined.binding.shapes, inputs, strict=True):
        other = values if name in outlined.binding.values else np.roll(values, 1)
        use = uses.of(name, arithmetic=values.dtype.kind in "iu")
        if use.picture is not None:  # a box's columns cannot stand for one another
            other = values
        elif values.dtype.kind in "iu" and use.rows is not None:
            other = np.where(other < use.rows, other, values)
        others.append(other)
    return others


def examples_of(module: ExportedModule | None) -> dict[str, Array]:
    """A module's own inputs, but for floats that only give a shape, as torch.zeros does."""
    if module is None:
        return {}
    with np.load(module.examples_path) as stored:
        examples = {key.removeprefix("_"): stored[key] for key in stored}
    return {
        name: values
        for name, values in examples.items()
        if values.dtype.kind != "f" or MASK.search(name) or values.size < 2 or values.min() < values.max()
    }


def repeated(values: Array, shape: Shape) -> Array:
    for axis, size in enumerate(shape):
        values = values.take(np.arange(size), axis, mode="wrap")
    return values


def _feeds(outlined: "Outline") -> tuple[Feed, ...]:
    from onnx.helper import tensor_dtype_to_np_dtype

    tensors = [outlined.trace.tensors[name] for name in outlined.binding.shapes]
    for tensor in tensors:
        if not tensor.known:
            raise InputError(
                f"{outlined.source.label}: input {tensor.name!r} does not hold numbers; "
                "export the model without its text processing"
            )
    return tuple(
        Feed(t.name, t.shape, tensor_dtype_to_np_dtype(t.dtype), _batch_axis(t.name, outlined))
        for t in tensors
    )


def _batch_axis(name: str, outlined: "Outline") -> int | None:
    binding = outlined.binding
    shape = binding.shapes[name]
    axis = 0 if len(shape) == 1 else binding.batch_axes.get(name)
    return axis if axis is not None and shape[axis] == binding.batch else None


def _is_embedding(feed: Feed, outlined: "Outline") -> bool:
    """One vector of floats for each item of the batch, beside other inputs."""
    binding = outlined.binding
    is_vector = (
        len(feed.shape) > 0 and feed.shape[-1] > 1 and math.prod(feed.shape[:-1]) in (1, binding.batch)
    )
    return is_vector and feed.dtype.kind == "f" and len(binding.shapes) > 1 and not MASK.search(feed.name)


def _drawn(feed: Feed, use: "Use", generator: np.random.Generator) -> Array:
    rows = use.rows
    if use.picture is not None and feed.shape[-1:] in ((4,), (5,)):
        return _boxes(feed.shape, use.picture, rows, generator)
    if rows is None and MASK.search(feed.name):
        return np.ones(feed.shape)
    if rows is None and feed.dtype.kind not in "iu":
        return generator.standard_normal(feed.shape, np.float32)
    if rows is not None and feed.dtype.kind in "iu" and feed.dtype.itemsize < 8:
        rows = np.minimum(rows, np.iinfo(feed.dtype).max + 1)
    if rows is not None and use.distinct:
        return _distinct(feed.shape, rows, generator)
    if POSITIONS.search(feed.name) and feed.shape:
        positions = np.arange(feed.shape[-1])
        return np.broadcast_to(positions if rows is None else positions % rows, feed.shape).copy()
    if rows is not None:
        return np.asarray(generator.integers(0, rows, feed.shape))
    if feed.dtype.itemsize == 1:
        limits = np.iinfo(feed.dtype)
        return generator.integers(limits.min, limits.max, feed.shape, endpoint=True)
    return np.full(feed.shape, 1 if use.steps is None else use.steps)  # 1 will do for a flag or a divisor


def _boxes(shape: Shape, picture: Array, rows: Array | None, generator: np.random.Generator) -> Array:
    """Each row is x1, y1, x2, y2, after the number of its image if there are five columns."""
    corners = np.sort(generator.random((*shape[:-1], 2, 2)), axis=-2) * picture
    images = generator.integers(0, 1 if rows is None else rows.min(), (*shape[:-1], shape[-1] - 4))
    return np.concatenate([images, corners.reshape(*shape[:-1], 4)], axis=-1)


def _distinct(shape: Shape, rows: Array, generator: np.random.Generator) -> Array:
    """Indices that repeat along no axis, as far as the table has room."""
    if rows.ndim:  # each row of the input is one place in the table
        count, places = math.prod(shape[:-1]), math.prod(rows.tolist())
        chosen = np.resize(generator.choice(places, min(count, places), replace=False), count)
        return np.stack(np.unravel_index(chosen, rows.tolist()), axis=-1).reshape(shape)
    count, places = math.prod(shape), int(rows)
    if count <= places:
        return generator.choice(places, shape, replace=False)
    return np.asarray(generator.permutation(places)[np.indices(shape).sum(axis=0) % places])
