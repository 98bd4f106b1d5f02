"""Reads a model whose work depends on values: an input's, such as a length, or those of its data.

Shape inference stops at a shape that depends on data, such as the number of boxes that a detector keeps. The
model is then run once, and traced again with the shapes that the run showed. That run has its own process,
with limits on time and memory, because a file can ask for any amount of both.
"""

import hashlib
import pickle
import re
import shlex
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np
import onnx
from onnx import TensorProto, helper

from tierbench.errors import InputError
from tierbench.graph import Numbers, numbers_text
from tierbench.models.onnx import Outline, numbers_of, read_trace
from tierbench.models.onnx.editing import Editor, errors_as_unsupported, plain_session
from tierbench.models.onnx.feeds import (
    MASK_NAME,
    POSITION_NAME,
    InputAnalysis,
    InputConstraints,
    tile_to_shape,
    valid_inputs,
)
from tierbench.models.onnx.inference import trace
from tierbench.models.onnx.inputs import Binding, declared_axes, find_switches
from tierbench.models.onnx.nodes import nested_nodes
from tierbench.models.onnx.operators import is_random
from tierbench.models.onnx.source import Source, flatten
from tierbench.models.onnx.tensors import Tensor
from tierbench.models.onnx.weights import runnable_model
from tierbench.wording import listing
from tierbench_kernels.precision import Array
from tierbench_kernels.problem import Shape

# A parameter, such as a length, is an input this small or with one integer per item. Others are data.
_MAX_PARAMETER_INTEGERS = 8
_MAX_PARAMETER_FLOATS = 4
_LENGTH_NAME = re.compile(r"len(gth)?s?(_|$|\b)", re.IGNORECASE)
_THRESHOLD_NAME = re.compile("thresh", re.IGNORECASE)
_NOISE_OPS = ("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")
_MAX_NOISE_ELEMENTS = 2**24
_RunShapes: TypeAlias = dict[str, tuple[Shape, int]]  # each tensor's shape and ONNX type

_MAX_CPU_SECONDS = 120  # CPU time, so that the limit is the same on a busy machine and a quiet one
_TIMEOUT_SECONDS = 10 * _MAX_CPU_SECONDS
_MAX_MEMORY_BYTES = 2**33
_CHILD_PROGRAM = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"
# Keyed by a digest of the request, since a command reads a model many times.
_run_cache: dict[bytes, _RunShapes | str] = {}


def read_outline(
    source: Source,
    inputs: Mapping[str, Shape],
    dims: Mapping[str, int],
    batch: int | None,
    values: Mapping[str, Numbers],
    examples: Mapping[str, Array],
) -> Outline:
    """Traces a model, binds the inputs whose values set its work, and finds data-dependent shapes.

    `examples` are the inputs that came with a PyTorch module. Only a model from a file is ever run.
    """
    switches = _switch_values(source, values) if values else {}
    outline = read_trace(source, inputs, {**dims, **switches}, batch)
    given = {name: numbers for name, numbers in values.items() if name not in switches}
    examples = {name: example for name, example in examples.items() if _has_real_values(name, example)}
    binding = _bind_values(outline, given, examples)
    sets_work = binding.values or binding.missing_values
    outline = _retraced(outline, binding) if sets_work else outline._replace(binding=binding)
    if binding.missing_values or all(tensor.known for tensor in outline.trace.tensors.values()):
        return outline
    analysis = InputAnalysis(outline)
    is_file = source.weight_files is not None
    return _with_run_shapes(outline, analysis) if is_file and analysis.is_sized_by_data() else outline


def _has_real_values(name: str, example: Array) -> bool:
    """Whether an example's values matter. Constant floats, as from torch.zeros, matter only in a mask."""
    is_constant = example.dtype.kind == "f" and example.size > 1 and not example.min() < example.max()
    return not is_constant or bool(MASK_NAME.search(name))


