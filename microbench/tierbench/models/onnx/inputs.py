"""Gives a size to every axis of every input, from --input, --dim and --batch.

A switch is a one-element input that selects a branch, as `use_cache_branch` does in a merged decoder. Once it
has a value it is a constant, and no longer an input.
"""

import numbers
import re
import shlex
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np
import onnx

from tierbench.errors import InputError
from tierbench.graph import shape_text
from tierbench.graph.operators import KINDS
from tierbench.models.onnx.nodes import int_attribute, is_if, nested_nodes, reachable, reads, stored_names
from tierbench.models.onnx.operators import EQUIVALENTS
from tierbench.models.onnx.source import Source
from tierbench.models.onnx.tensors import TYPES
from tierbench.wording import listing
from tierbench_kernels.precision import Array
from tierbench_kernels.problem import Shape

MAX_AXIS = 2**31 - 1
# Each axis is a fixed size, a name, or None if dynamic and unnamed.
Axes: TypeAlias = tuple[int | str | None, ...]
_AxisKey: TypeAlias = str | tuple[str, int]  # an axis's name, or (input, position) if it has none

_BATCH_NAME = re.compile(r"batch|^(n|b|bs)$", re.IGNORECASE)
_LENGTH_NAME = re.compile(r"seq|len|time|step|token|frame|height|width|^t$", re.IGNORECASE)
# Exporters' names for the attention mask's length. Optimum writes "+ 1" for any number of new tokens.
_TOTAL_LENGTH_NAMES = (
    "attention_mask_sequence_length",
    "total_sequence_length",
    "past_sequence_length + 1",
    "past_sequence_length + sequence_length",
)
_TOTAL_LENGTH_TERMS = ("past_sequence_length", "sequence_length")
_SEQUENCE_AND_STATES = (0, 5, 6)  # positions among a recurrent node's inputs
_CACHE_NAME = re.compile("cache|past", re.IGNORECASE)
_CONDITION_OPS = frozenset(
    """And Or Xor Not Equal Greater GreaterOrEqual Less LessOrEqual Cast Identity Gather Reshape Squeeze
    Unsqueeze""".split()  # noqa: SIM905
)


@dataclass(frozen=True)
class Binding:
    """The sizes and values that were chosen for a model's inputs."""

    shapes: Mapping[str, Shape]  # by input
    dims: Mapping[str, int]  # by axis name
    batch: int
    batch_axes: Mapping[str, int]  # the position of the batch axis, for each input that can have one
    has_dynamic_batch: bool
    sizes_chosen: bool  # some size came from the user or a default, so a shape conflict is an input error
    has_named_batch: bool  # the model names one of its axes as the batch
    notes: tuple[str, ...] = ()
    is_batch_assumed: bool = False  # neither the model nor a given shape sets the batch size
    switches: Mapping[str, Array] = field(default_factory=dict)
    # Inputs that are fed the same value in every run.
    values: Mapping[str, Array] = field(default_factory=dict)
    missing_values: tuple[str, ...] = ()  # inputs whose value sets the work, but that were given none
    examples: Mapping[str, Array] = field(default_factory=dict)  # the inputs that came with a PyTorch module
    # The shape and type of each data-dependent tensor, as seen in a run.
    run_shapes: Mapping[str, tuple[Shape, int]] = field(default_factory=dict)
    noise: Mapping[str, Array] = field(default_factory=dict)  # random tensors that are the same in every run

    def batch_axis(self, name: str) -> int | None:
        """Returns an input's batch axis, or None if it is not divided between the items of the batch."""
        shape = self.shapes[name]
        axis = 0 if len(shape) == 1 else self.batch_axes.get(name)
        return axis if axis is not None and shape[axis] == self.batch else None


def declared_axes(type_: onnx.TypeProto) -> Axes | None:
    """Returns a type's axes, or None if its rank is unknown. Exporters write dynamic axes as -1 or ? too."""
    if not type_.tensor_type.HasField("shape"):
        return None
    return tuple(
        dim.dim_value
        if dim.HasField("dim_value") and dim.dim_value >= 0
        else (str(dim.dim_param) if dim.dim_param not in ("", "?") else None)
        for dim in type_.tensor_type.shape.dim
    )


def input_names(graph: onnx.GraphProto) -> tuple[set[str], set[str]]:
    """Returns the names of the inputs, and the names of their dynamic axes."""
    stored = stored_names(graph)
    inputs = [value for value in graph.input if value.name not in stored]
    axes = {axis.dim_param for value in inputs for axis in value.type.tensor_type.shape.dim}
    return {value.name for value in inputs}, axes - {""}


