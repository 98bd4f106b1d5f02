"""Chains of layers, each a resized copy of one of the workload's layers (its template).

A proxy is a few chains, each with an input of its own. Within a chain each layer reads what another wrote, so
only the ends need extra layers (glue) to join them. Those are counted like any other work.
"""

import math
import operator
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from tierbench.features.proxy.costs import family_of
from tierbench.features.proxy.layers import DYNAMIC_QUANTIZER, OPERATORS, FusedLayer, Step, Window
from tierbench_kernels.problem import Shape

_FLOAT_BYTES = 4
_CLIP_OPERATORS = ("Relu", "Clip")
_AFFINE_OPERATORS = ("Add", "Sub", "Mul", "Div", "BatchNormalization")
# Runtimes drop one of these if it leaves the shape unchanged.
_SHAPE_CHANGING_OPERATORS = frozenset({"Expand", "Pad", "Resize", "Slice", "Tile"})


class Gene(NamedTuple):
    """One layer of a chain, as the evolutionary search varies it."""

    template: int  # the index of the workload's layer that this layer is a resized copy of
    width: int  # its output channels, if they can be chosen
    steps_back: int = 0  # 0 reads the previous layer; more reads an earlier one, which opens a branch


class Chain(NamedTuple):
    shape: Shape  # the shape of its input
    genes: tuple[Gene, ...]


def steps_of(chain: Chain, templates: Sequence[FusedLayer]) -> list[Step] | None:
    """Returns a step for each gene, or None if the genes do not fit together.

    A global pool is added after each step whose output is an image that no other step reads.
    """
    first = templates[chain.genes[0].template]
    if first.is_dynamic_int8 and any(layer.operator == DYNAMIC_QUANTIZER for layer in templates):
        return None  # a dynamic int8 layer must follow its quantizer, so it cannot start a chain
    steps: list[Step] = []
    for gene in chain.genes:
        source = len(steps) - 1 - gene.steps_back
        if steps and source < 0:
            return None
        step = _step(templates[gene.template], gene.width, steps, source if steps else None, chain.shape)
        # Reject a repeat of a layer without MACs on the same input, which a runtime would run only once.
        if step is None or (not step.layer.macs and step in steps):
            return None
        steps.append(step)
    if any(steps[end].layer.operator == DYNAMIC_QUANTIZER for end in unread_steps(steps)):
        return None
    shapes = {end: steps[end].layer.output for end in unread_steps(steps)}
    images = [end for end, shape in shapes.items() if len(shape) == 4 and shape[2:] != (1, 1)]
    return steps + [_global_pool(steps, end) for end in images]


def unread_steps(steps: Sequence[Step]) -> list[int]:
    """Returns the indices of the steps that no other step reads. These are the ends of the chains."""
    read = {source for step in steps for source in step.sources}
    return [index for index in range(len(steps)) if index not in read]


def join_chains(chains: Sequence[Sequence[Step]]) -> tuple[Step, ...]:
    """Joins chains into one network whose output depends on every value, so no compiler can drop work."""
    steps: list[Step] = []
    for chain in chains:
        first = len(steps)
        steps += [
            replace(step, sources=tuple(None if each is None else each + first for each in step.sources))
            for step in chain
        ]
    if len(open_ends := unread_steps(steps)) > 1:
        rows = [(1, math.prod(steps[end].layer.output)) for end in open_ends]
        steps.append(Step(_concat(rows, 1), tuple(open_ends), glue=True))
    return tuple(steps)