def _bind_values(outline: Outline, given: Mapping[str, Numbers], examples: Mapping[str, Array]) -> Binding:
    """Gives each input that sets the work its --value, or else a module's example, or else a default."""
    binding, tensors = outline.binding, outline.trace.tensors
    try:
        values = {name: _given_value(name, numbers, outline) for name, numbers in given.items()}
    except InputError as error:
        raise InputError(f"{outline.source.label}: {error}") from None
    others, missing = (tensors[name] for name in binding.shapes if name not in given), []
    if parameters := [tensor for tensor in others if _is_parameter(tensor, binding)]:
        analysis = InputAnalysis(outline)
        for tensor in parameters:
            if not _sets_work(tensor, use := analysis.constraints(tensor.name), analysis):
                continue
            if tensor.name in examples:
                values[tensor.name] = tile_to_shape(examples[tensor.name], tensor.shape)
            elif (default := _default_value(tensor, use, outline)) is not None:
                values[tensor.name] = np.full(tensor.shape, default, tensor.numpy_dtype)
            else:
                missing.append(tensor.name)
    notes = [
        f"input {name!r} is fed {numbers_text(numbers_of(value))}"
        + ("" if name in given or name in examples else f"; set it with --value {shlex.quote(name)}=N")
        for name, value in values.items()
    ]
    notes += [f"input {name!r} sets the work; give it with --value {shlex.quote(name)}=N" for name in missing]
    binding = replace(
        binding, sizes_chosen=binding.sizes_chosen or bool(given), notes=(*binding.notes, *notes)
    )
    return replace(binding, values=values, missing_values=tuple(missing), examples=examples)


def _given_value(name: str, numbers: Numbers, outline: Outline) -> Array:
    """Checks a --value and expands it to the input's shape, from one number, one row or every number."""
    if name not in outline.binding.shapes:
        known = listing(map(repr, outline.binding.shapes), 8)
        raise InputError(f"--value names {name!r}, but the model's inputs are {known}")
    tensor, flag = outline.trace.tensors[name], f"--value {name}={numbers_text(numbers)}"
    if not tensor.known:
        raise InputError(f"{flag}: that input does not hold numbers")
    if not tensor.size:
        raise InputError(f"{flag}: that input is empty")
    dtype, listed = tensor.numpy_dtype, np.array(numbers, object).ravel().tolist()
    if len(listed) not in (1, tensor.size, *tensor.shape[-1:]):
        raise InputError(f"{flag}: that input is {tensor.shape_text}; give one number, or {tensor.size:,}")
    if dtype.kind in "biu":
        low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        if not all(low <= each <= high and each == int(each) for each in listed):
            raise InputError(f"{flag}: that input takes whole numbers from {low:,} to {high:,}")
    with np.errstate(over="ignore"):
        values = np.array(listed, dtype)
    if not np.isfinite(values).all():
        raise InputError(f"{flag}: that input holds {dtype.name}, which has no such number")
    if values.size == tensor.size:
        return values.reshape(tensor.shape)
    return np.broadcast_to(values, tensor.shape)


def _is_parameter(tensor: Tensor, binding: Binding) -> bool:
    if not tensor.known or MASK_NAME.search(tensor.name):
        return False
    kind = tensor.numpy_dtype.kind
    if kind in "iu":
        return 0 < tensor.size <= _MAX_PARAMETER_INTEGERS or tensor.size == binding.batch
    return kind == "f" and (
        tensor.size == 1 or (len(tensor.shape) == 1 and 0 < tensor.size <= _MAX_PARAMETER_FLOATS)
    )


def _sets_work(tensor: Tensor, use: InputConstraints, analysis: InputAnalysis) -> bool:
    """Whether the input's value changes how much work a run does."""
    if not tensor.value.integer:
        return tensor.name in analysis.tensors_affecting_shapes()
    is_position = POSITION_NAME.search(tensor.name)
    if use.sequence_length is not None or (is_position and (use.index_limits is not None or tensor.size > 1)):
        return False  # its values follow from the shapes
    if use.extent is not None:
        return True
    return use.index_limits is None and (
        use.is_size or (use.is_compared and bool(_LENGTH_NAME.search(tensor.name)))
    )


