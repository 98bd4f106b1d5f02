"""Reads a model whose work depends on values: those of an input, such as a length, or of its data.

The reader works from shapes alone, and stops at one that depends on data, as the tokens that go to an expert
and the frames of a spoken sentence do. One run on example inputs settles those, and the reader starts again.
"""

import hashlib
import pickle
import re
import shlex
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
from onnx.helper import tensor_dtype_to_np_dtype

from tierbench.errors import InputError
from tierbench.graph import Numbers, numbers_text
from tierbench.models import onnx as reader
from tierbench.models.feeds import MASK, POSITIONS, examples_of, inputs_for, repeated
from tierbench.models.loading import model_path, model_source
from tierbench.models.onnx import Outline, numbers_of
from tierbench.models.onnx.axes import Binding, declared_axes
from tierbench.models.onnx.inference import trace
from tierbench.models.onnx.nodes import nested_nodes
from tierbench.models.onnx.operators import is_random
from tierbench.models.onnx.source import external_files, flatten
from tierbench.models.onnx.switches import find_switches
from tierbench.models.onnx.tensors import Tensor, by
from tierbench.models.onnx.weights import runnable_model
from tierbench.models.pytorch import ExportedModule
from tierbench.models.shape_run import Found, shapes_in_a_run
from tierbench.models.uses import Use, Uses
from tierbench_kernels.precision import Array
from tierbench_kernels.problem import Shape

# An input of more values than these is data, unless it holds one integer for each item of the batch.
_MOST_INTEGERS = 8
_MOST_FLOATS = 4
_LENGTH = re.compile(r"len(gth)?s?(_|$|\b)", re.IGNORECASE)
_THRESHOLD = re.compile("thresh", re.IGNORECASE)
_NOISE = ("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")
_MOST_FIXED_NUMBERS = 2**24
_runs: dict[bytes, Found | str] = {}  # by a digest of what ran, since one command reads a model many times


def bind_values(outlined: Outline, given: Mapping[str, Numbers], examples: Mapping[str, Array]) -> Binding:
    """A value is the one that was given, or else a module's example, or else one that leaves no data out."""
    binding, tensors = outlined.binding, outlined.trace.tensors
    try:
        values = {name: _checked(name, numbers, outlined) for name, numbers in given.items()}
    except InputError as error:
        raise InputError(f"{outlined.source.label}: {error}") from None
    few = [tensors[name] for name in binding.shapes if name not in given and _is_few(tensors[name], binding)]
    unset = []
    if few:
        uses = Uses(outlined)
        for tensor in few:
            if not _sets_work(tensor, use := uses.of(tensor.name), uses):
                continue
            if tensor.name in examples:
                values[tensor.name] = repeated(examples[tensor.name], tensor.shape)
            elif (default := _default(tensor, use, outlined)) is not None:
                values[tensor.name] = np.full(tensor.shape, default, tensor_dtype_to_np_dtype(tensor.dtype))
            else:
                unset.append(tensor.name)
    notes = [
        f"input {name!r} is fed {numbers_text(numbers_of(value))}"
        + ("" if name in given or name in examples else f"; set it with --value {shlex.quote(name)}=N")
        for name, value in values.items()
    ]
    notes += [f"input {name!r} sets the work; give it with --value {shlex.quote(name)}=N" for name in unset]
    chosen = binding.chosen or bool(given)
    return replace(binding, values=values, unset=tuple(unset), chosen=chosen, notes=(*binding.notes, *notes))