def bind_inputs(
    source: Source,
    inputs: Mapping[str, Shape],
    dims: Mapping[str, int],
    batch: int | None,
    batch_axes: Mapping[str, int] | None = None,
) -> Binding:
    """Sizes every input. `batch` sets only a dynamic batch axis, and `batch_axes` overrides its position."""
    try:
        declared = _declared_inputs(source.model.graph, inputs)
        switches = find_switches(source.model.graph)
        _check_names(declared, inputs, dims, switches)
        if batch is not None:
            _check_size(batch, 1, f"--batch {batch}")
        binder = _Binder(declared, inputs, dims, switches, _time_major_names(source.model.graph))
        if batch_axes is not None:
            binder.batch_axes = dict(batch_axes)
        binder.sizes = _head_sizes(source.model.graph) | binder.sizes
        return binder.finish(batch, source.default_dims)
    except InputError as error:
        raise InputError(f"{source.label}: {error}") from None


def _declared_inputs(graph: onnx.GraphProto, given: Mapping[str, Shape]) -> dict[str, Axes | None]:
    """Returns the axes of the inputs that need a size.

    It leaves out weights, which older files list as inputs too, and inputs that nothing reads.
    """
    wanted = {name for node in graph.node for name in reads(node)} | set(given)
    wanted -= stored_names(graph)
    return {
        value.name: declared_axes(value.type)
        for value in graph.input
        if value.name in wanted and value.type.HasField("tensor_type")
    }


def _check_names(
    declared: Mapping[str, Axes | None],
    inputs: Mapping[str, Shape],
    dims: Mapping[str, int],
    switches: Collection[str],
) -> None:
    for name, shape in inputs.items():
        if name in switches and set(shape) - {1}:
            raise InputError(f"--input gives a shape; give {name!r} a value with --dim {shlex.quote(name)}=N")
        if name not in declared:
            raise InputError(
                f"--input names {name!r}, but the model's inputs are {listing(map(repr, declared), 8)}"
            )
    named = [axis for axes in declared.values() for axis in axes or () if isinstance(axis, str)]
    for name, size in dims.items():
        if name not in named and name not in switches:
            known = (
                f"its named axes are {listing(map(repr, dict.fromkeys(named)), 8)}"
                if named
                else "it has no named axes"
            )
            raise InputError(f"--dim names {name!r}, but {known}")
        _check_size(size, 0, f"--dim {name}={size}")