def _default_value(tensor: Tensor, use: InputConstraints, outline: Outline) -> Array | float | None:
    """Returns a value at which the model uses all of its data, or None, as for an iteration count."""
    if not tensor.value.integer and use.extent is None:
        return 0.5 if _THRESHOLD_NAME.search(tensor.name) else 1.0  # a speed or a scale that changes nothing
    if use.extent is not None:
        return use.extent if use.index_limits is None else np.minimum(use.extent, use.index_limits - 1)
    return _sequence_length(outline) if _LENGTH_NAME.search(tensor.name) else None


def _sequence_length(outline: Outline) -> int | None:
    """Returns the size of the longest input axis other than the batch, preferring dynamic axes."""
    binding, axes = outline.binding, []
    for value in outline.source.model.graph.input:
        shape = binding.shapes.get(value.name, ())
        declared = declared_axes(value.type) or (None,) * len(shape)
        axes += [
            (not isinstance(declared[axis], int), size)
            for axis, size in enumerate(shape)
            if size > 1 and not (size == binding.batch and axis == binding.batch_axes.get(value.name, 0))
        ]
    return max(axes)[1] if axes else None


def _switch_values(source: Source, values: Mapping[str, Numbers]) -> dict[str, int]:
    """Returns the --value of each input that selects a branch. The reader binds these as it does --dim."""
    switches = {}
    for name in values.keys() & find_switches(flatten(source).model.graph).keys():
        if not isinstance(value := values[name], int) or value < 0:
            raise InputError(
                f"{source.label}: --value {name}={numbers_text(value)}: that input chooses a branch; "
                "give one whole number of 0 or more"
            )
        switches[name] = value
    return switches


def _with_run_shapes(outline: Outline, analysis: InputAnalysis) -> Outline:
    binding = replace(outline.binding, noise=_fixed_noise(outline, analysis))
    try:
        shapes = _shapes_from_run(outline._replace(binding=binding))
    except InputError as error:
        shapes = str(error).removeprefix(f"{outline.source.label}: ")
    if isinstance(shapes, str):
        note = f"some shapes are known only in a run, which failed: {shapes}"
        return outline._replace(binding=replace(outline.binding, notes=(*binding.notes, note)))
    which = "example" if binding.examples else "generated"
    note = f"some shapes depend on data; they come from one run on the {which} inputs, which are also timed"
    return _retraced(outline, replace(binding, run_shapes=shapes, notes=(*binding.notes, note)))


def _shapes_from_run(outline: Outline) -> _RunShapes | str:
    inputs = dict(zip(outline.binding.shapes, valid_inputs(outline, 0), strict=True))
    unknown = [name for name, tensor in outline.trace.tensors.items() if not tensor.known]
    weights = [(store, store.stat().st_mtime_ns) for store in (outline.source.weight_files or {}).values()]
    request = outline.source.digest, weights, outline.binding.switches, inputs, unknown
    key = hashlib.sha256(pickle.dumps(request)).digest()
    if key not in _run_cache:
        model = runnable_model(outline).whole()
        _seed_random_nodes(model)
        _run_cache[key] = _run_in_a_process(pickle.dumps((model.SerializeToString(), inputs, unknown)))
    return _run_cache[key]


def _retraced(outline: Outline, binding: Binding) -> Outline:
    return Outline(outline.source, binding, trace(outline.source, binding, outline.trace.original))


