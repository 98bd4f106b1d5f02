"""Frozen descriptions of work. They hold shapes and types, never values, so equal work compares equal."""

from typing import Any

from tierbench_kernels.problem.base import (
    MAX_WINDOW_STEP,
    THRESHOLD_LEVELS,
    Epilogue,
    Operand,
    Problem,
    Shape,
    WindowProblem,
)
from tierbench_kernels.problem.passes import (
    ConcatProblem,
    ConversionProblem,
    ElementwiseProblem,
    NormProblem,
    PoolProblem,
    TransposeProblem,
)
from tierbench_kernels.problem.products import ConvProblem, GemmProblem, as_convolution

__all__ = [
    "MAX_WINDOW_STEP",
    "THRESHOLD_LEVELS",
    "ConcatProblem",
    "ConvProblem",
    "ConversionProblem",
    "ElementwiseProblem",
    "Epilogue",
    "GemmProblem",
    "NormProblem",
    "Operand",
    "PoolProblem",
    "Problem",
    "Shape",
    "TransposeProblem",
    "WindowProblem",
    "as_convolution",
    "problem_from_dict",
]

_KINDS: dict[str, type[Problem]] = {
    cls.kind: cls
    for cls in (
        *(GemmProblem, ConvProblem, PoolProblem, ElementwiseProblem),
        *(ConversionProblem, NormProblem, TransposeProblem, ConcatProblem),
    )
}


def problem_from_dict(data: dict[str, Any]) -> Problem:
    """The inverse of `Problem.to_dict`, after a trip through JSON too."""
    fields = {name: _frozen(value) for name, value in data.items()}
    if fields.get("epilogue") is not None:
        fields["epilogue"] = Epilogue(**fields["epilogue"])
    return _KINDS[fields.pop("kind")](**fields)


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value