class _Binder:
    """Collects the axis sizes that the flags give, checks them against each other, and makes the Binding."""

    def __init__(
        self,
        declared: Mapping[str, Axes | None],
        inputs: Mapping[str, Shape],
        dims: Mapping[str, int],
        switches: Mapping[str, Array],
        time_major: Collection[str],
    ) -> None:
        self.dims, self.switches = dims, switches
        self.notes: list[str] = []
        self.axes: dict[str, list[int | _AxisKey]] = {}
        self.sizes: dict[_AxisKey, int] = {name: int(dims[name]) for name in dims if name not in switches}
        for name, axes in declared.items():
            if axes is None and name not in inputs:
                raise InputError(
                    f"input {name!r} has no shape; give it one, as in {_input_flag(name, '1x3x224x224')}"
                )
            axes = (None,) * len(inputs[name]) if axes is None else axes
            self.axes[name] = [(name, index) if axis is None else axis for index, axis in enumerate(axes)]
        self.batch_axes = {
            name: next(_named_batch_axes(axes), int(name in time_major))
            for name, axes in self.axes.items()
            if len(axes) > 1
        }
        for name, shape in inputs.items():
            self._bind_shape(name, shape)

    def finish(self, batch: int | None, defaults: Mapping[str, int]) -> Binding:
        batch_keys = list(dict.fromkeys(filter(None, map(self._batch_key, self.axes))))
        assumed = bool(batch_keys) and self.sizes.keys().isdisjoint(batch_keys)
        size = self._bind_batch(batch_keys, batch, quiet=bool(defaults)) if batch_keys else None
        for name, default in defaults.items():
            if name not in self.sizes:
                self.sizes[name] = default
                self.notes.append(f"axis {name!r} is taken as {default}; set it with --dim {name}=N")
        if all(term in self.sizes for term in _TOTAL_LENGTH_TERMS):
            total = sum(self.sizes[term] for term in _TOTAL_LENGTH_TERMS)
            self.sizes = dict.fromkeys(_TOTAL_LENGTH_NAMES, total) | self.sizes
        shapes = {name: self._shape(name) for name in self.axes}
        if self.sizes and all(0 in shape for shape in shapes.values()):
            raise InputError("every input is empty; give --input or --dim sizes of 1 or more")
        if size is None:
            fixed = {shapes[name][axis] for name, axis in self.batch_axes.items()}
            size = max(fixed.pop(), 1) if len(fixed) == 1 else 1
        dims = {key: value for key, value in self.sizes.items() if isinstance(key, str)}
        named = next(_named_batch_axes(batch_keys), None) is not None
        switch_values, notes = _set_switches(self.switches, self.dims, shapes)
        return Binding(
            {name: shape for name, shape in shapes.items() if name not in switch_values},
            dims,
            size,
            {name: axis for name, axis in self.batch_axes.items() if name not in switch_values},
            has_dynamic_batch=bool(batch_keys),
            sizes_chosen=bool(self.sizes),
            has_named_batch=named,
            notes=(*self.notes, *notes),
            is_batch_assumed=assumed,
            switches=switch_values,
        )

    def _bind_shape(self, name: str, shape: Shape) -> None:
        flag, axes = _input_flag(name, shape_text(shape)), self.axes[name]
        if len(shape) != len(axes):
            raise InputError(
                f"{flag} has {len(shape)} axes, but {name!r} has {len(axes)}: {self._axes_text(name)}"
            )
        for index, (axis, size) in enumerate(zip(axes, shape, strict=True)):
            _check_size(size, 0, flag)
            if isinstance(axis, int):
                if axis != size:
                    is_batch = index == self.batch_axes.get(name, 0)
                    hint = "; --batch changes a fixed batch size" if is_batch else ""
                    raise InputError(
                        f"{flag} conflicts with {name!r}, which is {self._axes_text(name)}{hint}"
                    )
            elif self.sizes.setdefault(axis, int(size)) != size:
                raise InputError(
                    f"{flag} makes axis {axis!r} {size}, "
                    f"but --dim or another --input axis makes it {self.sizes[axis]}"
                )

    def _batch_key(self, name: str) -> _AxisKey | None:
        """Returns the axis named as a batch, or else a dynamic one in that position that is not a length."""
        axes = self.axes[name]
        for index in _named_batch_axes(axes):
            return str(axes[index])
        if len(axes) > 1 and name not in self.batch_axes:
            return None
        usual = axes[self.batch_axes.get(name, 0)] if axes else 0
        if isinstance(usual, int) or (isinstance(usual, str) and _LENGTH_NAME.search(usual)):
            return None
        return usual if len(axes) > 1 or (isinstance(usual, str) and _BATCH_NAME.search(usual)) else None

    def _bind_batch(self, keys: list[_AxisKey], batch: int | None, quiet: bool) -> int:
        bound = [self.sizes[key] for key in keys if key in self.sizes]
        if batch is None:
            size = bound[0] if bound else 1
            if size < 1:
                raise InputError("the batch axis is 0; give --input or --dim a batch of 1 or more")
            if len(bound) < len(keys) and not quiet:
                self.notes.append(f"the batch axis is unbound, and taken as {size}; set it with --batch")
            self.sizes = dict.fromkeys(keys, size) | self.sizes
            return size
        for key in keys:
            if isinstance(key, str) and self.dims.get(key, batch) != batch:
                raise InputError(f"--batch {batch} conflicts with --dim {key}={self.dims[key]}; drop one")
        if set(bound) - {batch}:
            self.notes.append(f"--batch {batch} replaces the batch size that --input gives")
        self.sizes |= dict.fromkeys(keys, int(batch))
        return int(batch)

    def _shape(self, name: str) -> Shape:
        axes = self.axes[name]
        unbound = [axis for axis in axes if not isinstance(axis, int) and axis not in self.sizes]
        shape = tuple(axis if isinstance(axis, int) else self.sizes.get(axis, 128) for axis in axes)
        if not unbound:
            return shape
        fix = _input_flag(name, shape_text(shape))
        if all(isinstance(axis, str) for axis in unbound):
            flags = (
                f"--dim {shlex.quote(f'{axis}=128')}"
                for axis in dict.fromkeys(self._axes_to_ask_for(unbound))
            )
            fix = f"{' '.join(flags)} or {fix}"
        raise InputError(
            f"input {name!r} is {self._axes_text(name)}, with an unbound axis; bind it, as in {fix}"
        )

    def _axes_to_ask_for(self, unbound: Collection[object]) -> list[object]:
        """Returns the unbound axes, with a total length replaced by the lengths that it is the sum of."""
        named = {axis for axes in self.axes.values() for axis in axes}
        missing = [term for term in _TOTAL_LENGTH_TERMS if term not in self.sizes]
        derived = _TOTAL_LENGTH_NAMES if named.issuperset(_TOTAL_LENGTH_TERMS) else ()
        return [term for axis in unbound for term in (missing if axis in derived else [axis])]

    def _axes_text(self, name: str) -> str:
        axes = ("?" if isinstance(axis, tuple) else str(axis) for axis in self.axes[name])
        return f"({', '.join(axes)})"


def _named_batch_axes(axes: Sequence[object]) -> Iterator[int]:
    return (index for index, axis in enumerate(axes) if isinstance(axis, str) and "batch" in axis.lower())