def _fixed_noise(outline: Outline, analysis: InputAnalysis) -> dict[str, Array]:
    """Draws the random tensors that affect a shape once, so that every run does the counted work."""
    shape_sources, generator, noise = analysis.tensors_affecting_shapes(), np.random.default_rng(0), {}
    for node in analysis.nodes:
        if node.op_type not in _NOISE_OPS or shape_sources.isdisjoint(node.output[:1]):
            continue
        tensor, attributes = (
            outline.trace.tensors[node.output[0]],
            {each.name: each.f for each in node.attribute},
        )
        if not tensor.known or tensor.size > _MAX_NOISE_ELEMENTS:
            continue
        if "Normal" in node.op_type:
            drawn = attributes.get("mean", 0) + attributes.get("scale", 1) * generator.standard_normal(
                tensor.shape
            )
        else:
            low, high = attributes.get("low", 0), attributes.get("high", 1)
            drawn = low + (high - low) * generator.random(tensor.shape)
        noise[tensor.name] = np.asarray(drawn, tensor.numpy_dtype)
    return noise


def _seed_random_nodes(model: onnx.ModelProto) -> None:
    """Seeds the model's random nodes, since each worker reads it separately and must find the same shapes."""
    for number, node in enumerate(filter(is_random, nested_nodes(model.graph.node))):
        if all(entry.name != "seed" for entry in node.attribute):
            seed = number if "Dropout" in node.op_type else float(number)
            node.attribute.append(onnx.helper.make_attribute("seed", seed))


def _run_in_a_process(request: bytes) -> _RunShapes | str:
    """Returns the shapes, or why the model did not run."""
    command = [sys.executable, "-c", _CHILD_PROGRAM, *sys.path]
    try:
        done = subprocess.run(
            command, input=request, capture_output=True, timeout=_TIMEOUT_SECONDS, check=False
        )
    except subprocess.TimeoutExpired:
        return f"it took over {_TIMEOUT_SECONDS} s; choose smaller inputs"
    if done.returncode:
        return (
            f"it crashed, or needed over {_MAX_CPU_SECONDS} s of CPU time or {_MAX_MEMORY_BYTES // 2**30} GiB"
        )
    answer: _RunShapes | str = pickle.loads(done.stdout)  # written by `serve`
    return answer


def serve() -> None:
    """Runs in the child process. It reads a request from stdin, and writes the answer to stdout."""
    if sys.platform == "linux":
        import resource

        limits = {
            resource.RLIMIT_DATA: _MAX_MEMORY_BYTES,
            resource.RLIMIT_CPU: _MAX_CPU_SECONDS,
            resource.RLIMIT_CORE: 0,
        }
        for kind, limit in limits.items():
            if not 0 <= resource.getrlimit(kind)[0] <= limit:
                resource.setrlimit(kind, (limit, limit))
    content, inputs, names = pickle.load(sys.stdin.buffer)
    answer: _RunShapes | str
    try:
        with errors_as_unsupported("ONNX Runtime"):
            answer = _record_shapes(onnx.load_model_from_string(content), inputs, names)
    except NotImplementedError as error:
        answer = str(error)
    pickle.dump(answer, sys.stdout.buffer)


def _record_shapes(model: onnx.ModelProto, inputs: Mapping[str, Array], names: Sequence[str]) -> _RunShapes:
    """Runs the model, and returns the shape and type of each tensor in `names`.

    A first session gives the types. A second outputs only shapes, so that tensors are freed as usual.
    """
    graph = model.graph
    produced = {name for node in graph.node for name in node.output}
    graph.ClearField("output")
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in names if name and name in produced)
    types = {
        value.name: TensorProto.DataType.Value(value.type.removeprefix("tensor(").removesuffix(")").upper())
        for value in plain_session(model).get_outputs()
        if value.type.startswith("tensor(")
    }
    graph.ClearField("output")
    editor = Editor(model)
    for name in types:
        shape = editor.unused_name(f"{name}/shape")
        graph.node.append(helper.make_node("Shape", [name], [shape]))
        graph.output.add(name=shape)
    shapes = plain_session(model, shapes_first=True).run(None, dict(inputs))
    return {name: (tuple(shape.tolist()), types[name]) for name, shape in zip(types, shapes, strict=True)}