def _checked(name: str, numbers: Numbers, outlined: Outline) -> Array:
    """One number fills the input. Several fill it, or each of its rows."""
    if name not in outlined.binding.shapes:
        known = ", ".join(map(repr, list(outlined.binding.shapes)[:8]))
        raise InputError(f"--value names {name!r}, but the model's inputs are {known}")
    tensor, flag = outlined.trace.tensors[name], f"--value {name}={numbers_text(numbers)}"
    if not tensor.known:
        raise InputError(f"{flag}: that input does not hold numbers")
    if not tensor.size:
        raise InputError(f"{flag}: that input is empty")
    dtype, listed = tensor_dtype_to_np_dtype(tensor.dtype), np.array(numbers, object).ravel().tolist()
    if len(listed) not in (1, tensor.size, *tensor.shape[-1:]):
        raise InputError(f"{flag}: that input is {by(tensor.shape)}; give one number, or {tensor.size:,}")
    if dtype.kind in "biu":
        least, most = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        if not all(least <= each <= most and each == int(each) for each in listed):
            raise InputError(f"{flag}: that input takes whole numbers from {least:,} to {most:,}")
    with np.errstate(over="ignore"):
        values = np.array(listed, dtype)
    if not np.isfinite(values).all():
        raise InputError(f"{flag}: that input holds {dtype.name}, which has no such number")
    if values.size == tensor.size:
        return values.reshape(tensor.shape)
    return np.broadcast_to(values, tensor.shape)


def _is_few(tensor: Tensor, binding: Binding) -> bool:
    if not tensor.known or MASK.search(tensor.name):
        return False
    kind = tensor_dtype_to_np_dtype(tensor.dtype).kind
    if kind in "iu":
        return 0 < tensor.size <= _MOST_INTEGERS or tensor.size == binding.batch
    return kind == "f" and (tensor.size == 1 or (len(tensor.shape) == 1 and 0 < tensor.size <= _MOST_FLOATS))


def _sets_work(tensor: Tensor, use: Use, uses: Uses) -> bool:
    if not tensor.value().integer:
        return tensor.name in uses.deciding_sizes()
    is_position = POSITIONS.search(tensor.name)
    if use.steps is not None or (is_position and (use.rows is not None or tensor.size > 1)):
        return False  # its values follow from the shapes
    if use.extent is not None:
        return True
    return use.rows is None and (use.is_size or (use.is_compared and bool(_LENGTH.search(tensor.name))))


def _default(tensor: Tensor, use: Use, outlined: Outline) -> Array | float | None:
    """None where the model suggests nothing, as for a number of iterations."""
    if not tensor.value().integer and use.extent is None:
        return 0.5 if _THRESHOLD.search(tensor.name) else 1.0  # a speed or a scale that changes nothing
    if use.extent is not None:
        return use.extent if use.rows is None else np.minimum(use.extent, use.rows - 1)
    return _sequence_length(outlined) if _LENGTH.search(tensor.name) else None


def _sequence_length(outlined: Outline) -> int | None:
    """The longest axis of any input, but for the batch. One that the model leaves open comes first."""
    binding, axes = outlined.binding, []
    for value in outlined.source.model.graph.input:
        shape = binding.shapes.get(value.name, ())
        declared = declared_axes(value.type) or (None,) * len(shape)
        axes += [
            (not isinstance(declared[axis], int), size)
            for axis, size in enumerate(shape)
            if size > 1 and not (size == binding.batch and axis == binding.batch_axes.get(value.name, 0))
        ]
    return max(axes)[1] if axes else None


def read_outline(
    model: str | Path,
    inputs: Mapping[str, Shape],
    dims: Mapping[str, int],
    batch: int | None,
    values: Mapping[str, Numbers],
    module: ExportedModule | None,
) -> Outline:
    """Of a built-in network or an ONNX file. `module` is the PyTorch module whose export that is."""
    source = model_source(model)
    switches = _switches(source, values) if values else {}
    outlined = reader.read_trace(source, inputs, {**dims, **switches}, batch)
    examples = examples_of(module)
    given = {name: numbers for name, numbers in values.items() if name not in switches}
    binding = bind_values(outlined, given, examples)
    sets_work = binding.values or binding.unset
    outlined = _retraced(outlined, binding) if sets_work else outlined._replace(binding=binding)
    if binding.unset or all(tensor.known for tensor in outlined.trace.tensors.values()):
        return outlined
    path, uses = model_path(model), Uses(outlined)
    return _settled(outlined, uses, path, examples) if path and uses.is_sized_by_data() else outlined


