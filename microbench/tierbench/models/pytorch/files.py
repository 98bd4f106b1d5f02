"""Writes the files of an `ExportedModule`. It works on a copy, so the user's module is not changed."""

import copy
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch

from tierbench.errors import InputError
from tierbench.models.onnx import read_trace
from tierbench.models.onnx.limits import MAX_FILE_BYTES
from tierbench.models.onnx.source import read_source
from tierbench.models.pytorch import ExportedModule
from tierbench.models.pytorch.calls import Call
from tierbench.models.pytorch.exporters import FlatModule, export_with_dynamo, export_with_tracer

_MAX_CAUSE_CHARACTERS = 300
_EXPORT_ADVICE = "export it to ONNX yourself, and give that file"


def export_module(
    module: Any, examples: object, path: Path, *, timed: bool, rebatched: bool = False
) -> ExportedModule:
    """Exports a module to the ONNX file `path`. With `timed`, it is also pickled for a worker to run.

    With `rebatched`, the export's batch axes are dynamic.
    """
    name = path.stem
    if isinstance(module, torch.jit.ScriptModule):
        raise InputError(
            f"{name}: is TorchScript; give the module that it was made from, or {_EXPORT_ADVICE}"
        )
    if any(each.is_meta for each in module.parameters()):
        raise InputError(f"{name}: is on the meta device, which holds no weights; build it on the CPU")
    with _as_input_error(f"{name}: cannot be copied to the CPU", _EXPORT_ADVICE):
        if (size_bytes := sum(each.nbytes for each in module.parameters())) > MAX_FILE_BYTES:
            raise InputError(
                f"{name}: has {size_bytes:,} bytes of weights, over the 2 GB limit; {_EXPORT_ADVICE}"
            )
        call = Call.of(_cpu_eval_copy(module), examples)
    if any(each.dtype == torch.bfloat16 for each in (*call.module.parameters(), *call.tensors.values())):
        raise InputError(f"{name}: is in bfloat16; give it and its inputs after .float() or .half()")
    with _export_mode():
        with _as_input_error(f"{name}: fails on example_inputs", "give what its forward takes"):
            outputs = (flat := FlatModule(call))(*flat.examples())
        if not outputs:
            raise InputError(f"{name}: its forward returns no tensor; wrap it in a module that does")
        # The call above has created any lazy weights.
        files = _save_pickled_call(path, call) if timed else ExportedModule(path)
        with _as_input_error(
            f"{name}: cannot be exported to ONNX", f"replace that operation, or {_EXPORT_ADVICE}"
        ):
            np.savez(files.examples_path, **{f"_{key}": each.numpy() for key, each in call.tensors.items()})
            path.write_bytes(_export(call, {}).SerializeToString())
            if rebatched and (batch_axes := _batch_axes(call, path)):
                path.write_bytes(_export(call, batch_axes).SerializeToString())
    return files


def _batch_axes(call: Call, path: Path) -> dict[str, int]:
    """Returns each input's batch axis, as the export at `path` shows it. A vector's only axis may be one."""
    _, binding, _ = read_trace(read_source(path))
    sizes = {name: binding.shapes[name][axis] for name, axis in binding.batch_axes.items()}
    sizes |= {name: len(tensor) for name, tensor in call.tensors.items() if tensor.dim() == 1}
    batch = next(iter(sizes.values()), None)
    return {name: binding.batch_axes.get(name, 0) for name, size in sizes.items() if size == batch}


def _export(call: Call, batch_axes: Mapping[str, int]) -> onnx.ModelProto:
    try:
        return export_with_tracer(call, batch_axes)
    except Exception as error:
        # If this fails too, report the tracer's error, which names the operator in one line.
        with suppress(Exception):
            return export_with_dynamo(call)
        raise error


def _save_pickled_call(path: Path, call: Call) -> ExportedModule:
    files = ExportedModule(path)
    try:
        files.call_path.write_bytes(_pickled(call))
    except Exception as error:  # the other runtimes need no copy
        return ExportedModule(path, _error_summary(error))
    return files


def _cpu_eval_copy(module: Any) -> Any:
    module = getattr(module, "_orig_mod", module)  # unwraps a module from torch.compile
    # deepcopy refuses a tensor that autograd made, such as weight_norm's weight, so those are cloned first.
    attributes = (value for each in module.modules() for value in vars(each).values())
    clones = {
        id(each): each.detach().clone() for each in attributes if torch.is_tensor(each) and not each.is_leaf
    }
    copied = copy.deepcopy(module, clones).cpu()
    copied.eval()
    return copied


def _pickled(call: Call) -> bytes:
    """Pickles by value any code that a worker could not import, such as a notebook's."""
    import cloudpickle

    sources = {base.__module__ for each in call.module.modules() for base in type(each).__mro__}
    sources -= {"builtins", "__main__", *cloudpickle.list_registry_pickle_by_value()}
    unimportable = [sys.modules[name] for name in sources & sys.modules.keys() if not _is_importable(name)]
    for source in unimportable:
        cloudpickle.register_pickle_by_value(source)
    try:
        content: bytes = cloudpickle.dumps(call)
    finally:
        for source in unimportable:
            cloudpickle.unregister_pickle_by_value(source)
    return content


def _is_importable(name: str) -> bool:
    package = name.partition(".")[0]
    finders = (PathFinder, *sys.meta_path)  # importlib.util.find_spec would answer from sys.modules
    return any(finder.find_spec(package, None) for finder in finders if hasattr(finder, "find_spec"))


@contextmanager
def _export_mode() -> Iterator[None]:
    """Turns off fused attention, which has no ONNX form, and preserves the user's random state."""
    was_enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with warnings.catch_warnings(), torch.random.fork_rng(devices=[]), torch.no_grad():
            warnings.simplefilter("ignore")
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_enabled)


@contextmanager
def _as_input_error(fault: str, fix: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # the module's own code may raise anything
        raise InputError(f"{fault} ({_error_summary(error)}); {fix}") from error


def _error_summary(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:_MAX_CAUSE_CHARACTERS]}"
