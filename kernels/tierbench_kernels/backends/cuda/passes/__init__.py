"""Prepares the CUDA steps of problems without weights, such as pooling and elementwise operations."""

from tierbench_kernels.backend import Request, Step
from tierbench_kernels.backends.cuda.gpu import Gpu, Kernel
from tierbench_kernels.backends.cuda.passes import maps, moves, norms, pools
from tierbench_kernels.problem import (
    ConcatProblem,
    ConversionProblem,
    ElementwiseProblem,
    NormProblem,
    PoolProblem,
    TransposeProblem,
)

KERNELS: tuple[Kernel, ...] = tuple(
    kernel for module in (maps, moves, norms, pools) for kernel in module.KERNELS.values()
)
_MAX_VALUES = 2**31 - 1


def prepare(gpu: Gpu, request: Request) -> Step:
    problem = request.problem
    for operand in (*problem.inputs, problem.output):
        if not 0 < operand.size <= _MAX_VALUES:
            raise NotImplementedError(f"cuda: a pass takes 1 to {_MAX_VALUES} values, not {operand.size}")
        if operand.element.dtype_name not in ("float32", "int32", "int8"):
            raise NotImplementedError(f"cuda: no pass over {operand.element.name}")
    does_arithmetic = (
        isinstance(problem, ElementwiseProblem) or getattr(problem, "operation", None) == "average"
    )
    if does_arithmetic and problem.epilogue is None and problem.precision != "fp32":
        raise NotImplementedError(f"cuda: {problem.precision} {problem} needs an epilogue to be stored")

    if isinstance(problem, PoolProblem):
        return pools.prepare(gpu, problem, request)
    if isinstance(problem, ConversionProblem):
        return maps.conversion(gpu, problem, request)
    if isinstance(problem, ElementwiseProblem):
        return maps.elementwise(gpu, problem, request.constants)
    if isinstance(problem, NormProblem):
        return norms.prepare(gpu, problem, request.constants)
    if isinstance(problem, TransposeProblem):
        return moves.transposition(gpu, problem)
    assert isinstance(problem, ConcatProblem)
    return moves.concatenation(gpu, problem)