def _check_size(size: object, minimum: int, flag: str) -> None:
    if not isinstance(size, numbers.Integral) or not minimum <= int(size) <= MAX_AXIS:
        raise InputError(f"{flag}: a size must be a whole number from {minimum} to {MAX_AXIS:,}")


def _input_flag(name: str, shape: str) -> str:
    return f"--input {shlex.quote(f'{name}={shape}')}"


def _head_sizes(graph: onnx.GraphProto) -> dict[_AxisKey, int]:
    """Returns the head size of each KV cache that leaves it dynamic, keyed by the axis's name.

    ONNX Runtime GenAI exports caches that way, but the attention's output gives the size.
    """
    values = (*graph.input, *graph.value_info, *graph.output)
    last_axes = {value.name: dims[-1] for value in values if (dims := value.type.tensor_type.shape.dim)}
    sizes: dict[_AxisKey, int] = {}
    for node in nested_nodes(graph.node):
        if node.op_type == "GroupQueryAttention" and len(node.input) > 3 and node.output:
            values_per_element = 2 if int_attribute(node, "kv_cache_bit_width") == 4 else 1
            parts = int_attribute(node, "num_heads") * values_per_element
            axis, width = last_axes.get(node.input[3]), last_axes.get(node.output[0])
            if axis and axis.dim_param and width and width.dim_value > 0 and parts > 0:
                sizes[axis.dim_param] = width.dim_value // parts
    return sizes


def _time_major_names(graph: onnx.GraphProto) -> set[str]:
    """Returns the tensors whose batch axis is second, because they reach a recurrent layer untransposed.

    That layer's sequence is (time, batch, features), and its states are (directions, batch, features).
    """
    names: set[str] = set()
    for node in reversed(graph.node):
        equivalent = EQUIVALENTS.get((node.domain, node.op_type))
        op = equivalent.op if equivalent else node.op_type
        if KINDS.get(op) == "recurrent" and not int_attribute(node, "layout"):
            names.update(name for index, name in enumerate(node.input) if index in _SEQUENCE_AND_STATES)
        elif names.isdisjoint(filter(None, node.output)):
            continue
        elif op == "Gather" and not int_attribute(node, "axis"):  # an embedding
            names.update(node.input[1:])
        elif op in ("MatMul", "Identity", "Dropout", "Slice", "Split", "LayerNormalization"):
            names.update(node.input[:1])
        elif op == "Concat" or KINDS.get(op) in ("elementwise", "conversion"):
            names.update(node.input)
    return names


def find_switches(graph: onnx.GraphProto) -> dict[str, Array]:
    """Maps each switch's name to an array of ones with its shape and type."""
    nodes = list(nested_nodes(graph.node))
    sources: dict[str, list[str]] = defaultdict(list)
    for node in nodes:
        if node.op_type in _CONDITION_OPS and node.output:
            sources[node.output[0]] += node.input
    condition_sources = reachable((node.input[0] for node in nodes if is_if(node)), sources) - stored_names(
        graph
    )
    return {
        value.name: np.ones([1] * len(type_.shape.dim), onnx.helper.tensor_dtype_to_np_dtype(type_.elem_type))
        for value in graph.input
        if value.name in condition_sources and _is_one_integer(type_ := value.type.tensor_type)
    }


def _set_switches(
    switches: Mapping[str, Array], dims: Mapping[str, int], shapes: Mapping[str, Shape]
) -> tuple[dict[str, Array], list[str]]:
    """Returns the switches' values, and notes. A Boolean is true by default, unless its cache is empty."""
    is_cache_empty = any(0 in shape for name, shape in shapes.items() if _CACHE_NAME.search(name))
    values, notes = {}, []
    for name, ones in switches.items():
        flag = f"--dim {shlex.quote(name)}"
        if name in dims:
            maximum = 1 if ones.dtype.kind == "b" else np.iinfo(ones.dtype).max
            if dims[name] > maximum:
                raise InputError(f"{flag}={dims[name]}: that input takes a value from 0 to {maximum}")
            values[name] = np.full_like(ones, dims[name])
            notes.append(f"input {name!r} is set to {dims[name]}, and only the branch that then runs counts")
        elif ones.dtype.kind == "b":
            on = not (is_cache_empty and _CACHE_NAME.search(name))
            values[name] = np.full_like(ones, on)
            value_text = "true" if on else "false, as the past is empty"
            notes.append(
                f"input {name!r} is taken as {value_text}; count the other branch with {flag}={1 - on}"
            )
        else:
            notes.append(f"input {name!r} chooses a branch; give its value with {flag}=N")
    return values, notes


def _is_one_integer(type_: onnx.TypeProto.Tensor) -> bool:
    has_one_element = type_.HasField("shape") and all(dim.dim_value == 1 for dim in type_.shape.dim)
    return has_one_element and type_.elem_type in TYPES and TYPES[type_.elem_type][0] == "index"
