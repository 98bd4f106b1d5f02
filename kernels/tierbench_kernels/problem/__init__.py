"""Frozen descriptions of work. They hold shapes and types, never values, so equal work compares equal."""

from typing import Any

from tierbench_kernels.problem.attention import AttentionProblem
from tierbench_kernels.problem.base import (
    ACTIVATIONS,
    MAX_WINDOW_STEP,
    THRESHOLD_LEVELS,
    Activation,
    Epilogue,
    Operand,
    Problem,
    Shape,
    WindowProblem,
)
from tierbench_kernels.problem.moves import CopyProblem, GatherProblem, PadProblem
from tierbench_kernels.problem.passes import (
    ConcatProblem,
    ConversionProblem,
    ElementwiseProblem,
    NormProblem,
    PoolProblem,
    ReduceProblem,
    RotaryProblem,
    TransposeProblem,
)
from tierbench_kernels.problem.products import ConvProblem, GemmProblem, Product, as_convolution
from tierbench_kernels.problem.upsampling import ResizeProblem, TransposedConvProblem

__all__ = [
    "ACTIVATIONS",
    "MAX_WINDOW_STEP",
    "THRESHOLD_LEVELS",
    "Activation",
    "AttentionProblem",
    "ConcatProblem",
    "ConvProblem",
    "ConversionProblem",
    "CopyProblem",
    "ElementwiseProblem",
    "Epilogue",
    "GatherProblem",
    "GemmProblem",
    "NormProblem",
    "Operand",
    "PadProblem",
    "PoolProblem",
    "Problem",
    "Product",
    "ReduceProblem",
    "ResizeProblem",
    "RotaryProblem",
    "Shape",
    "TransposeProblem",
    "TransposedConvProblem",
    "WindowProblem",
    "as_convolution",
    "problem_from_dict",
]

CLASSES_BY_KIND: dict[str, type[Problem]] = {
    cls.kind: cls
    for cls in (
        *(GemmProblem, ConvProblem, PoolProblem, ElementwiseProblem, AttentionProblem),
        *(ConversionProblem, NormProblem, TransposeProblem, ConcatProblem),
        *(ReduceProblem, RotaryProblem, CopyProblem, PadProblem, GatherProblem),
        *(ResizeProblem, TransposedConvProblem),
    )
}


def problem_from_dict(data: dict[str, Any]) -> Problem:
    """Rebuilds a problem from `Problem.to_dict`, even after JSON has turned its tuples into lists."""
    fields = {name: _lists_to_tuples(value) for name, value in data.items()}
    if (stages := fields.get("epilogue")) is not None:
        activation = stages.get("activation") and Activation(**stages["activation"])
        fields["epilogue"] = Epilogue(**{**stages, "activation": activation})
    return CLASSES_BY_KIND[fields.pop("kind")](**fields)


def _lists_to_tuples(value: Any) -> Any:
    return tuple(map(_lists_to_tuples, value)) if isinstance(value, list) else value
