"""Turns a PyTorch module into a model: an ONNX export to count and run, and a pickled copy for PyTorch.

The other modules of this package import torch, so they are loaded only once a module is given.
"""

import os
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tierbench_kernels.precision import Array

BACKEND = "torch"
NOTE = "it is counted from its ONNX export, made in eval mode, which is also what runs outside PyTorch"


@dataclass(frozen=True)
class ExportedModule:
    """A module's temporary files, which last for one API call. Used as a path, it is the ONNX file."""

    onnx_path: Path
    unpicklable: str | None = None  # why the module could not be pickled for a worker

    @property
    def name(self) -> str:
        return self.onnx_path.stem

    @property
    def call_path(self) -> Path:
        return self.onnx_path.with_suffix(".pickle")

    @property
    def examples_path(self) -> Path:
        return self.onnx_path.with_suffix(".npz")

    def examples(self) -> dict[str, Array]:
        with np.load(self.examples_path) as stored:
            return {key.removeprefix("_"): stored[key] for key in stored}

    def __fspath__(self) -> str:
        return os.fspath(self.onnx_path)

    def __str__(self) -> str:
        return self.name


def is_module(value: object) -> bool:
    """Whether `value` is a torch.nn.Module. Avoids importing torch, which a module's owner has done."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.nn.Module)