def _switches(source: reader.Source, values: Mapping[str, Numbers]) -> dict[str, int]:
    """The values of those inputs that choose a branch, which the reader binds as it does axes."""
    switches = {}
    for name in values.keys() & find_switches(flatten(source).model.graph).keys():
        if not isinstance(value := values[name], int) or value < 0:
            raise InputError(
                f"{source.label}: --value {name}={numbers_text(value)}: that input chooses a branch; "
                "give one whole number of 0 or more"
            )
        switches[name] = value
    return switches


def _settled(outlined: Outline, uses: Uses, path: Path, examples: Mapping[str, Array]) -> Outline:
    binding = replace(outlined.binding, noise=_fixed_noise(outlined, uses))
    try:
        settled = _run(outlined._replace(binding=binding), path, examples)
    except InputError as error:
        settled = str(error).removeprefix(f"{path}: ")
    if isinstance(settled, str):
        note = f"some shapes are known only in a run, which failed: {settled}"
        return outlined._replace(binding=replace(outlined.binding, notes=(*binding.notes, note)))
    which = "example" if examples else "generated"
    note = (
        f"some shapes depend on data; they are those of one run on the {which} inputs, which are also timed"
    )
    return _retraced(outlined, replace(binding, settled=settled, notes=(*binding.notes, note)))


def _run(outlined: Outline, path: Path, examples: Mapping[str, Array]) -> Found | str:
    inputs = dict(zip(outlined.binding.shapes, inputs_for(outlined, examples, 0), strict=True))
    unknown = [name for name, tensor in outlined.trace.tensors.items() if not tensor.known]
    weights = [(store, store.stat().st_mtime_ns) for store in external_files(path).values()]
    request = outlined.source.digest, weights, outlined.binding.switches, inputs, unknown
    key = hashlib.sha256(pickle.dumps(request)).digest()
    if key not in _runs:
        model = runnable_model(outlined).whole()
        _seed(model)
        _runs[key] = shapes_in_a_run(model, inputs, unknown)
    return _runs[key]


def _retraced(outlined: Outline, binding: Binding) -> Outline:
    return Outline(outlined.source, binding, trace(outlined.source, binding, outlined.trace.original))


def _fixed_noise(outlined: Outline, uses: Uses) -> dict[str, Array]:
    """Random numbers that have a part in a shape are drawn once, so that every run does the counted work."""
    deciding, generator, noise = uses.deciding_sizes(), np.random.default_rng(0), {}
    for node in uses.nodes:
        if node.op_type not in _NOISE or deciding.isdisjoint(node.output[:1]):
            continue
        tensor, given = outlined.trace.tensors[node.output[0]], {each.name: each.f for each in node.attribute}
        if not tensor.known or tensor.size > _MOST_FIXED_NUMBERS:
            continue
        if "Normal" in node.op_type:
            drawn = given.get("mean", 0) + given.get("scale", 1) * generator.standard_normal(tensor.shape)
        else:
            low, high = given.get("low", 0), given.get("high", 1)
            drawn = low + (high - low) * generator.random(tensor.shape)
        noise[tensor.name] = np.asarray(drawn, onnx.helper.tensor_dtype_to_np_dtype(tensor.dtype))
    return noise


def _seed(model: onnx.ModelProto) -> None:
    """Each worker reads the model for itself, and all of them must find the same shapes."""
    for number, node in enumerate(filter(is_random, nested_nodes(model.graph.node))):
        if all(entry.name != "seed" for entry in node.attribute):
            seed = number if "Dropout" in node.op_type else float(number)
            node.attribute.append(onnx.helper.make_attribute("seed", seed))