def _step(
    template: FusedLayer, width: int, steps: Sequence[Step], source: int | None, start: Shape
) -> Step | None:
    if source is not None and not _may_follow(template, steps[source].layer):
        return None
    shape = start if source is None else steps[source].layer.output
    if template.operator == "Concat":
        return _concat_of_branches(template, steps)
    layer = resized(template, shape, width)
    if layer is None:
        return None
    sources = [source]
    for other in layer.inputs[1:]:
        sources.append(_last_with_shape(steps, other, sources))
    if "Residual" not in layer.epilogue:
        return Step(layer, tuple(sources))
    if has_free_width(layer) and _last_with_shape(steps, layer.output, []) is None:
        # Resize the layer to the width of the latest step that could then be its residual.
        copies = (resized(template, shape, width_of(step.layer)) for step in steps[::-1] if step.layer.output)
        layer = next(
            (each for each in copies if each and _last_with_shape(steps, each.output, []) is not None), layer
        )
    residual = _last_with_shape(steps, layer.output, sources)
    residual = _last_with_shape(steps, layer.output, []) if residual is None else residual
    return None if residual is None and len(layer.output) == 4 else Step(layer, (*sources, residual))


def _may_follow(layer: FusedLayer, earlier: FusedLayer) -> bool:
    """Whether `layer` can read `earlier` with no conversion between them, and without being fused away."""
    if layer.operator == "Gather" or _would_fuse(layer, earlier):
        return False
    if earlier.operator == DYNAMIC_QUANTIZER or layer.is_dynamic_int8:
        return earlier.operator == DYNAMIC_QUANTIZER and layer.is_dynamic_int8
    if "Quantize" in earlier.epilogue or earlier.kind == "conversion":
        return layer.precision != "fp32" and earlier.precision in (layer.precision, "fp32")
    return layer.precision == earlier.precision or (layer.precision == "fp32" and bool(earlier.macs))


def _would_fuse(layer: FusedLayer, earlier: FusedLayer) -> bool:
    """Whether a runtime would fuse the two layers, which the workload's statistics count separately."""
    if layer.macs or layer.window:
        return earlier.operator == "Pad"
    last = (earlier.operator, *earlier.epilogue)[-1]
    if layer.operator in _CLIP_OPERATORS:
        return last in _CLIP_OPERATORS or bool(earlier.macs)
    if layer.operator in _AFFINE_OPERATORS and len(layer.inputs) == 1:
        return bool(earlier.macs) and last not in _CLIP_OPERATORS
    return layer.operator == earlier.operator and layer.kind in ("movement", "conversion")


def _last_with_shape(steps: Sequence[Step], shape: Shape, taken: Sequence[int | None]) -> int | None:
    """Returns the index of the last step not in `taken` that outputs `shape`, ignoring a leading 1."""
    for index in reversed(range(len(steps))):
        output = steps[index].layer.output
        fits = output == shape or (1, *output) == shape or output == (1, *shape)
        if fits and index not in taken and steps[index].layer.operator != DYNAMIC_QUANTIZER:
            return index
    return None


def _concat_of_branches(template: FusedLayer, steps: Sequence[Step]) -> Step | None:
    """Returns a Concat of all the open branches, or None if they cannot be concatenated."""
    open_ends, axis = unread_steps(steps), template.axes[0]
    shapes = [steps[end].layer.output for end in open_ends]
    other_axes = {(len(shape), shape[:axis], shape[axis + 1 :]) for shape in shapes}
    if len(open_ends) < 2 or len(other_axes) > 1 or len(shapes[0]) != len(template.output):
        return None
    if not all(_may_follow(template, steps[end].layer) for end in open_ends):
        return None
    return Step(replace(_concat(shapes, axis), precision=template.precision), tuple(open_ends))


def _concat(shapes: Sequence[Shape], axis: int) -> FusedLayer:
    output = (*shapes[0][:axis], sum(shape[axis] for shape in shapes), *shapes[0][axis + 1 :])
    moved_bytes = 2 * _FLOAT_BYTES * math.prod(output)
    return FusedLayer("Concat", "movement", tuple(shapes), output, axes=(axis,), activation_bytes=moved_bytes)


def _global_pool(steps: Sequence[Step], end: int) -> Step:
    """Returns a global average pool, the cheapest layer that reads a whole image in any memory layout."""
    shape = steps[end].layer.output
    read_bytes = math.prod(shape) * (1 if "Quantize" in steps[end].layer.epilogue else _FLOAT_BYTES)
    layer = FusedLayer("GlobalAveragePool", "pool", (shape,), (*shape[:2], 1, 1), activation_bytes=read_bytes)
    return Step(layer, (end,), glue=True)


