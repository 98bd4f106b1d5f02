"""Hypothesis strategies for GEMMs and convolutions whose sizes do not fill whole tiles."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

from hypothesis import strategies as st

from tierbench_kernels.precision import PRECISIONS
from tierbench_kernels.problem import (
    ACTIVATIONS,
    Activation,
    ConvProblem,
    Epilogue,
    GemmProblem,
    PoolProblem,
    Problem,
)

# These sizes lie below, at and above every tile, vector, step and panel size of every instruction set.
EDGES = [1, 2, 3, 4, 5, 6, 7, 8, 9, 12, 13, 15, 16, 17, 31, 32, 33, 47, 48, 63, 64, 65, 127, 128, 129]


epilogues = st.builds(
    Epilogue,
    scale=st.booleans(),
    bias=st.booleans(),
    residual=st.booleans(),
    low=st.sampled_from([None, 0.0, -0.75]),
    high=st.sampled_from([None, 6.0]),
    output=st.sampled_from(["fp32", "int8", "ternary", "binary"]),
)
thresholds = st.builds(Epilogue, thresholds=st.just(True), output=st.sampled_from(["ternary", "binary"]))


def every_activation(outputs: Sequence[str]) -> Iterator[Epilogue]:
    """Yields each activation before each type of output, with and without a residual and a clip."""
    for name, output in product(ACTIVATIONS, outputs):
        activation = Activation(name, 1.702) if name == "swish" else Activation(name, 1 / 6, 0.5)
        plain = Epilogue(scale=True, bias=True, output=output, activation=activation)  # type: ignore[arg-type]
        yield from (plain, replace(plain, residual=True, low=-0.75))


def epilogues_to(output: str) -> st.SearchStrategy[Epilogue]:
    return st.builds(replace, epilogues, output=st.just(output))


def gemms(
    precision: str, epilogue: st.SearchStrategy[Epilogue] | None = None
) -> st.SearchStrategy[GemmProblem]:
    sizes, types = st.sampled_from(EDGES), PRECISIONS[precision]
    if types.activation_block:
        return st.builds(
            GemmProblem,
            m=st.integers(1, 5) | sizes,
            n=sizes,
            k=st.integers(1, 4400 // types.depth_multiple).map(lambda blocks: blocks * types.depth_multiple),
            precision=st.just(precision),
            epilogue=st.none() if epilogue is None else epilogue,
        )
    return st.builds(
        GemmProblem,
        m=sizes | st.integers(1, 300),
        n=sizes,
        k=sizes | st.integers(1, 2200),
        batch=st.sampled_from([1, 1, 1, 3]),
        constant=st.sampled_from([True, True, False]),
        precision=st.just(precision),
        epilogue=st.none() if epilogue is None else epilogue,
    )


@st.composite
def convs(
    draw: st.DrawFn, precision: str, epilogue: st.SearchStrategy[Epilogue] | None = None
) -> ConvProblem:
    """Generates convolutions.

    A third are dense 3x3 ones that suit Winograd, a third have narrow groups, and a third are arbitrary.
    """
    family = draw(st.sampled_from(["3x3", "narrow", "any"]))

    def pair(*choices: int) -> tuple[int, int]:
        return draw(st.sampled_from(choices)), draw(st.sampled_from(choices))

    kernel, stride, dilation = pair(1, 2, 3, 5), pair(1, 1, 2, 3), pair(1, 1, 2, 7)
    if family == "3x3":
        kernel, stride, dilation = (3, 3), (1, 1), (1, 1)
        groups, (inputs, outputs) = 1, pair(16, 17, 32, 40, 65, 130)
    elif family == "narrow":
        groups = draw(st.sampled_from([2, 3, 8, 17, 32, 70]))
        inputs = outputs = draw(st.sampled_from([1, 1, 2, 4, 8]))
    else:
        groups, (inputs, outputs) = draw(st.sampled_from([1, 1, 2, 3])), pair(*EDGES[:22])
    side = st.integers(0, 3)
    padding = draw(st.just((0, 0, 0, 0)) | st.tuples(side, side, side, side))
    least = [max((kernel[a] - 1) * dilation[a] + 1 - padding[a] - padding[a + 2], 1) for a in (0, 1)]
    return ConvProblem(
        batch=draw(st.integers(1, 3)),
        height=least[0] + draw(st.integers(0, 14)),
        width=least[1] + draw(st.integers(0, 14)),
        channels=groups * inputs,
        filters=groups * outputs,
        groups=groups,
        kernel=kernel,
        stride=stride,
        dilation=dilation,
        padding=padding,
        pad_value=0
        if PRECISIONS[precision].activations.limits is None
        else draw(st.sampled_from([0, 0, -1, 1])),
        precision=precision,
        epilogue=None if epilogue is None else draw(epilogue),
    )


def gemm(precision: str, m: int, n: int, k: int, **more: Any) -> GemmProblem:
    """Returns a GEMM problem, with K rounded up to whole blocks in a format that has them."""
    return GemmProblem(m=m, n=n, k=k + -k % PRECISIONS[precision].depth_multiple, precision=precision, **more)


def conv(
    precision: str,
    size: int | tuple[int, int],
    channels: int,
    filters: int,
    kernel: int | tuple[int, int] = 3,
    **more: Any,
) -> ConvProblem:
    """Returns a convolution problem. An int for `size` or `kernel` means a square."""
    height, width = size if isinstance(size, tuple) else (size, size)
    taps = kernel if isinstance(kernel, tuple) else (kernel, kernel)
    return ConvProblem(
        height=height,
        width=width,
        channels=channels,
        filters=filters,
        kernel=taps,
        precision=precision,
        **more,
    )


def packable(precision: str) -> list[Problem]:
    """Returns problems whose channels fill whole packed words, covering every kind of border and tile."""
    found: list[Problem] = []
    for epilogue in (Epilogue(thresholds=True, output="binary"), Epilogue(thresholds=True, output="ternary")):
        for m, n, k in [(1, 544, 96), (7, 32, 32), (200, 96, 4128), (5, 33, 64)]:
            found.append(GemmProblem(m=m, n=n, k=k, precision=precision, epilogue=epilogue))
        found += [
            conv(precision, 21, 32, 64, epilogue=epilogue),
            conv(precision, (9, 5), 96, 160, padding=(1, 2, 0, 1), batch=2, epilogue=epilogue),
            conv(precision, 11, 64, 32, stride=(4, 2), dilation=(1, 3), padding=(1,) * 4, epilogue=epilogue),
        ]
    window: dict[str, Any] = {
        "height": 9,
        "width": 8,
        "kernel": (3, 2),
        "stride": (2, 2),
        "padding": (1, 0, 1, 1),
    }
    pools = [
        PoolProblem(channels=count, operation="max", precision=precision, **window) for count in (32, 160)
    ]
    return [*found, *pools, conv(precision, 6, 64, 10, padding=(1,) * 4)]
