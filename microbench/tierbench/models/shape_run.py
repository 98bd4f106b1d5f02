"""Runs a model once, to learn the shapes of its tensors.

The run has a process of its own, with limits on its time and memory: nothing bounds what a file may ask for.
"""

import pickle
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import TypeAlias

import onnx
from onnx import TensorProto, helper

from tierbench.models.onnx.editing import Editor, plain_session, refusing
from tierbench_kernels.precision import Array
from tierbench_kernels.problem import Shape

Found: TypeAlias = dict[str, tuple[Shape, int]]  # each tensor's shape and ONNX type

MAX_SECONDS = 120  # of CPU time, so that a busy machine counts what a quiet one does
_LONGEST_WAIT_SECONDS = 10 * MAX_SECONDS
MAX_BYTES = 2**33
_START = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"


def shapes_in_a_run(model: onnx.ModelProto, inputs: Mapping[str, Array], names: Sequence[str]) -> Found | str:
    """Those of the named tensors, or why the model did not run."""
    request = pickle.dumps((model.SerializeToString(), dict(inputs), list(names)))
    command = [sys.executable, "-c", _START, *sys.path]
    try:
        done = subprocess.run(
            command, input=request, capture_output=True, timeout=_LONGEST_WAIT_SECONDS, check=False
        )
    except subprocess.TimeoutExpired:
        return f"it took over {_LONGEST_WAIT_SECONDS} s; choose smaller inputs"
    if done.returncode:
        return f"it crashed, or needed over {MAX_SECONDS} s of CPU time or {MAX_BYTES // 2**30} GiB"
    answer: Found | str = pickle.loads(done.stdout)  # written by `serve`
    return answer


def serve() -> None:
    """The other process: a request on standard input, and its answer on standard output."""
    if sys.platform == "linux":
        import resource

        limits = {resource.RLIMIT_DATA: MAX_BYTES, resource.RLIMIT_CPU: MAX_SECONDS, resource.RLIMIT_CORE: 0}
        for kind, most in limits.items():
            if not 0 <= resource.getrlimit(kind)[0] <= most:
                resource.setrlimit(kind, (most, most))
    content, inputs, names = pickle.load(sys.stdin.buffer)
    answer: Found | str
    try:
        with refusing("ONNX Runtime"):
            answer = _shapes(onnx.load_model_from_string(content), inputs, names)
    except NotImplementedError as error:
        answer = str(error)
    pickle.dump(answer, sys.stdout.buffer)


def _shapes(model: onnx.ModelProto, inputs: Mapping[str, Array], names: Sequence[str]) -> Found:
    """A first session tells the types. The second gives only shapes, so that tensors are freed as usual."""
    graph = model.graph
    made = {name for node in graph.node for name in node.output}
    graph.ClearField("output")
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in names if name and name in made)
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