def is_representable(layer: FusedLayer) -> bool:
    if layer.operator not in OPERATORS or not layer.inputs or (layer.kind == "conv" and not layer.window):
        return False
    if layer.kind == "attention" and len(layer.inputs) != 3:
        return False
    return resized(layer, layer.inputs[0], width_of(layer)) is not None


def has_free_width(layer: FusedLayer) -> bool:
    """Whether the layer's number of output channels (its width) can be chosen freely."""
    return bool(layer.macs) and layer.kind != "attention" and family_of(layer) != "depthwise conv"


def channel_axis(shape: Shape) -> int:
    return 1 if len(shape) == 4 else len(shape) - 1


def width_of(layer: FusedLayer) -> int:
    return layer.output[channel_axis(layer.output)] if layer.output else 1


@lru_cache(maxsize=1 << 16)
def resized(template: FusedLayer, shape: Shape, width: int) -> FusedLayer | None:
    """Resizes the template to an input of `shape` and to `width` output channels.

    Returns None if it does not fit that shape, or if it would then run on another kind of kernel.
    """
    if template.macs:
        resize = {
            "conv": _resize_windowed,
            "gemm": _resize_gemm,
            "attention": _resize_attention,
            "recurrent": _resize_recurrent,
        }
        layer = resize[template.kind](template, shape, width)
    elif template.window:
        layer = _resize_windowed(template, shape, width)
    else:
        layer = _resize_without_macs(template, shape)
    if layer is None or min(layer.output, default=1) < 1:
        return None
    if layer.macs and family_of(layer) != family_of(template):
        return None
    new_work, old_work = (_uses_per_weight(each) * _weight_count(each) for each in (layer, template))
    return replace(
        layer,
        macs=template.macs * new_work // old_work,
        weight_bytes=template.weight_bytes * _weight_count(layer) // _weight_count(template),
        activation_bytes=template.activation_bytes * _moved_values(layer) // _moved_values(template),
    )


