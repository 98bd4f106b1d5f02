"""GEMMs and convolutions, as the fields of Problem in csrc/problem.h."""

import math

from tierbench_kernels.problem import ConvProblem, Epilogue, GemmProblem, Problem, Shape, WindowProblem

# In the order of Output in csrc/types.h.
_OUTPUTS = ("sums", "fp32", "fp16", "bf16", "int8", "ternary", "binary")


def product_fields(problem: Problem, packed_input: bool, packed_output: bool) -> tuple[object, ...]:
    geometry: tuple[object, ...]
    if isinstance(problem, GemmProblem):
        y, x = ((size, 1, 1, 1, 0, size) for size in (1, problem.m))
        geometry = (problem.batch, y, x, problem.k, problem.n, 1, 0, problem.batch > 1)
    else:
        assert isinstance(problem, ConvProblem)
        channels = (problem.channels, problem.filters, problem.groups)
        geometry = (problem.batch, *axes(problem), *channels, problem.pad_value, False)
    return (problem.precision, *geometry, *epilogue_fields(problem.epilogue), packed_input, packed_output)


def axes(problem: WindowProblem) -> tuple[Shape, Shape]:
    size = (problem.height, problem.width)
    pairs = (size, problem.kernel, problem.stride, problem.dilation, problem.padding[:2], problem.out_size)
    y, x = zip(*pairs, strict=True)
    return y, x


def epilogue_fields(epilogue: Epilogue | None) -> tuple[int, float, float]:
    if epilogue is None:
        return _OUTPUTS.index("sums"), -math.inf, math.inf
    low = -math.inf if epilogue.low is None else epilogue.low
    return _OUTPUTS.index(epilogue.output), low, math.inf if epilogue.high is None else epilogue.high