def _weight_count(layer: FusedLayer) -> int:
    """Returns a number proportional to the layer's count of weights or, for attention, of keys."""
    if layer.kind == "conv":
        return layer.inputs[0][1] * layer.output[1] // layer.groups
    if layer.kind == "gemm":
        return layer.inputs[0][-1] * layer.output[-1]
    if layer.kind == "attention":
        return layer.inputs[1][1] * layer.output[-1]
    if layer.kind == "recurrent":
        return layer.output[-1] * (layer.inputs[0][-1] + layer.output[-1] // layer.groups)
    return math.prod(layer.output) if layer.kind == "movement" else width_of(layer)


def _uses_per_weight(layer: FusedLayer) -> int:
    shape = layer.inputs[0] if layer.operator == "ConvTranspose" else layer.output
    return math.prod(shape) // shape[channel_axis(shape)] if shape else 1


def _moved_values(layer: FusedLayer) -> int:
    return sum(map(math.prod, layer.inputs)) + math.prod(layer.output) * (1 + ("Residual" in layer.epilogue))


def _resize_windowed(template: FusedLayer, shape: Shape, width: int) -> FusedLayer | None:
    """Resizes a convolution or a pool."""
    if len(shape) != 4:
        return None
    groups, window, sides = template.groups, template.window or Window(), []
    if not template.macs:
        width = shape[1]
    elif not has_free_width(template):
        groups, width = shape[1], shape[1] * template.output[1] // groups
    if shape[1] % groups or width % groups:
        return None
    for axis, size in enumerate(shape[2:]):
        before, after, stride = template.inputs[0][2 + axis], template.output[2 + axis], window.stride[axis]
        if template.operator == "ConvTranspose" or size == before:  # keeps the template's own rounding
            sides.append(after + (size - before) * stride)
        else:
            sides.append((size - window.span(axis)) // stride + 1)
    return replace(template, inputs=(shape,), output=(shape[0], width, *sides), groups=groups)


def _resize_gemm(template: FusedLayer, shape: Shape, width: int) -> FusedLayer | None:
    if len(template.inputs) > 1:
        if len(shape) != 3:
            return None
        return replace(template, inputs=(shape, (shape[0], shape[2], width)), output=(*shape[:2], width))
    if shape[2:] == (1, 1):
        shape = shape[:2]
    if len(shape) not in (2, 3):
        return None
    rows = math.prod(shape[:-1])
    if (rows == 1) != (template.output[0] == 1):  # a single row has a kernel of its own
        return None
    return replace(template, inputs=((rows, shape[-1]),), output=(rows, width))


def _resize_attention(template: FusedLayer, shape: Shape, _: int) -> FusedLayer | None:
    (batch, queries, features), (_, keys, _), _values = template.inputs
    if len(shape) not in (2, 3) or shape[-1] % (features // template.groups):
        return None
    batch = shape[0] if len(shape) == 3 else batch
    heads, (rows, remainder) = shape[-1] * template.groups // features, divmod(math.prod(shape[:-1]), batch)
    if remainder:
        return None
    lengths = rows, *[rows if keys == queries else keys] * 2
    inputs = tuple(
        (batch, length, before[-1] // template.groups * heads)
        for length, before in zip(lengths, template.inputs, strict=True)
    )
    return replace(template, inputs=inputs, output=(batch, rows, inputs[2][-1]), groups=heads)


def _resize_recurrent(template: FusedLayer, shape: Shape, width: int) -> FusedLayer | None:
    if len(shape) != 3 or shape[1] != template.output[1] or width % template.groups:
        return None
    return replace(template, inputs=(shape,), output=(*shape[:2], width))


def _resize_without_macs(template: FusedLayer, shape: Shape) -> FusedLayer | None:
    """Resizes a layer without MACs. Its output and operands keep their proportions to the first input."""
    before, after = template.inputs[0], template.output
    if len(shape) == 2 and len(before) == 3:
        shape = (1, *shape)
    if len(shape) != len(before) or (template.groups > 1 and shape[1] % template.groups):
        return None
    if template.operator == "Gather" and not template.weight_bytes:  # picking from activations is slicing
        padded = (*after[:1], *(1,) * (len(before) - len(after)), *after[1:])
        fits = len(padded) == len(before) and all(map(operator.le, padded, before))
        sliced = replace(template, operator="Slice", inputs=(before,), output=padded)
        return _resize_without_macs(sliced, shape) if fits else None
    if template.operator == "Transpose":
        output = tuple(shape[axis] for axis in template.axes)
    elif template.operator == "Gather":  # an embedding lookup, whose input is the indices
        output = (*shape, *after[len(shape) :])
    elif template.kind == "pool":
        reduced = template.axes or range(2, len(shape))
        reduced_shape = [1 if axis in reduced else size for axis, size in enumerate(shape)]
        dropped = () if len(after) == len(shape) else reduced
        output = tuple(size for axis, size in enumerate(reduced_shape) if axis not in dropped)
    elif template.operator == "Pad":
        output = tuple(size + new - old for size, old, new in zip(shape, before, after, strict=True))
    else:
        output = _scale_shape(after, before, shape)
    if template.operator in _SHAPE_CHANGING_OPERATORS and output == shape:
        return None
    if template.operator in ("DepthToSpace", "SpaceToDepth") and math.prod(output) != math.prod(shape):
        return None
    others = tuple(_scale_shape(other, before, shape) for other in template.inputs[1:])
    if template.operator == "Concat":
        axis = template.axes[0]
        output = (*shape[:axis], sum(each[axis] for each in (shape, *others)), *shape[axis + 1 :])
    return replace(template, inputs=(shape, *others), output=output)


def _scale_shape(shape: Shape, before: Shape, now: Shape) -> Shape:
    """Scales `shape` as `before` was scaled to `now`. Axes line up from the last, as in broadcasting."""
    sizes = list(shape)
    for axis in range(-min(len(shape), len(before)), 0):
        if shape[axis] > 1 or before[axis] == 1:
            sizes[axis] = max(1, shape[axis] * now[axis] // before[axis])
    return tuple(sizes)
